"""The adversarial search as a standalone module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformations import render_views
from darface_plugin.method.frozen import unwrap_module
from darface_plugin.method.normalized_network import NormalizedNetwork
from darface_plugin.method.sampling import sample_uniform
from darface_plugin.method.search import SEARCH_LAYOUT, search_parameters
from darface_plugin.method.tensors import check_images


class AdversarialDeformer(nn.Module):
    """Finds the bounded deformation of each image that increases a loss most, by projected sign ascent.

    The network's weights, gradients, BatchNorm statistics and modes are unchanged by a call.

    Args:
        config: A DArFaceConfig or a mapping of settings, by default those of recipe `darface`.

    Raises:
        DArFaceError: If a setting is unknown or out of range.
    """

    def __init__(self, config: DArFaceConfig | Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.config = DArFaceConfig.from_mapping({} if config is None else config)

    def forward(
        self,
        network: nn.Module,
        images: Tensor,
        loss: Callable[[Tensor], Tensor],
        local: int = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Compute an adversarial view of each image, at full strength.

        Args:
            network: Maps images to embeddings (N, D). It may be wrapped in DDP.
            images: The network's input (N, 3, H, W): RGB in [-1, 1], unless the config sets `pixel_mean`, `pixel_std`
                or `bgr`.
            loss: Maps the embeddings to the loss to increase, as a scalar or one value per image.
            local: The number of images, at the end of the batch, that get the local warp. The others get the global
                warp.
            generator: The source of randomness, by default torch's global generator.

        Returns:
            The views, with the shape and normalization of `images`, detached from the autograd graph.

        Raises:
            DArFaceError: If `images` or `local` is invalid, or in inference mode.
        """
        check_images(images)
        if not 0 <= local <= len(images):
            remedy = "Pass BatchSplitter().sizes(batch_size)[2]."
            raise make_input_error("local", f"0 to {len(images)} images", local, remedy)

        def compute_direction(embeddings: Tensor) -> Tensor:
            embeddings.requires_grad_()
            return torch.autograd.grad(loss(embeddings).sum(), embeddings)[0]

        normalization = self.config.make_normalization()
        rgb_network = NormalizedNetwork(unwrap_module(network), normalization, torch.as_tensor, layout=None)
        rgb_images = normalization.invert(images.detach())
        samples = sample_uniform(len(images), SEARCH_LAYOUT, generator, images.device)
        parameters, _ = search_parameters(self.config, rgb_network, rgb_images, compute_direction, local, samples)
        return normalization.apply(render_views(rgb_images, parameters))

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return f"recipe={self.config.recipe!r}, search={self.config.search}, search_steps={self.config.search_steps}"
