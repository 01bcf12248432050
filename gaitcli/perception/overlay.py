"""Pairs a video's frames with the tracked people in them, for drawing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from gaitcli.perception.results import Track, number_tracks
from gaitcli.perception.tracking.association import TrackedDetection
from gaitcli.perception.tracking.track_builder import TrackBuilder
from gaitcli.perception.video_processor import ProcessedVideo
from gaitcli.video.clock import compute_frame_index
from gaitcli.video.frame import Frame
from gaitcli.walk import FPS


@dataclass(frozen=True, kw_only=True)
class PersonOverlay:
    """One person in one frame, in the frame's pixels."""

    track_number: int
    box: tuple[int, int, int, int]  # left, top, right, bottom (exclusive), clipped to the frame
    mask: np.ndarray | None  # bool [bottom - top, right - left]
    keypoints: np.ndarray | None  # [17, 3]; the centre of the first pixel is at 0
    is_in_walk: bool


def iter_overlays(
    frames: Iterable[Frame], video: ProcessedVideo
) -> Iterator[tuple[np.ndarray, list[PersonOverlay]]]:
    """Yield an image, RGB uint8 [height, width, 3], and its people, at `FPS` from time 0.

    Args:
        frames: The decoded frames. At a rate below `FPS`, each is repeated.
        video: The detections in those frames.
    """
    # Tracks do not retain their detections. Building them again is cheap and runs no network.
    builder, people_by_time = TrackBuilder(keep_detections=True), defaultdict(list)
    for track in number_tracks(builder.build_tracks(video.records)):
        for tracked in builder.detections_by_track_id[track.track_id]:
            people_by_time[tracked.time].append((tracked, track))

    previous, output_count = None, 0
    for frame in frames:
        while previous is not None and output_count < compute_frame_index(frame.time):
            yield previous[0].copy(), previous[1]
            output_count += 1
        overlays = (_create_overlay(tracked, track) for tracked, track in people_by_time.get(frame.time, []))
        previous = frame.to_rgb(), [overlay for overlay in overlays if overlay]
    if previous is not None:
        for _ in range(max(round(video.seconds * FPS) - output_count, 1)):
            yield previous[0].copy(), previous[1]


def _create_overlay(tracked: TrackedDetection, track: Track) -> PersonOverlay | None:
    mask, keypoints = tracked.detection.mask, tracked.detection.keypoints
    box = np.clip((mask or tracked).box.round(), 0, tracked.record.size * 2)
    left, top, right, bottom = box.astype(int).tolist()
    if right <= left or bottom <= top:
        return None
    return PersonOverlay(
        track_number=track.number,
        box=(left, top, right, bottom),
        mask=cv2.resize(mask.to_array(), (right - left, bottom - top)) > 127 if mask else None,
        keypoints=None if keypoints is None else keypoints - np.array([0.5, 0.5, 0], np.float32),
        is_in_walk=track.is_walking_at(tracked.time),
    )
