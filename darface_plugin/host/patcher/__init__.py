"""Inserts the DArFace lines into a training script, or removes them. Every other byte is preserved."""

from __future__ import annotations

import ast
import difflib
import io
import re
from pathlib import Path

from darface_plugin._utils.files import atomic_write
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.host.patcher.loop_finder import CallArguments, UnpatchableScriptError, find_insertion_points
from darface_plugin.host.scripts import BYTE_ORDER_MARK, find_calls, get_called_name, parse_source, read_script

IMPORT_LINE = "from darface_plugin import DArFace"
ATTACH_TEMPLATE = "darface = DArFace.attach({})"
AUGMENT_TEMPLATE = "{0} = darface.augment({0})"
FINISH_TEMPLATE = "{0} = darface.finish({0})"

_PLUGIN_NAMES = {"darface", "DArFace"}
_PLACEHOLDER_ARGUMENTS = CallArguments("backbone, head, total_steps=total_steps", "images, labels", "loss")
_ATTACH_PATTERN = r"darface = DArFace\.attach\((\w+|\[[\w, ]+\]), \w+(, \w+)?(, total_steps=\w+)?\)"
_AUGMENT_PATTERN = r"(?P<batch>\w+, \w+) = darface\.augment\((?P=batch)\)"
_FINISH_PATTERN = r"(?P<loss>\w+) = darface\.finish\((?P=loss)\)"
_INSERTED_LINE = re.compile(rf"\s*({IMPORT_LINE}|{_ATTACH_PATTERN}|{_AUGMENT_PATTERN}|{_FINISH_PATTERN})\s*(#.*)?\s*")

NO_NEWLINE_MARKER = "\n\\ No newline at end of file\n"


def is_patched(source: str) -> bool:
    """Check whether a script uses the plugin, through inserted lines or through its author's own.

    Args:
        source: The text of a training script.

    Returns:
        Whether the script calls both `DArFace.attach` and an `augment` method.

    Raises:
        DArFaceError: If `source` is not valid Python.
    """
    tree = parse_source(source)
    calls_attach = any(get_called_name(call).endswith("DArFace.attach") for call in find_calls(tree))
    return calls_attach and bool(find_calls(tree, "augment"))


def add_lines(source: str) -> str:
    """Insert the import and the calls of `attach` and `augment` into a training script.

    A call of `finish` is also inserted if the script computes its loss outside the head.

    Args:
        source: The text of a training script. It is parsed, never executed.

    Returns:
        The patched text, or `source` itself if it is already patched.

    Raises:
        DArFaceError: If `source` is not valid Python, is partly patched, or does not have exactly one training loop
            that is safe to patch. For the last two, the message lists the lines to insert manually.
    """
    if is_patched(source):
        return source
    tree = parse_source(source)
    plugin_line_numbers = _find_plugin_line_numbers(tree)
    if plugin_line_numbers:
        received = f"a partial patch, with darface or DArFace on line {plugin_line_numbers[0]}"
        raise make_input_error("Training script", "all three lines or none", received, _format_manual_instructions())

    byte_order_mark, lines = _split_lines(source)
    try:
        points = find_insertion_points(tree)
        # Insert from the bottom up, so that the line numbers in `tree` stay valid.
        if points.after_loss:
            _insert_line(lines, points.after_loss, FINISH_TEMPLATE.format(points.arguments.loss), after=True)
        _insert_line(lines, points.before_augment, AUGMENT_TEMPLATE.format(points.arguments.batch))
        _insert_line(lines, points.before_attach, ATTACH_TEMPLATE.format(points.arguments.attach))
        _insert_line(lines, points.before_import, IMPORT_LINE)
    except UnpatchableScriptError as error:
        expected = "one loop that trains on head(backbone(images), labels)"
        instructions = _format_manual_instructions(error.arguments, error.remedy)
        raise make_input_error("Training script", expected, error, instructions) from None
    return byte_order_mark + "".join(lines)


def remove_lines(source: str) -> str:
    """Remove the lines that `add_lines` inserted.

    Args:
        source: The text of a training script.

    Returns:
        The text without those lines. It equals `source` if the script is not patched.

    Raises:
        DArFaceError: If `source` is not valid Python, if the lines were edited, or if other code depends on them.
    """
    expected = "only the three inserted lines"
    remedy = "Remove the lines manually."
    byte_order_mark, lines = _split_lines(source)
    plugin_line_numbers = _find_plugin_line_numbers(parse_source(source))
    for line_number in plugin_line_numbers:
        if not _INSERTED_LINE.fullmatch(lines[line_number - 1]):
            raise make_input_error("Training script", expected, f"another use of darface on line {line_number}", remedy)

    kept_lines = [line for line_number, line in enumerate(lines, 1) if line_number not in plugin_line_numbers]
    reverted_source = byte_order_mark + "".join(kept_lines)
    try:
        parse_source(reverted_source)
    except DArFaceError:
        raise make_input_error("Training script", expected, "one that an enclosing block depends on", remedy) from None
    return reverted_source


