import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

ROOT = Path(__file__).resolve().parents[1]
UPSTREAM = Path(os.environ.get("ARCFACE_TORCH", ROOT / ".upstream" / "arcface_torch")).resolve()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("upstream") and not (UPSTREAM / "train_v2.py").exists():
        pytest.skip("needs arcface_torch: set ARCFACE_TORCH")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def enable_experimental_gpu_paths(request, monkeypatch):
    """The CUDA tests also cover the code paths that are off by default."""
    if request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("DARFACE_EXPERIMENTAL_GPU", "1")


@pytest.fixture(scope="session")
def upstream():
    """The real arcface_torch directory."""
    return UPSTREAM


@pytest.fixture(scope="session")
def real_models():
    """A directory with insightface's w600k_mbf.onnx and det_500m.onnx."""
    directory = UPSTREAM.with_name("models")
    if not (directory / "w600k_mbf.onnx").exists():
        pytest.skip(f"needs real models in {directory}")
    return directory


@pytest.fixture(scope="session")
def upstream_2022():
    """The real arcface_torch as of commit e0fdff81, which has train.py."""
    directory = UPSTREAM.with_name(UPSTREAM.name + "_2022")
    if not (directory / "train.py").exists():
        pytest.skip(f"needs the 2022 arcface_torch in {directory}")
    return directory
