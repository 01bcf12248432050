"""Locates and reads the configuration file. Every command imports this module, so it must stay cheap."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gaitcli.errors import UsageError
from gaitcli.files import get_data_directory

CONFIG_VARIABLE = "GAIT_CONFIG"


def get_default_config_path() -> Path:
    """Return the path in `GAIT_CONFIG`, or else `gait.toml` in the data directory."""
    return Path(os.environ.get(CONFIG_VARIABLE) or get_data_directory() / "gait.toml").expanduser()


@contextmanager
def select_config_path(path: Path) -> Iterator[None]:
    """Make `path` the default for this process and its children, until the context exits."""
    previous_value = os.environ.get(CONFIG_VARIABLE, "")
    os.environ[CONFIG_VARIABLE] = str(path.expanduser().absolute())
    try:
        yield
    finally:
        os.environ[CONFIG_VARIABLE] = previous_value


def read_config_text(path: Path) -> str:
    """Return the text of the file at `path`, with its line endings. A missing `GAIT_HOME/gait.toml` is empty.

    Raises:
        UsageError: The file is unreadable or is not UTF-8.
    """
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path}: a TOML file must be saved as UTF-8") from None
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        if is_missing and path == get_data_directory() / "gait.toml":
            return ""
        raise UsageError(f"{path}: {error.strerror}") from None


def read_document(path: Path) -> dict[str, Any]:
    """Return the unvalidated content of the file at `path`. Raises UsageError if it is not TOML."""
    if not (text := read_config_text(path)):
        return {}
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def read_retention_days() -> float | None:
    """Return `retention_days` from the configuration file, or None if it is not set.

    Raises:
        UsageError: The file or the value is invalid. A default might delete events that the user keeps.
    """
    path = get_default_config_path()
    document = read_document(path)
    if misspelled := [key for key in document if "retent" in key.lower() and key != "retention_days"]:
        raise UsageError(f"{path}: unknown key '{misspelled[0]}'; did you mean 'retention_days'?")
    if (days := document.get("retention_days")) is None:
        return None
    if type(days) not in (int, float) or not 0 < days < math.inf:
        raise UsageError(f"{path}: retention_days must be a positive number, got {days!r}")
    return float(days)
