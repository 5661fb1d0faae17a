"""The Winograd convolution, against torch's direct one."""

import contextlib
import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from darface_plugin.speed import winograd
from darface_plugin.speed.cpu_layers import install_cpu_layers


@pytest.fixture
def winograd_calls(monkeypatch):
    calls = []
    convolve = winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(arguments) or convolve(*arguments))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    return calls


def make_images(batch_size=32, side=7, layout=torch.channels_last):
    return torch.randn(batch_size, 128, side, side).contiguous(memory_format=layout).requires_grad_()


def compute_results(layer, images):
    output = layer(images).relu_()
    weights = [weight for weight in layer.parameters() if weight.requires_grad]
    return [output, *torch.autograd.grad(output.square().sum(), [images, *weights])]


@given(*[st.integers(1, 3)] * 3, st.integers(1, 14), st.integers(1, 14))
def test_output_and_gradients_are_exact_for_any_shape(batch_size, input_count, output_count, height, width):
    torch.manual_seed(0)
    images = torch.randn(batch_size, input_count, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(output_count, input_count, 3, 3, dtype=torch.float64, requires_grad=True)
    output = winograd.convolve(images, weight)
    expected = F.conv2d(images, weight, padding=1)
    torch.testing.assert_close(output, expected)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(output, (images, weight), gradient),
        torch.autograd.grad(expected, (images, weight), gradient),
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_trainable", [False, True])
def test_float32_layer_is_within_rounding_error_of_float64(winograd_calls, bias, is_trainable):
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 144, 3, padding=1, bias=bias).requires_grad_(is_trainable)
    images = make_images()
    expected_results = compute_results(copy.deepcopy(layer).double(), images.double())
    install_cpu_layers(layer)
    results = compute_results(layer, images)
    assert len(winograd_calls) == 1
    assert results[0].is_contiguous(memory_format=torch.channels_last)
    for result, expected in zip(results, expected_results):
        assert (result - expected).norm() < 5e-6 * expected.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": 0},
        {"padding": "same"},
        {"dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"kernel_size": (3, 1)},
    ],
)
def test_other_convolutions_are_unchanged(options):
    layer = nn.Conv2d(128, 128, **{"kernel_size": 3, "padding": 1, **options})
    images = make_images()
    expected = layer(images)
    install_cpu_layers(layer)
    assert torch.equal(layer(images), expected)


@contextlib.contextmanager
def use_reduced_matmul_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("image_options", "make_context"),
    [
        ({"batch_size": 8}, contextlib.nullcontext),
        ({"side": 4}, contextlib.nullcontext),
        ({"layout": torch.contiguous_format}, contextlib.nullcontext),
        ({}, lambda: torch.autocast("cpu")),
        ({}, use_reduced_matmul_precision),
    ],
)
def test_unsuitable_inputs_and_precisions_use_the_direct_convolution(winograd_calls, image_options, make_context):
    layer = nn.Conv2d(128, 128, 3, padding=1)
    images = make_images(**image_options)
    with make_context():
        expected = layer(images)
        install_cpu_layers(layer)
        assert torch.equal(layer(images), expected)
    assert winograd_calls == []


@pytest.mark.upstream
def test_real_backbone_has_the_same_embeddings_and_gradients(upstream, winograd_calls):
    torch.manual_seed(0)
    plain = runpy.run_path(str(upstream / "backbones" / "iresnet.py"))["iresnet18"]()
    plain.to(torch.float64, memory_format=torch.channels_last)
    tuned = copy.deepcopy(plain)
    install_cpu_layers(tuned)
    images = torch.randn(16, 3, 112, 112, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    images.requires_grad_()
    torch.testing.assert_close(compute_results(tuned, images), compute_results(plain, images))
    assert len(winograd_calls) == 5
