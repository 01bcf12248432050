"""The rotations that can be applied to a source. Imports no decoder."""

from gaitcli.errors import UsageError

ROTATIONS = (0, 90, 180, 270)  # degrees clockwise


def validate_rotation(degrees: object) -> int:
    """Return `degrees` as an int. Raises UsageError unless it is one of `ROTATIONS`."""
    if isinstance(degrees, bool) or degrees not in ROTATIONS:
        message = f"rotate must be 0, 90, 180 or 270 degrees clockwise, got {degrees!r}"
        raise UsageError(message, parameters=("rotate",))
    return ROTATIONS[ROTATIONS.index(degrees)]
