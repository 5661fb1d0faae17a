"""The quality augmentations, against OpenCV and Pillow."""

import itertools

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from darface_plugin import DArFaceError, QualityAugment
from darface_plugin.method import quality
from darface_plugin.method.resolution import reduce_resolution, resize_round_trip
from darface_plugin.method.sampling import split_samples
from tests.support import make_smooth_images

OPENCV_INTERPOLATIONS = (cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_AREA, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4)
PILLOW_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
NOISE_IMAGE = np.random.default_rng(0).uniform(-1, 1, (112, 112, 3))


def convert_to_batch(image):
    """Convert an array (H, W, 3) to a new tensor (1, 3, H, W)."""
    return torch.tensor(image).permute(2, 0, 1)[None]


def resize_noise_with_opencv(side, down_interpolation=cv2.INTER_AREA, up_interpolation=cv2.INTER_LINEAR):
    """Resize NOISE_IMAGE to `side` and back, and return it as a batch."""
    downsampled = cv2.resize(NOISE_IMAGE, (side, side), interpolation=down_interpolation)
    return convert_to_batch(cv2.resize(downsampled, (112, 112), interpolation=up_interpolation))


@pytest.mark.parametrize("side", [23, 57, 101])
def test_resize_round_trip_matches_opencv(side):
    images = convert_to_batch(NOISE_IMAGE)
    scale = torch.tensor([(side + 0.5) / 112], dtype=torch.float64)
    for down_mode, up_mode in itertools.product(range(len(OPENCV_INTERPOLATIONS)), repeat=2):
        actual = resize_round_trip(images, scale, torch.tensor([down_mode]), torch.tensor([up_mode]))
        expected = resize_noise_with_opencv(side, OPENCV_INTERPOLATIONS[down_mode], OPENCV_INTERPOLATIONS[up_mode])
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("side", [10, 16, 30, 112])
def test_reduce_resolution_matches_area_downsampling_and_linear_upsampling(side):
    scale = torch.tensor([side / 112], dtype=torch.float64)
    actual = reduce_resolution(convert_to_batch(NOISE_IMAGE), scale)
    np.testing.assert_allclose(actual, resize_noise_with_opencv(side), atol=1e-5)


@pytest.mark.parametrize(
    ("sample", "strength", "expected_side"), [(1, 1, 14), (2 / 3, 1, 28), (2 / 3, 0.5, 56), (1, 0, 112)]
)
def test_reduced_side_is_log_uniform_and_scales_with_strength(sample, strength, expected_side):
    samples = {"scale": torch.tensor([[sample]], dtype=torch.float64)}
    actual = quality._apply_log_uniform_resize(convert_to_batch(NOISE_IMAGE), samples, min_side=14, strength=strength)
    np.testing.assert_allclose(actual, resize_noise_with_opencv(expected_side), atol=1e-5)


def test_crop_keeps_one_box_unmoved_and_masks_the_rest():
    images = make_smooth_images(200).abs()  # No input pixel is black, which is -1.
    samples = torch.rand(200, 22, generator=torch.Generator().manual_seed(0))
    cropped = quality._apply_crop(images, split_samples(samples, {"top": 1, "left": 1, "attempts": 20}))
    is_kept = cropped[:, 0] != -1
    assert torch.equal(cropped, torch.where(is_kept[:, None], images, -1))
    box_heights = is_kept.any(2).sum(1)
    box_widths = is_kept.any(1).sum(1)
    assert torch.equal(box_heights * box_widths, is_kept.sum((1, 2)))
    area_fractions = box_heights * box_widths / 112**2
    assert 0.19 < area_fractions.min() < 0.25
    assert 0.9 < area_fractions.max() <= 1
    aspect_ratios = box_widths / box_heights
    assert 0.73 < aspect_ratios.min() < 0.8
    assert 1.25 < aspect_ratios.max() < 1.36


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_photometric_jitter_matches_pillow(order):
    pixels = ((make_smooth_images(1)[0] + 1) * 127.5).byte().permute(1, 2, 0).numpy()
    factors = (1.4, 0.6, 1.3)
    expected = Image.fromarray(pixels)
    for operation in order:
        expected = PILLOW_ENHANCERS[operation](expected).enhance(factors[operation])
    samples = {
        "factors": torch.tensor([factors]) - 0.5,
        "order": torch.tensor([[order.index(operation) / 3 for operation in range(3)]]),
    }
    jittered = quality.apply_photometric_jitter(convert_to_batch(pixels) / 127.5 - 1, samples)
    actual = (jittered[0].permute(1, 2, 0) + 1) * 127.5
    np.testing.assert_allclose(actual, np.array(expected), atol=4.2)  # Pillow truncates after each operation.


@pytest.mark.parametrize("batch_size", [1, 7, 40])
def test_each_stage_is_applied_independently_with_the_given_probability(batch_size, monkeypatch):
    stage_bits = {"_apply_crop": 1, "_apply_uniform_resize": 2, "apply_photometric_jitter": 4}
    for function_name, bit in stage_bits.items():
        monkeypatch.setattr(quality, function_name, lambda images, _, bit=bit: images + bit)
    generator = torch.Generator().manual_seed(0)
    images = torch.zeros(batch_size, 3, 8, 8)
    batches = [QualityAugment()(images, generator) for _ in range(2000 // batch_size)]
    bitmasks = torch.cat(batches)[:, 0, 0, 0].long()
    for bit in stage_bits.values():
        assert (bitmasks & bit).bool().float().mean() == pytest.approx(0.2, abs=0.03)
    assert (bitmasks == 0).float().mean() == pytest.approx(0.8**3, abs=0.04)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("side", [None, 2])
def test_input_is_unmodified_and_output_keeps_range_and_dtype(dtype, side):
    images = make_smooth_images(6, (40, 30)).to(dtype)
    original_images = images.clone()
    augmented = QualityAugment(probability=1, side=side)(images, torch.Generator().manual_seed(0))
    assert torch.equal(images, original_images)
    assert augmented.dtype == dtype
    assert augmented.abs().max() <= 1
    is_changed = (augmented != images).flatten(1).any(1)
    assert is_changed.all()


def test_invalid_probability_or_side_is_rejected():
    with pytest.raises(DArFaceError, match="from 0 to 1, received 20"):
        QualityAugment(20)
    with pytest.raises(DArFaceError, match="2 to 112, received 1"):
        QualityAugment(side=1)
