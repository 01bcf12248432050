"""Ultralytics YOLO as a detector, a segmenter or a pose estimator.

The ultralytics package builds the network and reads its weights. Its predictor is not used: it imports torch
on every run, and a crop around each person gives a much finer mask than the whole frame does.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from gaitcli.errors import GaitError
from gaitcli.perception import boxes
from gaitcli.perception.backends.base import BodyEstimate
from gaitcli.perception.backends.crops import ImageRegion, crop_batch
from gaitcli.perception.detection import Mask
from gaitcli.runtime import convert_array_like, decode_on_host
from gaitcli.runtime.cpu import Runner, compile_for_cpu, get_openvino_core
from gaitcli.video.frame import Image, Size, to_rgb
from gaitcli.walk import JOINT_COUNT

LONG_SIDE_RANGE = (320, 640)  # of the detector's input, in pixels
CROP_SIZE = 256  # The mask prototypes have a quarter of this resolution.
WINDOW_SCALE = 1.3  # window size / box size
STRIDE, PADDING_VALUE = 32, 114
MIN_SCORE = 0.25
MIN_COMPONENT_FRACTION = 0.02  # of the mask's area; smaller components would distort the body's height
_INVALID_EXPORT_ERRORS = (OSError, KeyError, TypeError, ValueError, RuntimeError, StopIteration)


class Yolo:
    """A `Detector` and a `BodyEstimator`.

    Args:
        runner: Maps uint8 RGB [n, h, w, 3] to candidates [n, values, candidates] and, for segmentation, mask
            prototypes. A candidate's values start with its centre, size and person score, and end with its
            mask coefficients or keypoints.
        task: "detect", "segment" or "pose".
        device: The device of `runner`.
        fixed_size: The input width and height, if `runner` accepts only one size.
    """

    def __init__(
        self, runner: Runner, task: str, device: str, fixed_size: tuple[int, int] | None = None
    ) -> None:
        self._runner, self._task, self._device, self._fixed_size = runner, task, device, fixed_size

    @classmethod
    def from_export(cls, directory: Path, key: str, task: str) -> Self:
        """Load an OpenVINO export from ultralytics. It runs on the CPU with a batch size of 1.

        Args:
            directory: The export directory.
            key: A digest of its content.
            task: "detect", "segment" or "pose".

        Raises:
            GaitError: The export is damaged, includes non-maximum suppression or does not support `task`.
        """
        import yaml

        try:
            metadata = yaml.safe_load((directory / "metadata.yaml").read_text(encoding="utf-8-sig"))
            validate_task(directory, task, metadata["task"], metadata["names"][0])
            if metadata.get("end2end") or metadata["args"].get("nms"):
                raise GaitError(f"{directory}: export the model again with nms=False and end2end=False")
            height, width = metadata["imgsz"]
            xml_path = next(directory.glob("*.xml"))
            runner = compile_for_cpu(f"yolo-export-{key}", lambda: _read_export(xml_path))
        except (*_INVALID_EXPORT_ERRORS, yaml.YAMLError) as error:
            raise GaitError(f"{directory}: damaged, or not a YOLO model exported for OpenVINO") from error

        def run_batch(images: np.ndarray) -> list[np.ndarray]:
            results = [runner(image[None]) for image in images]
            return [np.concatenate(output) for output in zip(*results, strict=True)]

        return cls(run_batch, task, "cpu", None if metadata["args"].get("dynamic") else (width, height))

    def detect_people(self, images: Sequence[Image]) -> Sequence[np.ndarray]:
        """Return the boxes and scores [people, 5] in each of `images`. See `Detector`."""
        size, fixed_size = np.array(images[0].shape[1::-1]), self._fixed_size
        scale = min(fixed_size / size) if fixed_size else np.clip(max(size), *LONG_SIDE_RANGE) / max(size)
        width, height = np.maximum(np.round(size * scale), 1).astype(int).tolist()
        padded_size = fixed_size or (width + -width % STRIDE, height + -height % STRIDE)
        batch = _resize_and_pad(images, (width, height), padded_size, self._device)
        return decode_on_host([self._runner(batch)[0][:, :5]], partial(_decode_detections, scale=scale))

    def estimate_bodies(self, regions: Sequence[ImageRegion]) -> Sequence[BodyEstimate]:
        """Return the mask or keypoints in each of `regions`, or an empty estimate if it has no person."""
        size = self._fixed_size or (CROP_SIZE, CROP_SIZE)
        images, person_boxes = [image for image, _ in regions], np.array([box for _, box in regions])
        window_sizes = np.multiply(size, WINDOW_SCALE) * (boxes.get_size(person_boxes) / size).max(1)[:, None]
        windows = boxes.create_box(boxes.get_centre(person_boxes), window_sizes)
        # A box in a crop's pixels is at `box * scales + origins` in the frame.
        scales, origins = boxes.get_size(windows)[:, 1:] / size[1], np.tile(windows[:, :2], 2)
        crops = crop_batch(list(zip(images, windows, strict=True)), size, self._device)
        candidates, *prototypes = self._runner(crops)
        is_found, selected = _select_candidates(candidates, (person_boxes - origins) / scales)
        if self._task == "pose":
            return decode_on_host([is_found, selected], partial(_decode_keypoints, scales, origins))
        foregrounds = _compute_foregrounds(selected, prototypes[0], size)
        return decode_on_host([is_found, selected, foregrounds], partial(_decode_masks, scales, origins))


def validate_task(path: Path, required_task: str, task: str, first_class: str) -> None:
    """Raise `GaitError` for `path` unless `task` supports `required_task` and `first_class` is "person"."""
    if task not in ({"detect", "segment", "pose"} if required_task == "detect" else {required_task}):
        raise GaitError(f"{path}: the YOLO model's task must be {required_task!r}, got {task!r}")
    if first_class != "person":
        raise GaitError(f"{path}: the YOLO model's first class must be 'person', got {first_class!r}")


def _decode_boxes(candidates: Any) -> Any:
    """Convert the centre and size in `candidates` [..., values] to corner coordinates [..., 4]."""
    transform = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    return candidates[..., :4] @ convert_array_like(candidates, transform)


def _resize_and_pad(images: Sequence[Image], size: Size, padded_size: Size, device: str) -> Any:
    """Return `images`, resized to `size`, in the top left corners of a uint8 batch of `padded_size`."""
    shape = len(images), *padded_size[::-1], 3
    if device == "cpu":
        batch: Any = np.full(shape, PADDING_VALUE, np.uint8)
        resized: Any = [cv2.resize(to_rgb(image), size) for image in images]
    else:
        window = np.array([0, 0, *images[0].shape[1::-1]])
        resized = crop_batch([(image, window) for image in images], size, device, smooth=False)
        batch = resized.new_full(shape, PADDING_VALUE)
    batch[:, : size[1], : size[0]] = resized
    return batch


def _decode_detections(candidates: np.ndarray, scale: float) -> list[np.ndarray]:
    """Return the people in each image of `candidates` [images, 5, candidates], whose `scale` is undone."""
    confident = (values[:, values[4] >= MIN_SCORE].T for values in candidates)
    return [boxes.suppress_non_maxima(_decode_boxes(x) / scale, x[:, 4], MIN_SCORE) for x in confident]


def _select_candidates(candidates: Any, target_boxes: np.ndarray) -> tuple[Any, Any]:
    """Select one candidate per crop by score times IoU with the target, as a crop may show several people.

    Returns:
        Whether any candidate qualifies, bool [crops], and the selected candidates, [crops, values].
    """
    candidates = candidates.swapaxes(1, 2)
    iou = boxes.compute_iou(_decode_boxes(candidates), convert_array_like(candidates, target_boxes)[:, None])
    scores = candidates[..., 4]
    match_scores = iou * scores * (iou > 0.4) * (scores > MIN_SCORE / 2)
    best_indices = match_scores.argmax(1)
    index = convert_array_like(best_indices, np.arange(len(target_boxes))), best_indices
    return match_scores[index] > 0, candidates[index]


def _compute_foregrounds(selected: Any, prototypes: Any, size: Size) -> Any:
    """Return bool [crops, height, width]: where the mask logits of `selected`, at `size`, are positive."""
    crop_count, prototype_count, *grid_shape = prototypes.shape
    logits = selected[:, None, -prototype_count:] @ prototypes.reshape(crop_count, prototype_count, -1)
    logits = logits.reshape(crop_count, 1, *grid_shape)
    if isinstance(logits, np.ndarray):
        return np.stack([cv2.resize(grid, size) > 0 for grid in logits[:, 0]])
    from torch.nn.functional import interpolate

    return interpolate(logits, size[::-1], mode="bilinear")[:, 0] > 0


def _decode_keypoints(
    scales: np.ndarray, origins: np.ndarray, is_found: np.ndarray, selected: np.ndarray
) -> list[BodyEstimate]:
    keypoints = selected[:, -3 * JOINT_COUNT :].reshape(-1, JOINT_COUNT, 3).copy()
    keypoints[..., :2] = keypoints[..., :2] * scales[:, None] + origins[:, None, :2]
    return [BodyEstimate(keypoints=keypoints[i] if found else None) for i, found in enumerate(is_found)]


def _decode_masks(
    scales: np.ndarray,
    origins: np.ndarray,
    is_found: np.ndarray,
    selected: np.ndarray,
    foregrounds: np.ndarray,
) -> list[BodyEstimate]:
    # The logits are undefined outside a candidate's box, but cropping without padding truncates the head.
    padded_boxes = boxes.create_box(selected[:, :2], selected[:, 2:4] + 0.03 * selected[:, 3:4])
    pixel_boxes = padded_boxes.round().clip(0, foregrounds.shape[:0:-1] * 2).astype(int)
    windows, bodies = pixel_boxes * scales + origins, []
    for index, (left, top, right, bottom) in enumerate(pixel_boxes.tolist()):
        foreground, mask = foregrounds[index, top:bottom, left:right].view(np.uint8), None
        if is_found[index] and foreground.size:
            mask = Mask.from_array(_remove_small_components(foreground), windows[index])
        bodies.append(BodyEstimate(mask=mask))
    return bodies


def _remove_small_components(foreground: np.ndarray) -> np.ndarray:
    label_count, labels = cv2.connectedComponents(foreground, ltype=cv2.CV_16U)
    if label_count <= 2:
        return foreground
    areas = cv2.calcHist([labels], [0], None, [label_count], [0, label_count]).ravel()
    is_kept = areas >= MIN_COMPONENT_FRACTION * areas[1:].sum()
    is_kept[0] = False
    return is_kept.take(np.asarray(labels, np.uint16)).view(np.uint8)


def _read_export(xml_path: Path) -> Any:
    model = get_openvino_core().read_model(xml_path)
    import openvino

    preprocessor = openvino.preprocess.PrePostProcessor(model)
    preprocessor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    preprocessor.input().model().set_layout(openvino.Layout("NCHW"))
    preprocessor.input().preprocess().convert_element_type(openvino.Type.f32).scale(255)
    return preprocessor.build()
