"""Storage locations and atomic file writes.

Everything is stored under `GAIT_HOME` if that is set, and in the platform's user directories otherwise.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _get_home_override() -> Path | None:
    home = os.environ.get("GAIT_HOME")
    return Path(home).expanduser() if home else None


def get_data_directory() -> Path:
    """Return the directory for persistent data: the gallery, models and prepared datasets."""
    import platformdirs  # Imported here because training and evaluation run without it.

    return _get_home_override() or platformdirs.user_data_path("gait", appauthor=False)


def get_cache_directory() -> Path:
    """Return the directory of the stage cache."""
    import platformdirs

    home = _get_home_override()
    return home / "cache" if home else platformdirs.user_cache_path("gait", appauthor=False)


def get_models_directory() -> Path:
    """Return the directory for downloaded, imported and compiled models."""
    return get_data_directory() / "models"


def get_default_gallery_path() -> Path:
    """Return the gallery file that is used when none is specified."""
    return get_data_directory() / "gallery.sqlite"


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary file that replaces `target` if the block succeeds, and is deleted otherwise.

    The file is readable only by its owner and is synced before the rename. Parent directories are created.

    Raises:
        OSError: The file cannot be created, synced or renamed.
    """
    target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=".partial-", suffix=target.suffix)
    os.close(descriptor)
    temporary_path = Path(name)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
