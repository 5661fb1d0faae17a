"""The format of `_manifest.csv`."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.alignment.manifest import HEADER, MANIFEST_NAME, ManifestRow, encode_rows, read_manifest
from darface_plugin.errors import DArFaceError

ROW = ManifestRow("/videos", "cam.mp4", "ab12", 3, 0.125, 2, (-1.5, 2, 30.5, 40), 0.75, "cam/1.png", output_hash="cd")
FILE_NAMES = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), min_size=1)


def write_manifest(directory, content):
    (directory / MANIFEST_NAME).write_bytes(content)
    return directory


@given(st.lists(FILE_NAMES | st.sampled_from(["=1+1", "'a", "a\r\nb", '"', "caf\udce9"]), max_size=3))
def test_round_trips_any_file_name(tmp_path_factory, names):
    rows = [ROW._replace(source_file=name, message=name) for name in names]
    assert read_manifest(write_manifest(tmp_path_factory.mktemp("manifest"), HEADER + encode_rows(rows))) == rows


def test_escapes_file_name_that_spreadsheet_would_evaluate():
    line = encode_rows([ROW._replace(source_file="=1+1.jpg", output_file="@a.png")]).decode()
    assert {"'=1+1.jpg", "'@a.png"} < set(next(csv.reader([line])))


def test_accepts_byte_order_mark_blank_lines_and_unix_line_endings(tmp_path):
    content = b"\xef\xbb\xbf" + (HEADER + b"\n" + encode_rows([ROW]) + b"\n").replace(b"\r", b"")
    assert read_manifest(write_manifest(tmp_path, content)) == [ROW]


def test_omits_incomplete_last_row(tmp_path):
    encoded_row = encode_rows([ROW])
    for length in range(len(encoded_row)):
        assert read_manifest(write_manifest(tmp_path, HEADER + encoded_row + encoded_row[:length])) == [ROW]


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "the header"),
        (HEADER.replace(b",", b";"), "the header"),
        (HEADER + b"a,b\r\n" + encode_rows([ROW]), "line 2"),
        (HEADER + encode_rows([ROW]).replace(b"aligned", b"other"), "line 2"),
        (HEADER + encode_rows([ROW._replace(output_file="../1.png")]), "outside the output directory"),
        (HEADER + encode_rows([ROW._replace(output_file="/1.png")]), "outside the output directory"),
    ],
)
def test_reports_malformed_manifest(tmp_path, content, message):
    with pytest.raises(DArFaceError, match=message):
        read_manifest(write_manifest(tmp_path, content))


def test_reports_missing_manifest(tmp_path):
    with pytest.raises(DArFaceError, match="output directory of `darface align`"):
        read_manifest(tmp_path)
