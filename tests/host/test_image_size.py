"""Data that is not stored at 112 x 112."""

import json
import re

import cv2
import numpy as np
import pytest
import torch

from tests.host.harness import assert_identical

FORWARD = "    def forward(self, images):\n"


def resize_images(directory, height, width):
    """Also add a pattern of alternating rows, which a detour through 112 px would remove."""
    for path in directory.glob("*/*.png"):
        image = cv2.resize(cv2.imread(str(path)), (width, height)) // 2
        image[::2] += np.uint8(100)
        cv2.imwrite(str(path), image)


def make_backbone_accept_any_size(project):
    project.edit_host_file("backbones/__init__.py", "nn.Flatten(),", "nn.AdaptiveAvgPool2d(4), nn.Flatten(),")
    report = "print('input', *images.shape[2:], bool(images.diff(dim=2).abs().mean() > 0.7))"
    project.edit_host_file("backbones/__init__.py", FORWARD, f"{FORWARD}        {report}\n")


def parse_input_sizes(output):
    return {(int(height), int(width)) for height, width in re.findall(r"input (\d+) (\d+)", output)}


@pytest.mark.parametrize("size", [(224, 224), (128, 96)])
def test_fork_is_trained_and_validated_at_the_stored_size(project, size):
    make_backbone_accept_any_size(project)
    project.write_validation_directory()
    resize_images(project.faces, *size)
    resize_images(project.directory / "validation", *size[:1] * 2)
    project.run_host(output="plain", num_epoch=1, num_workers=1).assert_succeeded()
    project.train(output="off", recipe="off", num_epoch=1, num_workers=1).assert_succeeded()
    assert_identical(project.load_file("off/model.pt"), project.load_file("plain/model.pt"))

    project.write_pairs("lfw")
    output = project.train(num_epoch=1, val_targets=["lfw"], val_directory="validation").assert_succeeded()
    assert parse_input_sizes(output) == {size}
    assert "input {} {} True".format(*size) in output.partition("Accuracy-Flip")[2]
    assert "Validation step 4   16px" in output
    assert parse_input_sizes(project.train(num_epoch=2, resume=True).assert_succeeded()) == {size}


@pytest.mark.parametrize("is_fork", [False, True])
def test_images_are_resized_for_a_backbone_that_needs_112_px(project, is_fork):
    if is_fork:
        project.edit_host_file("backbones/__init__.py", '"r18": 12', '"r18": 16')
    resize_images(project.faces, 224, 224)
    project.write_pairs("lfw")
    assert "Accuracy-Flip" in project.train(num_epoch=1, val_targets=["lfw"]).assert_succeeded()


def test_checkpoint_that_records_no_size_resumes_at_112_px(project):
    make_backbone_accept_any_size(project)
    resize_images(project.faces, 224, 224)
    project.train(num_epoch=1).assert_succeeded()
    checkpoint = project.load_file("out/checkpoint_gpu_0.pt")
    record = json.loads(checkpoint["darface"]["record"])
    del record["image_size"]
    checkpoint["darface"]["record"] = json.dumps(record)
    torch.save(checkpoint, project.directory / "out" / "checkpoint_gpu_0.pt")
    assert parse_input_sizes(project.train(num_epoch=2, resume=True).assert_succeeded()) == {(112, 112)}
