"""What the path of a recorder's segment says about its camera and its position. Imports no decoder."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from gaitcli.video.inputs import FILENAME_TIME_PATTERN, match_frigate_path, parse_filename_time

MAX_START_ERROR_SECONDS = 1.5  # names are truncated to whole seconds, and a recorder's clock has jitter
SUBSTREAM_SUFFIX = "@sub"  # Frigate's directory for a camera's low-resolution copy


@dataclass(frozen=True, kw_only=True)
class SegmentName:
    """The parsed path of a video. At most one of `start_time` and `counter` is set.

    Attributes:
        series: The path without its time or counter, which is equal for all segments of one camera.
        start_time: The Unix time in the path.
        counter: The digits at the end of the name.
        camera: The camera's name, in Frigate's layout only.
        is_substream: Whether the video is Frigate's second copy of the footage of `camera`.
    """

    series: str
    start_time: float | None = None
    counter: str | None = None
    camera: str | None = None
    is_substream: bool = False

    @property
    def position(self) -> float:
        """The sort key within the series."""
        return self.start_time or int(self.counter or 0)

    def is_followed_by(self, other: SegmentName, seconds: float) -> bool:
        """Return whether `other` names the next segment after this one, whose duration is `seconds`."""
        if (self.series, self.is_substream) != (other.series, other.is_substream):
            return False
        step = other.position - self.position
        if self.start_time is not None:
            return step > 0 and abs(step - seconds) <= MAX_START_ERROR_SECONDS
        return step == 1


def parse_segment_name(path: Path) -> SegmentName:
    """Parse `path`. A name with neither a time nor a counter forms a series of its own."""
    path = path.absolute()
    if (recorded := parse_filename_time(path)) is None:
        if match := re.fullmatch(r"(.*?)([0-9]{1,15})", path.stem, re.DOTALL):
            return SegmentName(series=f"{path.parent}/{match[1]}<counter>{path.suffix}", counter=match[2])
        return SegmentName(series=str(path))
    start = datetime.fromisoformat(recorded)
    if match := match_frigate_path(path):
        camera = match["camera"].removesuffix(SUBSTREAM_SUFFIX)
        return SegmentName(
            series=f"{match['root']}/<time>/{camera}",
            start_time=start.timestamp(),
            camera=camera,
            is_substream=camera != match["camera"],
        )
    # Directories such as `2030/06/30` or `2030-06-30/09` change within a series.
    date_pattern = start.strftime(r"/%Y([-_./]?%m([-_./]?%d([-_./T]?%H)?)?)?(?=/)")
    directory = re.sub(date_pattern, "", f"{path.parent.as_posix()}/")
    series = directory + FILENAME_TIME_PATTERN.sub("<time>", path.stem) + path.suffix
    return SegmentName(series=series, start_time=start.timestamp())
