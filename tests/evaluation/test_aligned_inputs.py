"""Evaluation of directories that `darface align` wrote, with a fake detector."""

import shutil
from pathlib import Path

import pytest

from darface_plugin.alignment import scrfd
from darface_plugin.data import write_image
from darface_plugin.evaluation.acquisition import find_acquisition_failures
from darface_plugin.evaluation.gallery import GallerySet
from darface_plugin.evaluation.track_set import TrackSet
from darface_plugin.evaluation.tracks import evaluate_tracks
from tests.alignment import fakes
from tests.evaluation import sets
from tests.support import run_darface


@pytest.fixture
def run_align(tmp_path, monkeypatch):
    """A function that aligns `tmp_path/source` into `tmp_path/aligned`."""
    monkeypatch.setattr(scrfd, "open_session", lambda path: fakes.FakeSession())
    detector_path = tmp_path / "det_fake.onnx"
    detector_path.write_bytes(b"fake")
    return lambda *options: run_darface(
        "align", tmp_path / "source", tmp_path / "aligned", "--detector", detector_path, *options
    )


@pytest.mark.parametrize("options", [(), ("--keep-all",), ("--keep-all", "--all-faces")])
def test_failures_are_the_source_files_with_no_output(run_align, tmp_path, options):
    write_image(tmp_path / "source/probes/ada/face.png", fakes.make_photo(120, 160, 40))
    write_image(tmp_path / "source/probes/ada/empty.png", fakes.make_photo(120, 160))
    write_image(tmp_path / "source/gallery/empty.png", fakes.make_photo(120, 160))
    (tmp_path / "source/probes/ada/damaged.jpg").write_text("damaged")
    run_align(*options)
    expected = ["ada/damaged.jpg"] if options else ["ada/damaged.jpg", "ada/empty.png"]
    assert find_acquisition_failures(tmp_path / "aligned" / "probes") == list(map(Path, expected))


def test_failures_follow_a_renamed_or_deleted_identity(run_align, tmp_path):
    for index, identity in enumerate(["ada", "bob", "eve"]):
        write_image(tmp_path / "source" / identity / "face.png", fakes.make_photo(120, 160, 40, green=255 - index))
        write_image(tmp_path / "source" / identity / "empty.png", fakes.make_photo(120, 160))
    write_image(tmp_path / "source" / "grace" / "empty.png", fakes.make_photo(120, 160))
    run_align()
    (tmp_path / "aligned" / "ada").rename(tmp_path / "aligned" / "Ada L")
    shutil.rmtree(tmp_path / "aligned" / "bob")
    expected = [Path(identity, "empty.png") for identity in ("Ada L", "eve", "grace")]
    assert find_acquisition_failures(tmp_path / "aligned") == expected


def test_aligned_badges_with_one_stem_are_one_identity(run_align, tmp_path):
    names = ["gallery/ada.bmp", "gallery/ada.png", "gallery/grace.png", "probes/Ada/1.png"]
    for index, name in enumerate(names):
        write_image(tmp_path / "source" / name, fakes.make_photo(120, 160, 40, green=255 - 20 * index))
    run_align()
    faces = GallerySet.from_folders(tmp_path / "aligned/gallery", tmp_path / "aligned/probes", aligned=True)
    assert faces.gallery_labels.tolist() == [0, 0, 1]
    assert faces.probe_labels.tolist() == [0]


def test_tracks_of_an_aligned_video_are_evaluated(run_align, tmp_path):
    frames = [fakes.make_frame((10 + index // 2, 20, 255), (100, 30 + index // 2, 150)) for index in range(20)]
    fakes.write_video(tmp_path / "source" / "cam1.mkv", frames)
    run_align("--detection-size", "160")
    tracks = TrackSet.from_folder(tmp_path / "aligned")
    assert tracks.concurrent_tracks.tolist() == [[0, 1]]
    values = sets.get_figures(evaluate_tracks(sets.embed_cell_means, tracks, model="m"))
    assert values["all", "tar@far=1e-1"] == 100
