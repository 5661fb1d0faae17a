"""`darface patch`, on variants of a training script."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from darface_plugin.errors import DArFaceError
from darface_plugin.host.patcher import add_lines, is_patched, patch_file, remove_lines
from tests.conftest import ROOT
from tests.support import run_darface

# A line that starts with + is one that the patcher should add.
ANNOTATED_SCRIPT = '''\
"""Trains a model, très vite."""
import os
os.environ["OMP_NUM_THREADS"] = "1"
+from darface_plugin import DArFace
import torch


def main(path):
    settings = get_config(path)
    net = build(settings)
    fc = Head(settings)
+    darface = DArFace.attach(net, fc, settings)
    first = 0
    step = 0
    for epoch in range(first, settings.epochs):
        for i, (x, y) in enumerate(loader):
+            x, y = darface.augment(x, y)
            step += 1
            features = net(x)
            loss: torch.Tensor = fc(features, y)
            loss.backward()
        for x, y in held_out:
            print(fc(net(x), y))
'''
AUGMENT_LINE = "+            x, y = darface.augment(x, y)\n"
ATTACH_LINE = "+    darface = DArFace.attach(net, fc, settings)\n"
FINISH_LINE = "+            loss = darface.finish(loss)\n"
COUNTER_LINE = "            step += 1\n"


def split_annotated_script(annotated_script):
    """Return the script without its + lines, and with them."""
    lines = annotated_script.splitlines(keepends=True)
    unpatched = "".join(line for line in lines if not line.startswith("+"))
    patched = "".join(line.removeprefix("+") for line in lines)
    return unpatched, patched


def edit_script(replacements):
    """Return ANNOTATED_SCRIPT with each (old, new) replacement applied."""
    script = ANNOTATED_SCRIPT
    for old, new in replacements:
        assert old in script
        script = script.replace(old, new)
    return script


UNPATCHED, PATCHED = split_annotated_script(ANNOTATED_SCRIPT)

FORK_EDITS = {
    "stock structure": [],
    "optimizer passed to the head": [("fc(features, y)", "fc(features, y, opt)")],
    "nested call": [("            features = net(x)\n", ""), ("fc(features, y)", "fc(net(x), y)")],
    "autocast": [
        ("            features = net(x)\n", "            with autocast():\n                features = net(x)\n")
    ],
    "tabs": [("    ", "\t")],
    "batch moved to the device": [
        (AUGMENT_LINE + COUNTER_LINE, "            x = x.cuda()\n" + AUGMENT_LINE + COUNTER_LINE)
    ],
    "batch unpacked later": [
        ("i, (x, y) in", "i, batch in"),
        (AUGMENT_LINE, "            x, y = batch\n" + AUGMENT_LINE),
    ],
    "unused third item": [("i, (x, y) in", "i, (x, y, path) in")],
    "skipped steps": [(AUGMENT_LINE, "            if i < done:\n                continue\n" + AUGMENT_LINE)],
    "custom augmentation": [
        (AUGMENT_LINE + COUNTER_LINE, COUNTER_LINE + "            x, y = mix(x, y)\n" + AUGMENT_LINE)
    ],
    "moved inside the calls": [("net(x)\n", "net(x.to(device))\n"), ("features, y)", "features, y.cuda())")],
    "moved under new names": [
        (AUGMENT_LINE, "            a, b = x.cuda(), y.cuda()\n" + AUGMENT_LINE.replace("x, y", "a, b")),
        ("net(x)\n", "net(a)\n"),
        ("features, y)", "features, b)\n            seen += x.size(0)"),
    ],
    "dict batch": [
        ("(x, y) in", "batch in"),
        (AUGMENT_LINE, "            x, y = batch['a'], batch['b']\n" + AUGMENT_LINE),
    ],
    "a tuple with norms": [("features = net(x)", "features, norms = net(x)"), ("features, y)", "features, norms, y)")],
    "normalised": [("= net(x)", "= F.normalize(net(x)['embedding'])")],
    "a neck": [
        ("    fc = Head", "    neck = Neck()\n    fc = Head"),
        ("(net, fc,", "([net, neck], fc,"),
        ("fc(features,", "fc(neck(features),"),
    ],
    "a criterion after the head": [
        (
            "fc(features, y)\n",
            "F.cross_entropy(\n                fc(features, y), y\n            ) + 0.1\n" + FINISH_LINE,
        )
    ],
    "a linear head": [
        ("fc(features, y)\n", "F.cross_entropy(fc(features), y)\n" + FINISH_LINE),
        ("    step = 0", "    a.b.train()"),
    ],
    "a margin after the head": [
        (
            "    fc = Head(settings)\n",
            "    fc, margin = Head(), Margin()\n    opt = SGD(net.parameters(), fc.parameters())\n",
        ),
        ("fc(features, y)\n", "criterion(margin(fc(features), y), y)\n" + FINISH_LINE),
    ],
    "a variable for the step count": [
        ("settings = get_config(path)", "total_step = 9"),
        ("fc, settings)", "fc, total_steps=total_step)"),
    ],
    "config passed as an argument": [
        ("settings = get_config(path)", "path.total_step = 9"),
        ("fc, settings)", "fc, path)"),
    ],
    "head rebuilt after the counter": [(ATTACH_LINE, ""), ("    step = 0\n", "    fc = fc.cuda()\n" + ATTACH_LINE)],
    "no config": [("settings = get_config(path)", "settings = load(path)"), ("fc, settings)", "fc)")],
    "from-import of torch": [("import torch\n", "from torch import nn\n")],
    "decorated, with no import": [
        ("+from darface_plugin import DArFace\nimport torch\n", ""),
        ("def main", "+from darface_plugin import DArFace\n@record\ndef main"),
    ],
}


@pytest.mark.parametrize("fork", FORK_EDITS)
def test_add_lines_is_idempotent_and_remove_lines_inverts_it(fork):
    unpatched, patched = split_annotated_script(edit_script(FORK_EDITS[fork]))
    assert add_lines(unpatched) == patched
    assert add_lines(patched) == patched
    assert remove_lines(patched) == unpatched
    assert remove_lines(unpatched) == unpatched
    assert is_patched(patched)
    assert not is_patched(unpatched)


# Characters that `str.splitlines` treats as line breaks and Python does not, and the calls inside a comment.
HEADER_LINES = ["", "\f", "# \u2028 \x85", "# darface = DArFace.attach(a, b); darface.augment(a, b)"]


@given(
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    header_lines=st.lists(st.sampled_from(HEADER_LINES)),
    has_final_newline=st.booleans(),
)
def test_all_other_characters_are_preserved(line_ending, byte_order_mark, header_lines, has_final_newline):
    def format_file(source):
        header = "".join(f"{line}\n" for line in header_lines)
        body = source if has_final_newline else source.rstrip()
        return byte_order_mark + (header + body).replace("\n", line_ending)

    assert add_lines(format_file(UNPATCHED)) == format_file(PATCHED)
    assert remove_lines(format_file(PATCHED)) == format_file(UNPATCHED)


# Each key is a part of the expected error message.
UNPATCHABLE_EDITS = {
    "no backward pass": [("loss.backward()", "pass")],
    "2 such loops, on lines 14, 19": [("print(fc(net(x), y))", "fc(net(x), y).backward()")],
    "backward pass on line 18": [("fc(features, y)", "fc(features)")],
    "already warps its batch with the backbone, on line 15": [
        (COUNTER_LINE, "            x, y = warp(net, fc, x, y)\n")
    ],
    "transformed inside the call on line 16": [("net(x)\n", "net(x / 255)\n")],
    "scaled first, on line 17": [("fc(features, y)", "F.cross_entropy(fc(features, y), y) / 4")],
    "also uses weight": [("i, (x, y) in", "i, (x, y, weight) in"), ("loss.backward()", "(loss * weight).backward()")],
    "also uses other": [
        (COUNTER_LINE, "            other = blur(x)\n            x = x.cuda()\n            teach(other)\n")
    ],
    "changes or skips its batch": [
        ("            loss: ", "            y = y.cuda()\n            net(x)\n            loss: ")
    ],
    "not built before it": [("def main(path)", "def main(path, net)"), ("    net = build(settings)\n", "")],
    "several statements": [(COUNTER_LINE, "            x = x.cuda(); \\\n            step += 1\n")],
    "all three lines or none": [("+from", "from")],
}


@pytest.mark.parametrize("cause", UNPATCHABLE_EDITS)
def test_unpatchable_script_is_unchanged_and_error_lists_cause_and_lines(tmp_path, cause):
    source, _ = split_annotated_script(edit_script(UNPATCHABLE_EDITS[cause]))
    script = tmp_path / "train.py"
    script.write_bytes(source.encode())
    with pytest.raises(DArFaceError, match=rf"(?s){cause}.*import DArFace.*DArFace\.attach.*darface\.augment"):
        patch_file(script)
    assert script.read_bytes() == source.encode()


@pytest.mark.parametrize(
    "old, new",
    [
        ("loss.backward()", "loss.backward(); print(darface.metrics)"),
        ("fc, settings)", "fc, DArFaceConfig())"),
        ("x, y = darface", "if epoch:\n                x, y = darface"),
    ],
)
def test_remove_lines_refuses_to_delete_or_break_user_code(old, new):
    source = PATCHED.replace(old, new)
    assert add_lines(source) == source
    with pytest.raises(DArFaceError, match="manually"):
        remove_lines(source)


@pytest.mark.parametrize(
    "content, message",
    [(b"def (", "valid Python"), (b"\xff\xfe", "UTF-8"), (b"#" * 2**21, "at most")],
    ids=["syntax", "encoding", "size"],
)
def test_invalid_script_is_rejected(tmp_path, content, message):
    script = tmp_path / "train.py"
    script.write_bytes(content)
    with pytest.raises(DArFaceError, match=message):
        patch_file(script)


@pytest.mark.parametrize("first_line, encoding", [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")])
def test_file_encoding_is_preserved(tmp_path, first_line, encoding):
    script = tmp_path / "train.py"
    script.write_bytes((first_line + UNPATCHED).encode(encoding))
    patch_file(script)
    assert script.read_bytes() == (first_line + PATCHED).encode(encoding)


@pytest.mark.parametrize(
    "file_name, arguments",
    [("train_v2.py", []), ("train.py", []), ("train_v2.py", ["train_v2.py"]), ("train_v2.py", ["train_v2"])],
)
def test_command_checks_patches_and_reverts_only_the_host_script(tmp_path, monkeypatch, file_name, arguments):
    (tmp_path / "host" / "backbones").mkdir(parents=True)
    host_script = tmp_path / "host" / file_name
    unrelated_script = tmp_path / file_name
    for script in (host_script, unrelated_script):
        script.write_bytes(UNPATCHED.encode())
    monkeypatch.chdir(tmp_path)
    for flags, expected_output, expected_source in [
        (["--check"], "+from darface_plugin", UNPATCHED),
        ([], "+from darface_plugin", PATCHED),
        ([], "already has the three lines", PATCHED),
        (["--revert", "--check"], "-from darface_plugin", PATCHED),
        (["--revert"], "-from darface_plugin", UNPATCHED),
    ]:
        assert expected_output in run_darface("patch", *arguments, "--host", "host", *flags)
        assert host_script.read_bytes() == expected_source.encode()
        assert unrelated_script.read_bytes() == UNPATCHED.encode()


def apply_diff(command, diff, directory):
    """Apply `diff` in `directory`, which becomes a subdirectory of a git repository, as arcface_torch is."""
    if not (shutil.which("git") and shutil.which(command[0])):
        pytest.skip(f"needs git and {command[0]}")
    subprocess.run(["git", "init", "-q", directory.parent], check=True)
    subprocess.run(command, input=diff, cwd=directory, check=True, capture_output=True)


PATCH_COMMANDS = [["git", "apply"], ["patch", "-p1"]]


@pytest.mark.parametrize("command", PATCH_COMMANDS, ids=" ".join)
@pytest.mark.parametrize("source, expected", [(UNPATCHED, PATCHED), (PATCHED, UNPATCHED)], ids=["add", "revert"])
def test_printed_diff_applies(tmp_path, command, source, expected):
    script = tmp_path / "host" / "fork.py"
    script.parent.mkdir()
    script.write_bytes(source.encode())
    diff = patch_file(script, revert=is_patched(source), write=False)
    apply_diff(command, diff, script.parent)
    assert script.read_bytes() == expected.encode()


@pytest.mark.upstream
@pytest.mark.parametrize("command", PATCH_COMMANDS, ids=" ".join)
@pytest.mark.parametrize("host_fixture, stem", [("upstream", "train_v2"), ("upstream_2022", "train")])
def test_shipped_patch_files_match_the_patcher(request, tmp_path, command, host_fixture, stem):
    original = (request.getfixturevalue(host_fixture) / f"{stem}.py").read_bytes()
    shipped_diff = (ROOT / "patches" / f"{stem}.patch").read_bytes()
    patcher_script = tmp_path / f"{stem}.py"
    diff_script = tmp_path / "host" / f"{stem}.py"
    diff_script.parent.mkdir()
    for script in (patcher_script, diff_script):
        script.write_bytes(original)
    assert patch_file(patcher_script) == shipped_diff
    apply_diff(command, shipped_diff, diff_script.parent)
    assert diff_script.read_bytes() == patcher_script.read_bytes()
    assert patcher_script.read_bytes().count(b"\n") == original.count(b"\n") + 3
    run_darface("patch", patcher_script, "--revert")
    assert patcher_script.read_bytes() == original
