"""Extraction of joint angle curves from motion capture, and the KinectGait prior of synthetic walkers.

Joint positions are Y-up, and keyed by the joint names of the CMU motion capture database.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from gaitcli.errors import UsageError
from gaitcli.synthetic.population import PRIOR_ANGLES, CapturePrior

HARMONICS = 4
SAMPLES = 64  # per stride
UP = np.array([0.0, 1.0, 0.0])

KINECT_FPS, KINECT_JOINTS = 30, 20
STRIDE_FRAMES = range(24, 50)  # a stride of any other length indicates a left-right swap of the legs
MIN_STRIDES = 3
_LIMB_ROWS = {2: "clavicle", 4: "humerus", 6: "radius", 12: "hipjoint", 14: "femur", 16: "tibia", 18: "foot"}
_KINECT_ROWS = {"head": 0, "lowerneck": 1, "root": 11} | {
    side + name: row + (side == "l") for row, name in _LIMB_ROWS.items() for side in "lr"
}
_BONES = {
    "shank": ("{}femur", "{}tibia"),
    "thigh": ("{}hipjoint", "{}femur"),
    "trunk": ("root", "lowerneck"),
    "neck": ("lowerneck", "head"),
    "upper_arm": ("{}clavicle", "{}humerus"),
    "forearm": ("{}humerus", "{}radius"),
}


def compute_joint_angles(
    joints: dict[str, np.ndarray], side: str, forward: np.ndarray
) -> dict[str, np.ndarray]:
    """Measure the joint angles of one side of the body.

    Args:
        joints: Positions [frames, 3] by joint name.
        side: "l" or "r". The right side is mirrored to the sign conventions of the left.
        forward: Walking direction, [frames, 3].

    Returns:
        Radians [frames] by angle name.
    """
    other = "r" if side == "l" else "l"
    forward = forward * (1 - UP) / np.linalg.norm(forward * (1 - UP), axis=1, keepdims=True)
    outward = np.cross(UP, forward) * (1 if side == "l" else -1)

    def get_direction(start: str, end: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        bone = joints[end] - joints[start]
        bone /= np.linalg.norm(bone, axis=1, keepdims=True).clip(1e-9)
        return (bone * forward).sum(1), bone[:, 1], (bone * outward).sum(1)

    def get_angles(start: str, end: str) -> tuple[np.ndarray, np.ndarray]:
        ahead, up, out = get_direction(side + start, side + end)
        return np.arctan2(ahead, -up), np.arcsin(out)

    thigh, thigh_out = get_angles("hipjoint", "femur")
    shank, shank_out = get_angles("femur", "tibia")
    arm, arm_out = get_angles("clavicle", "humerus")
    forearm, forearm_out = get_angles("humerus", "radius")
    hips = get_direction(other + "hipjoint", side + "hipjoint")
    shoulders = get_direction(other + "clavicle", side + "clavicle")
    trunk = get_direction("root", "lowerneck")
    return {
        "thigh": thigh,
        "knee": thigh - shank,
        "ankle": get_angles("tibia", "foot")[0] - shank,
        "thigh_out": thigh_out,
        "shank_out": shank_out,
        "arm": arm,
        "elbow": forearm - arm,
        "arm_out": arm_out,
        "forearm_out": forearm_out,
        "hip_turn": np.arcsin(hips[0]),
        "hip_tilt": np.arcsin(hips[1]),
        "chest_turn": np.arcsin(shoulders[0]),
        "sway": np.arcsin(trunk[2]),
        "lean": np.arcsin(trunk[0]),
    }


def extract_strides(angles: dict[str, np.ndarray]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Yield the frame count of each stride in `angles`, and its angles resampled to `SAMPLES` phases.

    A stride starts when the ankle is farthest forward.
    """
    extension = 2 * angles["thigh"] - angles["knee"]
    for start, end in pairwise(find_peaks(extension, prominence=0.5)[0]):
        times = np.linspace(start, end, SAMPLES, endpoint=False)
        frames = np.arange(len(extension))
        yield end - start, {name: np.interp(times, frames, values) for name, values in angles.items()}


def fit_fourier_series(strides: Sequence[dict[str, np.ndarray]], name: str) -> np.ndarray:
    """Return the complex coefficients [HARMONICS + 1] of the median over `strides` of the angle `name`."""
    series = np.fft.rfft(np.median([stride[name] for stride in strides], axis=0))[: HARMONICS + 1]
    return series * np.array([1] + [2] * HARMONICS) / SAMPLES


def load_capture_prior(directory: Path) -> CapturePrior:
    """Load the walkers of KinectGait (Andersson and Araujo, AAAI 2015).

    The sensor recorded each walk from the side. It confuses left and right and extrapolates occluded joints,
    so only the limbs nearer to it are used, as the median over the strides of a walk.

    Args:
        directory: Contains `PERSON/WALK.txt`.

    Raises:
        UsageError: A file is malformed, or fewer than two people have a usable walk.
    """
    people = [
        walks
        for person in sorted(directory.glob("*/"))
        if (walks := [walk for path in sorted(person.glob("*.txt")) if (walk := _measure_kinect_walk(path))])
    ]
    if len(people) < 2:
        raise UsageError(
            f"{directory} has no Kinect walks of at least 2 people: ancestors must be the directory Data of "
            "https://github.com/Vortander/KinectGait"
        )
    traits = np.array([np.median([values for values, _ in walks], axis=0) for walks in people])
    curves = [np.array([series for _, series in walks]) for walks in people]
    mean_curves = np.concatenate(curves).mean(axis=0)  # includes the sensor's systematic error
    z_scores = ((traits - traits.mean(axis=0)) / traits.std(axis=0).clip(1e-9)).clip(-3, 3)
    traits_by_name = dict(zip([*_BONES, "cadence"], z_scores.T, strict=True))
    return CapturePrior(traits_by_name, [series - mean_curves for series in curves])


def _measure_kinect_walk(path: Path) -> tuple[list[float], list[np.ndarray]] | None:
    """Return the traits and curves of the walk in `path`, or None if it has too few valid strides."""
    try:
        rows = np.loadtxt(path, delimiter=";", usecols=(1, 2, 3), ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise UsageError(f"{path}: expected lines of the form JOINT;x;y;z") from error
    if len(rows) < KINECT_JOINTS * STRIDE_FRAMES.stop:
        return None
    rows = rows[: len(rows) // KINECT_JOINTS * KINECT_JOINTS]
    frames = gaussian_filter1d(rows.reshape(-1, KINECT_JOINTS, 3), 1, axis=0)
    joints = {name: frames[:, row] for name, row in _KINECT_ROWS.items()}
    side = min("lr", key=lambda side: np.median(joints[f"{side}femur"][:, 2]))
    knee_ahead = 2 * joints[f"{side}femur"] - joints[f"{side}hipjoint"] - joints[f"{side}tibia"]
    forward = np.tile([np.sign(knee_ahead[:, 0].mean()), 0, 0], (len(frames), 1))
    candidates = extract_strides(compute_joint_angles(joints, side, forward))
    valid = [(frame_count, stride) for frame_count, stride in candidates if frame_count in STRIDE_FRAMES]
    if len(valid) < MIN_STRIDES:
        return None
    frame_counts, strides = zip(*valid, strict=True)
    lengths = [
        np.median(np.linalg.norm(joints[start.format(side)] - joints[end.format(side)], axis=1))
        for start, end in _BONES.values()
    ]
    traits = [*np.divide(lengths, sum(lengths[:4])), KINECT_FPS / np.median(frame_counts)]
    return traits, [fit_fourier_series(strides, name) for name in PRIOR_ANGLES]
