"""Readers for RecordIO sets, image directories and pair files, and the training loader."""

from typing import TYPE_CHECKING, Any

from darface_plugin.data.folders import ImageFolder, list_images
from darface_plugin.data.images import decode_image, read_image, to_model_input, write_image
from darface_plugin.data.pairs import Pairs, load_pairs
from darface_plugin.data.recordio import RecordIO, open_source
from darface_plugin.data.source import MaxLabel, Source

if TYPE_CHECKING:
    from darface_plugin.data.loader import FaceLoader

__all__ = [
    "FaceLoader",
    "ImageFolder",
    "MaxLabel",
    "Pairs",
    "RecordIO",
    "Source",
    "decode_image",
    "list_images",
    "load_pairs",
    "open_source",
    "read_image",
    "to_model_input",
    "write_image",
]


def __getattr__(name: str) -> Any:
    if name != "FaceLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from darface_plugin.data.loader import FaceLoader  # Imported lazily, because it imports torch.

    return FaceLoader
