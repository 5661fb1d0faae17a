"""`AdversarialDeformer`, through which training, previews, fine-tuning and evaluation all make their views."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin.errors import make_input_error
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformations import Deformation, Parameters, SearchRange
from darface_plugin.method.networks import NormalizedNetwork, unwrap_module
from darface_plugin.method.normalization import Normalization
from darface_plugin.method.pipeline import Pipeline
from darface_plugin.method.sampling import sample_uniform
from darface_plugin.method.search import Search, SearchObjective, SearchStep, count_search_columns
from darface_plugin.method.tensors import check_images


class AdversarialDeformer(nn.Module):
    """Finds the bounded deformation of each image that increases a loss most (DArFace, Algorithm 1).

    The network's weights, gradients, BatchNorm statistics and modes are unchanged by a call. Training calls `search`,
    so a subclass may override that.

    Args:
        config: A DArFaceConfig or a mapping of settings, by default those of recipe `darface`. `DArFace.attach` adds
            the run's settings to those that are given here.
        extra_deformations: Deformations of every view, applied after the warps and before the loss of resolution.
        local_deformation: A deformation of the local views, in place of the local warp.

    Raises:
        DArFaceError: If a setting is unknown or out of range, or a deformation has no valid `ranges`.
    """

    def __init__(
        self,
        config: DArFaceConfig | Mapping[str, Any] | None = None,
        extra_deformations: Sequence[Deformation] = (),
        local_deformation: Deformation | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(extra_deformations, (list, tuple, nn.ModuleList)):
            received = type(extra_deformations).__name__
            raise make_input_error("extra_deformations", "a list", received, "Write extra_deformations=[...].")
        self.config = DArFaceConfig.from_mapping({} if config is None else config)
        self.explicit_settings = dict(self.config.explicit_settings)
        self._pipeline = Pipeline(self.config, extra_deformations, local_deformation)
        self.extra_deformations: Any = nn.ModuleList(extra_deformations)
        self.local_deformation = local_deformation

    @property
    def ranges(self) -> dict[str, SearchRange]:
        """The range of each parameter. If two deformations use one name, the key of the later is `Class.name`."""
        return self._pipeline.ranges

    @property
    def sample_column_count(self) -> int:
        """The number of uniform samples that the search of one image uses."""
        return count_search_columns(self.config, self._pipeline)

    def configure(self, config: DArFaceConfig) -> None:
        """Replace the settings, and keep the user's deformations."""
        self.config = config
        self._pipeline = Pipeline(config, self.extra_deformations, self.local_deformation)

    def forward(
        self,
        network: Any,
        images: Tensor,
        loss: Callable[[Tensor], Tensor],
        local: int = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Take the arguments of `search`, and return only the views."""
        return self.search(network, images, loss, local=local, generator=generator)[0]

    def search(
        self,
        network: Any,
        images: Tensor,
        loss: Callable[[Tensor], Tensor],
        local: int = 0,
        generator: torch.Generator | None = None,
        *,
        step: SearchStep | None = None,
    ) -> tuple[Tensor, Parameters]:
        """Compute an adversarial view of each image.

        Args:
            network: A backbone as `DArFace.attach` takes it, a result of `load_model`, or a function that maps images
                to embeddings. With None, the views are random.
            images: The network's input (N, 3, H, W): RGB in [-1, 1], unless the config sets `pixel_mean`, `pixel_std`
                or `bgr`.
            loss: Maps the embeddings (N, D) to the loss to increase, preferably one value per image. With a scalar,
                the candidates' losses are estimated from its gradient.
            local: The number of images, at the end of the batch, that get a local view.
            generator: The source of randomness, by default torch's global generator.
            step: The samples and the strength of a training step, whose `images` are always RGB in [-1, 1]. An
                override must pass it on. Without it, the views have full strength.

        Returns:
            The views, with the shape and normalization of `images`, detached from the autograd graph. And their
            parameters by the keys of `ranges`, each with one row for every view that its deformation acts on.

        Raises:
            DArFaceError: If an argument is invalid, or a gradient step is taken in inference mode.
        """
        _check_batch(images, local)
        normalization = Normalization() if step else self.config.make_normalization()
        if step is None:
            layout = {"search": self.sample_column_count}
            step = SearchStep(sample_uniform(len(images), layout, generator, images.device))
        if network is not None and not isinstance(network, NormalizedNetwork):
            module = _convert_to_module(network, needs_gradient=self.config.search)
            network = NormalizedNetwork(module, normalization, layout=None)
        objective = loss if isinstance(loss, SearchObjective) else SearchObjective(loss)
        rgb_images = normalization.invert(images.detach())
        parameters = Search(self.config, self._pipeline, rgb_images, local, step).find_parameters(network, objective)
        with torch.no_grad():
            return normalization.apply(self._pipeline.render_views(rgb_images, parameters, local)), parameters

    def sample_parameters(self, images: Tensor, local: int = 0, generator: torch.Generator | None = None) -> Parameters:
        """Sample the parameters of random views.

        Args:
            images: The batch (N, 3, H, W), which determines the number of rows and the device.
            local: The number of images, at the end of the batch, that get a local view.
            generator: The source of randomness, by default torch's global generator.

        Returns:
            Parameters as `search` returns them.
        """
        _check_batch(images, local)
        step = SearchStep(sample_uniform(len(images), {"search": self.sample_column_count}, generator, images.device))
        return Search(self.config, self._pipeline, images, local, step).find_parameters(
            None, SearchObjective(torch.sum)
        )

    def render(self, images: Tensor, parameters: Parameters, local: int = 0) -> Tensor:
        """Apply given parameters.

        Args:
            images: As for `search`.
            parameters: As `search` returns them. They need not lie within `ranges`.
            local: The number of images, at the end of the batch, that get a local view.

        Returns:
            The views, which are differentiable in `parameters`.
        """
        _check_batch(images, local)
        normalization = self.config.make_normalization()
        return normalization.apply(self._pipeline.render_views(normalization.invert(images), parameters, local))

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        names = ("recipe", "search", "search_steps", "search_candidates")
        return ", ".join(f"{name}={getattr(self.config, name)!r}" for name in names)


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, images: Tensor) -> Any:
        return self._function(images)


def _convert_to_module(network: Any, needs_gradient: bool) -> nn.Module:
    if isinstance(network, nn.Module):
        return unwrap_module(network)
    if isinstance(network, (list, tuple)):
        return nn.Sequential(*[_convert_to_module(stage, needs_gradient) for stage in network])
    if needs_gradient and hasattr(network, "differentiable_module"):
        module = network.differentiable_module
        return _FunctionModule(lambda images: module(images.to(network.device)).to(images.device))
    if not callable(network):
        remedy = "Load a model file with darface_plugin.models.load_model."
        raise make_input_error("network", "a module or a function", type(network).__name__, remedy)
    return _FunctionModule(network)


def _check_batch(images: Tensor, local_count: int) -> None:
    check_images(images)
    if not 0 <= local_count <= len(images):
        remedy = "Pass BatchSplitter().sizes(batch_size)[2]."
        raise make_input_error("local", f"0 to {len(images)} images", local_count, remedy)
