"""Components that can be tested without a run: fingerprints, the package scan and the divergence monitor."""

import pytest
import torch

from darface_plugin._utils import fingerprints
from darface_plugin.errors import DArFaceError
from darface_plugin.host import scripts
from darface_plugin.host.checkpointer import MAX_NONFINITE_STEPS, DivergenceMonitor
from darface_plugin.host.scripts import find_published_parts
from tests.host.harness import MINI_HOST

SAMPLE_SOURCE = (
    'import os\n\nclass A(B):\n    def f(self, x=0, *a, y=False):\n        return f"{x:>{y}} é" + a[1:, 0]\n'
)


def compute_fingerprint(tmp_path, source):
    (tmp_path / "file.py").write_bytes(source.encode())
    return fingerprints.compute_fingerprint(tmp_path / "file.py")


def test_fingerprint_ignores_comments_and_line_endings_only(tmp_path):
    original = compute_fingerprint(tmp_path, SAMPLE_SOURCE)
    assert compute_fingerprint(tmp_path, "# a note\n" + SAMPLE_SOURCE.replace("\n", "  \r\n")) == original
    for old, new in [("x=0", "x=1"), ("x=0", "x=None"), ("y=False", "y=0"), ("1:,", ":1,")]:
        assert compute_fingerprint(tmp_path, SAMPLE_SOURCE.replace(old, new)) != original
    assert compute_fingerprint(tmp_path, "def (") is None


def test_fingerprint_is_the_same_in_every_python(tmp_path):
    """The table in fingerprints.py is only valid while this value holds."""
    assert compute_fingerprint(tmp_path, SAMPLE_SOURCE) == "e857cc1b1ebe1d2e"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("margin_loss", "margin", True),
        ("from losses import", "from my_losses import", False),
        ("PartialFC_V2(margin_loss", "PartialFC_V2(Wrapped(margin_loss)", False),
        ("    module_partial_fc = ", "    margin_loss = Mine()\n    module_partial_fc = ", False),
        ("= PartialFC_V2(", "= MyHead(", False),
    ],
)
def test_head_is_stock_only_if_the_script_uses_it_as_published(monkeypatch, old, new, expected):
    for name in ("partial_fc_v2.py", "losses.py"):
        monkeypatch.setitem(fingerprints.FINGERPRINTS, name, {fingerprints.compute_fingerprint(MINI_HOST / name)})
    source = (MINI_HOST / "train_v2.py").read_text()
    assert old in source
    assert find_published_parts(MINI_HOST, source.replace(old, new)) == (
        False,
        False,
        False,
        expected,
        True,
    )


def test_missing_packages_are_found_transitively_and_named_as_on_pypi(tmp_path, monkeypatch):
    (tmp_path / "tools").mkdir()
    (tmp_path / "train.py").write_text("import json\nfrom tools import scoring\n")
    (tmp_path / "tools" / "scoring.py").write_text("import train\nfrom sklearn.decomposition import PCA\n")
    monkeypatch.delitem(scripts.sys.modules, "sklearn", raising=False)
    monkeypatch.setattr(scripts.importlib.util, "find_spec", lambda name: None)
    assert scripts.find_missing_packages(scripts.scan_host_code(tmp_path / "train.py", tmp_path).packages) == [
        "scikit-learn"
    ]


class ConstantLossHead(torch.nn.Module):
    def forward(self, loss, labels):
        return torch.tensor(loss)


def test_only_consecutive_nonfinite_losses_stop_the_run():
    head = ConstantLossHead()
    labels = torch.tensor([0, 4])
    monitor = DivergenceMonitor(head, num_classes=5)
    for loss in [1.0, float("nan")] * MAX_NONFINITE_STEPS:
        head(loss, labels)
    monitor.check_before_save({})
    with pytest.raises(DArFaceError, match="NaN or infinity"):
        for _ in range(MAX_NONFINITE_STEPS):
            head(float("inf"), labels)


@pytest.mark.parametrize("label", [-1, 5])
def test_invalid_label_is_reported_at_the_next_save(label):
    head = ConstantLossHead()
    monitor = DivergenceMonitor(head, num_classes=5)
    for labels in ([0, 4], [3, label], [1, 2]):
        monitor.record_labels(torch.tensor(labels))
    with pytest.raises(DArFaceError, match=f"received {label}"):
        monitor.check_before_save({})
