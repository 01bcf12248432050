"""The interfaces that backends implement, and a sample image for validating them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:  # These modules import OpenCV, which a cached search must not load.
    from gaitcli.perception.backends.crops import ImageRegion
    from gaitcli.perception.detection import Mask
    from gaitcli.video.frame import Image

DETECTOR_BATCH_SIZE = 16  # frames
ESTIMATOR_BATCH_SIZE = 32  # people
SAMPLE_PERSON_BOX = np.array([102, 44, 158, 221], np.float32)  # the person in `load_sample_image`


@dataclass(frozen=True, kw_only=True)
class BodyEstimate:
    """A network's output for one person, in frame coordinates.

    Attributes:
        mask: The segmentation mask, or None if the network produced none.
        keypoints: float32 [17, 3] COCO keypoints (x, y, confidence), or None if the network produced none.
    """

    mask: Mask | None = None
    keypoints: np.ndarray | None = None


class Detector(Protocol):
    """A person detector."""

    def detect_people(self, images: Sequence[Image]) -> Sequence[np.ndarray]:
        """Detect the people in each image.

        Args:
            images: Frames or RGB arrays, all of the same size.

        Returns:
            One float32 [people, 5] array per image: left, top, right, bottom and score, by descending score.
            GPU inference may run asynchronously until the first one is read.
        """


class BodyEstimator(Protocol):
    """A segmenter, a pose estimator, or a network that is both."""

    def estimate_bodies(self, regions: Sequence[ImageRegion]) -> Sequence[BodyEstimate]:
        """Estimate the mask or keypoints of the person in each region.

        Args:
            regions: Pairs of a frame and a person's box in that frame.

        Returns:
            One estimate per region. GPU inference may run asynchronously until the first one is read.
        """


def load_sample_image() -> np.ndarray:
    """Return the bundled image of a synthetic person as uint8 RGB [256, 256, 3]."""
    import PIL.Image

    return np.array(PIL.Image.open(Path(__file__).with_name("walker.jpg")))
