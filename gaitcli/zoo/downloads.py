"""Third-party weights: listed in the manifest, downloaded on first use and verified by SHA-256."""

import functools
import json
import logging
import os
import zipfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from gaitcli.cache import hash_file
from gaitcli.errors import GaitError, UsageError
from gaitcli.files import get_models_directory, write_atomically

logger = logging.getLogger(__name__)


class MissingWeightsError(GaitError):
    """The weights are missing or corrupt and could not be downloaded.

    Args:
        summary: The cause and how to obtain the file.
        alternative: A parameter and a value that avoid the need for the file. It is appended to the message.
    """

    def __init__(self, summary: str, alternative: dict[str, str] | None = None) -> None:
        alternative = alternative or {}
        advice = "".join(f", or set {name} to {value} instead" for name, value in alternative.items())
        super().__init__(summary + advice, parameters=tuple(alternative))
        self.summary = summary


@dataclass(frozen=True, kw_only=True)
class Download:
    """An entry of the manifest's "downloads" table.

    Attributes:
        name: The entry's key.
        role: The stages that the network serves.
        file: The local file name.
        source: The publisher's URL.
        member: The file's path inside `source`, if that is a zip archive.
        sha256: The file's digest or a prefix of it.
        bytes: The file's size.
        terms: The licence terms.
        preprocessing: A description of the input that the network expects.
        alternative: A parameter and a value that work without this file.
    """

    name: str
    role: str
    file: str
    source: str
    member: str | None = None
    sha256: str
    bytes: int
    terms: str
    preprocessing: str
    alternative: dict[str, str]

    @property
    def path(self) -> Path:
        """The file in the `GAIT_WEIGHTS` directory if it exists there, otherwise in the models directory."""
        directory = os.environ.get("GAIT_WEIGHTS")
        override = Path(directory).expanduser() / self.file if directory else None
        return override if override and override.is_file() else get_models_directory() / self.file

    @property
    def present(self) -> bool:
        """Whether `path` exists. Its checksum is not verified."""
        return self.path.is_file()


@functools.cache
def load_catalog() -> list[Download]:
    """Return the downloads that the manifest lists."""
    manifest = json.loads((resources.files("gaitcli.weights") / "manifest.json").read_text(encoding="utf-8"))
    return [Download(name=name, **entry) for name, entry in manifest["downloads"].items()]


def get_download(name: str) -> Download:
    """Return the catalog entry for `name`. Raises `UsageError` if there is none."""
    downloads = {download.name: download for download in load_catalog()}
    if name not in downloads:
        raise UsageError(f"unknown download {name!r}: choose from {', '.join(downloads)}")
    return downloads[name]


def is_intact(download: Download) -> bool:
    """Return whether the file of `download` exists and has the expected SHA-256 digest."""
    return download.present and hash_file(download.path).startswith(download.sha256)


def fetch_weights(name: str) -> Path:
    """Return the verified file for the catalog entry `name`, downloading it if it is missing or corrupt.

    Raises:
        UsageError: `name` is not in the catalog.
        MissingWeightsError: The download failed, or the copy in `GAIT_WEIGHTS` is corrupt.
    """
    download = get_download(name)
    if is_intact(download):
        return download.path
    target = get_models_directory() / download.file
    if download.path != target:
        raise MissingWeightsError(f"{download.path} fails its SHA-256 check: replace it or remove it")

    from filelock import FileLock

    from gaitcli.zoo.http_download import describe_error, download_file

    part_path = target.with_name(f".{download.file}.part")  # It is kept after an interruption, for resuming.
    try:
        target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(part_path.with_suffix(".lock")):
            if not is_intact(download):
                logger.info("downloading %s from %s", download.file, download.source)
                download_file(download.source, part_path, download.name)
                _install_download(download, part_path, target)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        member_note = f" ({download.member} in that archive)" if download.member else ""
        raise MissingWeightsError(
            f"could not fetch {download.file} ({describe_error(error)}): download it from "
            f"{download.source}{member_note} and save it as {target}",
            download.alternative,
        ) from error
    return target


def _install_download(download: Download, part_path: Path, target: Path) -> None:
    """Extract and verify `part_path`, then move the result to `target`. `part_path` is always removed."""
    try:
        with write_atomically(target) as temporary_path:
            if download.member:
                with zipfile.ZipFile(part_path) as archive:
                    temporary_path.write_bytes(archive.read(download.member))
            else:
                part_path.replace(temporary_path)
            if not hash_file(temporary_path).startswith(download.sha256):
                raise ValueError("the download fails its SHA-256 check")
    finally:
        part_path.unlink(missing_ok=True)
