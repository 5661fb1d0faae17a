"""The adversarial search of Algorithm 1: projected sign ascent on the parameters of the views."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method import deformations
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformations import DEFORMATION_LAYOUT, Parameters
from darface_plugin.method.frozen import freeze_network
from darface_plugin.method.sampling import count_columns, split_samples
from darface_plugin.method.tensors import disable_autocast, promote_to_float32

SEARCH_LAYOUT = dict.fromkeys(("initial_values", "fallback_signs"), count_columns(DEFORMATION_LAYOUT))


def search_parameters(
    config: DArFaceConfig,
    network: nn.Module | None,
    images: Tensor,
    compute_direction: Callable[[Tensor], Tensor],
    local_count: int,
    samples: Tensor,
    strength: Tensor | float = 1.0,
) -> tuple[Parameters, Tensor]:
    """Find the deformation of each image that increases its loss most.

    Args:
        config: The search's bounds and step sizes.
        network: Maps images to embeddings. With None, every direction is random.
        images: RGB images (N, 3, H, W) in [-1, 1].
        compute_direction: Maps embeddings to the gradient of their loss, up to a positive factor per image.
        local_count: The number of images, at the end of the batch, that get the local warp.
        samples: A table from U[0, 1) with SEARCH_LAYOUT.
        strength: As in `deformations.scale_parameters`.

    Returns:
        The parameters for `deformations.render_views`, and the fraction of the images whose gradient was zero or not
        finite. Those take a random direction.
    """
    check_autograd()
    images = images.detach()
    samples = samples.to(torch.promote_types(images.dtype, torch.float32))
    columns = split_samples(samples, SEARCH_LAYOUT)
    initial_samples = deformations.assign_samples(config, columns["initial_values"], local_count)
    sign_samples = deformations.assign_samples(config, columns["fallback_signs"], local_count)
    parameters = deformations.initialize_parameters(config, initial_samples)
    ranges = deformations.get_search_ranges(config)
    searched_names = [name for name, bounds in ranges.items() if bounds.step]

    random_share = samples.new_zeros(())
    for _ in range(config.search_steps):
        signs = {name: (sign_samples[name] - 0.5).sign() for name in ranges}
        if config.search and network is not None and searched_names:
            scaled = deformations.scale_parameters(parameters, strength)
            gradients, random_share = _compute_gradients(network, images, compute_direction, scaled, searched_names)
            for name, gradient in gradients.items():
                signs[name] = torch.where(gradient.abs() > 0, gradient.sign(), signs[name])
        for name, bounds in ranges.items():
            parameters[name] = parameters[name].add(signs[name], alpha=bounds.step).clamp_(bounds.low, bounds.high)
    return deformations.scale_parameters(parameters, strength), random_share


def check_autograd() -> None:
    """Raise a DArFaceError in inference mode, where the search cannot compute gradients."""
    if torch.is_inference_mode_enabled():
        remedy = "The search needs gradients: call it outside torch.inference_mode(). torch.no_grad() is supported."
        raise make_input_error("DArFace search", "autograd to be available", "a call in inference mode", remedy)


def _compute_gradients(
    network: nn.Module,
    images: Tensor,
    compute_direction: Callable[[Tensor], Tensor],
    parameters: Parameters,
    names: list[str],
) -> tuple[Parameters, Tensor]:
    """Return each image's gradient up to a positive factor, or NaN if it has none, and the fraction with none."""
    leaves = {name: parameters[name].detach().requires_grad_() for name in names}
    with torch.enable_grad(), freeze_network(network) as module:
        views = deformations.render_views(images, {**parameters, **leaves})
        embeddings = module(views)
        # Rescaling keeps the gradient of a well-classified image from underflowing in fp16.
        direction = _rescale_per_image(compute_direction(promote_to_float32(embeddings.detach())))
        (pixel_gradient,) = torch.autograd.grad(embeddings, views, direction.to(embeddings.dtype))
    pixel_gradient = _rescale_per_image(pixel_gradient)
    has_no_gradient = pixel_gradient.sum((1, 2, 3)).isnan()
    with disable_autocast(views), _allow_grid_sample_backward():
        gradients = torch.autograd.grad(views, list(leaves.values()), pixel_gradient)
    return dict(zip(names, gradients)), has_no_gradient.float().mean()


def _rescale_per_image(tensor: Tensor) -> Tensor:
    """Scale each image's values to a maximum magnitude of 1. All-zero or non-finite values become NaN."""
    return tensor / tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)


@contextmanager
def _allow_grid_sample_backward() -> Iterator[None]:
    """Suspend deterministic mode, which rejects grid_sample's backward pass on CUDA.

    Only the gradient of the image is nondeterministic, and the search uses only that of the grid.
    """
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
