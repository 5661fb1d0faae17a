from importlib import import_module
from pathlib import Path


def get_config(config_file):
    assert config_file.startswith("configs/"), "configs live in configs/"
    name = Path(config_file).stem
    cfg = import_module("configs.base").config
    cfg.update(import_module(f"configs.{name}").config)
    cfg.output = cfg.output or f"work_dirs/{name}"
    return cfg
