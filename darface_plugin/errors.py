"""The exception for invalid input, and helpers that build its messages."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_LISTED_NAMES = 12
MIN_TYPO_NAME_LENGTH = 5


class DArFaceError(ValueError):
    """Invalid input that the user can correct. The command line prints it without a traceback."""


class MissingOpenCVError(ImportError):
    """OpenCV cannot be imported. This is not a DArFaceError, which the readers would report as one damaged image."""


class Findings(NamedTuple):
    """Errors (`problems`) and warnings (`notes`), collected so that they can be reported together."""

    problems: list[str]
    notes: list[str]

    @contextlib.contextmanager
    def collect_problems(self) -> Iterator[None]:
        """Append the message of a DArFaceError to `problems` instead of raising it."""
        try:
            yield
        except DArFaceError as error:
            self.problems.append(str(error))


def make_input_error(subject: str, expected: object, received: object, remedy: str) -> DArFaceError:
    """Build an error that names the input, the expected value, the received value and the remedy."""
    return DArFaceError(f"{subject}: expected {expected}, received {received}. {remedy}")


def make_unknown_name_error(subject: str, name: object, valid_names: Iterable[str]) -> DArFaceError:
    """Build an error for a `name` that is not in `valid_names`, with the closest match as a suggestion."""
    names = sorted(valid_names)
    closest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0)[0]
    expected = f"one of {', '.join(names)}" if len(names) <= MAX_LISTED_NAMES else "a known name"
    return make_input_error(f"Unknown {subject}", expected, repr(name), f"Did you mean {closest!r}?")


def is_probable_typo(name: str, valid_names: Iterable[str]) -> bool:
    """Return whether `name` differs from one of `valid_names` only by letter case or by one edit.

    A name that ends in a digit, such as `lr2`, is treated as deliberate.
    """
    if name[-1:].isdigit():
        return False
    for valid_name in valid_names:
        blocks = difflib.SequenceMatcher(None, name.lower(), valid_name).get_matching_blocks()
        edit_count = max(len(name), len(valid_name)) - sum(block.size for block in blocks)
        max_edit_count = 1 if len(valid_name) >= MIN_TYPO_NAME_LENGTH else 0
        if name != valid_name and edit_count <= max_edit_count:
            return True
    return False
