"""The output of perception for one input: its tracks and their walks."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from gaitcli.perception.reasons import DropReason
from gaitcli.walk import FPS, Walk


@dataclass(frozen=True, kw_only=True)
class Track:
    """One person tracked through a source. Times are in seconds from the source's start.

    Attributes:
        number: The position among a file's tracks in order of appearance, from 1. See `number_tracks`.
        track_id: The ID that `TrackBuilder` issued, from 1. It is the same in every snapshot and in the
            finished track. It is not cached, so it is 0 in a cached result, and for a mask directory.
        start: The time of the first frame.
        end: The time of the last frame plus one frame interval.
        walks: The usable gait sequences.
        walk_starts: The start time of each walk.
        reason: The main reason for which there is no walk, or None if there is one.
        dropped: The number of frames excluded for each reason, most frequent first.
        path: The trajectory: rows of time, left, top, right and bottom, in the source's pixels.
    """

    number: int = 0
    track_id: int = field(default=0, compare=False)
    start: float
    end: float
    walks: list[Walk] = field(default_factory=list)
    walk_starts: list[float] = field(default_factory=list)
    reason: DropReason | None = None
    dropped: dict[DropReason, int] = field(default_factory=dict)
    path: list[list[float]] = field(default_factory=list)

    @property
    def walking_seconds(self) -> float:
        """The total duration of the walks."""
        return sum(walk.seconds for walk in self.walks)

    @property
    def last_frame_time(self) -> float:
        """The time of the last frame."""
        return self.end - 1 / FPS

    @property
    def median_height(self) -> float:
        """The median height of the person's box, in the source's pixels."""
        return float(np.median([bottom - top for _, _, top, _, bottom in self.path]))

    def is_walking_at(self, time: float) -> bool:
        """Return whether the frame at `time` belongs to a walk."""
        spans = zip(self.walk_starts, self.walks, strict=True)
        return any(0 <= time - start + 0.5 / FPS < walk.seconds for start, walk in spans)

    def overlaps(self, other: Track) -> bool:
        """Return whether this track and `other` have a frame in common, allowing for millisecond rounding."""
        return max(self.start, other.start) <= min(self.last_frame_time, other.last_frame_time) + 0.002


@dataclass(frozen=True, kw_only=True)
class PerceptionResult:
    """The tracks of one input.

    Attributes:
        content_hash: The hash of the input's bytes, under which all its cache entries are stored.
        cache_key: The key of this result (`CacheKeys.walks`), or None if the input cannot be cached.
        seconds: The input's duration.
        tracks: The tracks, ordered by `Track.number`.
        notes: Messages for the user, such as that the file is truncated.
        recorded: The wall-clock time of the input's start in ISO 8601, if known.
    """

    content_hash: str
    cache_key: str | None
    seconds: float
    tracks: list[Track]
    notes: list[str] = field(default_factory=list)
    recorded: str | None = None


def has_concurrent_tracks(tracks: Iterable[Track]) -> bool:
    """Return whether any two of `tracks` have a frame in common."""
    return any(first.overlaps(second) for first, second in combinations(tracks, 2))


def number_tracks(tracks: Iterable[Track]) -> list[Track]:
    """Return `tracks` sorted by start time and then by position, with `number` set from 1."""
    sorted_tracks = sorted(tracks, key=lambda track: track.path[0])
    return [replace(track, number=number) for number, track in enumerate(sorted_tracks, 1)]
