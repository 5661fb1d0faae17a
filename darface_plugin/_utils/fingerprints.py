"""Recognizes the host's published files by a digest of their syntax trees."""

from __future__ import annotations

import ast
import hashlib
import warnings
from pathlib import Path

MAX_SOURCE_BYTES = 2**20

# insightface at commits 7fadd420 and, where a second is given, e0fdff81.
FINGERPRINTS: dict[str, set[str]] = {
    "dataset.py": {"113956b00d3db0c6", "3463803001b8d9e6"},
    "utils/utils_distributed_sampler.py": {"cc828cb5b1af9ddd"},
    "eval/verification.py": {"297fd7cc27154a61"},
    "utils/utils_callbacks.py": {"c5519fe77a603e6c"},
    "partial_fc_v2.py": {"a85fd3d21d0ee9ab"},
    "losses.py": {"d653ba5742c5f6bd", "379bbe921607a91d"},
    "backbones/__init__.py": {"71b41e25f07d6257", "7e651874bd2aaa47"},
    "backbones/iresnet.py": {"d3067f7e89d53aa2"},
    "backbones/iresnet2060.py": {"82250c65ff714a8e"},
    "backbones/mobilefacenet.py": {"addadec168503c84"},
    "backbones/vit.py": {"d145d35774bea903"},
}


def is_published_file(path: Path, file_name: str) -> bool:
    """Return whether `path` equals a published version of `file_name`, which is relative to the host's directory."""
    return compute_fingerprint(path) in FINGERPRINTS.get(file_name, ())


def compute_fingerprint(path: Path) -> str | None:
    """Return a digest of a file's syntax tree, or None if the file cannot be read or parsed.

    Comments, formatting and line endings do not affect the digest.
    """
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python repeats any SyntaxWarning when it executes the file.
            tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    serialized_tree = ascii(_normalize_node(tree)).encode()
    return hashlib.sha256(serialized_tree).hexdigest()[:16]


def _normalize_node(node: object) -> object:
    """Convert a syntax tree to nested lists and tuples.

    Empty fields are omitted. Unlike `ast.dump`, the result thus does not change when a Python version adds a field.
    """
    if isinstance(node, list):
        return [_normalize_node(item) for item in node]
    if isinstance(node, ast.AST):
        fields = [(name, _normalize_node(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, sorted(fields)
    return node
