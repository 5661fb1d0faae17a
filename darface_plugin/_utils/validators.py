"""Validators for the values of settings."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from darface_plugin.errors import make_input_error


class Validator:
    """A predicate `accepts`, with the description `expected` of the values that satisfy it."""

    def __init__(self, expected: str, accepts: Callable[[Any], bool]) -> None:
        self.expected = expected
        self.accepts = accepts

    def check(self, name: str, value: Any, remedy: str) -> None:
        """Raise a DArFaceError that names the setting `name` unless `value` is accepted."""
        if not self.accepts(value):
            raise make_input_error(name, self.expected, repr(value), remedy)

    def allow_none(self) -> Validator:
        """Return a validator that also accepts None."""
        return Validator(f"None, or {self.expected}", lambda value: value is None or self.accepts(value))


class NumberValidator(Validator):
    """Accepts a finite number from `low` to `high`, inclusive. Booleans are rejected."""

    def __init__(self, low: float = 0, high: float = math.inf, integer: bool = False) -> None:
        number_types = Integral if integer else Real

        def is_in_range(value: Any) -> bool:
            is_number = isinstance(value, number_types) and not isinstance(value, bool)
            return is_number and low <= value <= high and value < math.inf

        type_name = "an integer" if integer else "a number"
        bounds = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
        super().__init__(f"{type_name} {bounds}", is_in_range)


class SequenceValidator(Validator):
    """Accepts a list or tuple whose items satisfy `item_validator`, and that has `length` items if that is given."""

    def __init__(self, item_validator: Validator, expected: str, length: int | None = None) -> None:
        def has_valid_items(value: Any) -> bool:
            if not isinstance(value, (list, tuple)) or length not in (None, len(value)):
                return False
            return all(item_validator.accepts(item) for item in value)

        super().__init__(expected, has_valid_items)


class IntervalValidator(Validator):
    """Accepts an ordered pair of numbers, each from `low` to `high`."""

    def __init__(self, low: float, high: float) -> None:
        pair = SequenceValidator(NumberValidator(low, high), f"(minimum, maximum), each from {low} to {high}", 2)
        super().__init__(pair.expected, lambda value: pair.accepts(value) and value[0] <= value[1])


BOOLEAN = Validator("True or False", lambda value: isinstance(value, int) and value in (0, 1))
TEXT = Validator("a non-empty string", lambda value: isinstance(value, str) and bool(value))


def convert_to_builtin(value: Any) -> Any:
    """Convert NumPy scalars to Python's, and lists and arrays to tuples, which JSON and checkpoints can store."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(convert_to_builtin, value)) if isinstance(value, (list, tuple)) else value


def check_label(subject: str, label: int, num_classes: int) -> None:
    """Raise a DArFaceError unless `label` is in [0, `num_classes`)."""
    if not 0 <= label < num_classes:
        remedy = f"Set num_classes to at least {label + 1}." if label > 0 else "Number the classes from 0."
        raise make_input_error(subject, f"a label from 0 to {num_classes - 1}", label, remedy)
