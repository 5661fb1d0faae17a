"""The IJB protocol, and the parsing of its meta files."""

import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.data.template import TEMPLATE, align_face
from darface_plugin.errors import DArFaceError
from darface_plugin.evaluation import tables
from darface_plugin.evaluation.ijb import IJB, embed_templates, evaluate_ijb
from darface_plugin.evaluation.tables import read_table
from tests.evaluation import sets

LABELS, IMAGES = sets.draw_faces(people=10, images_per_identity=6)
TEMPLATE_COLUMNS = {"template_id": int, "subject_id": int}


@pytest.fixture(scope="module")
def original_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ijb")
    sets.write_ijb(root, LABELS, IMAGES)
    return root


@pytest.fixture
def root(original_root, tmp_path):
    return shutil.copytree(original_root, tmp_path / "IJBC")


def get_metadata(ijb):
    arrays = [ijb.landmarks, ijb.detector_scores, ijb.templates, ijb.media, ijb.is_genuine]
    arrays += [*ijb.pairs, *ijb.identification_lists]
    return [np.asarray(array).tolist() for array in arrays]


@pytest.mark.parametrize("name", ["ijbb", "ijbc"])
def test_metrics_match_brute_force(tmp_path, name):
    templates, media, weights = sets.write_ijb(tmp_path, LABELS, IMAGES, name)
    ijb = IJB.from_folder(tmp_path)
    report = evaluate_ijb(sets.embed_cell_means, ijb, model="m")

    vectors = sets.compute_reference_vectors(IMAGES) * weights[:, None]
    template_ids = np.unique(templates)
    pooled = np.zeros((len(template_ids), vectors.shape[1]))
    for index, template_id in enumerate(template_ids):
        is_member = templates == template_id
        for media_id in set(media[is_member]):
            pooled[index] += vectors[is_member & (media == media_id)].mean(0)
    assert embed_templates(sets.embed_cell_means, ijb, title="m") == pytest.approx(pooled, abs=1e-4)

    is_gallery = template_ids % 100 == 7
    subjects = template_ids // 100
    scores = sets.compute_cosines(pooled[~is_gallery], pooled[is_gallery])
    is_genuine = subjects[~is_gallery, None] == subjects[is_gallery]
    is_own_gallery = subjects[~is_gallery, None] % 2 == subjects[is_gallery] % 2
    values = sets.get_figures(report)
    assert values["1:1", "tar@far=1e-2"] == pytest.approx(
        sets.compute_tar_percent(scores[is_genuine], scores[~is_genuine], 0.01)
    )
    assert ("1:1", "tar@far=1e-3") not in values
    assert ("1:1 nearest FAR", "tar@far=1e-3") not in values
    for rank in (1, 5):
        assert values["1:N merged galleries", f"rank{rank}"] == pytest.approx(
            sets.compute_rank_percent(scores, is_genuine, rank)
        )
        separate = sets.compute_rank_percent(np.where(is_own_gallery, scores, -2), is_genuine, rank)
        assert values["1:N separate galleries", f"rank{rank}"] == pytest.approx(separate)
    assert values["1:N merged galleries", "rank1"] < values["1:N separate galleries", "rank1"]
    assert {row["protocol"] for row in report.rows} == {name}


def test_alignment_inverts_rotation_and_scale():
    doubled = IMAGES[0].repeat(2, 0).repeat(2, 1)
    x, y = (2 * TEMPLATE + 0.5).T
    aligned = align_face(np.ascontiguousarray(np.rot90(doubled)), np.stack([y, 223 - x], axis=1))
    assert np.abs(aligned.astype(int) - IMAGES[0]).max() <= 1


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \r,,\r").rstrip(),
        lambda text: re.sub("[ ,]", "\t", text),
        lambda text: re.sub("[ ,]", "; ", text).lower(),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text.replace(" ", ",")),
        lambda text: re.sub(r"(?m)^(\w+),(\w+),(.+)$", r"\3,\2,\1", text),
        lambda text: text.replace("TEMPLATE_ID,SUBJECT_ID,FILENAME\n", "").replace(" ", "  "),
        lambda text: text.replace("TEMPLATE_ID", "sep=,\nIJB-C, 1:N\nTEMPLATE_ID"),
    ],
    ids=["windows", "empty rows", "tabs", "semicolons", "quotes", "column order", "no header", "titles"],
)
def test_meta_file_variants_are_parsed_identically(original_root, root, rewrite):
    for path in list((root / "meta").iterdir()):
        path.write_bytes(rewrite(path.read_text()).encode())
        path.rename(path.with_name(path.name.upper()))
    assert get_metadata(IJB.from_folder(root)) == get_metadata(IJB.from_folder(original_root))


