"""Finds the track in a clip that follows the path of a Frigate event.

A clip starts at a key frame at an unknown time before the event, so the time offset is estimated too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gaitcli.perception.boxes import interpolate_boxes
from gaitcli.perception.results import Track
from gaitcli.video.frame import Size

OFFSET_STEP_SECONDS = 0.04
# Distances are in body heights, so that a companion is not accepted where people are small in the frame.
MAX_DISTANCE = 0.3  # of an inlier
MAX_MEAN_DISTANCE, MAX_CERTAIN_DISTANCE = 0.18, 0.12
RIVAL_DISTANCE_MARGIN = 0.08
MIN_INLIER_COUNT = 3
MIN_COVERAGE = 0.25  # of the path's points; a track omits the frames in which the body is cut off
MIN_CERTAIN_COVERAGE = 0.5  # below this, Frigate may have followed somebody else for most of the event
MIN_INLIER_FRACTION = 0.7  # of the points during the track
OFFSET_TOLERANCE_SECONDS = 1.5


@dataclass(frozen=True, kw_only=True, eq=False)
class PathMatch:
    """The alignment of a track with a path.

    Attributes:
        track: The track.
        offset: The time in the clip at which the path's time is 0, in seconds.
        inliers: bool [points], whether each point is within `MAX_DISTANCE` of the track.
        distance: The mean distance of the inliers.
        is_certain: Whether the track may be enrolled under the event's label.
    """

    track: Track
    offset: float
    inliers: np.ndarray
    distance: float
    is_certain: bool = False

    def is_rival_of(self, best: PathMatch) -> bool:
        """Return whether this track explains the same points as `best`, and about as well."""
        shares_points = (self.inliers & best.inliers).sum() >= best.inliers.sum() / 2
        return bool(shares_points and self.distance <= best.distance + RIVAL_DISTANCE_MARGIN)


def select_track(
    tracks: Sequence[Track], source_size: Size, path: np.ndarray, max_offset: float, expected_offset: float
) -> PathMatch | None:
    """Select the track that follows `path`.

    Args:
        tracks: The clip's tracks.
        source_size: The clip's width and height.
        path: [points, 3]: the time in seconds, and the x and y of the box's bottom centre from 0 to 1.
        max_offset: The largest possible `PathMatch.offset`.
        expected_offset: The most likely one. It separates people who walk one behind the other.

    Returns:
        The match, or None if no track fits, or several fit alike.
    """
    offsets = np.arange(-1, max_offset + OFFSET_STEP_SECONDS, OFFSET_STEP_SECONDS)
    matches = [match for track in tracks if (match := _align_track(track, source_size, path, offsets))]
    if not matches:
        return None
    best = max(matches, key=lambda match: (MAX_DISTANCE - match.distance) * match.inliers.sum())
    rivals = [match for match in matches if match.is_rival_of(best)]  # includes `best`
    if len(rivals) == 1:
        is_certain = best.inliers.mean() >= MIN_CERTAIN_COVERAGE and best.distance <= MAX_CERTAIN_DISTANCE
        return replace(best, is_certain=bool(is_certain))
    timely = [match for match in rivals if abs(match.offset - expected_offset) <= OFFSET_TOLERANCE_SECONDS]
    return timely[0] if len(timely) == 1 else None


def _align_track(track: Track, source_size: Size, path: np.ndarray, offsets: np.ndarray) -> PathMatch | None:
    times = offsets[:, None] + path[:, 0]  # [offsets, points]
    left, top, right, bottom = interpolate_boxes(track.path, times.ravel()).T.reshape(4, *times.shape)
    x, y = (path[:, 1:] * source_size).T
    distances = np.hypot((left + right) / 2 - x, bottom - y) / np.maximum(bottom - top, 1)
    is_tracked = (track.start <= times) & (times <= track.end)
    is_inlier = is_tracked & (distances < MAX_DISTANCE)
    index = np.where(is_inlier, distances, MAX_DISTANCE).sum(axis=1).argmin()  # a truncated loss
    inliers = is_inlier[index]
    required = max(MIN_INLIER_COUNT, MIN_COVERAGE * len(path), MIN_INLIER_FRACTION * is_tracked[index].sum())
    if inliers.sum() < required or (distance := float(distances[index, inliers].mean())) > MAX_MEAN_DISTANCE:
        return None
    return PathMatch(track=track, offset=float(offsets[index]), inliers=inliers, distance=distance)
