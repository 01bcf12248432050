"""Per-frame data that the perception stages exchange."""

import zlib
from dataclasses import dataclass, field

import cv2
import numpy as np

from gaitcli.perception.reasons import DropReason
from gaitcli.video.frame import Frame, Size


@dataclass(frozen=True, slots=True)
class Mask:
    """A body mask at the segmenter's resolution, compressed so that an hour of masks fits in memory."""

    box: np.ndarray  # float32 [4]: the body's tight bounding box in the frame
    shape: tuple[int, int]  # rows, columns
    packed: bytes  # one bit per pixel, zlib-compressed

    @staticmethod
    def from_array(body: np.ndarray, window: np.ndarray) -> Mask | None:
        """Crop and compress a mask.

        Args:
            body: uint8 [rows, columns], non-zero on the body.
            window: The box of the frame that `body` covers.

        Returns:
            The mask, or None if `body` is empty.
        """
        left, top, width, height = cv2.boundingRect(body)
        if not width:
            return None
        packed = zlib.compress(np.packbits(body[top : top + height, left : left + width], 1).data, 1)
        pixel_size = (window[2:] - window[:2]) / body.shape[::-1]
        corners = np.array([[left, top], [left + width, top + height]]) * pixel_size + window[:2]
        return Mask(corners.ravel().astype(np.float32), (height, width), packed)

    def to_array(self) -> np.ndarray:
        """Return the pixels inside `box` as uint8 `shape`: 255 on the body and 0 elsewhere."""
        bits = np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(self.shape[0], -1)
        return np.unpackbits(bits, 1, self.shape[1]) * np.uint8(255)


@dataclass(kw_only=True, slots=True, eq=False)
class Detection:
    """One person in one frame. Later stages set the optional fields. It is hashed by identity."""

    box: np.ndarray  # float32 [4]
    score: float
    colours: np.ndarray  # float32 [6]: mean RGB of the torso, then of the legs
    mask: Mask | None = None
    keypoints: np.ndarray | None = None  # float32 [17, 3], in the same coordinates as `box`
    is_estimated: bool = False  # `MaskPoseStage` has run on it, possibly without a result
    image_fault: DropReason | None = None  # why the image does not support the mask
    is_inspected: bool = False  # `ImageInspector` has set `image_fault`
    # Segmentation on demand uses the remaining fields.
    skip_reason: DropReason | None = None  # why it is in no walk, whether or not it has a mask
    roi_id: int | None = None  # identifies the person in `RoiTracker`
    window: np.ndarray | None = None  # float32 [4]: BlazePose's input window


@dataclass(kw_only=True, slots=True, eq=False)
class FrameDetections:
    """The detections in one frame, without its pixels. Times and sizes are as in `Frame`."""

    time: float
    size: Size
    source_size: Size
    detections: list[Detection] = field(default_factory=list)
    background: np.ndarray | None = None  # float32 [48]: brightness on an 8x6 grid, too coarse to show anyone

    @classmethod
    def from_frame(cls, frame: Frame) -> FrameDetections:
        """Return an empty record with the time and sizes of `frame`."""
        return cls(time=frame.time, size=frame.size, source_size=frame.source_size)

    def add_detection(self, detection: Detection, frame: Frame) -> None:
        """Append `detection`. The first call also computes `background` from `frame`."""
        self.detections.append(detection)
        if self.background is None:
            cells = cv2.resize(frame.thumbnail.astype(np.float32), (8, 6), interpolation=cv2.INTER_AREA)
            self.background = cells.ravel()


LocalizedFrame = tuple[Frame, FrameDetections]
