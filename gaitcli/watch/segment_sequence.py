"""Feeds one camera's consecutive segments to one stream, and checkpoints the position in each.

A checkpoint lies before every track that is not yet stored. After a restart the frames that follow it are
read again, and the event store recognizes the tracks that it already has.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from gaitcli.events.recordings import ContentProgress, DirectoryProgress
from gaitcli.video.directory_scanner import FileStatus, get_file_status
from gaitcli.video.frame import Frame
from gaitcli.video.live import Checkpoint, ReceivedFrame, SourceItem, StreamDiscontinuity, StreamSelection
from gaitcli.video.segment_names import SegmentName
from gaitcli.video.segments import BOUNDARY_FRAME_COUNT, SegmentFile, Timeline, is_continuous, measure_motion

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 1.0  # of processing, not of video
# How long a track that is open at the end of a file waits for more frames.
GROWTH_TIMEOUT_SECONDS = 10.0  # for a file that may still grow
SEGMENT_TIMEOUT_SECONDS = 15.0  # for the next segment, in addition to the duration of this one


@dataclass(kw_only=True)
class Segment:
    """A video that is being read.

    Attributes:
        name: Its parsed path.
        content: Its stored progress.
        files: The files that have this content. They count as read once it is complete.
        is_final: Whether it cannot grow.
        offset: Its start on the sequence's time axis.
        seconds: The duration that has been read.
        is_exhausted: Whether it has been read to its current end.
    """

    name: SegmentName
    content: ContentProgress
    files: list[FileStatus] = field(default_factory=list)
    is_final: bool
    offset: float = 0.0
    seconds: float = 0.0
    is_exhausted: bool = False


class SegmentSequence:
    """Consecutive segments, whose frames go to the stream `selection`.

    Args:
        selection: The stream.
        first_segment: The first segment.
        progress: Stores the checkpoints.
        stop: Ends any method early, without a checkpoint.

    Attributes:
        segments: The last segment, preceded by those that are not complete.
        deadline: The monotonic time until which more frames can continue an open track.
    """

    def __init__(
        self,
        selection: StreamSelection,
        first_segment: Segment,
        progress: DirectoryProgress,
        stop: threading.Event,
    ) -> None:
        self.selection, self.segments, self.deadline = selection, [first_segment], math.inf
        self._progress, self._stop = progress, stop
        self._timeline = Timeline()
        self._last_frames: deque[Frame] = deque(maxlen=BOUNDARY_FRAME_COUNT)
        self._is_active = True  # something moves, or somebody is visible, in the last frames

    @property
    def last_segment(self) -> Segment:
        """The segment that is being read, or that was read last."""
        return self.segments[-1]

    @property
    def expects_more_frames(self) -> bool:
        """Whether a walk may be in progress at the end of the last segment."""
        return self._is_active or not self.last_segment.is_exhausted

    def is_continued_by(self, name: SegmentName, first_frames: Sequence[Frame]) -> bool:
        """Return whether the video with `name` and `first_frames` is the next segment."""
        last = self.last_segment
        is_next = last.is_exhausted and last.name.is_followed_by(name, last.seconds)
        return is_next and is_continuous(name, list(self._last_frames), first_frames)

    def append_segment(self, segment: Segment) -> None:
        """Make `segment` the last segment."""
        segment.offset = self._timeline.offset = self.last_segment.offset + self.last_segment.seconds
        self.segments.append(segment)

    def read_last_segment(self, video: SegmentFile, file: FileStatus) -> Iterator[SourceItem]:
        """Yield the unread frames of the last segment from `video`, unless `file` is written to meanwhile.

        Raises:
            SourceError: The video is unreadable.
        """
        segment = self.last_segment
        segment.is_exhausted = segment.content.is_complete = False
        self._progress.save_progress([segment.content])
        logger.debug("%s: reading a file from %.1f s", self.selection.source, segment.content.position)
        yield self.selection
        checkpoint_time = time.monotonic()
        try:
            with closing(iter(video)) as frames:
                for frame in frames:
                    if self._stop.is_set() or _is_modified(file):
                        return
                    self._last_frames.append(frame)
                    if frame.time >= segment.content.position and (
                        shifted := self._timeline.shift_frame(frame)
                    ):
                        segment.seconds = frame.time
                        yield ReceivedFrame(shifted, self._epoch)
                        if time.monotonic() - checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS:
                            yield from self._save_checkpoint()
                            checkpoint_time = time.monotonic()
            segment.seconds, segment.is_exhausted = video.seconds, True
            yield from self._save_checkpoint()
        finally:
            self.deadline = time.monotonic() + self._get_timeout()

    def close(self) -> Iterator[SourceItem]:
        """Finish the open tracks, and mark the segments as complete.

        Their positions stay, so a file that grows later is read from before the track that its end cut.
        """
        yield self.selection
        yield StreamDiscontinuity()
        if (yield from self._request_progress()) is not None:
            self._save_segments([segment for segment in self.segments if segment.is_exhausted])

    @property
    def _epoch(self) -> float:
        return self.last_segment.content.start_time - self.last_segment.offset

    def _get_timeout(self) -> float:
        last = self.last_segment
        # Other videos have counters too, such as `walk-1.mp4`, but seldom with leading zeros.
        if last.name.start_time is not None or (last.name.counter or "").startswith("0"):
            return last.seconds + SEGMENT_TIMEOUT_SECONDS
        return 0.0 if last.is_final else GROWTH_TIMEOUT_SECONDS

    def _request_progress(self) -> Generator[SourceItem, None, tuple[float | None, bool] | None]:
        """Wait until the stream has processed every item. Return its reply, or None if `stop` is set."""
        replies: SimpleQueue[tuple[float | None, bool]] = SimpleQueue()
        yield Checkpoint(lambda pending_since, is_visible: replies.put((pending_since, is_visible)))
        while not self._stop.is_set():
            with suppress(Empty):
                return replies.get(timeout=0.1)
        return None

    def _save_checkpoint(self) -> Iterator[SourceItem]:
        if (reply := (yield from self._request_progress())) is None:
            return
        pending_since, is_person_visible = reply
        self._is_active = is_person_visible or measure_motion(list(self._last_frames)) > 0
        # The margin covers the rounding of Unix times, so that the pending frame itself is read again.
        pending_time = math.inf if pending_since is None else pending_since - self._epoch - 0.001
        for segment in self.segments:
            position = min(pending_time - segment.offset, segment.seconds)
            segment.content.position = max(segment.content.position, position)
        self._save_segments([past for past in self.segments[:-1] if past.content.position >= past.seconds])

    def _save_segments(self, completed: Sequence[Segment]) -> None:
        """Save every segment's position, and mark the `completed` ones and their files as read."""
        for segment in completed:
            segment.content.is_complete = True
        files = [file for segment in completed for file in segment.files]
        self._progress.save_progress([segment.content for segment in self.segments], files)
        self.segments[:-1] = [segment for segment in self.segments[:-1] if not segment.content.is_complete]


def _is_modified(file: FileStatus) -> bool:
    """Return whether `file` was written to. Renaming or deleting it does not affect an open descriptor."""
    status = get_file_status(file.path)
    return status is not None and status.inode == file.inode and status != file
