"""The `--help` output of every command."""

import re

import pytest

from darface_plugin.cli import app
from tests.support import run_darface

COMMAND_NAMES = [command.name for command in app.registered_commands]


@pytest.mark.parametrize("command", ["", *COMMAND_NAMES])
def test_help_shows_no_value_placeholder_for_flags(command):
    output = run_darface(*command.split(), "--help")
    assert "Show this message" in output
    assert not re.search(r"<bool(ean)?>|BOOLEAN", output)


def test_help_keeps_the_placeholder_of_an_option_with_a_value():
    assert "KEY=VALUE" in run_darface("preview", "--help")
