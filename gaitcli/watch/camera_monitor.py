"""The state of one watched camera, which the loop updates and other threads read."""

from dataclasses import dataclass, field, fields

from gaitcli.api.status import SourceStatus
from gaitcli.api.stream import Stream
from gaitcli.config.schema import SourceConfig, ZonePolygons
from gaitcli.video.frame import Frame


@dataclass(kw_only=True)
class CameraMonitor(SourceStatus):
    """The status of one source name, and the state behind it. Any thread may replace `zones`.

    Attributes:
        settings: The settings at the start.
        streams: The streams by `StreamSelection.stream_index`.
        latest_frame: The latest rotated frame.
    """

    settings: SourceConfig
    streams: dict[int, Stream] = field(default_factory=dict)
    latest_frame: Frame | None = None
    _applied_zones: ZonePolygons | None = None
    _measured_frame_count: int = 0
    _max_lag_seconds: float = 0.0

    @property
    def visible_labels(self) -> list[str]:
        """The name or track number of each person in view."""
        return [label for stream in list(self.streams.values()) for label in stream.visible_labels]

    def get_status(self) -> SourceStatus:
        """Return a snapshot of the state."""
        return SourceStatus(**{item.name: getattr(self, item.name) for item in fields(SourceStatus)})

    def record_frame(self, frame: Frame, lag_seconds: float) -> None:
        """Count the rotated `frame`, which waited for `lag_seconds`."""
        self.state, self.reason, self.latest_frame = "watching", None, frame
        self.frame_count += 1
        self._max_lag_seconds = max(self._max_lag_seconds, lag_seconds)

    def update_statistics(self, elapsed_seconds: float) -> None:
        """Update `fps` and `lag_seconds` from the frames since the previous call, `elapsed_seconds` ago."""
        self.fps = round((self.frame_count - self._measured_frame_count) / elapsed_seconds, 1)
        self.lag_seconds = round(self._max_lag_seconds, 2)
        self._measured_frame_count, self._max_lag_seconds = self.frame_count, 0.0

    def apply_zones(self) -> None:
        """Pass `zones` to the streams if they have changed."""
        if (zones := self.zones) != self._applied_zones:
            self._applied_zones = zones
            for stream in self.streams.values():
                stream.zones = zones
