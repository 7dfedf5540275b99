"""`--help` on a terminal of 80 columns."""

import re

import pytest
import typer
from typer.testing import CliRunner

from conan_cli.main import app

COMMANDS = typer.main.get_command(app).commands


def shown(*command):
    done = CliRunner().invoke(app, [*command, "--help"], env={"COLUMNS": "80"}, catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_shown_in_full_with_its_panel(name):
    text = shown(name)
    assert "\\[" not in text  # older Typers escape brackets as if for Rich
    for option in COMMANDS[name].params:
        assert {flag for flag in option.opts + option.secondary_opts if flag[0] == "-"} <= set(re.split(r"[\s,]", text))
        assert (option.rich_help_panel or "Options") in text


def test_every_command_is_described_in_full():
    text = "".join(shown().split())
    assert all("".join(command.help.split()) in text for command in COMMANDS.values())