def patch_file(script: Path, *, revert: bool = False, write: bool = True) -> bytes:
    """Apply `add_lines` or `remove_lines` to a file, and replace it atomically.

    Args:
        script: The path of the training script.
        revert: Remove the lines instead of inserting them.
        write: If False, only compute the diff.

    Returns:
        The unified diff, in the script's encoding. It is empty if nothing changes.

    Raises:
        DArFaceError: If the file cannot be read, patched, reverted or written.
    """
    old_source, encoding = read_script(script)
    new_source = remove_lines(old_source) if revert else add_lines(old_source)
    if write and new_source != old_source:
        with atomic_write(script) as file:
            file.write(new_source.encode(encoding))
    return make_unified_diff(old_source, new_source, script.name).encode(encoding, "replace")


def _format_manual_instructions(arguments: CallArguments | None = None, remedy: str = "") -> str:
    """Return instructions for inserting the lines manually. Without `arguments`, they show placeholder names."""
    heading = "Nothing was changed. Add these lines manually"
    if arguments is None:
        heading += ", with the script's own variable names"
        arguments = _PLACEHOLDER_ARGUMENTS
    lines = [
        IMPORT_LINE,
        f"{ATTACH_TEMPLATE.format(arguments.attach)}  # once, before the loop",
        f"{AUGMENT_TEMPLATE.format(arguments.batch)}  # in each step, just before the backbone's call",
    ]
    if arguments.loss:
        lines.append(f"{FINISH_TEMPLATE.format(arguments.loss)}  # after the criterion, if the head returns logits")
    paragraphs = [f"{heading}:", "\n".join(f"    {line}" for line in lines)]
    if remedy:
        paragraphs.append(remedy)
    return "\n\n".join(paragraphs)


def _split_lines(source: str) -> tuple[str, list[str]]:
    """Return the byte order mark or "", and the lines as Python's parser numbers them, with their line endings."""
    byte_order_mark = BYTE_ORDER_MARK if source.startswith(BYTE_ORDER_MARK) else ""
    lines = io.StringIO(source.removeprefix(BYTE_ORDER_MARK), newline="").readlines()
    return byte_order_mark, lines


def _find_plugin_line_numbers(tree: ast.Module) -> list[int]:
    """Return the sorted numbers of the lines on which `darface` or `DArFace` is a variable or an imported name."""
    line_numbers = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Name, ast.ImportFrom)):
            names = {node.id} if isinstance(node, ast.Name) else {alias.name for alias in node.names}
            if names & _PLUGIN_NAMES:
                line_numbers.append(node.lineno)
    return sorted(line_numbers)


def _insert_line(lines: list[str], statement: ast.stmt, text: str, after: bool = False) -> None:
    """Insert `text` into `lines` before or after `statement`, with the statement's indentation and line ending.

    Raises:
        UnpatchableScriptError: If `statement` shares that line with another statement.
    """
    decorators = getattr(statement, "decorator_list", ())
    first_line_number = min(node.lineno for node in (statement, *decorators))
    first_line = lines[first_line_number - 1]
    previous_line = lines[first_line_number - 2] if first_line_number > 1 else ""
    indentation = first_line[: statement.col_offset]
    is_continuation = previous_line.rstrip().endswith("\\") and "#" not in previous_line
    if indentation.strip() or is_continuation:
        raise UnpatchableScriptError(f"several statements on line {first_line_number}")

    # The last line of a file may have no line ending.
    terminated_line = first_line if first_line.endswith(("\r", "\n")) else previous_line
    line_ending = terminated_line.removeprefix(terminated_line.rstrip("\r\n"))
    insertion_index = first_line_number - 1
    if after:
        last_line_number = statement.end_lineno or first_line_number
        remainder = lines[last_line_number - 1].encode()[statement.end_col_offset :]  # The offset is in UTF-8 bytes.
        if remainder.lstrip().startswith(b";"):
            raise UnpatchableScriptError(f"several statements on line {last_line_number}")
        insertion_index = last_line_number
    lines.insert(insertion_index, indentation + text + line_ending)


def make_unified_diff(old_text: str, new_text: str, file_name: str) -> str:
    """Return a patch for `git apply` and `patch -p1`, or "" if the texts are equal.

    Each hunk has one line of context after the change and none before it. There is no `diff --git` header, so git
    resolves `file_name` against the working directory and not against the repository's root.
    """
    old_lines = io.StringIO(old_text, newline="\n").readlines()
    new_lines = io.StringIO(new_text, newline="\n").readlines()
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False)
    hunks = []
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if operation == "equal":
            continue
        removed_lines = old_lines[old_start:old_end]
        added_lines = new_lines[new_start:new_end]
        context_lines = old_lines[old_end : old_end + 1]
        old_count = len(removed_lines) + len(context_lines)
        new_count = len(added_lines) + len(context_lines)
        header = f"@@ -{old_start + 1},{old_count} +{new_start + 1},{new_count} @@\n"
        body = _prefix_lines("-", removed_lines) + _prefix_lines("+", added_lines) + _prefix_lines(" ", context_lines)
        hunks.append(header + body)
    if not hunks:
        return ""
    return f"--- a/{file_name}\n+++ b/{file_name}\n" + "".join(hunks)


def _prefix_lines(prefix: str, lines: list[str]) -> str:
    """Join `lines`, each preceded by `prefix`, and mark a missing final newline."""
    text = "".join(prefix + line for line in lines)
    if text and not text.endswith("\n"):
        text += NO_NEWLINE_MARKER
    return text
