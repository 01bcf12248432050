"""Crops a person from a frame, and selects the crop that shows a live track best."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.results import Track
from gaitcli.video.frame import Frame

THUMBNAIL_SIZE = (240, 384)  # width and height in pixels
JPEG_QUALITY = 80
RECENT_SECONDS = 8  # A newer crop is always kept, because its frame may yet join a walk or another track.
OLDER_CROP_COUNT = 4


def crop_person(frame: Frame, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return an RGB image of `size` (width, height) around `box`, which is in the source pixels of `frame`.

    The box is drawn, because the image may include other people.
    """
    box = box * np.tile(np.divide(frame.size, frame.source_size), 2)
    scale = 0.8 * size[1] / max(boxes.get_height(box), 1)
    window = boxes.create_box(boxes.get_centre(box), np.array(size) / scale)
    image = frame.crop(window, size)
    top_left, bottom_right = ((box.reshape(2, 2) - window[:2]) * scale).round().astype(int).tolist()
    cv2.rectangle(image, top_left, bottom_right, (255, 255, 255))
    return image


@dataclass(frozen=True, kw_only=True)
class Thumbnail:
    """One frame's view of a person.

    Attributes:
        time: The frame's time in seconds.
        box: The person's box in source pixels.
        jpeg: The encoded crop, or None if no image was requested.
        is_walking: Whether the frame belongs to a walk, so shows the whole body without occlusion.
        is_central: Whether the crop extends beyond neither side of the frame.
    """

    time: float
    box: list[int]
    jpeg: bytes | None = None
    is_walking: bool = False
    is_central: bool = False

    @classmethod
    def from_frame(cls, frame: Frame, track: Track, include_image: bool = True) -> Self:
        """Locate `track` in `frame` and, if `include_image` is true, crop it."""
        (box,) = boxes.interpolate_boxes(track.path, np.array([frame.time]))
        jpeg = None
        if include_image:
            image = crop_person(frame, box, THUMBNAIL_SIZE)[..., ::-1]
            jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
        margin = boxes.get_height(box) / 2
        return cls(
            time=frame.time,
            box=box.round().astype(int).tolist(),
            jpeg=jpeg,
            is_walking=track.is_walking_at(frame.time),
            is_central=bool(margin <= boxes.get_centre(box)[0] <= frame.source_size[0] - margin),
        )

    @property
    def quality(self) -> tuple[bool, bool, int]:
        """The sort key. Among equally complete views, the tallest box has the most detail."""
        return self.is_walking, self.is_central, self.box[3] - self.box[1]


class ThumbnailSelector:
    """Keeps a bounded number of one track's `thumbnails`, which have images if `include_images` is true."""

    def __init__(self, include_images: bool, thumbnails: Iterable[Thumbnail] = ()) -> None:
        self._include_images, self._thumbnails = include_images, list(thumbnails)

    def add_frames(self, frames: Iterable[Frame], track: Track) -> None:
        """Crop `track`, the latest snapshot, from those of `frames` that show it and are new."""
        known_times = {thumbnail.time for thumbnail in self._thumbnails}
        thumbnails = [
            replace(thumbnail, is_walking=thumbnail.is_walking or track.is_walking_at(thumbnail.time))
            for thumbnail in self._thumbnails
        ]
        thumbnails += [
            Thumbnail.from_frame(frame, track, self._include_images)
            for frame in frames
            if _contains_time(track, frame.time) and frame.time not in known_times
        ]
        thumbnails.sort(key=lambda thumbnail: thumbnail.quality, reverse=True)
        recent = [thumbnail for thumbnail in thumbnails if track.end - thumbnail.time < RECENT_SECONDS]
        older = [thumbnail for thumbnail in thumbnails if track.end - thumbnail.time >= RECENT_SECONDS]
        self._thumbnails = recent + older[:OLDER_CROP_COUNT]

    def copy_for_part(self, part: Track) -> ThumbnailSelector:
        """Return a selector with the thumbnails of `part`, which is one part of a split track."""
        thumbnails = (
            replace(thumbnail, is_walking=part.is_walking_at(thumbnail.time))
            for thumbnail in self._thumbnails
            if _contains_time(part, thumbnail.time)
        )
        return ThumbnailSelector(self._include_images, thumbnails)

    def select_best(self) -> Thumbnail | None:
        """Return the best thumbnail, or None if no sampled frame has shown the track."""
        return max(self._thumbnails, key=lambda thumbnail: thumbnail.quality, default=None)


def _contains_time(track: Track, time: float) -> bool:
    return track.start - 0.002 <= time <= track.last_frame_time + 0.002  # Track times are in milliseconds.
