import pickle

import pytest

from darface_plugin.data import ImageFolder, list_images, open_source
from darface_plugin.errors import DArFaceError
from tests.data.sets import read_items, write_files

# In torchvision's order: by code point, with a directory's own files before its subdirectories.
NAMES = ["10/a.jpg", "9/B.PNG", "9/a.Jpeg", "9/z.bmp", "9/a/1.jpg", "9/a b/1.jpg", "9/a/c/1.jpg", "Zoë Ñ/é 1.webp"]
LABELS = [0, 1, 1, 1, 1, 1, 1, 2]


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / "faces", {name: name.encode() for name in reversed(NAMES)})


def test_lists_paths_and_labels_in_sorted_order(root):
    source = open_source(root)
    assert source.classes == ["10", "9", "Zoë Ñ"]
    assert read_items(source) == [(name.encode(), label) for name, label in zip(NAMES, LABELS)]
    assert [source.path(index) for index in range(len(source))] == [root / name for name in NAMES]
    assert source.name(-1) == str(root / NAMES[-1])
    assert source.max_label() == (2, True)
    assert read_items(pickle.loads(pickle.dumps(source))) == read_items(source)


def test_matches_torchvision_image_folder(root):
    reference = pytest.importorskip("torchvision").datasets.ImageFolder(str(root))
    source = ImageFolder(root)
    assert [(source.name(index), label) for index, label in enumerate(source.labels)] == reference.samples


def test_ignores_unrelated_files_and_cyclic_links(root):
    expected_items = read_items(ImageFolder(root))
    expected_paths = list_images(root)
    ignored = [".git/1.jpg", "__MACOSX/9/1.jpg", "9/._a.jpg", "9/Thumbs.db", "9/.cache/1.jpg", "0 notes/a.txt", "a.csv"]
    write_files(root, dict.fromkeys(ignored, b""))
    (root / "1 empty").mkdir()
    (root / "9" / "again").symlink_to(root / "9")
    (root / "9" / "a" / "top").symlink_to(root)
    for name, target in {"all": root, "above": root.parent, "alias": root / "10", "old.txt": "gone"}.items():
        (root / name).symlink_to(target)
    assert read_items(ImageFolder(root)) == expected_items
    assert list_images(root) == expected_paths
    assert sorted(expected_paths) == sorted(root / name for name in NAMES)


def test_follows_link_to_identity_directory(root, tmp_path):
    (root / "linked").symlink_to(write_files(tmp_path / "elsewhere", {"1.jpg": b"linked"}))
    assert read_items(ImageFolder(root))[-1] == (b"linked", 3)


def test_reads_files_after_working_directory_changes(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    source = ImageFolder("faces")
    monkeypatch.chdir(root)
    assert source.read(0) == (b"10/a.jpg", 0)


@pytest.mark.parametrize("splits", [["imgs"], ["train", "val"], ["train/images", "val/images"]])
def test_rejects_parent_of_dataset_directory(tmp_path, splits):
    write_files(tmp_path, {f"{split}/{identity}/1.jpg": b"" for split in splits for identity in "abc"})
    with pytest.raises(DArFaceError, match="further down"):
        ImageFolder(tmp_path)


def test_accepts_several_subdirectories_per_identity(tmp_path):
    write_files(tmp_path, {f"{identity}/{video}/1.jpg": b"" for identity in range(12) for video in range(20)})
    assert len(ImageFolder(tmp_path).classes) == 12


def test_reports_broken_links_and_unsupported_formats(root):
    write_files(root, {"9/thumb.gif": b"", "9/a.heic": b""})
    assert len(ImageFolder(root)) == len(NAMES)
    (root / "J. Smith").symlink_to("unmounted")
    with pytest.raises(DArFaceError, match=r"J\. Smith.*unmounted"):
        ImageFolder(root)
    (root / "J. Smith").unlink()
    write_files(root, {f"10/{number}.avif": b"" for number in range(4)})
    for read in (ImageFolder, list_images):
        with pytest.raises(DArFaceError, match="5 in another format"):
            read(root)


def test_reports_record_file_with_other_name(tmp_path):
    write_files(tmp_path, {"mydata.rec": b"", "mydata.idx": b""})
    for path in (tmp_path, tmp_path / "mydata.rec"):
        with pytest.raises(DArFaceError, match=r"mydata\.rec\. Rename"):
            open_source(path)


def test_reports_invalid_dataset_directory(root):
    with pytest.raises(DArFaceError, match="1 images outside any subdirectory"):
        open_source(root / "10")
    with pytest.raises(DArFaceError, match="No such file"):
        open_source(root / "none")
    (root / "train.rec").touch()
    with pytest.raises(DArFaceError, match=r"train\.idx.*rec2idx"):
        open_source(root)
