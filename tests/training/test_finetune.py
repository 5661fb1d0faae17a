"""`darface finetune`, on small networks that were fitted to the built-in faces."""

import copy
import functools
import inspect
import shutil
from dataclasses import fields

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from darface_plugin import CameraDamage, DArFaceError
from darface_plugin.data import to_model_input, write_image
from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.models import load_model
from darface_plugin.models.export import export_onnx
from darface_plugin.models.preprocessing import CosineStatistics
from darface_plugin.training.finetune import finetune, images
from darface_plugin.training.finetune.comparison import compare_models
from darface_plugin.training.finetune.tuning import FinetuneConfig, make_photo_views, train_network
from tests.models.graphs import trace_module
from tests.models.recognizer import Recognizer, make_fitted_small_net
from tests.models.test_interpreter import convert_file, export_host_network
from tests.support import run_darface

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
# These small networks rely on brightness to separate identities, so they can learn only mild damage.
MILD_DAMAGE = {"side": (12, 22), "blur": 0, "colour": 0, "noise": 5, "quality": (50, 70)}
SHORT_RUN = ("--steps", 3, "--set", "batch_size=8")
STATISTICS = CosineStatistics(genuine_mean=0.7, impostor_mean=0.0, impostor_max=0.2, separability=6.0)


@functools.cache
def get_face_images():
    return torch.from_numpy(load_built_in_images()[0])


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faces")
    for index, image in enumerate(get_face_images().numpy()):
        subdirectory = "nested/deeper" if index % 2 else ""
        write_image(directory / subdirectory / f"{index}.png", image, sync=False)
    return directory


@pytest.fixture(scope="module")
def trained_network():
    return make_fitted_small_net()


@pytest.fixture
def recognizer_path(tmp_path):
    return trace_module(Recognizer(), tmp_path / "old.onnx")


