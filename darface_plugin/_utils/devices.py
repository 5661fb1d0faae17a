"""Whether a GPU and its experimental code paths may be used. Importing torch would take longer than a small job."""

from __future__ import annotations

import ctypes
import os
import sys

ENVIRONMENT_VARIABLE = "DARFACE_EXPERIMENTAL_GPU"


def has_nvidia_driver() -> bool:
    """Return whether the CUDA driver's library loads. Without it, neither torch nor onnxruntime can use CUDA."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def is_experimental_gpu_enabled() -> bool:
    """Return whether the user has set the environment variable to 1."""
    return os.environ.get(ENVIRONMENT_VARIABLE) == "1"
