import contextlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import simulated_cuda

ROOT = Path(__file__).resolve().parents[1]
UPSTREAM = Path(os.environ.get("ARCFACE_TORCH", ROOT / ".upstream" / "arcface_torch")).resolve()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("upstream") and not (UPSTREAM / "train_v2.py").exists():
        pytest.skip("needs arcface_torch: set ARCFACE_TORCH")


@pytest.fixture(autouse=True)
def provide_cuda_device(request, monkeypatch):
    """Run a test marked `cuda` with the experimental paths, on the GPU or else on the simulated device.

    `cuda(simulated=False)` marks a test that needs a real GPU.
    """
    marker = request.node.get_closest_marker("cuda")
    is_simulated = marker is not None and not torch.cuda.is_available()
    if is_simulated and not (simulated_cuda.IS_SUPPORTED and marker.kwargs.get("simulated", True)):
        pytest.skip("needs a GPU")
    if marker:
        monkeypatch.setenv("DARFACE_EXPERIMENTAL_GPU", "1")
    with simulated_cuda.simulate_cuda() if is_simulated else contextlib.nullcontext():
        yield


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
