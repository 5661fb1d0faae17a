import numpy as np
import pytest
import torch

from darface_plugin import CameraDamage
from darface_plugin.data import to_model_input
from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.data.framing import estimate_sensor_side


def estimate_median_side(images):
    return np.median([estimate_sensor_side(image) for image in images])


@pytest.mark.parametrize("side", [16, 28, 48, 64])
def test_recovers_the_side_of_camera_damage(side):
    faces = to_model_input(torch.from_numpy(load_built_in_images()[0][::5]))
    damaged = CameraDamage(side=(side, side))(faces, torch.Generator().manual_seed(0))
    pixels = ((damaged + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
    assert estimate_median_side(pixels) == pytest.approx(side, rel=0.3)


def test_sharp_faces_have_the_full_resolution():
    assert estimate_median_side(load_built_in_images()[0][::5]) > 112


def test_constant_image_has_a_finite_estimate():
    assert np.isfinite(estimate_sensor_side(np.zeros((112, 112, 3), np.uint8)))
