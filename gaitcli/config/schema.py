"""The keys of the configuration file, and their validation. No error quotes a value, which may be secret."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, SecretStr, Strict

from gaitcli.config.document import get_default_config_path, read_document
from gaitcli.errors import UsageError
from gaitcli.video.inputs import MAX_FPS, MIN_FPS
from gaitcli.video.urls import SecretUrl, expand_variables, parse_url


def _create_validator(function: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """Return a validator that calls `function(text, *arguments)` and reports a UsageError to pydantic."""

    def validate(value: object) -> Any:
        if not isinstance(value, str):
            raise ValueError("it must be a string")
        try:
            return function(value, *arguments)
        except UsageError as error:
            raise ValueError(str(error)) from None

    return validate


def _validate_zones(polygons: ZonePolygons) -> ZonePolygons:
    from gaitcli.perception.zones import Zones  # imports NumPy

    try:
        Zones(polygons)
    except UsageError as error:
        raise ValueError(str(error)) from None
    return polygons


ZonePolygons = dict[str, list[Annotated[tuple[float, float], Strict(False)]]]
Rate = Annotated[float, Field(ge=1e-9, lt=1)]
Text = Annotated[str, BeforeValidator(_create_validator(expand_variables))]
Secret = Annotated[SecretStr, BeforeValidator(_create_validator(expand_variables))]
FilePath = Annotated[Path, PlainValidator(_create_validator(lambda text: Path(expand_variables(text))))]
MqttUrl = Annotated[SecretUrl, PlainValidator(_create_validator(parse_url, ("mqtt", "mqtts")))]
HttpUrl = Annotated[SecretUrl, PlainValidator(_create_validator(parse_url, ("http", "https")))]


class Table(pydantic.BaseModel):
    """A TOML table in which an unknown key or a value of another type is an error."""

    model_config = pydantic.ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (unknown := [key for key in values if key not in cls.model_fields]):
            raise ValueError("; ".join(map(cls._describe_unknown_key, unknown)))
        return values

    @classmethod
    def _describe_unknown_key(cls, key: str) -> str:
        if key in Config.model_fields:
            return f"unknown key '{key}' (a top-level key must come before the first [table])"
        similar = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
        hint = f"did you mean '{similar[0]}'?" if similar else f"the keys are {', '.join(cls.model_fields)}"
        return f"unknown key '{key}' ({hint})"


class SourceConfig(Table):
    """A `[sources.NAME]` table.

    Attributes:
        url: The location, in which `${NAME}` is replaced only when the source is watched. If None, the table
            configures a source of the same name that is provided otherwise.
        rotate: The clockwise rotation of each frame, in degrees.
        fps: A frame rate that overrides the source's timestamps.
        false_name_rate: Overrides `Config.false_name_rate`.
        max_skip_seconds: The longest time that is not decoded while nothing moves. 0 decodes every frame.
        zones: Polygons by name, with coordinates as fractions of the rotated frame.
    """

    url: SecretStr | None = None
    rotate: Literal[0, 90, 180, 270] = 0
    fps: Annotated[float, Field(ge=MIN_FPS, le=MAX_FPS)] | None = None
    false_name_rate: Rate | None = None
    max_skip_seconds: Annotated[float, Field(ge=0, le=5)] = 2
    zones: Annotated[ZonePolygons, AfterValidator(_validate_zones)] = {}


class ReviewConfig(Table):
    """The `[review]` table: the address of the review page, and its login."""

    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8765
    password: Secret | None = None
    allowed_hosts: list[Text] = []


class HomeAssistantConfig(Table):
    """The `[home_assistant]` table: what is published over MQTT, and whether commands are accepted."""

    last_seen: bool = True
    images: bool = False
    confirm: bool = False


class FrigateConfig(Table):
    """The `[frigate]` table. `topic_prefix` is Frigate's own; empty `cameras` means all of them."""

    url: HttpUrl
    topic_prefix: Annotated[str, Field(pattern=r"^[^+#\x00]+$")] = "frigate"
    cameras: list[str] = []
    learn_from_faces: bool = False


class Config(Table):
    """The whole file. `docs/configuration.md` describes each key."""

    false_name_rate: Rate = 0.01
    retention_days: Annotated[float, Field(gt=0)] | None = None
    thumbnails: bool = True
    ca_file: FilePath | None = None
    mqtt: MqttUrl | None = None
    exec: str | list[str] | None = None
    sources: dict[str, SourceConfig] = {}
    review: ReviewConfig | None = None
    home_assistant: HomeAssistantConfig = HomeAssistantConfig()
    frigate: FrigateConfig | None = None
    _path: Path = pydantic.PrivateAttr(default_factory=get_default_config_path)
    _source_options: dict[str, Any] = {}

    @property
    def path(self) -> Path:
        """The file, which may not exist."""
        return self._path

    def resolve_path(self, path: Path) -> Path:
        """Return `path` with `~` expanded, relative to the file's directory."""
        return self._path.parent / path.expanduser()

    def resolve_source(self, *names: str) -> SourceConfig:
        """Merge the tables of `names`, such as a directory and its camera, and then the overrides."""
        values: dict[str, Any] = {}
        for table in filter(None, map(self.sources.get, names)):
            values |= {key: getattr(table, key) for key in table.model_fields_set}
        return SourceConfig.model_construct(**values | self._source_options)

    @classmethod
    def from_document(cls, document: Mapping[str, Any], path: Path) -> Self:
        """Validate `document`, the content of the file at `path`. Raises UsageError, naming each bad key."""
        try:
            config = cls.model_validate(document)
        except pydantic.ValidationError as error:
            lines = (f"{path}: {_describe_problem(problem)}" for problem in error.errors(include_input=False))
            raise UsageError("\n".join(dict.fromkeys(lines))) from None
        config._path = path
        return config.model_copy(update={"ca_file": config.ca_file and config.resolve_path(config.ca_file)})


def load_config(path: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read and validate the configuration file.

    Args:
        path: The file, or None for the default one, which need not exist.
        overrides: Values that replace the file's, by top-level key or by a key of every source. None removes
            a top-level key, so that its variables need not be set.

    Raises:
        UsageError: The file or an override is invalid, or a variable is not set.
    """
    path, overrides = (path or get_default_config_path()).expanduser(), overrides or {}
    document, source_options = read_document(path), {}
    for key, value in overrides.items():
        try:
            (Config if key in Config.model_fields else SourceConfig).model_validate({key: value})
        except pydantic.ValidationError as error:
            raise UsageError(_describe_problem(error.errors()[0]), parameters=(key,)) from None
        if key in Config.model_fields:
            document[key] = value
        if key in SourceConfig.model_fields:
            source_options[key] = value
    config = Config.from_document(document, path)
    config._source_options = source_options
    return config


def _describe_problem(problem: Mapping[str, Any]) -> str:
    location = problem["loc"]
    if location[:1] == ("exec",):  # pydantic reports each member of the union
        return "exec: it must be a string or an array of strings"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    if problem["type"] in ("model_type", "dict_type"):
        message = "it must be a table"
    elif "zones" in location[2:3] and len(location) > 3:
        message = "a zone must be an array of [x, y] points, each a number from 0 to 1"
    else:
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{key}: {message}".removeprefix(": ").replace("Field required", "it is required")
