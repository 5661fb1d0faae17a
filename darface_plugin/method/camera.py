"""Simulation of a low-quality camera: lens blur, low resolution, colour loss, sensor noise and JPEG compression."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from darface_plugin._utils.validators import IntervalValidator, NumberValidator
from darface_plugin.method.normalization import FACE_SIZE
from darface_plugin.method.sampling import sample_uniform, scale_uniform, split_samples
from darface_plugin.method.tensors import check_images, disable_autocast, promote_to_float32

VALIDATORS = {
    "side": IntervalValidator(4, FACE_SIZE),
    "blur": NumberValidator(0, 4),
    "colour": NumberValidator(0, 1.5),
    "noise": NumberValidator(0, 64),
    "quality": IntervalValidator(1, 100),
}
CAMERA_LAYOUT = {
    "side": 1,
    "vertical_offset": 1,
    "horizontal_offset": 1,
    "blur": 2,
    "darkening": 1,
    "desaturation": 1,
    "contrast_loss": 1,
    "colour_cast": 3,
    "noise_offset": 1,
    "noise_level": 1,
    "quality": 1,
}
NOISE_TABLE_SIZE = 1 << 18

MACROBLOCK_SIZE = 16
# ITU-T T.81, tables K.1 and K.2. The other entries of K.2 are 99.
_LUMA_TABLE = (
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
)
_CHROMA_TABLE = ((17, 18, 24, 47), (18, 21, 26, 66), (24, 26, 56, 99), (47, 66, 99, 99))
_RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


class CameraDamage(nn.Module):
    """Simulates a low-resolution camera, and upsamples the result to the input size.

    Noise and JPEG compression are applied at the sensor's resolution. Parameters are sampled for each image.

    Args:
        side: The range of the number of sensor pixels across a 112 px face, sampled log-uniformly.
        blur: The maximum standard deviation of the Gaussian lens blur, in sensor pixels.
        colour: The strength of the colour loss. At 1: up to 40% less light, 60% less contrast and saturation, and a
            cast of 10% in each channel.
        noise: The maximum standard deviation of the sensor noise, in grey levels.
        quality: The range of the JPEG quality, from 1 to 100.

    Raises:
        DArFaceError: If an argument is out of range.
    """

    def __init__(
        self,
        side: tuple[float, float] = (14, 36),
        blur: float = 1.2,
        colour: float = 1.0,
        noise: float = 9.0,
        quality: tuple[float, float] = (15, 75),
    ) -> None:
        super().__init__()
        self.side = side
        self.blur = blur
        self.colour = colour
        self.noise = noise
        self.quality = quality
        for name, validator in VALIDATORS.items():
            validator.check(name, getattr(self, name), "Correct it, or omit it to use the default.")

    def forward(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Damage each image with newly sampled parameters.

        Args:
            images: RGB images (N, 3, H, W) in [-1, 1]. They are not modified.
            generator: The source of randomness, by default torch's global generator.

        Returns:
            The damaged images, with the shape and dtype of `images`.

        Raises:
            DArFaceError: If `images` is not a floating-point batch (N, 3, H, W).
        """
        check_images(images)
        return self.apply_samples(images, sample_uniform(len(images), CAMERA_LAYOUT, generator, images.device))

    def apply_samples(self, images: Tensor, samples: Tensor) -> Tensor:
        """Damage `images` deterministically, with static shapes.

        Args:
            images: As in `forward`.
            samples: A table from U[0, 1) with CAMERA_LAYOUT.

        Returns:
            The damaged images.
        """
        with disable_autocast(images):
            scene = promote_to_float32(images).contiguous()
            table = samples.to(scene.dtype)[..., None, None]
            parameters = split_samples(table, CAMERA_LAYOUT)
            height, width = scene.shape[2:]
            shorter_side = min(height, width)

            log_side = scale_uniform(parameters["side"], math.log(self.side[0]), math.log(self.side[1]))
            pitch = shorter_side / log_side.exp()
            # The blurs along the two axes are correlated, but not equal.
            vertical_blur = self.blur * parameters["blur"][:, :1]
            horizontal_blur = self.blur * parameters["blur"].mean(1, keepdim=True)
            downsample_y, upsample_y = _make_sensor_matrices(
                height, height * self.side[1] / shorter_side, pitch, parameters["vertical_offset"], vertical_blur
            )
            downsample_x, upsample_x = _make_sensor_matrices(
                width, width * self.side[1] / shorter_side, pitch, parameters["horizontal_offset"], horizontal_blur
            )

            pixels = (downsample_y @ scene @ downsample_x.transpose(2, 3) + 1) * 127.5
            mean_level = (scene.mean((1, 2, 3), keepdim=True) + 1) * 127.5
            pixels = _degrade_colour(pixels, mean_level, parameters, self.colour)
            noise = _get_gaussian_noise(pixels, parameters["noise_offset"].flatten(1))
            pixels = pixels + noise * (parameters["noise_level"] * self.noise)
            quality = scale_uniform(parameters["quality"].flatten(), self.quality[0], self.quality[1] + 1)
            pixels = simulate_jpeg(pixels.round().clamp(0, 255), quality.floor().clamp(max=100))
            return (upsample_y @ (pixels / 127.5 - 1) @ upsample_x.transpose(2, 3)).to(images.dtype)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return ", ".join(f"{name}={getattr(self, name)}" for name in VALIDATORS)