def test_improves_a_module_on_small_faces_and_keeps_its_embedding_space(trained_network, faces):
    original_state = copy.deepcopy(trained_network.state_dict())
    rng_state = torch.get_rng_state()
    network, comparison = finetune(trained_network, faces, steps=40, batch_size=16, blend=0.35, **MILD_DAMAGE)
    torch.testing.assert_close(trained_network.state_dict(), original_state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert type(network) is type(trained_network)
    assert torch.equal(network.trunk[1].running_var, trained_network.trunk[1].running_var)
    assert comparison.harm is None

    clean = to_model_input(get_face_images()[::4])
    damaged = CameraDamage(**MILD_DAMAGE)(clean, torch.Generator().manual_seed(0))
    with torch.no_grad():
        anchors = trained_network(clean)
        distance_before = 1 - torch.cosine_similarity(trained_network(damaged), anchors).mean()
        distance_after = 1 - torch.cosine_similarity(network(damaged), anchors).mean()
    assert distance_after < 0.9 * distance_before


@pytest.mark.parametrize("batch_size", [8, 9, 13, 32])
def test_views_are_in_the_order_of_their_photos(batch_size):
    levels = torch.linspace(-0.9, 0.9, batch_size)
    photos = levels.view(-1, 1, 1, 1).repeat(1, 3, 112, 112)
    sharp, damaged, rehearsal = make_photo_views(photos, camera_damage=lambda images: images)
    paired_levels = levels[len(sharp) :][: len(damaged) // 2]
    expected = torch.cat([levels[: len(sharp)], paired_levels, paired_levels])
    torch.testing.assert_close(torch.cat([sharp, damaged])[:, 0, 56, 56], expected)
    assert len(expected) == batch_size and len(rehearsal) >= 2


def test_rehearsal_keeps_the_embeddings_of_faces_unlike_the_training_set():
    faces = get_face_images()[::4]
    original = Recognizer().requires_grad_(False)
    anchors = F.normalize(original(to_model_input(faces)))
    shifted_faces = to_model_input(get_face_images()[1::4]).roll(12, dims=3)
    drifts = []
    for rehearsal_weight in (0, FinetuneConfig.rehearsal_weight, 3):
        torch.manual_seed(0)
        network = Recognizer()
        config = FinetuneConfig(steps=40, batch_size=16, lr=0.02, rehearsal_weight=rehearsal_weight)
        train_network(network, faces, anchors, config, blend=1)
        drifts.append(1 - F.cosine_similarity(network(shifted_faces), original(shifted_faces)).mean())
    assert drifts[2] < drifts[1] < 0.9 * drifts[0]
    assert drifts[2] < 0.7 * drifts[0]


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
def test_writes_the_same_format_with_new_weights(trained_network, faces, tmp_path, suffix):
    old_path = tmp_path / f"old{suffix}"
    new_path = tmp_path / f"new{suffix}"
    if suffix == ".onnx":
        export_onnx(trained_network, old_path)
    else:
        torch.save(trained_network.state_dict(), old_path)
    settings = [f"--set={key}={value}" for key, value in MILD_DAMAGE.items()]
    output = run_darface("finetune", old_path, faces, "--out", new_path, *SHORT_RUN, *settings)
    assert "mean 127.5, std 127.5, RGB (default); device " in output
    assert "Threshold at a FAR" in output
    assert "simulated 14 px" in output
    assert "do not predict the gain on a real camera" in output

    batch = to_model_input(get_face_images()[::20])
    assert 0.95 < torch.cosine_similarity(load_model(old_path)(batch), load_model(new_path)(batch)).mean() < 0.9999
    if suffix == ".onnx":
        old_graph = onnx.load(old_path).graph
        new_graph = onnx.load(new_path).graph
        for tensor in (*old_graph.initializer, *new_graph.initializer):
            tensor.ClearField("raw_data")
        assert old_graph == new_graph


def test_verifies_and_stores_the_preprocessing(faces, tmp_path):
    arguments = ["finetune", trace_module(Recognizer(0, 1), tmp_path / "old.onnx"), faces, "--out", tmp_path / "n.onnx"]
    with pytest.raises(DArFaceError, match="Pass --mean 0 --std 1"):
        run_darface(*arguments, *SHORT_RUN)
    output = run_darface(*arguments, *SHORT_RUN, "--set", "lr=0", "--mean", 0, "--std", 1)
    assert "FaceAnalysis would preprocess differently" in output
    assert "mean 0, std 1, RGB (stored in the file)" in load_model(tmp_path / "n.onnx").format_description()


def test_replaces_an_unrelated_file_only_on_request(recognizer_path, faces, tmp_path):
    output_path = trace_module(Recognizer(0, 255), tmp_path / "other.onnx")
    content = output_path.read_bytes()
    arguments = ["finetune", recognizer_path, faces, "--out", output_path, *SHORT_RUN, "--set", "lr=0"]
    with pytest.raises(DArFaceError, match=r"unrelated file.*--overwrite"):
        run_darface(*arguments)
    assert output_path.read_bytes() == content
    run_darface(*arguments, "--overwrite")
    assert output_path.read_bytes() != content
    assert "Wrote" in run_darface(*arguments)


@pytest.mark.parametrize(
    ("output_name", "setting", "message"),
    [
        ("new.onnx", "lr=1", "worse than the original"),
        ("old.onnx", "lr=1", "a directory or an input"),
        ("new.pt", "lr=1", r"the same format.*extension \.onnx"),
        ("new.onnx", "stpes=1", "Did you mean 'steps'"),
        ("new.onnx", "noise=-1", "noise: expected"),
    ],
)
def test_writes_nothing_after_an_error(recognizer_path, faces, tmp_path, output_name, setting, message):
    content = recognizer_path.read_bytes()
    with pytest.raises(DArFaceError, match=message):
        run_darface("finetune", recognizer_path, faces, "--out", tmp_path / output_name, *SHORT_RUN, "--set", setting)
    assert list(tmp_path.iterdir()) == [recognizer_path]
    assert recognizer_path.read_bytes() == content


def test_rejects_an_unsupported_graph_before_reading_images(tmp_path):
    path = trace_module(torch.nn.Sequential(Recognizer(), torch.nn.SELU()), tmp_path / "old.onnx")
    with pytest.raises(DArFaceError, match="received Selu"):
        run_darface("finetune", path, tmp_path / "missing", "--out", tmp_path / "new.onnx")


def test_counts_exact_copies_once(faces, tmp_path):
    for index in range(120):
        shutil.copy(faces / f"{index % 60 * 2}.png", tmp_path / f"{index}.png")
    with pytest.raises(DArFaceError, match="at least 100 distinct faces, received 60 among 120"):
        finetune(Recognizer(), tmp_path)


def test_counts_near_identical_frames_once(tmp_path):
    generator = np.random.default_rng(0)
    for index in range(200):
        face = get_face_images()[index % 4 * 100].numpy()
        frame = (face + generator.normal(0, 3, face.shape)).clip(0, 255).astype(np.uint8)
        write_image(tmp_path / f"{index}.png", frame, sync=False)
    with pytest.raises(DArFaceError, match="at least 100 distinct faces, received 4 among 200"):
        finetune(Recognizer(), tmp_path, aligned=True)


def make_embeddings(identity_sizes):
    """Return shuffled unit embeddings with genuine cosines of about 0.7, and their labels."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(len(identity_sizes)).repeat_interleave(torch.tensor(identity_sizes))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    centers = torch.randn(len(identity_sizes), 256, generator=generator)
    return F.normalize(centers[labels] + 0.65 * torch.randn(len(labels), 256, generator=generator)), labels


@pytest.mark.parametrize("identity_sizes", [[50] * 4, [50] * 4 + [1] * 30], ids=["four", "four and stray images"])
def test_rejects_many_images_of_few_identities(identity_sizes):
    with pytest.raises(DArFaceError, match=r"at least 20 identities, received 2\d\d images of about [45],"):
        images.split_by_identity(make_embeddings(identity_sizes)[0], STATISTICS, "faces")


def test_holds_out_whole_identities_without_near_duplicates():
    embeddings, labels = make_embeddings([1, 3, 8, 20] * 15)
    with_duplicates = torch.cat([embeddings, F.normalize(embeddings[:50] + 0.005)])
    training_indices, held_out_indices = images.split_by_identity(with_duplicates, STATISTICS, "faces")
    assert sorted([*training_indices.tolist(), *held_out_indices.tolist()]) == list(range(480))
    assert set(labels[training_indices].tolist()).isdisjoint(labels[held_out_indices].tolist())
    assert 90 <= len(held_out_indices) <= 96


def test_bounds_the_sample_and_the_held_out_set(faces, monkeypatch):
    monkeypatch.setattr(images, "MAX_HELD_OUT_COUNT", 20)
    sample = images.read_image_sample(faces, max_training_count=100)
    assert len({image.tobytes() for image in sample.numpy()}) == len(sample) == 120
    split = images.split_by_identity(make_embeddings([1] * 120)[0], STATISTICS, "faces")
    assert [len(indices) for indices in split] == [100, 20]


def test_detects_a_model_that_agrees_on_clean_faces_but_loses_small_ones():
    embed = Recognizer().requires_grad_(False)

    def embed_only_sharp_images(batch):
        is_blurred = (batch - batch.roll(1, 3)).abs().amax((1, 2, 3)) < 0.4
        return torch.where(is_blurred[:, None], -embed(batch), embed(batch))

    held_out_images = get_face_images()[::4].clone()
    held_out_images[:, 0, ::2] = 0  # Every clean image gets sharp edges.
    held_out_images[:, 0, 1::2] = 255
    distractors = torch.empty(0, 40)
    assert "fewer of the damaged" in compare_models(embed, embed_only_sharp_images, held_out_images, distractors).harm
    assert compare_models(embed, embed, held_out_images, distractors).harm is None


@pytest.mark.parametrize(
    ("image_count", "track_count", "expected"), [(100, 0, 0.3), (8000, 0, 0.45), (8000, 50, 0.45), (8000, 436, 0.85)]
)
def test_default_blend_grows_with_the_photos_and_the_footage(image_count, track_count, expected):
    assert FinetuneConfig().resolve_blend(image_count, track_count) == pytest.approx(expected)
    assert FinetuneConfig(blend=0.9).resolve_blend(image_count, track_count) == 0.9


def test_has_a_keyword_argument_for_every_setting():
    parameters = inspect.signature(finetune).parameters
    for field in fields(FinetuneConfig):
        assert parameters[field.name].default == field.default


@pytest.mark.cuda
def test_gpu_tuning_gives_the_update_of_the_cpu(trained_network, caplog):
    images = get_face_images()[::4]
    anchors = F.normalize(trained_network(to_model_input(images))).detach()
    updates = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        network = copy.deepcopy(trained_network).to(device)
        train_network(network, images.to(device), anchors.to(device), FinetuneConfig(steps=20), blend=1)
        assert torch.equal(network.trunk[1].running_var.cpu(), trained_network.trunk[1].running_var)
        updates.append((network.embed[1].weight.cpu() - trained_network.embed[1].weight).flatten())
    assert F.cosine_similarity(*updates, dim=0) > 0.9
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.upstream
@pytest.mark.cuda(simulated=False)
def test_finetunes_the_graph_of_an_r50_on_a_gpu(upstream, faces, tmp_path, monkeypatch):
    # An untrained network cannot separate identities.
    monkeypatch.setattr(images, "cluster_embeddings", lambda embeddings, _: [[i] for i in range(len(embeddings))])
    _, network, _ = convert_file(export_host_network(upstream, "r50", tmp_path))
    figures = finetune(network, faces, steps=40, lr=3e-4).comparison.figures
    assert figures["Rank-1 in the old gallery, simulated 14 px (%)"][1] > 0
    assert np.isfinite(list(figures.values())).all()


@pytest.mark.upstream
def test_insightface_loads_the_result_and_gives_our_embeddings(real_models, faces, tmp_path):
    insightface_app = pytest.importorskip("insightface.app")
    pack_directory = tmp_path / "models" / "robust"
    output_path = pack_directory / "robust.onnx"
    run_darface("finetune", real_models / "w600k_mbf.onnx", faces, "--out", output_path, "--steps", 10)
    shutil.copy(real_models / "det_500m.onnx", pack_directory)
    analysis = insightface_app.FaceAnalysis("robust", str(tmp_path), providers=["CPUExecutionProvider"])
    batch = get_face_images()[:4]
    bgr_images = [np.ascontiguousarray(image[..., ::-1]) for image in batch.numpy()]
    expected = analysis.models["recognition"].get_feat(bgr_images)
    np.testing.assert_allclose(load_model(output_path)(to_model_input(batch)), expected, atol=1e-3)
