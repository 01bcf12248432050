"""The localizer interface, and the helpers that its implementations share."""

from collections.abc import Callable, Sequence
from typing import Protocol

import cv2
import numpy as np

from gaitcli.errors import InputError
from gaitcli.perception.detection import Detection, LocalizedFrame, Mask
from gaitcli.perception.zones import Zones
from gaitcli.video.frame import Frame, Image, crop_window
from gaitcli.video.inputs import MAX_PEOPLE

DetectFunction = Callable[[Sequence[Image]], Sequence[np.ndarray]]  # as `Detector.detect_people`


class PersonLocalizer(Protocol):
    """Finds the people in frames. It returns every frame once, in order, when its detections are final."""

    zones: Zones  # people outside them are omitted

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[LocalizedFrame]:
        """Process `frame`, and return the frames whose detections have become final.

        Args:
            frame: The next frame, of the same size as the previous one.
            provided_boxes: [people, 5], boxes in the frame's working pixels and their scores. If it is not
                None, the detector does not run.

        Raises:
            InputError: More than `MAX_PEOPLE` people are in view.
        """

    def peek_buffered_frames(self) -> list[LocalizedFrame]:
        """Return the buffered frames with their detections so far, without removing them."""

    def finish(self) -> list[LocalizedFrame]:
        """Finalize and return all buffered frames. Frames of another size may follow."""


def create_detection(image: Image, box: np.ndarray, score: float, mask: Mask | None = None) -> Detection:
    """Return the detection for `box` and `score`, with the mean torso and leg colours in the RGB `image`.

    The colours are averaged over `mask`, or without one over the central columns of `box`.
    """
    patch = crop_window(image, box, (16, 32), repeat_edge=True, smooth=False)
    body = np.zeros((32, 16), np.uint8)
    body[:, 3:13] = 1
    if mask is not None:
        body = (cv2.resize(mask.to_array(), (16, 32)) > 127).view(np.uint8)
    torso_and_legs = slice(5, 16), slice(16, 30)
    colours = np.array([cv2.mean(patch[rows], body[rows])[:3] for rows in torso_and_legs], np.float32)
    return Detection(box=box, score=float(score), colours=colours.ravel(), mask=mask)


def check_person_count(person_count: int) -> None:
    """Raise InputError if `person_count` exceeds `MAX_PEOPLE`."""
    if person_count > MAX_PEOPLE:
        raise InputError(f"{person_count} people are in view, over the limit of {MAX_PEOPLE}; crop the video")
