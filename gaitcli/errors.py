"""Exceptions for failures that the user can correct. The CLI prints them without a traceback."""

from collections.abc import Sequence


class GaitError(Exception):
    """Base class of all expected failures.

    Args:
        message: The cause and, where there is one, the remedy. It contains no command-line syntax.
        parameters: Python names of the parameters to change. The CLI prints the matching options.
        operation: The operation that corrects the failure, such as `"enroll"` or `"models calibrate"`.
            The CLI prints the matching command.
    """

    exit_status = 1

    def __init__(self, message: str, *, parameters: Sequence[str] = (), operation: str | None = None) -> None:
        super().__init__(message)
        self.parameters = tuple(parameters)
        self.operation = operation


class UsageError(GaitError):
    """An argument, or a combination of arguments, is invalid."""

    exit_status = 2


class InputError(GaitError):
    """One input is unreadable or contains no usable walk. Other inputs can still be processed."""
