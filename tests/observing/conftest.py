import os

import pytest
from click.testing import CliRunner

from coordinator.cli import main

# Markup for rich, HTML and matplotlib, a terminal's escape, a quote, and a lone surrogate.
ODD_NAME = '[/red]<b>$\\frac$"\x1b]0;x\x07\n\udc80'
SPELLED_OUT = r'[/red]<b>$\frac$"\x1b]0;x\x07\n\udc80'


@pytest.fixture
def command():
    """Runs `coordinator ...`, and returns what it printed. `ME` is this process's id."""

    def command(*words, code=0):
        words = [str(os.getpid() if word == "ME" else word) for word in words]
        result = CliRunner().invoke(main, words, catch_exceptions=False, env={"COLUMNS": "200"})
        assert result.exit_code == code, result.output
        return result.output

    return command
