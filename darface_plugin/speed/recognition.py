"""Decides which networks and which calls may be optimized. Everything else runs as written."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType

import torch
from torch import Tensor, nn

from darface_plugin._utils.fingerprints import is_published_file

NETWORK_CLASS_NAMES = ("IResNet", "MobileFaceNet", "SmallNet", "OnnxNetwork")
# The layers of those networks. Their results do not depend on the memory format, except for rounding.
TORCH_CLASSES = {nn.Conv1d, nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.PReLU, nn.ReLU}
TORCH_CLASSES |= {nn.Dropout, nn.Flatten, nn.Identity, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList}
HOOK_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def is_recognized(network: nn.Module) -> bool:
    """Return whether `network` is one of the host's published CNNs or of this package's, with none of a user's code.

    A user's code is a subclass, a layer of another class, a replaced method, a parametrization or a hook.
    """
    if type(network).__name__ not in NETWORK_CLASS_NAMES:
        return False
    layers = list(network.modules())
    if not all(map(_is_known_class, set(map(type, layers)))) or has_user_hooks(layers):
        return False
    for layer in layers:
        # The random mask of a feature map depends on its memory format. iresnet's own dropout acts on vectors.
        if type(layer) is nn.Dropout and layer.p and layer is not getattr(network, "dropout", None):
            return False
        if not all(_is_own(value) for value in vars(layer).values() if callable(value)):
            return False
    return True


def has_user_hooks(layers: Iterable[nn.Module]) -> bool:
    """Return whether any of `layers` runs a hook that is not this package's."""
    hook_dicts = [getattr(nn.modules.module, f"_global_{kind}", None) for kind in HOOK_KINDS]
    hook_dicts += [vars(layer).get(f"_{kind}") for layer in layers for kind in HOOK_KINDS]
    return not all(_is_own(hook) for hooks in hook_dicts if hooks for hook in hooks.values())


def is_plain_call(images: object) -> bool:
    """Return whether a call on `images` is ordinary eager autograd, which the custom backward passes support.

    It is not under tracing, compilation, `torch.func`, forward-mode autograd or non-reentrant checkpointing.
    """
    is_compiling = torch.__version__ >= "2.3" and torch.compiler.is_compiling()
    if is_compiling or type(images) is not Tensor or torch.jit.is_tracing():
        return False
    if _is_transform_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    try:  # This raises if saved-tensor hooks are active, as they are during checkpointing and its recomputation.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


def is_plain_backward(gradient: Tensor) -> bool:
    """Return whether a backward pass on `gradient` is neither differentiated (`create_graph`) nor vectorized."""
    # `is_grads_batched=True` passes tensors that have no dense storage.
    return not torch.is_grad_enabled() and not _is_transform_active() and torch._C._has_storage(gradient)


def _is_transform_active() -> bool:
    return torch._C._are_functorch_transforms_active() if torch.__version__ >= "2" else False


def _is_own(function: object) -> bool:
    return str(getattr(function, "__module__", None)).startswith("darface_plugin.")


def _is_known_class(layer_class: type[nn.Module]) -> bool:
    if layer_class in TORCH_CLASSES:
        return getattr(layer_class.forward, "__module__", "").startswith("torch.")
    methods = [value for value in vars(layer_class).values() if isinstance(value, FunctionType)]
    return vars(layer_class).get("forward") in methods and all(map(_is_known_method, methods))


def _is_known_method(method: FunctionType) -> bool:
    uses_checkpointing = method.__globals__.get("using_ckpt")  # A switch in the host's iresnet.py.
    return _is_own(method) or (not uses_checkpointing and _is_published_source(method.__code__.co_filename))


@functools.cache
def _is_published_source(path: str) -> bool:
    """Exclude vit.py and iresnet2060.py, which use checkpointing."""
    name = Path(path).name
    return name not in ("vit.py", "iresnet2060.py") and is_published_file(Path(path), f"backbones/{name}")
