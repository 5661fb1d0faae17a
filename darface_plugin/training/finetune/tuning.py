"""Training a network to give, for damaged views, its original embeddings of the clean images.

docs/method.md describes the loss. Images are RGB in [-1, 1], and all randomness is from torch's global generator.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils.devices import is_experimental_gpu_enabled
from darface_plugin._utils.validators import NumberValidator
from darface_plugin.data.images import to_model_input
from darface_plugin.errors import make_unknown_name_error
from darface_plugin.method import warps
from darface_plugin.method.camera import CameraDamage
from darface_plugin.method.config import DArFaceConfig
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.losses import AnchorLoss
from darface_plugin.method.quality import apply_photometric_jitter
from darface_plugin.method.tensors import disable_autocast
from darface_plugin.speed.graphs import GraphedForward
from darface_plugin.training import loop
from darface_plugin.training.finetune.footage import Footage

_VALIDATORS = {
    "steps": NumberValidator(1, 10**7, integer=True),
    "batch_size": NumberValidator(8, 4096, integer=True),
    "lr": NumberValidator(0, 1),
    "blend": NumberValidator(0, 1).allow_none(),
    "rehearsal_weight": NumberValidator(0, 100),
    "footage_weight": NumberValidator(0, 100),
    "seed": NumberValidator(0, 2**63 - 1, integer=True),
}
_DEFAULT_DAMAGE = CameraDamage()
_DEFAULT_BLEND_BY_IMAGE_COUNT = {250: 0.3, 3000: 0.45}
_EXTRA_BLEND_BY_TRACK_COUNT = {50: 0.0, 400: 0.4}

CLEAN_FRACTION = 0.25
PAIR_FRACTION = 0.28
"""The fraction of a batch of which two damaged views are made."""
REHEARSAL_FRACTION = 0.2
LOCAL_WARP_FRACTION = 0.4
"""The fraction of the warped images that get a local warp. The others get a global one."""
WARP_CONFIG = DArFaceConfig(search=False, resolution=None)
FOOTAGE_JITTER_SPREAD = 0.25

REHEARSAL_JITTER_SPREAD = 0.4
REHEARSAL_DAMAGE = CameraDamage(side=(40, 64), noise=4, quality=(50, 90))
# The limits of the simulated head turn, horizontal and vertical. Lengths are in pixels.
MAX_SCALE_CHANGE = (0.3, 0.15)
MAX_SHEAR = (0.15, 0.15)
MAX_SHIFT = (8.0, 0.0)
MAX_NOSE_SHIFT = (26.0, 14.0)
NOSE_POSITION = (0.0, -8.0)
NOSE_REGION_RADIUS = (40.0, 60.0)

PAIR_WEIGHT = 0.1
LOGIT_SCALE = 16.0
MEAN_COSINE_WEIGHT = 3.0
FOOTAGE_PAIR_FRACTION = 0.375
"""The number of footage pairs in a step, as a fraction of `batch_size`."""

MIN_WEIGHT_STD = 0.01


@dataclass(frozen=True)
class FinetuneConfig:
    """The validated settings, which the docstring of `finetune` describes. The last five are those of CameraDamage."""

    steps: int = 400
    batch_size: int = 32
    lr: float = 0.002
    blend: float | None = None
    seed: int = 0
    rehearsal_weight: float = 1.0
    footage_weight: float = 0.5
    side: tuple[float, float] | None = None
    blur: float = _DEFAULT_DAMAGE.blur
    colour: float = _DEFAULT_DAMAGE.colour
    noise: float = _DEFAULT_DAMAGE.noise
    quality: tuple[float, float] = _DEFAULT_DAMAGE.quality

    def __post_init__(self) -> None:
        for name, validator in _VALIDATORS.items():
            validator.check(name, getattr(self, name), "Correct it, or leave it out.")
        self.make_camera_damage()  # CameraDamage validates its own arguments.

    @classmethod
    def from_mapping(cls, settings: Mapping[str, Any]) -> FinetuneConfig:
        """Build a config from `--set` values, and reject an unknown key with a suggestion."""
        valid_names = [field.name for field in fields(cls)]
        for name in settings:
            if name not in valid_names:
                raise make_unknown_name_error("setting", name, valid_names)
        return cls(**settings)

    def make_camera_damage(self, footage_side: tuple[float, float] | None = None) -> CameraDamage:
        """Build the simulation of a poor camera. Without `side`, its range is `footage_side` or else the default."""
        side = (footage_side or _DEFAULT_DAMAGE.side) if self.side is None else self.side
        return CameraDamage(side=side, blur=self.blur, colour=self.colour, noise=self.noise, quality=self.quality)

    def resolve_blend(self, image_count: int, track_count: int) -> float:
        """Return `blend`, or its default for `image_count` training images and `track_count` training tracks.

        The default keeps the accuracy on hard poses. A model forgets those more with few images, and less with footage.
        """
        if self.blend is not None:
            return self.blend
        blend = _interpolate_log(image_count, _DEFAULT_BLEND_BY_IMAGE_COUNT)
        return blend + _interpolate_log(max(track_count, 1), _EXTRA_BLEND_BY_TRACK_COUNT)


def _interpolate_log(count: int, values_by_count: Mapping[int, float]) -> float:
    return float(np.interp(np.log(count), np.log(list(values_by_count)), list(values_by_count.values())))


def make_photo_views(photos: Tensor, camera_damage: CameraDamage) -> tuple[Tensor, Tensor, Tensor]:
    """Build the views of at least 8 `photos`. The sharp and the damaged views together are as many as the photos.

    Returns:
        The sharp views: the first photos, clean or warped. The damaged views: the next photos with a warp and camera
        damage, followed by a second such view of each. The rehearsal views: the last photos, made unlike the training
        set, for which the model must keep its output.
    """
    pair_count = round(PAIR_FRACTION * len(photos))
    sharp_count = len(photos) - 2 * pair_count
    clean_count = round(CLEAN_FRACTION * len(photos))
    sharp = torch.cat([photos[:clean_count], _warp_images(photos[clean_count:sharp_count])])
    pair_sources = photos[sharp_count : sharp_count + pair_count].repeat(2, 1, 1, 1)
    rehearsal = _make_rehearsal_images(photos[-round(REHEARSAL_FRACTION * len(photos)) :])
    return sharp, camera_damage(_warp_images(pair_sources)), rehearsal


def sample_track_pairs(track_sizes: Tensor, pair_count: int) -> Tensor:
    """Sample two faces from each of `pair_count` different tracks, or from all tracks if there are fewer.

    Faces are numbered in order of track. A track with one face is sampled less often, and gives that face twice.

    Returns:
        The indices of the first face of each pair, followed by those of the second.
    """
    tracks = torch.multinomial((track_sizes - 0.75).sqrt(), min(pair_count, len(track_sizes)))
    starts = (track_sizes.cumsum(0) - track_sizes)[tracks]
    sizes = track_sizes[tracks]
    first = (torch.rand(len(tracks)) * sizes).long()
    offsets = 1 + (torch.rand(len(tracks)) * (sizes - 1)).long()
    second = (first + offsets) % sizes
    return torch.cat([starts + first, starts + second])


def augment_footage(images: Tensor) -> Tensor:
    """Mirror, warp and jitter camera frames, so that the two of a pair do not match by framing or exposure alone."""
    is_mirrored = (torch.rand(len(images), 1, 1, 1) < 0.5).to(images.device)
    images = _warp_images(torch.where(is_mirrored, images.flip(3), images))
    return _jitter_images(images, FOOTAGE_JITTER_SPREAD)


def _make_rehearsal_images(photos: Tensor) -> Tensor:
    """Blend, distort and jitter `photos`, and blur every other one, to cover poses and lighting that they lack."""
    blend_weights = (torch.rand(len(photos), 1, 1, 1).square() / 2).to(photos.device)
    images = _simulate_head_turn(photos.lerp(photos.roll(1, 0), blend_weights))
    images = _jitter_images(images, REHEARSAL_JITTER_SPREAD)
    images[::2] = REHEARSAL_DAMAGE(images[::2])
    return images


def _simulate_head_turn(images: Tensor) -> Tensor:
    """Apply a large affine warp, and move the centre of the face against its outline."""

    def make_vector(values: tuple[float, float]) -> Tensor:
        return torch.tensor(values).view(1, 2, 1, 1).to(images.device)

    def sample_vectors(limits: tuple[float, float]) -> Tensor:
        return (2 * torch.rand(len(images), 2, 1, 1) - 1).to(images.device) * make_vector(limits)

    grid = warps.make_pixel_grid(images)
    nose_distances = (grid - make_vector(NOSE_POSITION)) / make_vector(NOSE_REGION_RADIUS)
    nose_weights = (-nose_distances.square().sum(1, keepdim=True)).exp()
    positions = grid * (1 + sample_vectors(MAX_SCALE_CHANGE)) + grid.flip(1) * sample_vectors(MAX_SHEAR)
    positions = positions + sample_vectors(MAX_SHIFT) + nose_weights * sample_vectors(MAX_NOSE_SHIFT)
    return warps.sample_bilinear(images, positions)


def _jitter_images(images: Tensor, spread: float) -> Tensor:
    order, factors = torch.rand(2, len(images), 3).to(images.device)
    return apply_photometric_jitter(images, {"order": order, "factors": factors}, spread)


def _warp_images(images: Tensor) -> Tensor:
    local_count = round(LOCAL_WARP_FRACTION * len(images))
    return AdversarialDeformer(WARP_CONFIG)(None, images, torch.sum, local_count)


@dataclass
class FinetuneLoss:
    """Computes the loss of `network` for a batch of photos, whose embeddings by `original` are among `anchors`."""

    network: Callable[[Tensor], Tensor]
    original: nn.Module
    anchors: Tensor
    config: FinetuneConfig
    footage: Footage | None
    camera_damage: CameraDamage

    def __call__(self, step: int, photos: Tensor, indices: Tensor) -> Tensor:
        """Return the loss for `photos` in [-1, 1], with `indices` into the anchors. It calls `network` once."""
        sharp_views, damaged_views, rehearsal_views = make_photo_views(photos, self.camera_damage)
        groups = [sharp_views, damaged_views, rehearsal_views, self._sample_frames(photos)]
        embeddings = self.network(torch.cat(groups))
        sharp, damaged, rehearsal, frames = embeddings.split([len(group) for group in groups])

        sharp_indices = indices[: len(sharp)]
        damaged_indices = indices[len(sharp) : len(sharp) + len(damaged) // 2].repeat(2)
        anchors = self.anchors[torch.cat([sharp_indices, damaged_indices])]
        loss = AnchorLoss()(torch.cat([sharp, damaged]), anchors, self.anchors)
        loss = loss + PAIR_WEIGHT * compute_pair_loss(damaged)

        with torch.no_grad():
            rehearsal_targets = self.original(rehearsal_views)
        rehearsal_loss = 1 - F.cosine_similarity(rehearsal.float(), rehearsal_targets.float()).mean()
        loss = loss + self.config.rehearsal_weight * rehearsal_loss
        if len(frames):
            loss = loss + self.config.footage_weight * compute_pair_loss(frames)
        return loss

    def _sample_frames(self, photos: Tensor) -> Tensor:
        if self.footage is None:
            return photos[:0]
        indices = sample_track_pairs(self.footage.track_sizes, round(FOOTAGE_PAIR_FRACTION * len(photos)))
        return augment_footage(to_model_input(self.footage.images[indices].to(photos.device)))


def compute_pair_loss(embeddings: Tensor) -> Tensor:
    """Return InfoNCE, plus a penalty on the mean cosine between pairs. Embeddings i and i + N / 2 are a pair.

    InfoNCE is from van den Oord et al., "Representation Learning with Contrastive Predictive Coding" (2018).
    Two pairs may show the same person, so a face that is closer than the positive does not count as a negative. The
    penalty removes the component that all low-quality faces share.
    """
    with disable_autocast(embeddings):
        unit_embeddings = F.normalize(embeddings.float())
        cosines = unit_embeddings @ unit_embeddings.T
        indices = torch.arange(len(cosines), device=cosines.device)
        positive_indices = indices.roll(len(cosines) // 2)
        is_self = indices[:, None] == indices
        is_other_pair = ~is_self & (positive_indices[:, None] != indices)
        is_excluded = is_self | (cosines > cosines.gather(1, positive_indices[:, None]))
        info_nce = F.cross_entropy((LOGIT_SCALE * cosines).masked_fill(is_excluded, -torch.inf), positive_indices)
        mean_cosine = (cosines * is_other_pair).sum() / is_other_pair.sum().clamp(min=1)
        return info_nce + MEAN_COSINE_WEIGHT * mean_cosine.clamp(min=0)


class _GpuNetwork(nn.Module):
    """Runs `network` in CUDA graphs, and in bfloat16 if the GPU supports it. Only this wrapper is in training mode."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else None
        self.forward = GraphedForward(self)  # type: ignore[method-assign]

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast("cuda", self.dtype, enabled=self.dtype is not None, cache_enabled=False):
            return self.network(images)


