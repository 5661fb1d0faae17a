"""`darface align` with insightface's real detector."""

import cv2
import numpy as np
import pytest
import torch

from darface_plugin.alignment.scrfd import Scrfd
from darface_plugin.data import list_images, read_image, to_model_input, write_image
from darface_plugin.models import load_model
from darface_plugin.training.demo.data import load_built_in_faces
from tests.support import run_darface

pytestmark = pytest.mark.upstream


@pytest.fixture(scope="module")
def faces():
    return load_built_in_faces().images[::20].numpy()


@pytest.fixture(scope="module")
def group_photo(faces):
    """A 320 x 256 image with faces of three sizes."""
    image = np.full((256, 320, 3), 90, np.uint8)
    for face, (left, top, side) in zip(faces, [(10, 30, 200), (230, 20, 70), (250, 150, 36)]):
        image[top : top + side, left : left + side] = cv2.resize(face, (side, side)) * np.array([0.7, 0.85, 1])
    return image


@pytest.fixture(scope="module")
def reference_detector(real_models):
    model_zoo = pytest.importorskip("insightface.model_zoo")
    session = pytest.importorskip("onnxruntime").InferenceSession(str(real_models / "det_500m.onnx"))
    return model_zoo.SCRFD(session=session)


def test_decodes_outputs_as_insightface_does(real_models, reference_detector, group_photo):
    expected_boxes, expected_landmarks = reference_detector.detect(group_photo, input_size=(320, 256))
    detections = Scrfd(real_models / "det_500m.onnx").detect(group_photo, 0.5)
    assert len(detections) == 3
    np.testing.assert_allclose([[*face.box, face.score] for face in detections], expected_boxes, atol=1e-3)
    np.testing.assert_allclose([face.landmarks for face in detections], expected_landmarks, atol=1e-3)


@pytest.mark.parametrize("variant", ["fixed batch", "fixed size", "float16"])
def test_detector_variants_find_same_faces(real_models, group_photo, tmp_path, variant):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(real_models / "det_500m.onnx")
    model_input = model.graph.input[0]
    dimensions = model_input.type.tensor_type.shape.dim
    if variant == "fixed batch":
        dimensions[0].dim_value = 3
    elif variant == "fixed size":
        dimensions[2].dim_value = dimensions[3].dim_value = 384
    else:
        model.graph.node.insert(
            0, onnx.helper.make_node("Cast", ["half"], [model_input.name], to=onnx.TensorProto.FLOAT)
        )
        model_input.name = "half"
        model_input.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, tmp_path / "variant.onnx")
    centres = []
    for path in (real_models / "det_500m.onnx", tmp_path / "variant.onnx"):
        centres.append(sorted(face.centre.tolist() for face in Scrfd(path).detect(group_photo, 0.5)))
    np.testing.assert_allclose(*centres, atol=2)


def test_aligned_faces_match_insightface_crops(real_models, reference_detector, faces, tmp_path):
    face_align = pytest.importorskip("insightface.utils.face_align")
    expected_crops = []
    for index, face in enumerate(faces):
        padded = cv2.copyMakeBorder(face, 60, 60, 60, 60, cv2.BORDER_CONSTANT)
        _, landmarks = reference_detector.detect(padded, input_size=(192, 192))
        expected_crops.append(face_align.norm_crop(padded, landmarks[0]))
        small = cv2.resize(face, (22, 22), interpolation=cv2.INTER_AREA)
        variants = {
            "crop": face,
            "rotated": np.ascontiguousarray(np.rot90(face, 1 + index % 3)),
            "small": small,
            "frame": np.pad(small, [(400, 300), (900, 350), (0, 0)], constant_values=90),
        }
        for name, image in variants.items():
            write_image(tmp_path / "in" / name / f"{index:02}.png", image)
    run_darface("align", tmp_path / "in", tmp_path / "out", "--detector", real_models / "det_500m.onnx")
    assert min(len(list_images(tmp_path / "out" / name)) for name in ("small", "frame")) >= 16
    model = load_model(real_models / "w600k_mbf.onnx")

    def embed_images(images):
        return model(to_model_input(torch.from_numpy(np.stack(images))))

    for name in ("crop", "rotated"):
        crops = [read_image(path) for path in list_images(tmp_path / "out" / name)]
        assert torch.cosine_similarity(embed_images(crops), embed_images(expected_crops)).mean() > 0.95
