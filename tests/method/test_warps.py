"""The warps, against a pixel-by-pixel implementation of the paper's equations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin import AdversarialDeformer, DArFaceConfig, GlobalWarp, LocalWarp, PaperLocalWarp
from darface_plugin.method import warps
from darface_plugin.method.pipeline import Pipeline
from tests.support import make_smooth_images

SMALL_SIZES = st.tuples(st.integers(8, 17), st.integers(8, 17))
SEEDS = st.integers(0, 2**31)
LOCAL_WARPS = st.sampled_from(["bump", "paper"])


def render_reference(image, find_source):
    """Eq. 3-6, where `find_source` maps an output position to its source. Outside the image is black, or -1."""
    _, height, width = image.shape
    column_positions = np.arange(width) - (width - 1) / 2
    row_positions = (height - 1) / 2 - np.arange(height)
    warped = np.empty_like(image)
    for row, column in np.ndindex(height, width):
        u, v = find_source(np.array([column_positions[column], row_positions[row]]))
        row_weights = np.maximum(0, 1 - abs(v - row_positions))
        column_weights = np.maximum(0, 1 - abs(u - column_positions))
        warped[:, row, column] = ((image + 1) * np.outer(row_weights, column_weights)).sum((1, 2)) - 1
    return warped


def solve_control_point_matrix(offsets, size):
    """Eq. 7-8: return the affine matrix (3, 2) that maps the control points to their targets."""
    distance = min(size) / 3
    control_points = distance * np.array([[-1, 1], [1, 1], [0, -1]])
    return np.linalg.solve(np.c_[control_points, np.ones(3)], control_points + offsets)


def assert_warp_matches_reference(image, apply_warp, find_source):
    images = torch.from_numpy(image)[None]
    positions = apply_warp(warps.make_pixel_grid(images))
    actual = warps.sample_bilinear(images, positions)[0]
    np.testing.assert_allclose(actual, render_reference(image, find_source), atol=1e-11)


def convert_to_batches(*values):
    """Convert each value to a float64 tensor with a batch dimension of 1."""
    return [torch.tensor(np.array([value]), dtype=torch.float64) for value in values]


def sample_parameters(config, view_count, local_count, seed):
    """Return random deformation parameters, in float64."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.zeros(view_count, 3, 8, 8, dtype=torch.float64)
    return AdversarialDeformer(config).sample_parameters(images, local_count, generator)


