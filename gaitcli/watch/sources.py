"""Creates live sources from the command's specifications or from the configuration file."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gaitcli.config.schema import Config, SourceConfig
from gaitcli.errors import UsageError
from gaitcli.perception.localization.motion_gating import has_unexplained_motion
from gaitcli.perception.zones import Zones
from gaitcli.video.file_sources import FileSource
from gaitcli.video.frame import Frame, rotate_frame
from gaitcli.video.idle_skipping import IdlePolicy
from gaitcli.video.live import LiveSource
from gaitcli.video.streams import StreamSource
from gaitcli.video.tls import create_ssl_context
from gaitcli.video.urls import expand_location, is_url
from gaitcli.watch.directory_source import DirectorySource


def create_sources(specifications: Sequence[str], config: Config, gallery_path: Path) -> list[LiveSource]:
    """Create uniquely named sources, without connecting to them.

    Args:
        specifications: Names in `config.sources`, or strings of the form `[NAME=]SOURCE`, where SOURCE is a
            URL, a camera's number or device path, a file, a directory, or `-` for standard input. If empty,
            every configured source with a `url` is created.
        config: The configured sources, and the settings of those in `specifications`.
        gallery_path: The gallery in whose event store a directory records its progress.

    Raises:
        UsageError: A source is invalid, or there is nothing to watch.
    """
    urls = {name: table.url.get_secret_value() for name, table in config.sources.items() if table.url}
    if not (specifications or urls or config.frigate):
        raise UsageError(
            f"there is no source to watch: name one, or add [sources.NAME] with a url to {config.path}"
        )
    if config.ca_file:
        create_ssl_context(config.ca_file)  # rejects an unusable file before any connection
    sources = []
    for index, specification in enumerate(specifications or urls, start=1):
        is_configured = specification in urls
        name, location = (specification, urls[specification]) if is_configured else _split_name(specification)
        try:
            sources.append(_create_source(name, location, is_configured, config, gallery_path))
        except UsageError as error:
            label = f"{config.path}: sources.{name}.url" if is_configured else f"source {name or index}"
            raise UsageError(f"{label}: {error}", parameters=error.parameters) from None
    name_counts: Counter[str] = Counter()
    for source in sources:
        name = source.name.encode(errors="backslashreplace").decode()  # a file name need not be UTF-8
        name_counts[name] += 1  # the redacted URLs of two channels of one recorder can be equal
        source.name = name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"
        if isinstance(source, StreamSource):
            source.idle_policy = create_idle_policy(config.resolve_source(source.name))
    return sources


def create_idle_policy(settings: SourceConfig) -> IdlePolicy:
    """Return the policy for a stream with `settings`.

    Motion outside its zones counts too, because a person can cross a zone between two key frames.
    """

    def has_motion(before: Frame, after: Frame) -> bool:
        before, after = (rotate_frame(frame, settings.rotate) for frame in (before, after))
        return has_unexplained_motion(before, after, (), Zones())

    return IdlePolicy(max_skip_seconds=settings.max_skip_seconds, has_motion=has_motion)


def _split_name(specification: str) -> tuple[str | None, str]:
    match = re.fullmatch(r"([\w .-]+)=(.+)", specification, re.DOTALL)
    return (match[1], match[2]) if match and not _is_existing_path(specification) else (None, specification)


def _create_source(
    name: str | None, template: str, is_configured: bool, config: Config, gallery_path: Path
) -> LiveSource:
    fps = config.resolve_source(name or template).fps
    location = template if _is_existing_path(template) else expand_location(template)
    if location == "-":
        return StreamSource.from_stdin(name, fps)
    if is_url(location):
        return StreamSource.from_url(template, name, fps, config.ca_file)
    path = config.resolve_path(Path(location)) if is_configured else Path(location)
    if not location or not _is_existing_path(str(path)):
        if location.isascii() and location.isdigit():
            return StreamSource.from_device(location, name, fps)
        may_be_url = location != template or re.search(r"[@=?]|:[^\\]|^[\w-]+(\.[\w-]+)+/", location)
        subject = "it" if may_be_url else f"'{path if location else ''}'"
        raise UsageError(f"{subject} is not a URL, camera number, file or directory")
    if path.is_char_device():
        return StreamSource.from_device(str(path), name, fps)
    if path.is_dir():
        return DirectorySource(name, path, fps, gallery_path)
    return FileSource(name or location, path, fps)


def _is_existing_path(text: str) -> bool:
    return bool(text) and not is_url(text) and Path(text).exists()