def train_network(
    network: nn.Module,
    images: Tensor,
    anchors: Tensor,
    config: FinetuneConfig,
    blend: float,
    footage: Footage | None = None,
) -> None:
    """Train `network` in place and in eval mode, then keep the fraction `blend` of each weight's change.

    The uint8 `images` and their `anchors`, the target embeddings, are on the network's device.
    """
    network.eval()
    original = copy.deepcopy(network).requires_grad_(False)
    for layer in network.modules():
        # PReLU slopes and grouped convolutions have few weights, but slow weight gradients.
        if isinstance(layer, nn.PReLU) or (isinstance(layer, nn.Conv2d) and layer.groups > 1):
            layer.requires_grad_(False)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    original_weights = [weight.detach().clone() for weight in weights]
    # Folding BatchNorm into the convolutions gives each tensor its own scale, so each gets its own learning rate.
    parameter_groups = []
    for weight in weights:
        weight_std = max(MIN_WEIGHT_STD, float(weight.detach().std(unbiased=False)))
        parameter_groups.append({"params": [weight], "lr": config.lr * weight_std})
    uses_gpu_tuning = images.is_cuda and is_experimental_gpu_enabled() and torch.__version__ >= "2.1"
    optimizer = torch.optim.Adam(parameter_groups, fused=True if uses_gpu_tuning else None)
    embed = _GpuNetwork(network, images.device) if uses_gpu_tuning else network
    camera_damage = config.make_camera_damage(footage.side if footage else None)
    loss = FinetuneLoss(embed, original, anchors, config, footage, camera_damage)
    loop.minimize_loss(
        loss, optimizer, images, steps=config.steps, batch_size=config.batch_size, mirror=False, title="Training"
    )
    optimizer.zero_grad()
    with torch.no_grad():
        for weight, original_weight in zip(weights, original_weights):
            weight.lerp_(original_weight, 1 - blend)
