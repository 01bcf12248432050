"""Parsing of the data sets' pose files, and alignment of their keypoints with the silhouettes.

Keypoints are COCO-17 arrays [..., 17, 3] of x, y and confidence. Parsers return them in the pixels of the
image on which the pose was estimated.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from gaitcli.errors import GaitError
from gaitcli.video.inputs import SourceError
from gaitcli.walk import JOINT_COUNT, SILHOUETTE_SIZE

COCO_FROM_OPENPOSE = [0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10]
HEAD_JOINTS, TORSO_JOINTS, ANKLE_JOINTS = [0, 1, 2, 3, 4], [5, 6, 11, 12], [15, 16]
# On an average body, the eyes and ears are 7% of its height below the crown and the ankle 4% above the sole.
HEAD_ROW, ANKLE_ROW = 0.07 * SILHOUETTE_SIZE - 0.5, 0.96 * SILHOUETTE_SIZE - 0.5
MIN_POSE_FRACTION = 0.5  # of frames; below it, estimating every pose is better than interpolating
# Groups: sequence name, frame number, separator (spreadsheets vary), values.
_GAITGRAPH_ROW_PATTERN = re.compile(r"(\d{3}-[a-z]{2}-\d\d-\d{3})[/\\](\d+)\.\w+[^,;\t]*([,;\t])(.*)")


def convert_to_coco(joints: np.ndarray) -> np.ndarray:
    """Convert COCO or OpenPose `joints` [..., 17 or 18, 3] to float32 COCO-17.

    Non-finite joints become zero. Confidences are clipped to [0, 1], because Gait3D's can exceed 1.
    """
    keypoints = np.array(joints[..., COCO_FROM_OPENPOSE, :] if joints.shape[-2] == 18 else joints, np.float32)
    keypoints[~np.isfinite(keypoints).all(axis=-1)] = 0
    keypoints[..., 2] = keypoints[..., 2].clip(0, 1)
    return keypoints


def parse_frame_number(path: Path) -> int | None:
    """Return the frame number in `path`, such as `human_crop_f11627.png` or `00001_2d_pose.txt`, or None."""
    if path.suffix == ".json":  # OUMVLP: the trailing digits or, for its first person, the first four
        match = re.search(r"[0-9]+$", path.stem) or re.search(r"[0-9]{4}", path.stem)
        return int(match[0]) if match else None
    numbers = re.findall(r"[0-9]+", path.stem.removesuffix("_2d_pose"))
    return int(numbers[-1]) if numbers else None


def read_pose_text(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the image dimensions [2] and the keypoints [17, 3] in the Gait3D or GREW pose file at `path`.

    Raises:
        SourceError: The file is unreadable or malformed.
    """
    try:
        numbers = np.array(path.read_text(encoding="utf-8-sig").replace(",", " ").split(), np.float32)
        return numbers[:2], convert_to_coco(numbers[2:].reshape(JOINT_COUNT, 3))
    except (OSError, ValueError) as error:
        raise SourceError(path, "expected one line of 53 comma-separated numbers") from error


def read_openpose(path: Path) -> np.ndarray:
    """Return the keypoints [people, 17, 3] in the OpenPose JSON file (one OUMVLP frame) at `path`.

    Raises:
        SourceError: The file is unreadable or malformed.
    """
    try:
        people = json.loads(path.read_bytes())["people"]
        joints = np.array([person["pose_keypoints_2d"] for person in people], np.float32)
        return convert_to_coco(joints.reshape(len(people), 18, 3))
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise SourceError(path, "expected OpenPose JSON with 18 joints for each person") from error


def read_gaitgraph(path: Path) -> tuple[dict[str, np.ndarray], list[int]]:
    """Parse GaitGraph's CSV file of CASIA-B poses at `path`.

    Returns:
        Keypoints [frames, 17, 3] by sequence name, such as "001-bg-01-000", and the malformed line numbers.

    Raises:
        GaitError: The file has no valid row.
    """
    sequences: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    malformed_lines = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            if match := _GAITGRAPH_ROW_PATTERN.search(line.replace('"', "").lower()):
                name, frame, separator, cells = match.groups()
                values = cells.replace(separator, " ").replace(",", ".").split()
                with suppress(ValueError):
                    sequences[name][int(frame)] = np.array(values, np.float32).reshape(JOINT_COUNT, 3)
                    continue
            if (sequences or match) and line.strip(",;\t \n"):  # neither the header nor an empty row
                malformed_lines.append(line_number)
    if not sequences:
        raise GaitError(f"{path}: expected UTF-8 rows such as ./001-bg-01-000/000001.jpg and 51 numbers")
    poses = {name: np.stack([rows[frame] for frame in sorted(rows)]) for name, rows in sequences.items()}
    return {name: convert_to_coco(joints) for name, joints in poses.items()}, malformed_lines


def fit_to_silhouettes(keypoints: np.ndarray) -> np.ndarray:
    """Map `keypoints` [frames, 17, 3] from any image to silhouette pixels, when the transform is unknown.

    Each pose is scaled to full height and centered on the torso, as an aligned silhouette is. A frame that
    lacks the head, the torso or both ankles gets confidence 0.
    """
    visible = keypoints[..., 2] > 0

    def average_joints(joints: list[int], axis: int) -> np.ndarray:
        return (keypoints[:, joints, axis] * visible[:, joints]).sum(1) / visible[:, joints].sum(1).clip(1)

    head_y, torso_x = average_joints(HEAD_JOINTS, 1), average_joints(TORSO_JOINTS, 0)
    height = np.where(visible[:, ANKLE_JOINTS], keypoints[:, ANKLE_JOINTS, 1], -np.inf).max(1) - head_y
    is_complete = visible[:, HEAD_JOINTS].any(1) & visible[:, TORSO_JOINTS].any(1) & (height > 0)
    scale = ((ANKLE_ROW - HEAD_ROW) / np.where(is_complete, height, 1))[:, None]
    x = (keypoints[..., 0] - torso_x[:, None]) * scale + SILHOUETTE_SIZE / 2
    y = (keypoints[..., 1] - head_y[:, None]) * scale + HEAD_ROW
    return np.stack([x, y, keypoints[..., 2] * is_complete[:, None]], axis=-1).astype(np.float32)


def interpolate_missing_joints(keypoints: np.ndarray) -> np.ndarray | None:
    """Interpolate over time the positions of the zero-confidence joints in `keypoints` [frames, 17, 3].

    Their confidence stays 0, but a network that reads only x and y no longer sees a jump to the origin.

    Returns:
        A copy of `keypoints`, or None if less than `MIN_POSE_FRACTION` of the frames have a pose.
    """
    visible = keypoints[..., 2] > 0
    if visible.any(1).mean() < MIN_POSE_FRACTION:
        return None
    result, frames, center = keypoints.copy(), np.arange(len(keypoints)), SILHOUETTE_SIZE / 2
    for joint in np.flatnonzero(~visible.all(0)):
        known = visible[:, joint]
        for axis, default in enumerate((center, HEAD_ROW if joint in HEAD_JOINTS else center)):
            values = keypoints[known, joint, axis]
            result[:, joint, axis] = np.interp(frames, frames[known], values) if known.any() else default
    return result


def select_pose_on_mask(poses: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the pose in `poses` [people, 17, 3] with the most joints on `mask`: OUMVLP has bystanders."""
    columns, rows = np.rint(poses[..., :2]).astype(int).transpose(2, 0, 1)
    in_bounds = (rows >= 0) & (rows < mask.shape[0]) & (columns >= 0) & (columns < mask.shape[1])
    on_mask = (mask[rows * in_bounds, columns * in_bounds] > 0) & in_bounds & (poses[..., 2] > 0)
    return poses[on_mask.sum(1).argmax()]


def rescale_to_mask(keypoints: np.ndarray, dimensions: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Rescale `keypoints` [17, 3] from an image of `dimensions` [2] to the pixels of `mask`.

    Gait3D does not document whether height or width comes first, so the order that best matches the mask's
    aspect ratio is used.
    """
    if not (dimensions > 0).all():
        return keypoints
    size = np.array(mask.shape[::-1])
    scale = min(size / dimensions, size / dimensions[::-1], key=lambda xy: abs(np.log(xy[0] / xy[1])))
    return np.column_stack([(keypoints[:, :2] + 0.5) * scale - 0.5, keypoints[:, 2]])
