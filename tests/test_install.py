"""The declared dependencies, and the behaviour without the optional ones."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from darface_plugin._utils.imports import import_onnxruntime, import_opencv
from darface_plugin.cli import main
from darface_plugin.data import write_image
from darface_plugin.data.built_in import downsample_face, load_built_in_images, misalign_face
from darface_plugin.data.template import TEMPLATE, align_face
from darface_plugin.errors import DArFaceError, MissingOpenCVError
from darface_plugin.evaluation.embedding import make_downsampling_loader
from darface_plugin.training.demo.data import read_training_set

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # A dependency of pytest.

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
SHARED_EXTRAS = sorted(set(EXTRAS) - {"opencv", "onnxruntime", "test"})
REQUIREMENTS = [Requirement(text) for texts in (PROJECT["dependencies"], *EXTRAS.values()) for text in texts]
PINS = f"numpy=={importlib.metadata.version('numpy')} torch=={importlib.metadata.version('torch')}"

CORE_SCRIPT = """
import sys

sys.modules.update(dict.fromkeys(["cv2", "onnx", "onnxruntime", "av"]))
import torch

from darface_plugin import DArFace, MarginHead
from darface_plugin.cli import app
from darface_plugin.models import load_model
from darface_plugin.training.demo import data

data.TRAINING_IDENTITY_COUNT = 38
app(["demo", "--steps", "1", "--recipes", "darface", "--out", "demo"], standalone_mode=False)
load_model("demo/darface_seed0.pt")

backbone = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten(), torch.nn.Linear(48, 8))
head = MarginHead(8, 40)
darface = DArFace.attach(backbone, head, {"output": "run", "darface": {}})
images, labels = darface.augment(*next(iter(data.built_in_loader(1))))
head(backbone(images), labels).backward()
"""


@pytest.mark.parametrize("extra", [None, *SHARED_EXTRAS])
def test_declares_no_distribution_that_overwrites_another(extra):
    names = [Requirement(text).name for text in (EXTRAS[extra] if extra else PROJECT["dependencies"])]
    assert [name for name in names if name.startswith(("opencv", "onnxruntime", "insightface"))] == []


def test_declares_only_the_headless_opencv():
    assert {item.name for item in REQUIREMENTS if item.name.startswith("opencv")} == {"opencv-python-headless"}


@pytest.mark.parametrize(("name", "version"), [("numpy", "1.23.0"), ("numpy", "2.4.0"), ("torch", "1.13.0")])
def test_accepts_an_installed_version(name, version):
    assert {item.specifier.contains(version) for item in REQUIREMENTS if item.name == name} == {True}


def test_manual_names_only_declared_extras():
    text = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    assert set(",".join(re.findall(r'"\.\[([\w,]+)\]"', text)).split(",")) <= set(EXTRAS)


def test_no_module_imports_opencv_or_onnxruntime_directly():
    pattern = re.compile(r"^ *(import|from) (cv2|onnxruntime)\b", re.MULTILINE)
    assert [path for path in ROOT.glob("darface_plugin/**/*.py") if pattern.search(path.read_text())] == []


def test_demo_and_plugin_need_no_extra(tmp_path):
    script = f"import sys\nsys.path.insert(0, {str(ROOT)!r})\n{CORE_SCRIPT}"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "demo" / "results.png").exists()
    assert (tmp_path / "run" / "preview.png").exists()


def test_built_in_conditions_match_those_of_opencv():
    images = load_built_in_images()[0][::40]
    generator = np.random.default_rng(0)
    for index, image in enumerate(images):
        landmarks = generator.normal(TEMPLATE, 5)
        assert np.abs(misalign_face(image, landmarks).astype(int) - align_face(image, landmarks)).mean() < 1
        expected = make_downsampling_loader(images.__getitem__, 16)(index)
        assert np.abs(downsample_face(image, 16).astype(int) - expected).max() <= 2


def test_missing_opencv_is_not_reported_as_a_damaged_image(tmp_path, monkeypatch):
    write_image(tmp_path / "ada" / "1.png", np.zeros((112, 112, 3), np.uint8))
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(MissingOpenCVError):
        read_training_set(tmp_path)


def test_command_prints_the_pip_command_for_opencv(tmp_path, monkeypatch):
    write_image(tmp_path / "1.png", np.zeros((112, 112, 3), np.uint8))
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setattr(sys, "argv", ["darface", "preview", str(tmp_path), "--out", str(tmp_path / "preview.png")])
    with pytest.raises(SystemExit, match=re.escape(f"Run: pip install opencv-python-headless {PINS}")):
        main()


@pytest.mark.parametrize(
    ("module_name", "import_module", "error_class"),
    [("cv2", import_opencv, MissingOpenCVError), ("onnxruntime", import_onnxruntime, DArFaceError)],
)
def test_broken_build_is_not_reported_as_absent(tmp_path, monkeypatch, module_name, import_module, error_class):
    (tmp_path / f"{module_name}.py").write_text("raise ImportError('libexample.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, module_name, raising=False)
    with pytest.raises(error_class, match=r"libexample\.so\.1.* Repair the installed build"):
        import_module()
