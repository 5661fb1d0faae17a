"""CameraDamage and its JPEG simulation."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin import CameraDamage
from darface_plugin.method.camera import CAMERA_LAYOUT, simulate_jpeg
from darface_plugin.method.sampling import count_columns, split_samples
from tests.support import make_smooth_images


def convert_to_bgr_array(pixels):
    """Convert an RGB batch (1, 3, H, W) to OpenCV's BGR (H, W, 3)."""
    return pixels[0].flip(0).permute(1, 2, 0).contiguous().numpy()


def make_samples(image_count, seed):
    return torch.rand(image_count, count_columns(CAMERA_LAYOUT), generator=torch.Generator().manual_seed(seed))


@given(quality=st.integers(5, 90), seed=st.integers(0, 99))
def test_simulated_jpeg_matches_opencv(quality, seed):
    noise = torch.randn(1, 3, 32, 48, generator=torch.Generator().manual_seed(seed))
    pixels = (128 + 70 * make_smooth_images(1, (32, 48), seed) + 8 * noise).round()
    original = convert_to_bgr_array(pixels.byte())
    _, encoded = cv2.imencode(".jpg", original, [cv2.IMWRITE_JPEG_QUALITY, quality])
    expected = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    actual = convert_to_bgr_array(simulate_jpeg(pixels, torch.tensor([float(quality)])))
    compression_error = np.abs(original.astype(float) - expected).mean()
    # libjpeg rounds intermediate values to integers, which moves a few coefficients to the next quantization level.
    assert np.abs(actual - expected).mean() < 0.3 * compression_error


@given(seed=st.integers(0, 99), size=st.sampled_from([(112, 112), (40, 64), (9, 8)]))
def test_each_image_depends_only_on_its_own_samples(seed, size):
    images = make_smooth_images(3, size, seed)
    original_images = images.clone()
    samples = make_samples(3, seed)
    camera = CameraDamage()
    damaged = camera.apply_samples(images, samples)
    assert torch.equal(images, original_images)
    assert damaged.shape == images.shape
    assert damaged.abs().max() <= 1 + 1e-5
    damaged_alone = camera.apply_samples(images[1:2], samples[1:2])
    assert (damaged_alone - damaged[1:2]).abs().mean() < 2e-3


def test_ideal_camera_changes_images_less_than_a_one_pixel_shift():
    images = make_smooth_images(8)
    ideal_camera = CameraDamage((56, 56), blur=0, colour=0, noise=0, quality=(100, 100))
    shift_error = (images.roll(1, 3) - images).abs().mean()
    assert (ideal_camera(images) - images).abs().mean() < 0.6 * shift_error


def test_noise_is_added_at_sensor_resolution_with_the_given_std():
    samples = make_samples(16, seed=0)
    split_samples(samples, CAMERA_LAYOUT)["noise_level"].fill_(1)
    camera = CameraDamage((14, 14), colour=0, noise=10, quality=(100, 100))
    red, green, blue = camera.apply_samples(torch.zeros(16, 3, 112, 112), samples).unbind(1)
    luma = 127.5 * (0.299 * red + 0.587 * green + 0.114 * blue)
    # With independent channels, luma has 0.67 of the standard deviation. Linear upsampling leaves 2/3 of that.
    assert luma.std() == pytest.approx(10 * 0.67 * 2 / 3, rel=0.1)
    neighbour_correlation = F.cosine_similarity(luma.flatten(), luma.roll(1, 2).flatten(), dim=0)
    assert neighbour_correlation > 0.9