@pytest.mark.parametrize(
    ("file_name", "pattern", "replacement", "message"),
    [
        ("face_tid_mid.txt", r"3.png 8 ", "3.png 8.5 ", r"line 3: .*'3.png 8.5 1'"),
        ("face_tid_mid.txt", r"3.png.*\n", "", "expected 59 rows"),
        ("name_5pts_score.txt", r"(1.png.*\n)(2.png.*\n)", r"\2\1", "another order"),
        ("name_5pts_score.txt", r"(2.png \d+)\.", r"\1,", "line 2"),
        ("name_5pts_score.txt", r"2.png \S+", "2.png nan", "other values for 2.png"),
        ("name_5pts_score.txt", r"2.png.*", "2.png" + " 1" * 11, "other values for 2.png"),
        ("name_5pts_score.txt", r" \S+\n", " 0\n", "none in template 7"),
        ("name_5pts_score.txt", r"2.png", "gone.png", "1 missing, such as gone.png"),
        ("template_pair_label.txt", r"7 8 1", "7 9999 1", "template 9999"),
        ("template_pair_label.txt", r"7 8 1", "7 8 2", "labels 0 and 1"),
        ("template_pair_label.txt", r"7 8 1", "7 8 1 1", "line 1"),
        ("template_pair_label.txt", r"(?s).*", "", "received none"),
        ("1N_probe_mixed.csv", r"8,50", "8,51", "several for template 8"),
        ("1N_probe_mixed.csv", r"TEMPLATE_ID,SUBJECT_ID", "SUBJECT_ID,T", "header"),
        ("1N_probe_mixed.csv", r"TEMPLATE_ID.*\n8", "T,S\nx8", "header"),
        ("1N_gallery_G1.csv", r"7,50", "7,51", "2 for subject 51"),
        ("1N_gallery_G1.csv", r"7,50", "7,99", "no subject 50"),
    ],
)
def test_faults_in_meta_files_are_named(root, file_name, pattern, replacement, message):
    path = root / "meta" / f"ijbc_{file_name}"
    path.write_text(re.sub(pattern, replacement, path.read_text(), count=1))
    with pytest.raises(DArFaceError, match=message):
        IJB.from_folder(root)


def test_identification_needs_all_of_its_files_or_none(root):
    (root / "meta" / "ijbc_1N_gallery_G2.csv").unlink()
    with pytest.raises(DArFaceError, match="ijbc_1N_gallery_G2"):
        IJB.from_folder(root)
    for path in (root / "meta").glob("*.csv"):
        path.unlink()
    report = evaluate_ijb(sets.embed_cell_means, IJB.from_folder(root), model="m")
    assert {row["condition"] for row in report.rows} == {"1:1", "1:1 nearest FAR"}
    assert "1:N is omitted" in report.notes[-1]


def test_table_over_the_size_limit_is_refused(root, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 100)
    with pytest.raises(DArFaceError, match="at most 100 bytes"):
        IJB.from_folder(root)


@given(
    st.lists(st.tuples(st.integers(0, 2**62), st.integers(0, 2**62)), min_size=1),
    st.sampled_from([" ", "\t", ",", ";", "|", ", "]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_table_round_trips(tmp_path_factory, rows, separator, line_ending):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    lines = [f"{first}{separator}{second}" for first, second in [tuple(TEMPLATE_COLUMNS), *rows]]
    path.write_bytes(line_ending.join(lines).encode())
    assert read_table(path, TEMPLATE_COLUMNS, allow_header=True).tolist() == rows


@given(st.text('019.,; \t\n"e-x\0é').map(str.encode) | st.binary(), st.booleans())
def test_arbitrary_bytes_give_rows_or_an_input_error(tmp_path_factory, data, allow_header):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_bytes(data)
    try:
        assert len(read_table(path, TEMPLATE_COLUMNS, allow_header=allow_header)) > 0
    except DArFaceError as error:
        assert "noise.csv" in str(error)
