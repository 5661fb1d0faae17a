"""`darface finetune --footage`, with the built-in identities as tracks from a low-resolution camera."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin import CameraDamage, DArFaceError
from darface_plugin.data import read_image, to_model_input, write_image
from darface_plugin.data.built_in import load_built_in_images
from darface_plugin.evaluation.report import Report
from darface_plugin.evaluation.track_set import TrackSet
from darface_plugin.evaluation.tracks import exclude_training_tracks
from darface_plugin.models.metadata import make_metadata, read_metadata
from darface_plugin.training.finetune import finetune, footage
from darface_plugin.training.finetune.comparison import add_impostor_pairs, describe_track_harm
from darface_plugin.training.finetune.tuning import FinetuneConfig, compute_pair_loss, sample_track_pairs, train_network
from tests.evaluation import sets
from tests.models.graphs import trace_module
from tests.models.recognizer import Recognizer
from tests.support import run_darface

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LABELS = np.arange(40).repeat(5)
START_FRAMES = np.arange(40) // 8 * 100  # Five groups of eight concurrent tracks.
HELD_OUT_LABELS = range(16, 24)


@functools.cache
def make_frames(side=18):
    images, labels = load_built_in_images()
    indices = np.concatenate([np.flatnonzero(labels == label)[:5] for label in np.unique(labels)])
    faces = to_model_input(torch.from_numpy(images[indices]))
    damaged = CameraDamage(side=(side, side))(faces, torch.Generator().manual_seed(0))
    return ((damaged + 1) * 127.5).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def write_tracks(directory, frames):
    sets.write_tracks(directory, LABELS, frames, START_FRAMES, np.full(len(LABELS), 12))
    return directory


@pytest.fixture(scope="module")
def tracks(tmp_path_factory):
    return write_tracks(tmp_path_factory.mktemp("tracks"), make_frames())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for index, image in enumerate(load_built_in_images()[0]):
        write_image(directory / f"{index}.png", image, sync=False)
    return directory


@pytest.fixture(scope="module")
def run(tmp_path_factory, photos, tracks):
    """Return the paths of the old and the new model, and the output of the command."""
    old_path = trace_module(Recognizer(), tmp_path_factory.mktemp("models") / "old.onnx")
    new_path = old_path.with_name("new.onnx")
    output = run_darface(
        "finetune", old_path, photos, "--footage", tracks, "--out", new_path, "--steps", 3, "--set", "lr=0"
    )
    return old_path, new_path, output


def test_command_reports_the_split_and_the_held_out_tracks(run):
    _, _, output = run
    assert "160 faces in 32 tracks for training, and 40 faces in 8 tracks held out" in output
    assert "from 28 pairs of tracks" in output
    assert "tar@far=1e-1" in output
    assert "all pairs of tracks count as different people" not in output


def test_eval_scores_all_models_on_the_held_out_tracks_only(run, tracks, tmp_path):
    old_path, new_path, _ = run
    output = run_darface("eval", old_path, new_path, "--tracks", tracks, "--json", tmp_path / "rows.json")
    assert "40 faces in 8 tracks" in output
    assert "32 tracks are excluded" in output
    assert {row.get("difference", 0) for row in json.loads((tmp_path / "rows.json").read_text())} == {0}
    assert "200 faces in 40 tracks" in run_darface("eval", old_path, "--tracks", tracks)


def test_eval_refuses_a_training_video_that_was_aligned_again(run, tmp_path):
    with pytest.raises(DArFaceError, match="received only training tracks"):
        run_darface("eval", run[1], "--tracks", write_tracks(tmp_path, make_frames(side=20)))


def test_eval_refuses_labelled_copies_of_training_tracks(run, tracks, tmp_path):
    for label in HELD_OUT_LABELS:
        shutil.copytree(tracks / "cam1" / f"track_{label + 1:04}", tmp_path / f"person {label}")
    assert "rank1" in run_darface("eval", run[1], "--folder", tmp_path, "--aligned")
    shutil.copytree(tracks / "cam1" / "track_0001", tmp_path / "ada")
    with pytest.raises(DArFaceError, match=r"received 5 from its footage, such as .*ada"):
        run_darface("eval", run[1], "--folder", tmp_path, "--aligned")


def test_derived_model_inherits_the_record(run):
    metadata = read_metadata(run[1])
    assert (metadata.footage.video_hashes, len(metadata.footage.face_hashes)) == ({"a1"}, 160)
    assert make_metadata(metadata.normalization, "export", run[1]).footage == metadata.footage


def test_directory_without_a_manifest_has_the_same_split(tracks, tmp_path):
    shutil.copytree(tracks / "cam1", tmp_path / "copy")
    result = footage.read_footage(tmp_path / "copy")
    assert torch.equal(result.images, footage.read_footage(tracks).images)
    assert len(add_impostor_pairs(result.held_out_tracks).concurrent_tracks) == 28
    remaining = exclude_training_tracks(TrackSet.from_folder(tracks), {tmp_path: result.record})
    assert [key.track - 1 for key in remaining.keys] == list(HELD_OUT_LABELS)


def test_training_tracks_follow_the_corrections(tracks, tmp_path):
    corrected = shutil.copytree(tracks, tmp_path / "corrected")
    (corrected / ".replaced").mkdir()
    (corrected / "cam1" / "track_0040").rename(corrected / ".replaced" / "track_0040")
    (corrected / "cam1" / "track_0001" / "frame_000000.png").rename(corrected / "cam1" / "track_0002" / "moved.png")
    result = footage.read_footage(corrected)
    assert result.track_sizes[:3].tolist() == [4, 6, 5]
    assert len(result.images) + len(result.held_out_tracks) == 195


def test_python_api_judges_tracks_without_a_manifest(photos, tracks, tmp_path):
    shutil.copytree(tracks / "cam1", tmp_path / "copy")
    comparison = finetune(Recognizer(), photos, footage=tmp_path / "copy", steps=2, lr=0).comparison
    assert comparison.harm is None
    assert {(row["model"], row["condition"]) for row in comparison.tracks.rows} == {("Before", "all"), ("After", "all")}


def test_bounds_the_faces_of_a_track_and_of_each_part(tracks, monkeypatch):
    monkeypatch.setattr(footage, "MAX_FACES_PER_TRACK", 3)
    monkeypatch.setattr(footage, "MAX_TRAINING_FACE_COUNT", 31)
    monkeypatch.setattr(footage, "MAX_HELD_OUT_FACE_COUNT", 10)
    result = footage.read_footage(tracks)
    assert result.track_sizes.tolist() == [3] * 10
    assert result.held_out_tracks.timestamps[:3].tolist() == [20.0, 20.6, 21.2]
    assert len(result.held_out_tracks) == 9


@pytest.mark.parametrize(("name", "message"), [("missing", "missing"), ("flat", "at least 20 tracks.*received 1")])
def test_rejects_a_directory_without_tracks(tmp_path, name, message):
    for index, frame in enumerate(make_frames()[:30]):
        write_image(tmp_path / "flat" / f"{index}.png", frame, sync=False)
    with pytest.raises(DArFaceError, match=message):
        footage.read_footage(tmp_path / name)


def test_sends_blurry_faces_to_footage(tracks):
    with pytest.raises(DArFaceError, match=r"expected sharp faces.*as --footage"):
        finetune(Recognizer(), tracks)


def test_side_range_follows_the_footage_unless_it_is_set():
    small_range = footage.choose_side_range(torch.from_numpy(make_frames(side=18)))
    large_range = footage.choose_side_range(torch.from_numpy(make_frames(side=44)))
    assert small_range[0] <= 18 <= small_range[1] < 44
    assert 18 < large_range[0] <= 44 <= large_range[1]
    assert FinetuneConfig().make_camera_damage(large_range).side == large_range
    assert FinetuneConfig(side=(9, 10)).make_camera_damage(large_range).side == (9, 10)


def test_preview_shows_the_damage_above_the_footage(photos, tracks, tmp_path):
    output = run_darface("preview", photos, "--footage", tracks, "--out", tmp_path / "p.png", "--set", "side=(9,10)")
    assert "side=(9, 10)" in output
    sheet = read_image(tmp_path / "p.png", None)
    assert len(sheet) == 3 * 116
    np.testing.assert_array_equal(sheet[232:344, 48:160], make_frames()[0])


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 12), st.integers(0, 99))
def test_pairs_have_two_faces_of_one_track_and_no_track_twice(sizes, pair_count, seed):
    torch.manual_seed(seed)
    track_sizes = torch.tensor(sizes)
    labels = torch.arange(len(sizes)).repeat_interleave(track_sizes)
    first, second = sample_track_pairs(track_sizes, pair_count).chunk(2)
    assert torch.equal(labels[first], labels[second])
    assert len(labels[first].unique()) == len(first) == min(pair_count, len(sizes))
    assert torch.equal(first != second, track_sizes[labels[first]] > 1)


def test_pair_loss_matches_its_formula():
    embeddings = F.normalize(torch.randn(8, 5, generator=torch.Generator().manual_seed(0)) + 0.5)
    cosines = (embeddings @ embeddings.T).numpy()
    losses = []
    other_cosines = []
    for index in range(8):
        positive = cosines[index, (index + 4) % 8]
        others = np.array([cosines[index, other] for other in range(8) if other % 4 != index % 4])
        losses.append(np.log1p(np.exp(16 * (others[others <= positive] - positive)).sum()))
        other_cosines += others.tolist()
    assert np.mean(other_cosines) > 0
    assert compute_pair_loss(embeddings).item() == pytest.approx(np.mean(losses) + 3 * np.mean(other_cosines), rel=1e-5)


def test_footage_term_brings_the_faces_of_a_track_together(tracks):
    data = footage.read_footage(tracks)
    images = torch.from_numpy(load_built_in_images()[0][::4])
    pair_indices = torch.cat([torch.arange(0, 160, 5), torch.arange(1, 160, 5)])
    losses = []
    for footage_weight in (0, 1):
        torch.manual_seed(0)
        network = Recognizer()
        anchors = F.normalize(network(to_model_input(images))).detach()
        config = FinetuneConfig(steps=40, batch_size=16, lr=0.02, footage_weight=footage_weight)
        train_network(network, images, anchors, config, 1, data)
        losses.append(compute_pair_loss(network(to_model_input(data.images[pair_indices]))).item())
    assert losses[1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("fields", "is_harm"),
    [
        ({"difference": -3, "interval": [-7, 1]}, True),
        ({"difference": -3, "interval": [-13, 7]}, False),
        ({"difference": -3}, True),
        ({"difference": -1}, False),
        ({"difference": -9, "condition": "16-32px"}, False),
    ],
)
def test_detects_a_loss_on_held_out_tracks(fields, is_harm):
    report = Report(rows=[{"condition": "all", "metric": "tar@far=1e-2", **fields}])
    assert (describe_track_harm(report) is not None) == is_harm
