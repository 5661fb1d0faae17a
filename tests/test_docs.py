"""Runs the Python examples of the manual. The blocks of one page run in order, in one namespace and one directory.

An example may assume the names of `make_namespace` and the files of `example_files`. Training is cut to `STEP_COUNT`
steps, and a page that names the device "cuda" runs on the simulated one if there is no GPU.
"""

import copy
import re
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from easydict import EasyDict
from torch import nn

import darface_plugin
from darface_plugin.data import write_image
from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.training.demo.data import built_in_loader
from tests.evaluation.sets import write_tracks
from tests.models.graphs import trace_module
from tests.models.recognizer import Recognizer, make_fitted_small_net
from tests.support import MINI_HOST

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROOT = Path(__file__).parents[1]
BLOCK_PATTERN = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
STEP_COUNT_PATTERN = re.compile(r"(\bsteps ?= ?|built_in_loader\(|epoch in range\()[\d_]+")
STEP_COUNT = 2
IDENTITY_COUNT = 40


def read_examples(page):
    """Return the source of each block, padded so that a traceback shows the page's line numbers."""
    text = page.read_text()
    blocks = BLOCK_PATTERN.finditer(text)
    return ["\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in blocks]


def list_pages():
    pages = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if read_examples(page)]
    for page in pages:
        uses_cuda = any('"cuda"' in source for source in read_examples(page))
        yield pytest.param(page, id=page.name, marks=[pytest.mark.cuda] if uses_cuda else [])


@pytest.fixture(scope="module")
def fitted_network():
    return make_fitted_small_net()


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, fitted_network):
    directory = tmp_path_factory.mktemp("examples")
    images, labels = load_built_in_images()
    for index, (image, label) in enumerate(zip(images, labels)):
        (directory / "faces" / str(label)).mkdir(parents=True, exist_ok=True)
        write_image(directory / "faces" / str(label) / f"{index}.png", image)
    shutil.copytree(directory / "faces", directory / "people")
    start_frames = np.arange(IDENTITY_COUNT) // 8 * 100  # Five groups of eight concurrent tracks.
    write_tracks(directory / "tracks", labels, images, start_frames, np.full(len(labels), 12))
    shutil.copy(MINI_HOST / "train_v2.py", directory)
    torch.save(fitted_network.state_dict(), directory / "model.pt")
    for name in ("model", "old", "new"):
        trace_module(Recognizer(), directory / f"{name}.onnx")
    return directory


def make_namespace(network):
    return {
        **{name: getattr(darface_plugin, name) for name in darface_plugin.__all__},
        "__name__": "example",
        "backbone": copy.deepcopy(network).train(),
        "head": nn.Linear(128, IDENTITY_COUNT, bias=False),
        "criterion": nn.CrossEntropyLoss(),
        "loader": built_in_loader(STEP_COUNT, batch_size=10),
        "my_module": Recognizer(),
        "config": EasyDict(),
    }


@pytest.mark.parametrize("page", list(list_pages()))
def test_python_examples_run(page, example_files, fitted_network, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "work"))
    torch.manual_seed(0)
    namespace = make_namespace(fitted_network)
    for source in read_examples(page):
        code = compile(STEP_COUNT_PATTERN.sub(rf"\g<1>{STEP_COUNT}", source), str(page), "exec")
        if "FaceAnalysis(" not in source:  # It needs a pack of published models, which it tries to download.
            exec(code, namespace)


def test_api_reference_lists_every_public_name():
    listed_names = set(re.findall(r"^::: darface_plugin\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    assert listed_names >= set(darface_plugin.__all__)
