"""Static analysis of the host's Python files: their packages, config keys and options, and which are as published."""

from __future__ import annotations

import ast
import importlib.util
import io
import re
import sys
import tokenize
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from darface_plugin._utils.fingerprints import is_published_file
from darface_plugin.data.source import read_file
from darface_plugin.errors import make_input_error

MAX_SCRIPT_BYTES = 2**20
BYTE_ORDER_MARK = "\ufeff"

_CONFIG_VARIABLE = re.compile(r"cfg|conf|args|opts?$|options|settings|params", re.IGNORECASE)
_CONFIG_OPTION = re.compile(r"--(config|cfg)([-_](file|path))?|-c")
_DISTRIBUTION_NAMES = {
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "yaml": "pyyaml",
}

# "checkpoint_gpu_{rank}.pt" as an f-string, or with a {}, %d or %s placeholder and the rank later on the line.
_RANK_CHECKPOINT_PATTERN = re.compile(r"checkpoint_gpu_(\{[^}]*rank[^}]*\}\.pt|(\{\}|%[ds])\.pt.*rank)")
_STOCK_HEAD_IMPORTS = {("partial_fc_v2", "PartialFC_V2"), ("losses", "CombinedMarginLoss")}


def read_script(path: Path) -> tuple[str, str]:
    """Return the text of a Python file and its encoding. The text keeps its line endings and byte order mark."""
    content = read_file(path, MAX_SCRIPT_BYTES)
    try:
        declared_encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        encoding = declared_encoding.removesuffix("-sig")  # "utf-8-sig" would strip the byte order mark.
        return content.decode(encoding), encoding
    except (SyntaxError, UnicodeError) as error:
        raise make_input_error(str(path), "Python source", repr(str(error)), "Save it as UTF-8.") from None


def parse_source(source: str, name: object = "Training script") -> ast.Module:
    """Return the syntax tree of `source`, or raise a DArFaceError whose subject is `name`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python repeats any SyntaxWarning when it executes the file.
            return ast.parse(source.removeprefix(BYTE_ORDER_MARK))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise make_input_error(str(name), "valid Python", repr(str(error)), "Correct the syntax error.") from None


def get_called_name(node: ast.AST) -> str:
    """Return the dotted name that `node` calls, such as "torch.save", or "" if `node` is not a call."""
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def find_calls(tree: ast.AST, method_name: str | None = None) -> list[ast.Call]:
    """Return the calls under `tree`: all of them, or those of the form `owner.METHOD_NAME(...)`."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if method_name in (None, getattr(call.func, "attr", ""))]


def find_assigned_values(tree: ast.AST, target_source: str) -> list[ast.expr]:
    """Return the value of each assignment to the expression whose text is `target_source`."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    return [assignment.value for assignment in assignments if target_source in map(ast.unparse, assignment.targets)]


class HostCode(NamedTuple):
    """The result of `scan_host_code`."""

    packages: frozenset[str]
    """The external packages that are imported unconditionally."""
    modules: frozenset[str]
    """The host's modules that are imported unconditionally."""
    read_keys: frozenset[str]
    written_keys: frozenset[str]


def scan_host_code(script: Path, host: Path) -> HostCode:
    """Parse `script` and, transitively, every module of the host that it may import."""
    packages: set[str] = set()
    modules: set[str] = set()
    read_keys: set[str] = set()
    written_keys: set[str] = set()
    visited = set()
    pending = [(script, True)]
    while pending:
        path, is_always_imported = pending.pop()
        if (path, is_always_imported) in visited:
            continue
        visited.add((path, is_always_imported))
        tree = parse_source(read_script(path)[0], path)
        for node in ast.walk(tree):
            if key := _get_config_key(node):
                is_write = isinstance(getattr(node, "ctx", None), ast.Store)
                (written_keys if is_write else read_keys).add(key)
            for module_name in _iter_imported_names(node):
                level = getattr(node, "level", 0)
                search_path = [path.parents[level - 1]] if level else [script.parent, host]
                module_files = _find_module_files(module_name, search_path)
                is_unconditional = is_always_imported and node in tree.body
                pending += [(module_file, is_unconditional) for module_file in module_files]
                if is_unconditional and module_files:
                    modules.add(module_name)
                elif is_unconditional and not level and not is_local_package(module_name, search_path):
                    is_tensorboard = module_name.startswith("torch.utils.tensorboard")
                    packages.add("tensorboard" if is_tensorboard else module_name.partition(".")[0])
    return HostCode(frozenset(packages), frozenset(modules), frozenset(read_keys), frozenset(written_keys))


