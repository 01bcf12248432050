"""Forward kinematics of a walker. Axes: x forward, y up, z right. The origin is the midpoint of the hips."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gaitcli.synthetic.population import Walkers

SIDES = np.array([-1.0, 1.0])  # sign of z on the left and the right side


class Bone(IntEnum):
    """Bone indices. A limb's value is the index of its left bone, and the right bone has the next index."""

    PELVIS = 0
    CHEST = 1
    HEAD = 2
    THIGH = 3
    SHANK = 5
    FOOT = 7
    ARM = 9
    FOREARM = 11


@dataclass(frozen=True)
class Skeleton:
    """Position and orientation of every bone in every frame. Lengths are in body heights."""

    origins: np.ndarray  # [walks, frames, bones, 3]
    axes: np.ndarray  # [walks, frames, bones, 3, 3], one row per local axis of the bone


def compose_rotations(*rotations: tuple[str, np.ndarray]) -> np.ndarray:
    """Return the axes, as rows [..., 3, 3], after the intrinsic right-handed `rotations`.

    Each rotation is an axis name ("x", "y" or "z") and angles in radians, which are broadcast together.
    """
    shape = np.broadcast_shapes(*(np.shape(angle) for _, angle in rotations))
    axes = list(np.broadcast_to(np.eye(3, dtype=np.float32).reshape(3, 3, *[1] * len(shape)), (3, 3, *shape)))
    for name, angle in rotations:
        first, second = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[name]
        cos, sin = np.cos(angle, dtype=np.float32), np.sin(angle, dtype=np.float32)
        u, v = axes[first], axes[second]
        axes[first], axes[second] = cos * u + sin * v, cos * v - sin * u
    return np.moveaxis(np.array(axes), (0, 1), (-2, -1))


def _sample_joint_angles(
    walkers: Walkers, seconds: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each joint angle in radians, [walks, frames, left and right]."""

    def sample_drift(amplitude: float) -> np.ndarray:
        """Return a sinusoid of `amplitude` with random frequency and phase, which makes strides differ."""
        frequency = rng.uniform(1, 4, (len(walkers), 1))
        initial_phase = rng.uniform(0, 2 * np.pi, (len(walkers), 1))
        return amplitude * np.sin(frequency * seconds + initial_phase)[..., None]

    strides = walkers["cadence"][:, None] * seconds + rng.random((len(walkers), 1))
    phase = 2 * np.pi * (strides[..., None] + [0, 0.5]) + sample_drift(0.06)
    basis = np.exp(1j * phase[..., None] * np.arange(1, walkers.curves["knee"].shape[-1]))

    def is_positive(trait: str) -> np.ndarray:
        return (walkers[trait] > 0)[:, None, None]

    carrying_side = SIDES * walkers["bag_side"][:, None, None] > 0
    pockets, phone = is_positive("pockets"), is_positive("phone") & carrying_side
    carrying = (is_positive("hand_bag") | is_positive("shoulder_bag")) & carrying_side
    arm_swing = np.where(pockets | phone, 0.15, np.where(carrying, 0.4, 1.0))

    angles = {}
    for name, series in walkers.curves.items():
        swing = np.einsum("wtsh,wsh->wts", basis, series[..., 1:]).real
        swing *= arm_swing * (1 + sample_drift(0.12)) if name in ("arm", "elbow") else 1 + sample_drift(0.03)
        # The captured foot bone is inclined to the sole, so that constant offset is subtracted.
        angles[name] = swing + series[:, None, :, 0].real - (np.radians(85) if name == "ankle" else 0)
    angles["arm"] -= 0.2 * pockets
    angles["elbow"] += np.where(phone, 1.3, 0.5 * pockets)
    angles["forearm_out"] -= 0.35 * (pockets | phone)
    angles["nod"] = walkers["nod"][:, None, None] + sample_drift(0.05) + 0.3 * is_positive("phone")
    angles["glance"] = walkers["glance"][:, None, None] + sample_drift(0.12)
    return angles


def sample_skeleton(walkers: Walkers, seconds: np.ndarray, rng: np.random.Generator) -> Skeleton:
    """Return the skeletons of `walkers` at `seconds` [walks, frames]. `rng` draws the gait phase."""
    angle = _sample_joint_angles(walkers, seconds, rng)
    left = {name: value[..., :1] for name, value in angle.items()}  # the trunk uses the left-side curves
    trait = {name: value[:, None, None] for name, value in walkers.traits.items()}

    def transform_offset(axes: np.ndarray, *offset: np.ndarray | float) -> np.ndarray:
        """Map `offset`, (x, y, z) on the local `axes`, to the walker's axes."""
        return sum(np.asarray(size)[..., None] * axes[..., row, :] for row, size in enumerate(offset))  # type: ignore[return-value]

    pelvis = compose_rotations(("y", -left["hip_turn"]), ("x", left["hip_tilt"]))
    chest_roll = trait["list"] - left["sway"]
    chest = compose_rotations(("z", -left["lean"]), ("x", chest_roll), ("y", -left["chest_turn"]))
    head = compose_rotations(("y", left["glance"]), ("z", -left["nod"]), ("x", trait["head_roll"]))
    shank_pitch = angle["thigh"] - angle["knee"]
    thigh = compose_rotations(("z", angle["thigh"]), ("x", -SIDES * angle["thigh_out"]))
    shank = compose_rotations(("z", shank_pitch), ("x", -SIDES * angle["shank_out"]))
    heel_lift = 0.25 * trait["heels"].clip(0, 1)
    foot_pitch = shank_pitch + angle["ankle"] - heel_lift
    foot = compose_rotations(("y", -SIDES * trait["toe_out"]), ("z", foot_pitch))
    girth = 0.3 * (trait["weight"] - 1)  # arm abduction increases with body width
    arm = compose_rotations(("z", angle["arm"]), ("x", -SIDES * (angle["arm_out"] + girth)))
    forearm = compose_rotations(("z", angle["arm"] + angle["elbow"]), ("x", -SIDES * angle["forearm_out"]))

    root = np.zeros(pelvis.shape[:-1])
    neck_top = transform_offset(chest, trait["head_ahead"], trait["trunk"] + trait["neck"], 0)
    hips = transform_offset(pelvis, 0, 0, SIDES * trait["hips"] * (1 + 0.04 * trait["feminine"]))
    knees = hips + transform_offset(thigh, 0, -trait["thigh"], 0)
    ankles = knees + transform_offset(shank, 0, -trait["shank"], 0)
    half_span = trait["shoulders"] * (1 - 0.035 * trait["feminine"] + girth)
    shoulder_height = trait["trunk"] - trait["shoulder_drop"]
    shoulders = transform_offset(chest, trait["shoulders_ahead"], shoulder_height, SIDES * half_span)
    elbows = shoulders + transform_offset(arm, 0, -trait["upper_arm"], 0)

    origins = [root, root, neck_top, hips, knees, ankles, shoulders, elbows]
    axes = [pelvis, chest, head, thigh, shank, foot, arm, forearm]
    return Skeleton(*(np.concatenate(arrays, axis=2, dtype=np.float32) for arrays in (origins, axes)))
