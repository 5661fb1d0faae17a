"""Detecting a GPU without importing torch, which takes longer than a small job."""

from __future__ import annotations

import ctypes
import sys


def has_nvidia_driver() -> bool:
    """Return whether the CUDA driver's library loads. Without it, neither torch nor onnxruntime can use CUDA."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
