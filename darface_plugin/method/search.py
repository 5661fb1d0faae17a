"""The search for the hardest view of each image.

Projected sign ascent is Algorithm 1 of DArFace. The hardest of K random candidates is the "worst-of-k" of Engstrom et
al., "Exploring the Landscape of Spatial Robustness" (ICML 2019). Both have static shapes and no host sync.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformations import Parameters
from darface_plugin.method.networks import freeze_network
from darface_plugin.method.pipeline import BUILT_IN_COLUMN_COUNT, Pipeline
from darface_plugin.method.tensors import disable_autocast, promote_to_float32

CANDIDATES_PER_PASS = 4  # With a quarter of a batch as views, one forward pass then has the size of the batch.


class SearchObjective:
    """The `loss` that the search increases. It maps embeddings (N, D) to one value per image, or to a scalar."""

    def __init__(self, loss: Callable[[Tensor], Tensor]) -> None:
        self._loss = loss

    def __call__(self, embeddings: Tensor) -> Tensor:
        return self._loss(embeddings)

    def compute_direction(self, embeddings: Tensor) -> Tensor:
        """Return the gradient (N, D) of the loss, up to a positive factor per image."""
        embeddings = embeddings.detach().requires_grad_()
        with torch.enable_grad():
            loss = self(embeddings).sum()
        if not loss.requires_grad:
            remedy = "Make it differentiable, or return one value per image and set search=False."
            raise make_input_error("loss", "a differentiable function", "a result with no gradient", remedy)
        return torch.autograd.grad(loss, embeddings)[0]

    def compare_candidates(self, embeddings: Tensor) -> Tensor:
        """Return the losses (K, N) of candidates (K, N, D), up to a constant per image.

        A scalar loss has no value per image, so its gradient is integrated between the candidates by the trapezoid
        rule, which is exact for a quadratic loss.
        """
        with torch.no_grad():
            losses = torch.stack([self(candidate) for candidate in embeddings])
        if losses.shape[1:2] == embeddings.shape[1:2]:
            return losses.reshape(*embeddings.shape[:2], -1).sum(2).to(embeddings)
        gradients = torch.stack([self.compute_direction(candidate) for candidate in embeddings])
        return ((gradients + gradients.mean(0)) * (embeddings - embeddings.mean(0))).sum(2) / 2


@dataclass
class SearchStep:
    """The inputs that a training step adds to a search, and the statistics that it gets back.

    Attributes:
        samples: A table from U[0, 1), with a row per view and `count_search_columns` columns.
        strength: The curriculum's strength.
        measures_gain: Whether to spend two forward passes on `gain`, if it is not a by-product of the search.
        random_share: The fraction of the views that are random, because they had no usable loss or gradient.
        gain: The mean loss of the views, minus that of random views.
    """

    samples: Tensor
    strength: Tensor | float = 1.0
    measures_gain: bool = False
    random_share: Tensor | None = field(default=None, init=False)
    gain: Tensor | None = field(default=None, init=False)


def count_search_columns(config: DArFaceConfig, pipeline: Pipeline) -> int:
    """Return the width of `SearchStep.samples`. Each candidate has a draw for its start, and one for each step."""
    return config.search_candidates * (1 + config.search_steps) * pipeline.column_count


class Search:
    """One search over RGB `images` in [-1, 1], of which the last `local_count` get local views."""

    def __init__(
        self, config: DArFaceConfig, pipeline: Pipeline, images: Tensor, local_count: int, step: SearchStep
    ) -> None:
        self._config = config
        self._pipeline = pipeline
        self._images = images
        self._local_count = local_count
        self._step = step
        # The built-in deformations' columns come first, so that adding a deformation does not change their samples.
        samples = step.samples.to(torch.promote_types(images.dtype, torch.float32))
        shape = (len(images), config.search_candidates, 1 + config.search_steps)
        built_in_count = shape[1] * shape[2] * BUILT_IN_COLUMN_COUNT
        built_in_draws = samples[:, :built_in_count].reshape(*shape, BUILT_IN_COLUMN_COUNT)
        extra_draws = samples[:, built_in_count:].reshape(*shape, pipeline.column_count - BUILT_IN_COLUMN_COUNT)
        self._draws = torch.cat([built_in_draws, extra_draws], dim=3).permute(1, 2, 0, 3)

    def find_parameters(self, network: nn.Module | None, objective: SearchObjective) -> Parameters:
        """Return the parameters of the hardest views, at the step's strength. Without `network` they are random."""
        if network is None or not self._config.calls_network:
            return self._scale(self._sample_candidate(0))
        with freeze_network(network) as module:
            if self._config.search_candidates > 1:
                parameters = self._select_candidate(module, objective)
            else:
                parameters = self._pipeline.initialize_parameters(self._draws[0, 0], self._local_count)
            if self._config.search:
                parameters = self._ascend_gradient(module, objective, parameters)
        return self._scale(parameters)

    def _scale(self, parameters: Parameters) -> Parameters:
        return self._pipeline.scale_parameters(parameters, self._step.strength)

    def _sample_candidate(self, index: int) -> Parameters:
        """Return a random view's parameters: initial values, followed by steps in independent random directions."""
        initial_draw, *step_draws = self._draws[index]
        parameters = self._pipeline.initialize_parameters(initial_draw, self._local_count)
        for draw in step_draws:
            parameters = self._pipeline.take_step(parameters, draw, self._local_count, gradients={})
        return parameters

    def _select_candidate(self, network: nn.Module, objective: SearchObjective) -> Parameters:
        candidates = [self._sample_candidate(index) for index in range(self._config.search_candidates)]
        for stage in self._pipeline.stages:
            if not stage.deformation.varies_between_candidates:
                shared_parameters = {key: candidates[0][key] for key in stage.keys.values()}
                candidates = [{**candidate, **shared_parameters} for candidate in candidates]
        losses = self._compute_losses(network, objective, candidates)
        highest_losses, best_indices = losses.nan_to_num(-torch.inf, -torch.inf, -torch.inf).max(0)
        self._step.random_share = highest_losses.isinf().float().mean()
        self._step.gain = (highest_losses - losses.mean(0)).nanmean()

        parameters = {}
        for stage in self._pipeline.stages:
            indices = stage.select_rows(best_indices, self._local_count)
            for key in stage.keys.values():
                values = torch.stack([candidate[key] for candidate in candidates])
                parameters[key] = values.gather(0, indices[None, :, None].expand(1, -1, values.shape[2]))[0]
        return parameters

    @torch.no_grad()
    def _compute_losses(self, network: nn.Module, objective: SearchObjective, candidates: list[Parameters]) -> Tensor:
        """Return the loss (K, N) of each candidate of each image."""
        embeddings = []
        for start in range(0, len(candidates), CANDIDATES_PER_PASS):
            views = [
                self._pipeline.render_views(self._images, self._scale(candidate), self._local_count)
                for candidate in candidates[start : start + CANDIDATES_PER_PASS]
            ]
            embeddings.append(promote_to_float32(network(torch.cat(views))))
        return objective.compare_candidates(torch.cat(embeddings).unflatten(0, (len(candidates), -1)))

    def _ascend_gradient(self, network: nn.Module, objective: SearchObjective, parameters: Parameters) -> Parameters:
        check_autograd()
        for draw in self._draws[-1, 1:]:
            gradients = self._compute_gradients(network, objective, self._scale(parameters))
            parameters = self._pipeline.take_step(parameters, draw, self._local_count, gradients)
        self._step.gain = None
        if self._step.measures_gain:
            losses = self._compute_losses(network, objective, [parameters, self._sample_candidate(0)])
            self._step.gain = (losses[0] - losses[1]).nanmean()
        return parameters

    def _compute_gradients(self, network: nn.Module, objective: SearchObjective, parameters: Parameters) -> Parameters:
        """Return each image's gradient up to a positive factor, or NaN if it has none."""
        keys = [key for key, bounds in self._pipeline.ranges.items() if bounds.step]
        leaves = {key: parameters[key].detach().requires_grad_() for key in keys}
        with torch.enable_grad():
            views = self._pipeline.render_views(self._images, {**parameters, **leaves}, self._local_count)
            if not views.requires_grad:
                return {}
            embeddings = network(views)
        if not embeddings.requires_grad:
            remedy = "Set search=False and search_candidates=4, which needs no gradient."
            raise make_input_error("network", "a differentiable function", "embeddings with no gradient", remedy)
        # Rescaling keeps the gradient of a well-classified image from underflowing in fp16.
        direction = _rescale_per_image(objective.compute_direction(promote_to_float32(embeddings.detach())))
        (pixel_gradient,) = torch.autograd.grad(embeddings, views, direction.to(embeddings.dtype))
        pixel_gradient = _rescale_per_image(pixel_gradient)
        self._step.random_share = pixel_gradient.sum((1, 2, 3)).isnan().float().mean()
        with disable_autocast(views), _allow_grid_sample_backward():
            gradients = torch.autograd.grad(views, list(leaves.values()), pixel_gradient, allow_unused=True)
        return {key: gradient for key, gradient in zip(keys, gradients) if gradient is not None}


def check_autograd() -> None:
    """Raise a DArFaceError in inference mode, where the search cannot compute gradients."""
    if torch.is_inference_mode_enabled():
        remedy = "The search needs gradients: call it outside torch.inference_mode(). torch.no_grad() is supported."
        raise make_input_error("DArFace search", "autograd to be available", "a call in inference mode", remedy)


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
