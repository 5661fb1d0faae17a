"""Opening an ONNX model in onnxruntime. This module does not import torch."""

from __future__ import annotations

import os
from typing import Any

from darface_plugin._utils.imports import import_onnxruntime
from darface_plugin.errors import make_input_error

CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_REMEDY = "To use an NVIDIA GPU, install onnxruntime-gpu in place of onnxruntime, with the CUDA version it needs."
_FATAL_LOG_LEVEL = 4
_MAX_ERROR_LENGTH = 300


def open_session(path: str | os.PathLike[str], content: bytes | None = None, gpu: int | None = 0) -> Any:
    """Open an inference session on the GPU with index `gpu` if onnxruntime supports CUDA, otherwise on the CPU.

    `gpu=None` selects the CPU. Each call then runs on one core, because concurrent single-threaded calls are faster
    than one multi-threaded call. If `content` is given, it is the serialized model and `path` only names it in errors.
    """
    onnxruntime = import_onnxruntime()
    providers: list[object] = ["CPUExecutionProvider"]
    if gpu is not None and CUDA_PROVIDER in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA_PROVIDER, {"device_id": gpu}))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # insightface's files declare a fixed output shape, and onnxruntime would warn for every other batch size.
    options.log_severity_level = _FATAL_LOG_LEVEL
    try:
        return onnxruntime.InferenceSession(content or os.fspath(path), options, providers=providers)
    except Exception as error:  # onnxruntime's errors share no base class.
        remedy = "Check the path and the file."
        raise make_input_error(str(path), "an ONNX model that runs", format_error(error), remedy) from error


def format_error(error: Exception) -> str:
    """Format a library's error message as one line of bounded length."""
    return " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
