"""The interface of an event's destination, and the sink that runs a program."""

import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Protocol

from gaitcli.errors import UsageError
from gaitcli.events.records import Event

logger = logging.getLogger(__name__)

COMMAND_TIMEOUT_SECONDS = 30  # for each event
# EX_TEMPFAIL, and termination by SIGHUP, SIGINT, SIGKILL or SIGTERM as Python and as a shell report it. A
# service manager or a terminal signals the program together with this process.
RETRY_STATUSES = {75, *(status for number in (1, 2, 9, 15) for status in (-number, 128 + number))}


class DeliveryError(Exception):
    """An event must be sent again later. The message is logged, so it contains no secret or name."""


class EventSink(Protocol):
    """A destination of events. `name` identifies its outbox rows, so it is the same in every run."""

    name: str

    def deliver(self, event: Event) -> None:
        """Send `event` and return once it is acknowledged. Raises DeliveryError to have it sent again."""


def serialize_event(event: Event) -> str:
    """Return `event` as one line of JSON."""
    return json.dumps(asdict(event))


class CommandSink:
    """Runs `command` for each event, without a shell, with the event's JSON on standard input.

    Raises:
        UsageError: `command` cannot be split into arguments, or its program is not executable.
    """

    name = "exec"

    def __init__(self, command: str | Sequence[str]) -> None:
        arguments = split_command(command, os.name == "nt") if isinstance(command, str) else command
        self._program, *self._arguments = arguments or [""]
        if not (executable := shutil.which(self._program)):
            raise UsageError(f"'{self._program}' is not an executable program", parameters=("exec",))
        self._executable = executable  # on Windows, only `which` adds an extension such as .cmd

    def deliver(self, event: Event) -> None:
        """Run the program. Raises DeliveryError if it cannot start or exits with one of `RETRY_STATUSES`."""
        command, payload = [self._executable, *self._arguments], f"{serialize_event(event)}\n".encode()
        try:
            # The program's output goes to stderr, because stdout is reserved for events.
            subprocess.run(
                command, input=payload, stdout=sys.__stderr__, timeout=COMMAND_TIMEOUT_SECONDS, check=True
            )
        except subprocess.TimeoutExpired:
            logger.warning("%s was killed after a timeout of %d s", self._program, COMMAND_TIMEOUT_SECONDS)
        except subprocess.CalledProcessError as error:
            if error.returncode in RETRY_STATUSES:
                raise DeliveryError(f"{self._program} exited with status {error.returncode}") from None
            logger.warning("%s exited with status %d", self._program, error.returncode)
        except OSError as error:
            raise DeliveryError(f"{self._program} cannot be started: {error.strerror}") from None


def split_command(command: str, is_windows: bool) -> list[str]:
    """Split `command` into arguments. If `is_windows`, only double quotes group, and backslashes are literal.

    Raises:
        UsageError: A quotation is not closed.
    """
    if shutil.which(command):
        return [command]
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if is_windows:
        lexer.escape, lexer.quotes = "", '"'
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"the event command cannot be parsed: {error}", parameters=("exec",)) from None
