"""The interface of a continuously watched source, and the items that it yields."""

from collections.abc import Callable, Iterator
from threading import Event
from typing import NamedTuple, Protocol

from gaitcli.video.frame import Frame


class ReceivedFrame(NamedTuple):
    """A frame from a watched source.

    Attributes:
        frame: The decoded frame.
        epoch: For a recording, the Unix time at which `frame.time` is 0. None for a real-time frame.
        delay_seconds: How long a real-time frame's packet was buffered before it was decoded.
    """

    frame: Frame
    epoch: float | None = None
    delay_seconds: float = 0.0


class Heartbeat(NamedTuple):
    """A marker that a real-time source has received a frame and has not decoded it."""


class StreamDiscontinuity(NamedTuple):
    """A marker that the following frames do not continue the preceding ones.

    Attributes:
        reason: Text to report to the user. None at the boundary between two recordings.
        is_lost: Whether the source has become unavailable.
    """

    reason: str | None = None
    is_lost: bool = False


class SourceNotice(NamedTuple):
    """A change in the state of a directory. It finishes no track.

    Attributes:
        reason: Text to report to the user.
        is_lost: Whether the directory has become unavailable.
    """

    reason: str
    is_lost: bool = False


class StreamSelection(NamedTuple):
    """A marker that directs the following items to one of a directory's streams. The others stay open.

    Attributes:
        source: The stream's name in events.
        stream_index: Distinguishes the streams that are open under one name at the same time, from 0.
        recording_id: Identifies the sequence of consecutive segments. It is the same after a restart.
    """

    source: str
    stream_index: int
    recording_id: str


class Checkpoint(NamedTuple):
    """A request for the selected stream's progress, once every preceding item has been processed.

    Attributes:
        commit: Takes `Stream.pending_since`, and whether a person is visible. It does not block.
    """

    commit: Callable[[float | None, bool], None]


SourceItem = ReceivedFrame | Heartbeat | StreamDiscontinuity | SourceNotice | StreamSelection | Checkpoint


class LiveSource(Protocol):
    """A source of frames to watch. `name` identifies it in events and contains no credentials."""

    name: str

    def read_frames(self, stop: Event) -> Iterator[SourceItem]:
        """Yield items until `stop` is set or the source ends. A camera never ends."""
