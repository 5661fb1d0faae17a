"""DArFace for insightface's arcface_torch: train face recognition for low-quality images."""

import importlib
from typing import TYPE_CHECKING, Any

from darface_plugin.errors import DArFaceError

if TYPE_CHECKING:
    from darface_plugin.heads.margin_head import MarginHead as MarginHead
    from darface_plugin.method.camera import CameraDamage as CameraDamage
    from darface_plugin.method.config import DArFaceConfig as DArFaceConfig
    from darface_plugin.method.deformations import Deformation as Deformation
    from darface_plugin.method.deformations import GlobalWarp as GlobalWarp
    from darface_plugin.method.deformations import LocalWarp as LocalWarp
    from darface_plugin.method.deformations import PaperLocalWarp as PaperLocalWarp
    from darface_plugin.method.deformations import ResolutionLoss as ResolutionLoss
    from darface_plugin.method.deformations import SearchRange as SearchRange
    from darface_plugin.method.deformations import Warp as Warp
    from darface_plugin.method.deformer import AdversarialDeformer as AdversarialDeformer
    from darface_plugin.method.losses import AnchorLoss as AnchorLoss
    from darface_plugin.method.losses import ContrastiveConsistencyLoss as ContrastiveConsistencyLoss
    from darface_plugin.method.quality import QualityAugment as QualityAugment
    from darface_plugin.method.splitter import BatchSplitter as BatchSplitter
    from darface_plugin.plugin.darface import DArFace as DArFace

__version__ = "0.4.0"

# Imported on first use, so that `darface --help` does not import torch.
_MODULES = {
    "AdversarialDeformer": "method.deformer",
    "AnchorLoss": "method.losses",
    "BatchSplitter": "method.splitter",
    "CameraDamage": "method.camera",
    "ContrastiveConsistencyLoss": "method.losses",
    "DArFace": "plugin.darface",
    "DArFaceConfig": "method.config",
    "Deformation": "method.deformations",
    "GlobalWarp": "method.deformations",
    "LocalWarp": "method.deformations",
    "MarginHead": "heads.margin_head",
    "PaperLocalWarp": "method.deformations",
    "QualityAugment": "method.quality",
    "ResolutionLoss": "method.deformations",
    "SearchRange": "method.deformations",
    "Warp": "method.deformations",
}
__all__ = ["DArFaceError"]
__all__ += list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
