"""The package's layout, and the names and links in the manual."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import darface_plugin

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "darface_plugin"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = [
    ("errors", "__version__"),
    ("_utils",),
    ("method",),
    ("heads", "data", "speed"),
    ("models", "alignment"),
    ("plugin", "evaluation"),
    ("training", "host"),
    ("cli", "__init__", "__main__"),
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}

# Every name that the manual of release 0.2.0 showed.
RELEASED_NAMES = {
    "": "AdversarialDeformer AnchorLoss BatchSplitter CameraDamage ContrastiveConsistencyLoss DArFace DArFaceConfig "
    "DArFaceError MarginHead QualityAugment",
    ".data": "FaceLoader load_pairs open_source",
    ".data.pairs": "load_pairs",
    ".evaluation.embedding": "module_embedder",
    ".evaluation.folder": "FaceSet evaluate_folder",
    ".evaluation.gallery": "GallerySet evaluate_gallery",
    ".evaluation.ijb": "IJB evaluate_ijb",
    ".evaluation.pairs": "evaluate_pairs",
    ".evaluation.plots": "write_plots",
    ".evaluation.report": "Report table write_json",
    ".evaluation.tinyface": "TinyFace evaluate_tinyface",
    ".host.patcher": "add_lines is_patched remove_lines",
    ".models": "load_model",
    ".models.small": "SmallNet",
    ".training.demo.data": "built_in_loader",
    ".training.finetune": "finetune",
}


def iter_imported_subpackages(path):
    """Yield the subpackage of each import of this package in `path`, including those inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and "shims" not in path.parts:
            assert node.level == 0, f"{path} has a relative import"
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("darface_plugin."))


def test_no_module_imports_a_higher_layer():
    violations = []
    for path in PACKAGE.rglob("*.py"):
        own_layer = LAYER_INDICES[path.relative_to(PACKAGE).with_suffix("").parts[0]]
        violations += [(path, name) for name in iter_imported_subpackages(path) if LAYER_INDICES[name] > own_layer]
    assert violations == []


def test_package_root_holds_only_the_entry_points_and_errors():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "errors.py"}


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_import_no_torch(option):
    command = [sys.executable, "-X", "importtime", "-m", "darface_plugin", option]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|numpy|cv2)$", result.stderr, re.MULTILINE)
    assert {"--help": "train", "--version": darface_plugin.__version__}[option] in result.stdout


@pytest.mark.parametrize("module_suffix", RELEASED_NAMES)
def test_released_names_can_be_imported(module_suffix):
    module = importlib.import_module(f"darface_plugin{module_suffix}")
    assert [name for name in RELEASED_NAMES[module_suffix].split() if not hasattr(module, name)] == []


def iter_public_functions():
    """Yield each released function, and each public method of a released class, with its documentation."""
    for module_suffix, names in RELEASED_NAMES.items():
        module = importlib.import_module(f"darface_plugin{module_suffix}")
        for value in (getattr(module, name) for name in names.split()):
            if not inspect.isclass(value):
                yield value, value.__doc__
                continue
            for name, member in vars(value).items():
                member = getattr(member, "__func__", member)
                is_written_here = inspect.isfunction(member) and "darface_plugin" in member.__code__.co_filename
                if is_written_here and name == "__init__":
                    yield member, value.__doc__
                elif is_written_here and not name.startswith("_"):
                    yield member, member.__doc__


def test_public_functions_have_explicit_arguments_and_document_their_errors():
    problems = []
    for function, documentation in iter_public_functions():
        if inspect.getfullargspec(function).varkw and function.__qualname__ != "DArFaceConfig.__init__":
            problems.append(f"{function.__qualname__} takes **kwargs")
        if re.search(r"^ +raise ", inspect.getsource(function), re.MULTILINE) and "Raises:" not in documentation:
            problems.append(f"{function.__qualname__} has no Raises section")
    assert problems == []


def test_each_import_in_the_manual_works():
    text = "".join(page.read_text() for page in PAGES)
    imports = re.findall(r"from (darface_plugin[\w.]*) import ([\w, ]+)", text)
    assert len(imports) > 5
    for module, names in imports:
        assert all(hasattr(importlib.import_module(module), name.strip()) for name in names.split(","))


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_in_the_manual_resolves():
    broken_links = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
