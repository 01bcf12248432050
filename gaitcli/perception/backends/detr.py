"""DETR, the fallback detector when YOLO's weights are unavailable."""

from collections.abc import Sequence

import cv2
import numpy as np

from gaitcli.perception import boxes
from gaitcli.perception.backends.calibration_images import create_calibration_images
from gaitcli.runtime import QuantizationConfig, Runner
from gaitcli.video.frame import Image, to_rgb

MIN_INPUT_PIXELS = 256 * 192  # Smaller inputs produce duplicate detections.
MAX_CPU_INPUT_PIXELS, MAX_GPU_INPUT_PIXELS = 512 * 320, 1024 * 576  # CPU time grows with the pixel count.
MIN_SCORE = 0.7  # True detections score 0.9 or more.
# The published weights have a relative error of 0.2, because the scores barely vary between these images.
QUANTIZATION = QuantizationConfig(lambda: [[image[None]] for image in create_calibration_images(8)], 0.5)


class Detr:
    """A `Detector` whose `runner` is a `DetrNetwork` compiled for `device`."""

    def __init__(self, runner: Runner, device: str) -> None:
        self._runner = runner
        self._max_pixels = MAX_CPU_INPUT_PIXELS if device == "cpu" else MAX_GPU_INPUT_PIXELS

    def detect_people(self, images: Sequence[Image]) -> list[np.ndarray]:
        """Return the boxes and scores [people, 5] in each of `images`. See `Detector`."""
        size = np.array(images[0].shape[1::-1])
        scale = np.sqrt(np.clip(size.prod(), MIN_INPUT_PIXELS, self._max_pixels) / size.prod())
        input_size = (np.maximum(np.round(size * scale / 32), 1) * 32).astype(int).tolist()
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
        batch = np.stack(
            [cv2.resize(to_rgb(image), input_size, interpolation=interpolation) for image in images]
        )
        scores, relative_boxes = self._runner(batch)
        frame_boxes = boxes.create_box(relative_boxes[..., :2] * size, relative_boxes[..., 2:] * size)
        return [boxes.suppress_non_maxima(*pair, MIN_SCORE) for pair in zip(frame_boxes, scores, strict=True)]
