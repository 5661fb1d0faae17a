"""Atomic file writes."""

import stat

import pytest

from darface_plugin._utils.files import atomic_write


def test_file_is_replaced_only_when_the_block_exits(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(b"old")
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_interrupted_write_keeps_the_file_and_removes_the_temporary_file(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_mode_and_symbolic_link_are_preserved(tmp_path):
    script = tmp_path / "train.py"
    link = tmp_path / "link.py"
    script.touch()
    script.chmod(0o750)
    link.symlink_to(script)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert script.read_bytes() == b"new"
    assert stat.S_IMODE(script.stat().st_mode) == 0o750


def test_new_file_gets_the_default_mode(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "atomic"):
        pass
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode
