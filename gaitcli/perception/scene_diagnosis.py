"""Notes on a whole scene, for faults that drop no frame or that leave no track to explain them."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from gaitcli.perception import boxes, image_quality
from gaitcli.perception.backends.base import BodyEstimate
from gaitcli.perception.backends.crops import ImageRegion
from gaitcli.perception.image_inspection import SceneSample
from gaitcli.perception.localization.base import DetectFunction
from gaitcli.perception.localization.motion_gating import find_largest_motion
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.silhouettes.quality import MIN_BODY_HEIGHT, is_upright
from gaitcli.video.frame import Frame, rotate_frame
from gaitcli.video.rotation import ROTATIONS

DARK_NOTE = "the image is dark, which lowers scores; add light, or enrol a walk under the same light"
LIGHT_CHANGE_NOTE = "the light changed while a person was in view, which can lower scores"
NOISE_NOTES = {
    DropReason.TOO_DARK: "the image is too dark and noisy to outline a person; add light",
    DropReason.NOISY: "the image has too much noise, rain or snow to outline a person",
}
ROTATION_NOTE = "the image seems to be {}; set rotate to turn it a further {} degrees clockwise"

WINDOW_SECONDS = 10.0  # diagnosed together
LIGHT_CHECK_STRIDE = 5  # noise and brightness are measured on one sample in this many: once per second
MIN_UPRIGHT_SAMPLES = 6  # with an upright person in one window, which proves the orientation
MAX_ROTATION_CHECKS = 20  # for one source; each runs the pose model three times, and seldom the detector

EstimateFunction = Callable[[Sequence[ImageRegion]], Sequence[BodyEstimate]]


class SceneDiagnosis:
    """Examines one source in windows of `WINDOW_SECONDS`.

    Args:
        detect_people: Runs the detector.
        estimate_poses: Runs the pose model.

    Attributes:
        notes: Messages for the user, each at most once. The list only grows.
    """

    def __init__(self, detect_people: DetectFunction, estimate_poses: EstimateFunction) -> None:
        self._detect_people, self._estimate_poses = detect_people, estimate_poses
        self.notes: list[str] = []
        self._remaining_rotation_checks = MAX_ROTATION_CHECKS
        self._samples: list[SceneSample] = []
        self._largest_motion: tuple[float, Frame, np.ndarray] | None = None  # its area, frame and box

    def add_sample(self, sample: SceneSample, frame: Frame, check_rotation: bool) -> None:
        """Add `sample`, which was taken from `frame`. Without `check_rotation` no network runs on it."""
        if self._samples and abs(sample.time - self._samples[0].time) >= WINDOW_SECONDS:
            self.finish_window()
        self._samples.append(sample)
        if (
            check_rotation
            and self._remaining_rotation_checks
            and (motion := find_largest_motion(sample.previous_thumbnail, sample.thumbnail))
        ):
            area, box = motion
            if self._largest_motion is None or area > self._largest_motion[0]:
                self._largest_motion = area, frame, box * frame.size[1] / len(sample.thumbnail)

    def finish_window(self) -> None:
        """Diagnose the samples since the previous window."""
        samples, largest_motion = self._samples, self._largest_motion
        self._samples, self._largest_motion = [], None
        occupied = list(filter(_has_upright_person, samples))
        if len(occupied) >= MIN_UPRIGHT_SAMPLES:
            self._remaining_rotation_checks = 0
        if any(image_quality.has_light_change(s.previous_thumbnail, s.thumbnail) for s in occupied):
            self._add_note(LIGHT_CHANGE_NOTE)
        note = _describe_light(samples[1::LIGHT_CHECK_STRIDE])
        self._add_note(note)
        if largest_motion and self._remaining_rotation_checks and note not in NOISE_NOTES.values():
            self._remaining_rotation_checks -= 1
            if degrees := self._find_upright_rotation(*largest_motion[1:]):
                self._remaining_rotation_checks = 0
                self._add_note(ROTATION_NOTE.format("upside down" if degrees == 180 else "sideways", degrees))

    def _add_note(self, note: str | None) -> None:
        if note and note not in self.notes:
            self.notes.append(note)

    def _find_upright_rotation(self, frame: Frame, box: np.ndarray) -> int:
        """Return the rotation at which the moving region `box` is most clearly an upright person, or 0."""
        regions = {
            degrees: (rotate_frame(frame, degrees).to_rgb(), rotated_box)
            for degrees in ROTATIONS
            if _is_person_shaped(rotated_box := _rotate_box(box, frame, degrees))
        }
        poses = zip(regions, self._estimate_poses(list(regions.values())) if regions else [], strict=True)
        candidates = [degrees for degrees, pose in poses if is_upright(pose.keypoints)]
        if 0 in candidates:
            return 0
        scores = {0: 0.0}  # the detector only confirms a person: it scores an inverted one just as high
        for degrees in candidates:
            image, region = regions[degrees]
            rows = self._detect_people([image])[0]
            is_match = (boxes.compute_iou(rows[:, :4], region) > 0.3) & _is_person_shaped(rows[:, :4])
            scores[degrees] = float(rows[is_match, 4].max(initial=0))
        return max(scores, key=scores.__getitem__)


def _has_upright_person(sample: SceneSample) -> bool:
    return bool(sample.record and any(is_upright(found.keypoints) for found in sample.record.detections))


def _describe_light(samples: list[SceneSample]) -> str | None:
    notes = Counter(
        NOISE_NOTES[sample.noise_fault] if sample.noise_fault else DARK_NOTE if sample.is_dark else None
        for sample in samples
    )
    return next((note for note, count in notes.items() if count > len(samples) / 2), None)


def _is_person_shaped(box: np.ndarray) -> np.ndarray:
    size = boxes.get_size(box)
    return size[..., 1] >= np.maximum(size[..., 0], MIN_BODY_HEIGHT)


def _rotate_box(box: np.ndarray, frame: Frame, degrees: int) -> np.ndarray:
    width, height = frame.size
    for _ in range(degrees // 90):
        box, width, height = np.array([height - box[3], box[0], height - box[1], box[2]]), height, width
    return box.astype(np.float32)
