"""The stage that compares each mask with its image and earlier ones, and sets `Detection.image_fault`."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gaitcli.perception import boxes, image_quality
from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.perception.localization.motion_gating import MOTION_CHECK_SECONDS
from gaitcli.perception.reasons import DropReason
from gaitcli.video.frame import Frame

NOISE_WINDOW_SECONDS = 1.0
MIN_REFERENCE_AGE, MAX_REFERENCE_AGE = 0.6, 2.5  # seconds; a newer frame may show the person undetected


@dataclass(eq=False)
class SceneSample:
    """The thumbnails of a frame and of the previous sample. `record` is set once the frame is localized."""

    time: float
    thumbnail: np.ndarray
    previous_thumbnail: np.ndarray
    record: FrameDetections | None = None

    @cached_property
    def is_dark(self) -> bool:
        """Whether even the brightest regions are dim."""
        return image_quality.measure_brightness(self.thumbnail) < image_quality.MIN_BRIGHTNESS

    @cached_property
    def noise_fault(self) -> DropReason | None:
        """TOO_DARK or NOISY if noise dominates the change from the previous sample, otherwise None."""
        if not image_quality.is_noisy(self.previous_thumbnail, self.thumbnail):
            return None
        return DropReason.TOO_DARK if self.is_dark else DropReason.NOISY


class ImageInspector:
    """Retains one source's frames until their records are final, and a few seconds of sampled thumbnails."""

    def __init__(self) -> None:
        self._frames: deque[tuple[Frame, SceneSample | None]] = deque()
        self._samples: deque[SceneSample] = deque()

    def add_frame(self, frame: Frame) -> SceneSample | None:
        """Retain the next `frame`, and return its sample if one is due."""
        sample, last = None, self._samples[-1] if self._samples else None
        if last is None or not 0 <= frame.time - last.time < MOTION_CHECK_SECONDS:
            is_comparable = last and last.thumbnail.shape == frame.thumbnail.shape
            previous_thumbnail = last.thumbnail if last and is_comparable else frame.thumbnail
            self._samples.append(sample := SceneSample(frame.time, frame.thumbnail, previous_thumbnail))
        self._frames.append((frame, sample))
        return sample

    def inspect_records(self, records: list[FrameDetections]) -> None:
        """Inspect the new detections in `records`, which belong to the oldest retained frames, in order."""
        for (frame, sample), record in zip(self._frames, records, strict=False):
            if sample:
                sample.record = record
            if detections := [detection for detection in record.detections if not detection.is_inspected]:
                noise_fault = self._find_noise_fault(frame)
                references = self._find_references(frame, detections)
                for detection, reference in zip(detections, references, strict=True):
                    detection.image_fault = _find_fault(detection, frame, noise_fault, reference)
                    detection.is_inspected = True

    def release_frames(self, frame_count: int) -> None:
        """Discard the oldest `frame_count` frames, and the samples that no remaining frame needs."""
        for _ in range(frame_count):
            frame, _ = self._frames.popleft()
            while len(self._samples) > 1 and abs(frame.time - self._samples[0].time) > 2 * MAX_REFERENCE_AGE:
                self._samples.popleft()

    def _find_noise_fault(self, frame: Frame) -> DropReason | None:
        """Return the latest fault of the recent samples, if most of them have one."""
        faults = [sample.noise_fault for sample in self._list_samples(frame, 0, NOISE_WINDOW_SECONDS)]
        return next(filter(None, reversed(faults))) if faults.count(None) < len(faults) / 2 else None

    def _find_references(self, frame: Frame, detections: list[Detection]) -> list[np.ndarray | None]:
        """Return for each of `detections` the latest thumbnail before `frame` with nobody at its position."""
        samples = [
            (sample.thumbnail, [found.box for found in sample.record.detections])
            for sample in reversed(self._list_samples(frame, MIN_REFERENCE_AGE, MAX_REFERENCE_AGE))
            if sample.record and sample.thumbnail.shape == frame.thumbnail.shape
        ]
        past_boxes = np.reshape([box for _, sample_boxes in samples for box in sample_boxes], (-1, 4))
        sample_indices = np.array(
            [index for index, (_, sample_boxes) in enumerate(samples) for _ in sample_boxes]
        )
        references = []
        for detection in detections:
            box = detection.mask.box if detection.mask else detection.box
            occupied = set(sample_indices[boxes.compute_intersection_area(box, past_boxes) > 0].tolist())
            free_thumbnails = (image for index, (image, _) in enumerate(samples) if index not in occupied)
            references.append(next(free_thumbnails, None))
        return references

    def _list_samples(self, frame: Frame, min_age: float, max_age: float) -> list[SceneSample]:
        return [sample for sample in self._samples if min_age <= frame.time - sample.time <= max_age]


def _find_fault(
    detection: Detection, frame: Frame, noise_fault: DropReason | None, reference: np.ndarray | None
) -> DropReason | None:
    thumbnail, mask = frame.thumbnail, detection.mask
    scale = len(thumbnail) / frame.size[1]
    if frame.is_damaged or image_quality.is_smeared(thumbnail, detection.box[3] * scale):
        return DropReason.DAMAGED
    if noise_fault or mask is None or reference is None:
        return noise_fault
    has_obstacle = image_quality.has_obstacle_over_legs(thumbnail, reference, mask, scale)
    return DropReason.LEGS_HIDDEN if has_obstacle else None
