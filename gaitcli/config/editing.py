"""Changes the configuration file, preserving its comments, layout and `${NAME}` references."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from gaitcli.config.document import read_config_text, read_document
from gaitcli.config.schema import Config, ZonePolygons
from gaitcli.errors import GaitError, UsageError
from gaitcli.files import write_atomically


def save_zones(path: Path, source: str, zones: Mapping[str, Sequence[Sequence[float]]]) -> ZonePolygons:
    """Replace the zones of `source` in the file at `path`, and return them as validated.

    Raises:
        UsageError: `zones` or the file is invalid.
        GaitError: The file cannot be written.
    """
    validated = Config.from_document({"sources": {source: {"zones": zones}}}, path).sources[source].zones
    sources = read_document(path).get("sources", {})
    if not isinstance(sources, dict) or not isinstance(sources.get(source, {}), dict):
        raise UsageError(f"{path}: sources.{source} must be a table")
    text = read_config_text(path)
    document: Any = tomlkit.parse(text)
    if source not in sources and not isinstance(document.get("sources"), InlineTable):
        # tomlkit could insert the header among dotted top-level keys, which would move those into the table.
        document = tomlkit.parse(f"{text}\n[sources.{tomlkit.key(source).as_string()}]\n")
    table = document["sources"].setdefault(source, tomlkit.inline_table())
    stored = table.setdefault("zones", tomlkit.inline_table())
    for name, polygon in validated.items():  # one by one, so that an unchanged zone keeps its comments
        if stored.get(name) != (points := [list(point) for point in polygon]):
            stored[name] = points
    for name in stored.keys() - validated.keys():
        del stored[name]
    try:
        with write_atomically(path.resolve()) as temporary_path:
            temporary_path.write_bytes(tomlkit.dumps(document).encode())
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
    except OSError as error:
        raise GaitError(f"{path} cannot be written: {error.strerror}") from None
    return validated
