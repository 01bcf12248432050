"""Google's BlazePose: one small CPU network that outputs a mask, keypoints and the next frame's window."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from gaitcli.cache import hash_file
from gaitcli.perception import boxes
from gaitcli.perception.backends.base import BodyEstimate
from gaitcli.perception.backends.crops import ImageRegion
from gaitcli.perception.detection import Mask
from gaitcli.runtime.cpu import compile_for_cpu, get_stream_executor
from gaitcli.video.frame import Image, crop_window

WINDOW_SIZE = 256  # the network's pixels per side of a window
# Columns that the optimized network skips on each side. The remaining width is 0.8 of the body's height, and
# the gait networks read 0.7.
SIDE_MARGIN = 48
OPTIMIZE_PUBLISHED_WEIGHTS = True  # Accuracy measurements disable this to obtain their reference.
MASK_HEAD_PATH = Path(__file__).with_name("blazepose_head.safetensors")
COCO_LANDMARK_INDICES = [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]
# Auxiliary landmarks after the 33 joints: the centre of the body's bounding circle and a point on it.
CENTRE_INDEX, RADIUS_INDEX = 33, 34
WINDOW_SCALE = 1.25  # window side / circle diameter, as in the network's training
BOX_SCALE = 1.35  # window side / longer side of a detector's box; gives approximately the same window
MIN_PRESENCE = 0.5
MIN_RETRY_PRESENCE = 0.25  # for a window from a detector's box, which is misaligned if the person leans
# Beyond these window errors (see `measure_window_error`) mask quality drops, so inference is repeated.
MAX_OFFSET, MAX_SCALE_ERROR = 0.07, 0.15


@dataclass(frozen=True, kw_only=True)
class PoseResult(BodyEstimate):
    """BlazePose's output for one person.

    Attributes:
        window: The square box, in frame coordinates, that would have been the ideal input window.
        presence: The probability that the input window contains a person.
    """

    mask: Mask
    keypoints: np.ndarray
    window: np.ndarray
    presence: float


class BlazePose:
    """A `BodyEstimator` that produces both masks and keypoints. It always runs on the CPU.

    Args:
        key: A digest of the weights.
        fetch_weights: Returns the .tflite file. It is called only if the compiled model is not cached.
        is_published: Whether these are the published weights, to which `optimize_blazepose` is specific.
    """

    def __init__(self, key: str, fetch_weights: Callable[[], Path], *, is_published: bool) -> None:
        optimize = is_published and OPTIMIZE_PUBLISHED_WEIGHTS

        def read_model() -> Any:
            from gaitcli.perception.backends.blazepose_network import optimize_blazepose, read_blazepose

            model = read_blazepose(fetch_weights())
            return optimize_blazepose(model, MASK_HEAD_PATH, SIDE_MARGIN) if optimize else model

        self._margin = SIDE_MARGIN if optimize else 0
        model_key = f"blazepose-{key}-{optimize and hash_file(MASK_HEAD_PATH)}"
        # BlazePose's large weights nearly cancel, so rounding them to bfloat16 would bias its outputs.
        self._runner = compile_for_cpu(model_key, read_model, force_float32=True, multi_stream=True)

    def estimate_bodies(self, regions: Sequence[ImageRegion]) -> list[BodyEstimate]:
        """Return the mask and keypoints in each of `regions`, or an empty estimate if it has no person."""
        return [result or BodyEstimate() for result in self.estimate_in_boxes(regions)]

    def estimate_in_boxes(self, regions: Sequence[ImageRegion]) -> list[PoseResult | None]:
        """Return the result for each detector box in `regions`, or None if no person overlaps that box."""
        futures = [
            self.submit_window(image, boxes.create_square_box(box, BOX_SCALE), MIN_RETRY_PRESENCE)
            for image, box in regions
        ]
        return [
            result if (result := future.result()) and boxes.compute_iou(result.mask.box, box) > 0.3 else None
            for future, (_, box) in zip(futures, regions, strict=True)
        ]

    def submit_window(
        self, image: Image, window: np.ndarray, min_presence: float = MIN_PRESENCE
    ) -> Future[PoseResult | None]:
        """Start inference in a background thread.

        Inference is repeated once on the predicted window if `window` is misaligned with the person, or if
        the presence is between `min_presence` and `MIN_PRESENCE`.

        Args:
            image: A frame, or a uint8 RGB [height, width, 3] array.
            window: A square box in `image`.
            min_presence: The presence below which the result is None without a second inference.
        """
        return get_stream_executor().submit(self._infer_refined, image, window, min_presence)

    def _infer_refined(self, image: Image, window: np.ndarray, min_presence: float) -> PoseResult | None:
        result = self._infer_window(image, window, min_presence)
        if result is not None:
            offset, scale_error = measure_window_error(window, result.window)
            if offset > MAX_OFFSET or scale_error > MAX_SCALE_ERROR or result.presence < MIN_PRESENCE:
                return self._infer_window(image, result.window, MIN_PRESENCE)
        return result

    def _infer_window(self, image: Image, window: np.ndarray, min_presence: float) -> PoseResult | None:
        scale, width = boxes.get_height(window) / WINDOW_SIZE, WINDOW_SIZE - 2 * self._margin
        input_box = window + np.array([1, 0, -1, 0]) * self._margin * scale
        crop = crop_window(image, input_box, (width, WINDOW_SIZE), repeat_edge=True)
        landmarks, presence, mask_logits = self._runner(crop[None])
        if presence.item() < min_presence:
            return None
        landmarks = landmarks.reshape(-1, 5)  # x, y, depth, visibility logit, in-window logit
        positions = landmarks[:, :2] * scale + window[:2]
        radius = float(np.linalg.norm(positions[RADIUS_INDEX] - positions[CENTRE_INDEX]))
        joints = landmarks[:CENTRE_INDEX, :2] - (self._margin, 0)
        mask = _decode_mask(mask_logits.reshape(WINDOW_SIZE, width), joints, input_box, image.shape)
        if mask is None or radius < 4:
            return None
        # The in-window logit is the confidence: in a side view the far limbs' visibility is near zero,
        # although their positions are accurate.
        confidence = (1 + np.tanh(landmarks[COCO_LANDMARK_INDICES, 4] / 2)) / 2
        return PoseResult(
            mask=mask,
            keypoints=np.column_stack([positions[COCO_LANDMARK_INDICES], confidence]).astype(np.float32),
            window=boxes.create_box(positions[CENTRE_INDEX], 2 * radius * WINDOW_SCALE),
            presence=presence.item(),
        )


def measure_window_error(window: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    """Return the offset from `window` to `target` in window sides, and their absolute log size ratio."""
    side = boxes.get_height(window)
    offset = np.abs(boxes.get_centre(window) - boxes.get_centre(target)).max() / side
    return float(offset), abs(float(np.log(boxes.get_height(target) / side)))


def _decode_mask(
    logits: np.ndarray, joints: np.ndarray, box: np.ndarray, frame_shape: tuple[int, ...]
) -> Mask | None:
    """Threshold `logits`, which cover `box`, inside the frame.

    The largest component and those that contain `joints`, which are in the pixels of `logits`, are kept.
    """
    size, scale = np.array(logits.shape[::-1]), boxes.get_height(box) / len(logits)
    frame_corners = np.round((np.array([(0, 0), frame_shape[1::-1]]) - box[:2]) / scale)
    (left, top), (right, bottom) = np.clip(frame_corners, 0, size).astype(int)
    foreground = np.zeros(logits.shape, np.uint8)
    foreground[top:bottom, left:right] = logits[top:bottom, left:right] > 0
    label_count, label_image = cv2.connectedComponents(foreground, ltype=cv2.CV_16U)
    if label_count <= 2:  # the background and at most one component
        return Mask.from_array(foreground, box)
    labels, is_kept = np.asarray(label_image, np.uint16), np.zeros(label_count, np.uint8)
    columns, rows = np.clip(joints, 0, size - 1).astype(int).T
    is_kept[labels[rows, columns]] = 1
    is_kept[1 + np.bincount(labels[foreground > 0])[1:].argmax()] = 1
    is_kept[0] = 0
    return Mask.from_array(is_kept.take(labels), box)
