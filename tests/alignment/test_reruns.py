"""A second run of `darface align` gives the result of a fresh one, and loses nothing."""

import os
import shutil

import pytest

from darface_plugin.alignment.output import open_output_directory
from darface_plugin.data import write_image
from darface_plugin.errors import DArFaceError
from tests.alignment.fakes import list_image_names, make_face, make_photo, read_tree, shows_face

ADA, BOB, EVE = 160, 200, 240


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "photos"
    write_image(directory / "ada" / "1.bmp", make_face(60, ADA))
    write_image(directory / "bob" / "1.bmp", make_face(60, BOB))
    write_image(directory / "bob" / "empty.bmp", make_photo(60, 60))
    return directory


@pytest.fixture
def out(tmp_path):
    return tmp_path / "faces"


def swap_names(source, out):
    (source / "ada").rename(source / "temporary")
    (source / "bob").rename(source / "ada")
    (source / "temporary").rename(source / "bob")


def replace_photo_with_same_size_and_mtime(source, out):
    status = (source / "ada" / "1.bmp").stat()
    write_image(source / "ada" / "1.bmp", make_face(60, EVE))
    os.utime(source / "ada" / "1.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))


def delete_identity(source, out):
    shutil.rmtree(source / "ada")


def add_photo_with_same_stem(source, out):
    write_image(source / "ada" / "1.png", make_face(60, EVE))


def damage_photo(source, out):
    (source / "ada" / "1.bmp").write_bytes(b"BM")


def truncate_output(source, out):
    (out / "ada" / "1.png").write_bytes(b"")


def truncate_manifest_row(source, out):
    with (out / "_manifest.csv").open("ab") as file:
        file.write(b"/photos,eve/1.bmp,12ab")


@pytest.mark.parametrize(
    "change",
    [
        swap_names,
        replace_photo_with_same_size_and_mtime,
        delete_identity,
        add_photo_with_same_stem,
        damage_photo,
        truncate_output,
        truncate_manifest_row,
    ],
)
def test_rerun_after_change_equals_fresh_run(run_align, source, out, tmp_path, change):
    run_align(source, out)
    change(source, out)
    run_align(source, out)
    run_align(source, tmp_path / "fresh")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


@pytest.mark.parametrize("option", ["--keep-all", "--all-faces"])
def test_rerun_without_option_equals_fresh_run(run_align, source, out, tmp_path, option):
    run_align(source, out, option)
    run_align(source, tmp_path / "fresh")
    assert list_image_names(out) != list_image_names(tmp_path / "fresh")
    run_align(source, out)
    assert read_tree(out) == read_tree(tmp_path / "fresh")


def test_rerun_after_interruption_equals_fresh_run(run_align, session, source, out, tmp_path):
    for index in range(70):
        write_image(source / "eve" / f"{index}.bmp", make_face(60, EVE))
    session.max_call_count = 30
    with pytest.raises(AssertionError):  # The exit code of Ctrl-C.
        run_align(source, out)
    assert 0 < len(list_image_names(out)) < 72
    session.max_call_count = 10_000
    run_align(source, out)
    run_align(source, tmp_path / "fresh")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


def test_never_deletes_images_that_user_added_or_edited(run_align, source, out):
    run_align(source, out)
    for name in ("ada/added.png", "ada/1.png", "bob/1.png"):
        write_image(out / name, make_face(112, EVE))
    shutil.rmtree(source / "ada")
    write_image(source / "bob" / "1.bmp", make_face(60, ADA))
    assert "not in the manifest: 2" in run_align(source, out)
    assert all(shows_face(out / name, EVE) for name in ("ada/added.png", "ada/1.png", ".replaced/bob/1.png"))
    assert shows_face(out / "bob" / "1.png", ADA)


def test_keeps_both_sources_and_rejects_name_clash(run_align, source, out, tmp_path):
    write_image(tmp_path / "second" / "ada" / "2.bmp", make_face(60, ADA))
    for directory in (source, tmp_path / "second", source):
        run_align(directory, out)
    assert list_image_names(out) == ["ada/1.png", "ada/2.png", "bob/1.png"]
    assert "bob/empty.bmp" in (out / "_no_face.txt").read_text()
    expected_tree = read_tree(out)
    write_image(tmp_path / "second" / "Bob" / "1.jpg", make_face(60, EVE))
    source.rename(tmp_path / "unmounted")
    with pytest.raises(DArFaceError, match=r"name clash at Bob/1 with the faces of .*photos"):
        run_align(tmp_path / "second", out)
    assert read_tree(out) == expected_tree


def test_single_file_source_keeps_results_of_its_siblings(run_align, source, out):
    write_image(source / "ada" / "2.bmp", make_face(60, ADA))
    run_align(source / "ada" / "1.bmp", out)
    run_align(source / "ada" / "2.bmp", out)
    assert list_image_names(out) == ["1.png", "2.png"]


def test_moved_source_takes_over_its_results(run_align, source, out, tmp_path):
    run_align(source, out)
    moved_source = source.rename(tmp_path / "moved")
    run_align(moved_source, out)
    run_align(moved_source, tmp_path / "fresh")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


@pytest.mark.parametrize("state", ["missing", "empty", "broken links"])
def test_unavailable_source_deletes_nothing(run_align, source, out, state):
    run_align(source, out)
    expected_tree = read_tree(out)
    shutil.rmtree(source)
    if state != "missing":
        (source / "ada").mkdir(parents=True)
    if state == "broken links":
        (source / "ada" / "1.bmp").symlink_to("unmounted.bmp")
    with pytest.raises(DArFaceError, match="readable"):
        run_align(source, out)
    assert read_tree(out) == expected_tree


def test_takes_over_directory_without_manifest(run_align, source, out):
    """Release 0.2.0 wrote the faces and `_no_face.txt`, but no manifest."""
    run_align(source, out, "--keep-all")
    (out / "_manifest.csv").unlink()
    write_image(out / "bob" / "1.png", make_face(112, EVE))
    write_image(out / "eve" / "1.png", make_face(112, EVE))
    output = run_align(source, out)
    assert list_image_names(out) == ["ada/1.png", "bob/1.png", "eve/1.png"]
    assert list_image_names(out / ".replaced") == ["bob/1.png", "bob/empty.png"]
    assert shows_face(out / "bob" / "1.png", BOB) and shows_face(out / ".replaced" / "bob" / "1.png", EVE)
    assert "not in the manifest: 1, such as 'eve/1.png'" in output


@pytest.mark.parametrize("name", ["photos", "photos/faces", ".", "others"])
def test_rejects_output_directory_with_other_images(run_align, source, tmp_path, name):
    write_image(tmp_path / "others" / "1.png", make_face(50))
    expected_tree = read_tree(tmp_path)
    with pytest.raises(DArFaceError, match="OUT"):
        run_align(source, tmp_path / name)
    assert read_tree(tmp_path) == expected_tree


def test_rejects_concurrent_run(run_align, source, out):
    with open_output_directory(out), pytest.raises(DArFaceError, match="another `darface align`"):
        run_align(source, out)