def _make_sensor_matrices(
    size: int, max_cell_count: float, pitch: Tensor, offset: Tensor, blur: Tensor
) -> tuple[Tensor, Tensor]:
    """Build the matrices that map a line of `size` pixels to sensor cells, and linearly back.

    `pitch` (pixels per cell), `offset` (macroblocks) and `blur` (cells) have shape (N, 1, 1, 1). The cell count is
    static: `max_cell_count` plus one macroblock. Cells beyond the line repeat its last pixel.

    Returns:
        The downsampling matrices (N, 1, cells, size) and the upsampling matrices (N, 1, size, cells).
    """
    pixel_centres = torch.arange(size, dtype=pitch.dtype, device=pitch.device) + 0.5
    cell_count = MACROBLOCK_SIZE * (math.ceil(max_cell_count / MACROBLOCK_SIZE) + 1)
    cell_indices = torch.arange(cell_count, dtype=pitch.dtype, device=pitch.device)
    cell_centres = (cell_indices[:, None] + 0.5 - offset * MACROBLOCK_SIZE) * pitch

    # A box of width `pitch`, convolved with a Gaussian.
    distance = pixel_centres - cell_centres.clamp(0.5, size - 0.5)
    erf_scale = (blur * pitch).clamp(min=0.3) * math.sqrt(2)
    downsample = ((distance + pitch / 2) / erf_scale).erf() - ((distance - pitch / 2) / erf_scale).erf()
    upsample = (1 - (pixel_centres - cell_centres).abs() / pitch).clamp(min=0).transpose(2, 3)
    return downsample / downsample.sum(3, keepdim=True), upsample / upsample.sum(3, keepdim=True)


def _degrade_colour(pixels: Tensor, mean_level: Tensor, parameters: Mapping[str, Tensor], strength: float) -> Tensor:
    """Reduce saturation, contrast and brightness, and add a colour cast. `pixels` are in grey levels."""
    pixels = pixels.lerp(pixels.mean(1, keepdim=True), 0.6 * strength * parameters["desaturation"])
    pixels = pixels.lerp(0.8 * mean_level, 0.6 * strength * parameters["contrast_loss"])
    brightness = 1 - 0.4 * strength * parameters["darkening"]
    channel_gains = (scale_uniform(parameters["colour_cast"], -0.1, 0.1) * strength).exp()
    return pixels * (brightness * channel_gains)


def _get_gaussian_noise(pixels: Tensor, offset: Tensor) -> Tensor:
    """Read noise like `pixels` from a fixed table, so that one `offset` (N, 1) determines it on every device."""
    indices = (offset * NOISE_TABLE_SIZE).long() + torch.arange(pixels[0].numel(), device=pixels.device)
    return _get_noise_table(pixels.device)[indices % NOISE_TABLE_SIZE].view(pixels.shape)


@functools.cache
def _get_noise_table(device: torch.device) -> Tensor:
    return torch.randn(NOISE_TABLE_SIZE, generator=torch.Generator().manual_seed(0)).to(device)


class _JpegConstants(NamedTuple):
    dct: Tensor  # (64, 64): the two-dimensional DCT of a flattened 8 x 8 block.
    to_ycbcr: Tensor
    to_rgb: Tensor
    luma_table: Tensor
    chroma_table: Tensor


def simulate_jpeg(pixels: Tensor, quality: Tensor) -> Tensor:
    """Compress and decompress as libjpeg does by default, with 4:2:0 chroma subsampling.

    Args:
        pixels: RGB grey levels (N, 3, H, W), with H and W multiples of 16.
        quality: One value (N,) from 1 to 100 for each image.

    Returns:
        The decompressed grey levels.
    """
    constants = _get_jpeg_constants(pixels.device, pixels.dtype)
    table_percent = torch.where(quality < 50, 5000 / quality, 200 - 2 * quality).floor()[:, None, None, None, None]

    def quantize_planes(planes: Tensor, table: Tensor) -> Tensor:
        step = ((table * table_percent + 50) / 100).floor().clamp(1, 255)
        blocks = planes.unfold(2, 8, 8).unfold(3, 8, 8).flatten(4)
        coefficients = (blocks @ constants.dct.T / step).round().mul(step)
        blocks = coefficients @ constants.dct
        return blocks.unflatten(4, (8, 8)).transpose(3, 4).reshape(planes.shape)

    ycbcr = (constants.to_ycbcr @ (pixels - 128).flatten(2)).view(pixels.shape)
    luma = quantize_planes(ycbcr[:, :1], constants.luma_table)
    chroma = quantize_planes(F.avg_pool2d(ycbcr[:, 1:], 2), constants.chroma_table)
    ycbcr = torch.cat([luma, F.interpolate(chroma, scale_factor=2, mode="bilinear")], dim=1)
    rgb = (constants.to_rgb @ ycbcr.flatten(2)).view(pixels.shape)
    return rgb.add(128).round().clamp(0, 255)


@functools.cache
def _get_jpeg_constants(device: torch.device, dtype: torch.dtype) -> _JpegConstants:
    frequencies = torch.arange(8, dtype=torch.float64)
    dct = (math.pi * frequencies[:, None] * (frequencies + 0.5) / 8).cos() / 2
    dct[0] /= math.sqrt(2)
    to_ycbcr = torch.tensor(_RGB_TO_YCBCR, dtype=torch.float64)
    constants = _JpegConstants(
        dct=torch.kron(dct, dct),
        to_ycbcr=to_ycbcr,
        to_rgb=to_ycbcr.inverse(),
        luma_table=torch.tensor(_LUMA_TABLE).flatten(),
        chroma_table=F.pad(torch.tensor(_CHROMA_TABLE), (0, 4, 0, 4), value=99).flatten(),
    )
    return _JpegConstants(*(tensor.to(device, dtype) for tensor in constants))
