"""Reading and writing model files: PyTorch weights, safetensors and ONNX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from darface_plugin.models.loading import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    # The import is deferred, because `darface align` imports this package and must not import torch.
    if name != "load_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from darface_plugin.models.loading import load_model

    return load_model
