"""A second run of `darface align` on photos follows the source, keeps the user's corrections, and loses nothing."""

import os
import shutil
from pathlib import Path

import pytest

from darface_plugin.alignment.output import open_output_directory
from darface_plugin.data import ImageFolder, write_image
from darface_plugin.errors import DArFaceError
from tests.alignment.fakes import list_image_names, make_face, make_photo, read_images, read_tree, shows_face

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
def test_rerun_after_change_loses_nothing_and_equals_fresh_run(run_align, source, out, tmp_path, change):
    run_align(source, out)
    old_images = read_images(out)
    change(source, out)
    run_align(source, out)
    run_align(source, tmp_path / "fresh")
    assert read_images(out) == read_images(tmp_path / "fresh")
    assert set(old_images.values()) <= set(read_tree(out).values())
    run_align(source, out, "--prune")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


@pytest.mark.parametrize("option", ["--keep-all", "--all-faces"])
def test_rerun_without_option_equals_fresh_run(run_align, source, out, tmp_path, option):
    run_align(source, out, option)
    run_align(source, tmp_path / "fresh")
    assert list_image_names(out) != list_image_names(tmp_path / "fresh")
    run_align(source, out, "--prune")
    assert read_tree(out) == read_tree(tmp_path / "fresh")


def test_face_of_removed_photo_is_moved_aside_until_prune(run_align, source, out):
    run_align(source, out)
    (source / "ada" / "1.bmp").unlink()
    assert ".replaced: 1. --prune deletes them" in run_align(source, out)
    assert shows_face(out / ".replaced" / "ada" / "1.png", ADA)
    assert ImageFolder(out).classes == ["bob"] and list_image_names(out) == ["bob/1.png"]
    assert "--prune deleted: 1" in run_align(source, out, "--prune")
    assert not (out / ".replaced").exists()


def test_remounted_subdirectory_returns_with_its_corrections(run_align, source, out, tmp_path):
    write_image(source / "ada" / "2.bmp", make_face(60, EVE))
    run_align(source, out)
    (out / "ada" / "2.png").unlink()
    expected_images = read_images(out)
    (source / "ada").rename(tmp_path / "unmounted")
    run_align(source, out)
    assert list_image_names(out / ".replaced") == ["ada/1.png"]
    (tmp_path / "unmounted").rename(source / "ada")
    run_align(source, out)
    assert read_images(out) == expected_images and not (out / ".replaced").exists()


def rename_photo(source, out):
    (source / "ada" / "1.bmp").rename(source / "ada" / "renamed.bmp")


def append_metadata(source, out):
    with (source / "ada" / "1.bmp").open("ab") as file:
        file.write(b"metadata")


@pytest.mark.parametrize("correction", ["delete", "move", "edit"])
@pytest.mark.parametrize(
    "change, options",
    [(None, ()), (None, ("--prune",)), (None, ("--all-faces",)), (rename_photo, ()), (append_metadata, ())],
)
def test_correction_of_photo_stays(run_align, source, out, correction, change, options):
    run_align(source, out)
    if correction == "delete":
        (out / "ada" / "1.png").unlink()
    elif correction == "move":
        (out / "ada" / "1.png").rename(out / "bob" / "moved.png")
    else:
        write_image(out / "ada" / "1.png", make_face(112, EVE))
    expected_images = {name: data for name, data in read_images(out).items() if not name.startswith("bob/1")}
    if change:
        change(source, out)
    for _ in range(2):
        output = run_align(source, out, *options)
        assert {
            name: data for name, data in read_images(out).items() if not name.startswith("bob/1")
        } == expected_images
        assert "not in the manifest" not in output
        assert ("deleted or moved, and that were not written again: 1" in output) == (correction != "edit")
    if "--all-faces" in options:
        assert "because you corrected their faces: 1, such as 'ada/1.bmp'" in output
        assert (out / "bob" / "1_face01.png").exists()


@pytest.mark.parametrize("is_source_renamed", [False, True])
def test_renamed_identity_directory_stays(run_align, source, out, is_source_renamed):
    run_align(source, out)
    for directory in (out, source) if is_source_renamed else (out,):
        (directory / "ada").rename(directory / "Ada Lovelace")
    run_align(source, out)
    assert list_image_names(out) == ["Ada Lovelace/1.png", "bob/1.png"]


def test_moved_face_stays_with_its_identity_when_new_photo_needs_its_name(run_align, source, out):
    run_align(source, out)
    (out / "ada" / "1.png").rename(out / "bob" / "2.png")
    write_image(source / "bob" / "2.bmp", make_face(60, EVE))
    for _ in range(2):
        run_align(source, out)
        assert list_image_names(out) == ["bob/1.png", "bob/2.2.png", "bob/2.png"]
    assert shows_face(out / "bob" / "2.2.png", ADA) and shows_face(out / "bob" / "2.png", EVE)


def test_new_photo_under_name_of_deleted_face_is_aligned(run_align, source, out):
    run_align(source, out)
    (out / "ada" / "1.png").unlink()
    write_image(source / "ada" / "1.bmp", make_face(60, EVE))
    run_align(source, out)
    assert shows_face(out / "ada" / "1.png", EVE)


@pytest.mark.parametrize("is_change_reverted", [False, True])
@pytest.mark.parametrize("operation_count", range(7))
def test_interruption_is_never_taken_for_correction(
    run_align, source, out, tmp_path, monkeypatch, operation_count, is_change_reverted
):
    """The run is interrupted at each of its first renames, which include those that complete a written file."""
    run_align(source, out)
    swap_names(source, out)
    counter = iter(range(operation_count))

    def interrupt(function):
        def call_or_interrupt(*arguments):
            if next(counter, None) is None:
                raise KeyboardInterrupt
            return function(*arguments)

        return call_or_interrupt

    with monkeypatch.context() as patches, pytest.raises(AssertionError):  # The exit code of Ctrl-C.
        patches.setattr(os, "replace", interrupt(os.replace))
        patches.setattr(Path, "rename", interrupt(Path.rename))
        run_align(source, out)
    if is_change_reverted:
        swap_names(source, out)
    run_align(source, out)
    run_align(source, tmp_path / "fresh")
    assert read_images(out) == read_images(tmp_path / "fresh")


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
    write_image(source / "bob" / "1.bmp", make_face(64, ADA))
    assert "not in the manifest: 1" in run_align(source, out)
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
