"""Helpers that run the `gait` command in the test process."""

import json
from dataclasses import dataclass

import pytest

from gaitcli.cli import main


@dataclass
class CommandResult:
    """The exit status and captured output of one command."""

    status: int
    stdout: str
    stderr: str

    @property
    def records(self):
        """Standard output parsed as JSON Lines."""
        return [json.loads(line) for line in self.stdout.splitlines()]


def run_command(*arguments):
    """Run `gait` with `arguments` and return its exit status."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code