def find_script_options(source: str) -> dict[tuple[str, ...], bool]:
    """Map the names of each argparse argument in `source` to whether it has `required=True`."""
    options = {}
    for call in find_calls(parse_source(source), "add_argument"):
        names = tuple(str(name.value) for name in call.args if isinstance(name, ast.Constant))
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        options[names] = bool(getattr(keywords.get("required"), "value", False))
    return options


def find_config_option(source: str) -> str | None:
    """Return the option that takes the config, or None if the config is positional, as in the host."""
    names = [name for option_names in find_script_options(source) for name in option_names]
    if not all(name.startswith("-") for name in names):
        return None
    return max(filter(_CONFIG_OPTION.fullmatch, names), key=len, default=None)


def find_missing_packages(package_names: Iterable[str]) -> list[str]:
    """Return the pip names of the packages that are not installed."""
    missing_names = [name for name in package_names if name not in sys.modules and not importlib.util.find_spec(name)]
    return sorted(_DISTRIBUTION_NAMES.get(name, name) for name in missing_names)


def _iter_imported_names(node: ast.AST) -> Iterator[str]:
    """Yield the name of each module that `node` may import. In `from a import b`, both `a` and `a.b` may be."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.name
    elif isinstance(node, ast.ImportFrom):
        if node.module:
            yield node.module
        for alias in node.names:
            yield f"{node.module}.{alias.name}" if node.module else alias.name


def _find_module_files(module_name: str, search_path: Sequence[Path]) -> list[Path]:
    candidates = []
    for directory in search_path:
        module_path = directory.joinpath(*module_name.split("."))
        candidates += [module_path.with_suffix(".py"), module_path / "__init__.py"]
    return [path for path in candidates if path.is_file()]


def is_local_package(module_name: str, search_path: Sequence[Path]) -> bool:
    """Return whether the top-level package of `module_name` is in one of the directories of `search_path`."""
    top_level = module_name.partition(".")[0]
    return any((path / top_level).is_dir() or (path / f"{top_level}.py").exists() for path in search_path)


def _get_config_key(node: ast.AST) -> str | None:
    """Return KEY if `node` is `cfg.KEY`, `cfg["KEY"]`, `cfg.get("KEY")` or `getattr(cfg, "KEY")`."""
    key: object
    if isinstance(node, ast.Attribute):
        owner = node.value
        key = node.attr
    elif isinstance(node, ast.Subscript):
        owner = node.value
        key = node.slice
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "get" and node.args:
        owner = node.func.value
        key = node.args[0]
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr") and node.args[1:]:
        owner, key = node.args[:2]
    else:
        return None
    if isinstance(key, ast.Constant):
        key = key.value
    owner_name = getattr(owner, "id", getattr(owner, "attr", ""))
    return key if isinstance(key, str) and _CONFIG_VARIABLE.search(owner_name) else None


class PublishedParts(NamedTuple):
    """For each component of a host, whether it is unchanged from a published version."""

    loader: bool
    validation: bool
    backbones: bool
    head: bool
    checkpoints: bool
    """Whether the script saves one `checkpoint_gpu_{rank}.pt` for each rank."""


def find_published_parts(host: Path, script_source: str) -> PublishedParts:
    """Compare the files in the directory `host`, and the training script's source, with the published versions."""

    def are_published(*file_names: str) -> bool:
        return all(is_published_file(host / file_name, file_name) for file_name in file_names)

    backbone_files = [f"backbones/{path.name}" for path in host.glob("backbones/*.py")]
    return PublishedParts(
        loader=are_published("dataset.py", "utils/utils_distributed_sampler.py"),
        validation=are_published("eval/verification.py", "utils/utils_callbacks.py"),
        backbones=are_published("backbones/__init__.py", *backbone_files),
        head=are_published("partial_fc_v2.py", "losses.py") and _builds_stock_head(parse_source(script_source)),
        checkpoints=bool(_RANK_CHECKPOINT_PATTERN.search(script_source)),
    )


def _builds_stock_head(script: ast.Module) -> bool:
    """Return whether `script` builds the host's PartialFC_V2, and always with the host's CombinedMarginLoss."""
    imported_names: set[tuple[str | None, str]] = set()
    for node in ast.walk(script):
        if isinstance(node, ast.ImportFrom):
            imported_names.update((node.module, alias.name) for alias in node.names if not alias.asname)
    head_calls = [call for call in find_calls(script) if get_called_name(call) == "PartialFC_V2"]
    if not (imported_names >= _STOCK_HEAD_IMPORTS and head_calls and all(call.args for call in head_calls)):
        return False
    margins = []
    for call in head_calls:
        margins += find_assigned_values(script, ast.unparse(call.args[0])) or [call.args[0]]
    return all(get_called_name(margin) == "CombinedMarginLoss" for margin in margins)