@given(size=SMALL_SIZES, seed=SEEDS)
def test_global_warp_matches_the_paper(size, seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(-3, 3)
    scale = rng.uniform(0.3, 2)
    shift = rng.uniform(-9, 9, 2)
    cos = scale * np.cos(angle)
    sin = scale * np.sin(angle)
    inverse_matrix = np.linalg.inv([[cos, -sin, shift[0]], [sin, cos, shift[1]], [0, 0, 1]])

    def apply_warp(grid):
        return warps.apply_global_warp(grid, *convert_to_batches(angle, scale, shift))

    def find_source(point):
        return (inverse_matrix @ np.append(point, 1))[:2]

    assert_warp_matches_reference(rng.uniform(-1, 1, (3, *size)), apply_warp, find_source)


@given(size=SMALL_SIZES, seed=SEEDS)
def test_local_warp_matches_the_paper(size, seed):
    rng = np.random.default_rng(seed)
    offsets = rng.uniform(-1, 1, (3, 2))
    alpha = rng.uniform(0, 9)
    sigma = rng.uniform(2, 30)
    affine_matrix = solve_control_point_matrix(offsets, size)

    def apply_warp(grid):
        positions = warps.apply_control_point_warp(grid, *convert_to_batches(offsets))
        return warps.apply_gaussian_warp(positions, *convert_to_batches(alpha, sigma))

    def find_source(point):
        position = np.append(point, 1) @ affine_matrix
        density = np.exp(-(position**2) / (2 * sigma**2)) / (np.sqrt(2 * np.pi) * sigma)
        return position + alpha * density

    assert_warp_matches_reference(rng.uniform(-1, 1, (3, *size)), apply_warp, find_source)


@given(size=SMALL_SIZES, seed=SEEDS)
def test_bump_warp_matches_its_formula(size, seed):
    rng = np.random.default_rng(seed)
    displacement = rng.uniform(-2, 2, 2)
    centre = rng.uniform(-4, 4, 2)
    sigma = rng.uniform(2, 5)

    def apply_warp(grid):
        return warps.apply_bump_warp(grid, *convert_to_batches(displacement, centre, sigma))

    def find_source(point):
        squared_distance = np.sum((point - centre) ** 2)
        return point + displacement * np.exp(-squared_distance / (2 * sigma**2))

    assert_warp_matches_reference(rng.uniform(-1, 1, (3, *size)), apply_warp, find_source)


def test_positive_angle_rotates_anticlockwise_and_positive_shift_moves_right_and_up():
    images = torch.zeros(1, 3, 9, 9, dtype=torch.float64)
    images[..., 4, 6] = 1
    angle, scale, shift = convert_to_batches(np.pi / 2, 1, (3, 1))
    positions = warps.apply_global_warp(warps.make_pixel_grid(images), angle, scale, shift)
    warped = warps.sample_bilinear(images, positions)
    row, column = divmod(int(warped[0, 0].argmax()), 9)
    assert (row, column) == (1, 7)


@given(seed=SEEDS, local_count=st.integers(0, 4))
def test_local_pose_applies_the_global_warp_after_the_local_warp(seed, local_count):
    images = make_smooth_images(4, (112, 112), dtype=torch.float64)
    global_count = len(images) - local_count
    shift_down = 3
    shift_right = 5
    pose = torch.tensor([[0, 0, shift_right / 56, -shift_down / 56]], dtype=torch.float64)

    def render_shifted_views(local_pose):
        config = DArFaceConfig(local_pose=local_pose, resolution=None)
        parameters = sample_parameters(config, len(images), local_count, seed)
        for name, values in zip(("angle", "scale", "shift"), pose.split([1, 1, 2], dim=1)):
            parameters[name] = values.expand_as(parameters[name])
        return AdversarialDeformer(config).render(images, parameters, local_count)

    without_pose = render_shifted_views(local_pose=False)
    with_pose = render_shifted_views(local_pose=True)
    torch.testing.assert_close(
        with_pose[global_count:, :, shift_down:, shift_right:],
        without_pose[global_count:, :, :-shift_down, :-shift_right],
    )
    assert torch.equal(with_pose[:global_count], without_pose[:global_count])


@pytest.mark.parametrize(("local_warp", "parameter_count"), [("bump", 16 + 11), ("paper", 13 + 11)])
def test_each_parameter_of_a_view_has_its_own_sample(local_warp, parameter_count):
    pipeline = Pipeline(DArFaceConfig(local_warp=local_warp), [LocalWarp()], None)
    assigned = pipeline.split_draw(torch.arange(pipeline.column_count)[None], local_count=1)
    assigned_indices = torch.cat(list(assigned.values()), dim=1)
    assert assigned_indices.numel() == parameter_count
    assert len(assigned_indices.unique()) == parameter_count


@given(size=st.tuples(st.integers(8, 130), st.integers(8, 130)), local_warp=LOCAL_WARPS, local_pose=st.booleans())
def test_zero_warp_is_the_exact_identity_in_float32(size, local_warp, local_pose):
    config = DArFaceConfig("paper", local_warp=local_warp, local_pose=local_pose)
    random_parameters = sample_parameters(config, view_count=2, local_count=1, seed=0)
    parameters = {name: torch.zeros(value.shape) for name, value in random_parameters.items()}
    parameters["sigma"] = random_parameters["sigma"].float()  # A width, which must stay positive.
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert torch.equal(AdversarialDeformer(config).render(images, parameters, local=1), images)


@pytest.mark.parametrize("recipe", ["darface", "paper"])
def test_views_pass_gradcheck(recipe):
    parameters = sample_parameters(DArFaceConfig(recipe), view_count=2, local_count=1, seed=3)
    images = make_smooth_images(2, (12, 10), dtype=torch.float64) * 0.5

    def render_from_values(*values):
        return AdversarialDeformer({"recipe": recipe}).render(images, dict(zip(parameters, values)), local=1)

    assert torch.autograd.gradcheck(render_from_values, [value.requires_grad_() for value in parameters.values()])


@given(seed=SEEDS, local_warp=LOCAL_WARPS, size=st.sampled_from([(112, 112), (40, 64)]))
def test_jacobian_determinant_is_positive_at_the_widest_bounds(seed, local_warp, size):
    generator = torch.Generator().manual_seed(seed)
    positions = warps.make_pixel_grid(torch.zeros(1, 3, *size, dtype=torch.float64))
    for warp in (GlobalWarp(limit=0.9), LocalWarp(14, 8) if local_warp == "bump" else PaperLocalWarp()):
        parameters = {}
        for name, bounds in warp.ranges.items():
            is_low = torch.rand(8, bounds.size, generator=generator) < (1 if name == "sigma" else 0.5)
            parameters[name] = torch.where(is_low, float(bounds.low), float(bounds.high)).double()
        positions = warp.compute_source_positions(positions, parameters)
    u_derivative = positions.diff(dim=3)[:, :, 1:]
    v_derivative = -positions.diff(dim=2)[..., :-1]
    determinant = u_derivative[:, 0] * v_derivative[:, 1] - u_derivative[:, 1] * v_derivative[:, 0]
    assert determinant.min() > 0
