"""Calling a user's network: without changing its state, on RGB in [-1, 1], and with any structure of outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method.normalization import Normalization, find_embedding_index

PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrap_module(network: nn.Module) -> nn.Module:
    """Return the module inside DDP. One extra call of a static-graph DDP silently stops gradient averaging."""
    uncompiled = getattr(network, "_orig_mod", network)  # torch.compile may wrap DDP.
    return uncompiled.module if isinstance(uncompiled, PARALLEL_WRAPPERS) else network


@contextmanager
def freeze_network(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the module inside DDP, in eval mode and with `requires_grad` off. Each mode and flag is then restored."""
    network = unwrap_module(network)
    training_modules = [module for module in network.modules() if module.training]
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    try:
        for module in training_modules:
            module.training = False
        for parameter in trainable_parameters:
            parameter.requires_grad_(False)
        yield network
    finally:
        for module in training_modules:
            module.training = True
        for parameter in trainable_parameters:
            parameter.requires_grad_(True)


def iter_tensors(structure: Any) -> Iterator[Tensor]:
    """Yield the tensors in order. In a mapping, keys that contain "emb" come first, then those with "feat"."""
    if isinstance(structure, Tensor):
        yield structure
    elif isinstance(structure, Mapping):
        for key in sorted(structure, key=_get_key_priority):
            yield from iter_tensors(structure[key])
    elif isinstance(structure, (tuple, list)):
        for item in structure:
            yield from iter_tensors(item)


def map_tensors(function: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Return a copy of `structure` with `function` applied to each tensor."""
    if isinstance(structure, Tensor):
        return function(structure)
    if isinstance(structure, Mapping):
        result: Any = copy.copy(structure)
        result.update({key: map_tensors(function, value) for key, value in structure.items()})
        return result
    if isinstance(structure, (tuple, list)):
        make_sequence = getattr(structure, "_make", type(structure))  # `_make` builds a named tuple.
        return make_sequence(map_tensors(function, item) for item in structure)
    return structure


def replace_tensor(structure: Any, old: Tensor, new: Tensor) -> Any:
    """Return a copy of `structure` with `new` in place of `old`."""
    return map_tensors(lambda tensor: new if tensor is old else tensor, structure)


def find_embedding_candidates(output: Any, widths: Collection[int] = ()) -> list[Tensor]:
    """Return the floating-point tensors (N, D) in `output` with D in `widths`, or by default with D > 1."""
    tensors = list(iter_tensors(output))
    matrices = [tensor for tensor in tensors if tensor.ndim == 2 and tensor.is_floating_point()]
    candidates = [matrix for matrix in matrices if (matrix.shape[1] in widths if widths else matrix.shape[1] > 1)]
    if not candidates:
        expected = f"embeddings of shape (N, {' or '.join(map(str, widths)) or 'D'})"
        received = [tuple(tensor.shape) for tensor in tensors] or type(output).__name__
        raise make_input_error("The backbone's output", expected, received, "Match the head's size to the backbone.")
    return candidates


def find_embeddings(output: Any, widths: Collection[int] = ()) -> Tensor:
    """Return the first result of `find_embedding_candidates`."""
    return find_embedding_candidates(output, widths)[0]


def _get_key_priority(key: object) -> tuple[bool, bool]:
    name = str(key).lower()
    return "emb" not in name, "feat" not in name


def select_embeddings(output: Any) -> Tensor:
    """Return the embeddings in a module's output, which may be a tensor, a sequence or a mapping."""
    matrices = find_embedding_candidates(output)
    index = find_embedding_index([matrix.detach().float() for matrix in matrices])
    if index is None:
        received = [tuple(matrix.shape) for matrix in matrices]
        remedy = "Make the network's forward return only the embeddings."
        raise make_input_error("The network", "one output with the shape of embeddings", received, remedy)
    return matrices[index]


class NormalizedNetwork(nn.Module):
    """Wraps `network` so that it maps RGB in [-1, 1] to embeddings.

    `select_embeddings` maps the network's output to the embeddings. `layout` is the memory format of its input, and
    None keeps that of the images.
    """

    def __init__(
        self,
        network: nn.Module,
        normalization: Normalization,
        select_embeddings: Callable[[Any], Tensor] = select_embeddings,
        layout: torch.memory_format | None = torch.contiguous_format,
    ) -> None:
        super().__init__()
        self.network = network
        self.normalization = normalization
        self.select_embeddings = select_embeddings
        self.layout = layout

    def prepare_input(self, images: Tensor) -> Tensor:
        """Convert RGB in [-1, 1] to the network's normalization and memory format."""
        inputs = self.normalization.apply(images)
        return inputs if self.layout is None else inputs.contiguous(memory_format=self.layout)

    def forward(self, images: Tensor) -> Tensor:
        return self.select_embeddings(self.network(self.prepare_input(images)))
