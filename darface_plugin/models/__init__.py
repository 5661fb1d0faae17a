"""Reading and writing model files: PyTorch weights, safetensors and ONNX. Importing this does not import torch."""

from darface_plugin.models.loading import load_model

__all__ = ["load_model"]
