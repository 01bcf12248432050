"""Body, clothing and bag geometry of a walker: ellipsoids attached to the bones, in body heights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gaitcli.synthetic.population import Walkers
from gaitcli.synthetic.skeleton import SIDES, Bone

Size = np.ndarray | float  # one value per walk, or a constant
Section = tuple[Size, Size, Size, Size, Size]  # cross-section: centre (x, y, z), half depth, half width


@dataclass(frozen=True)
class Body:
    """Ellipsoids and keypoints of a batch of walks, in the local coordinates of their bones."""

    bones: np.ndarray  # [ellipsoids], bone index
    materials: list[str]  # [ellipsoids]
    centres: np.ndarray  # [walks, ellipsoids, 3]
    radii: np.ndarray  # [walks, ellipsoids, 3]; zero for an item that is not worn
    joint_bones: np.ndarray  # [17]
    joints: np.ndarray  # [walks, 17, 3], the COCO keypoints


class _BodyBuilder:
    """Accumulates the ellipsoids of `walk_count` bodies. An item is omitted where `worn` is not positive."""

    def __init__(self, walk_count: int, detail: int) -> None:
        self.walk_count, self.detail = walk_count, detail
        self.bones: list[int] = []
        self.materials: list[str] = []
        self.ellipsoids: list[np.ndarray] = []

    def stack_values(self, rows: Sequence[Sequence[Size]]) -> np.ndarray:
        """Broadcast `rows` to float32 [walks, rows, columns]."""
        table = np.empty((self.walk_count, len(rows), len(rows[0])), np.float32)
        for row, sizes in enumerate(rows):
            for column, size in enumerate(sizes):
                table[:, row, column] = size
        return table

    def _append_ellipsoids(self, bone: int, material: str, ellipsoids: np.ndarray, worn: Size) -> None:
        ellipsoids[..., 3:] *= np.reshape(worn, (-1, 1, 1)) > 0
        self.ellipsoids.append(ellipsoids)
        self.bones += [bone] * ellipsoids.shape[1]
        self.materials += [material] * ellipsoids.shape[1]

    def add_ellipsoid(
        self, bone: int, material: str, centre: Sequence[Size], radii: Sequence[Size], worn: Size = 1
    ) -> None:
        self._append_ellipsoids(bone, material, self.stack_values([[*centre, *radii]]), worn)

    def add_tube(
        self, bone: int, material: str, count: int, sections: Sequence[Section], worn: Size = 1
    ) -> None:
        """Add `count` ellipsoids interpolated through `sections`, each long enough to overlap the next."""
        positions = np.linspace(0, len(sections) - 1, count * self.detail)
        weights = (1 - abs(positions[:, None] - np.arange(len(sections)))).clip(0)
        x, y, z, depth, width = np.moveaxis(weights @ self.stack_values(sections), 2, 0)
        step = abs(np.gradient(y, axis=1)) * self.detail
        length = np.maximum(1.15 * step, 0.6 * np.minimum(depth, width))
        self._append_ellipsoids(bone, material, np.stack([x, y, z, depth, length, width], axis=2), worn)


def _compute_thickness(walkers: Walkers) -> np.ndarray:
    """Return the thickness of upper-body clothing: near zero for a shirt, 4 cm for a winter coat."""
    return (0.005 * np.exp(0.85 * walkers["padding"])).clip(0, 0.022) + 0.005 * (walkers["coat"] > 0)


def _add_trunk(body: _BodyBuilder, traits: Walkers) -> None:
    pad, length, feminine = _compute_thickness(traits), traits["trunk"], traits["feminine"]
    depth_scale = traits["weight"] ** 1.2 / traits["flatness"]
    width_scale = traits["weight"] ** 0.8 * traits["flatness"]
    hip_depth = 0.064 * depth_scale + traits["seat"] / 2
    hip_width = 0.098 * width_scale * (1 + 0.04 * feminine)
    chest_depth = 0.065 * depth_scale * traits["chest"]
    chest_width = 0.090 * width_scale * traits["chest"] * (1 - 0.035 * feminine)
    waist_depth = 0.058 * depth_scale**1.3 * traits["waist"] + traits["belly"] / 2
    waist_width = 0.083 * width_scale**1.3 * traits["waist"]
    drape = (traits["drape"] + 25 * pad).clip(0, 1)  # loose clothes hang straight past the waist
    waist_depth = waist_depth + drape * (np.minimum(hip_depth, chest_depth) - waist_depth).clip(0)
    waist_width = waist_width + drape * (np.minimum(hip_width, chest_width) - waist_width).clip(0)
    bust = 0.005 * feminine.clip(0, 2)

    seat = -0.008 - traits["seat"]
    crotch = (seat, -0.02, 0, hip_depth * 0.95, hip_width * 0.97)
    body.add_tube(Bone.PELVIS, "trousers", 2, [crotch, (seat, 0.02, 0, hip_depth, hip_width)])
    sections: list[Section] = [
        (seat * 0.7, 0.10 * length, 0, hip_depth + pad, hip_width * 0.97 + pad),
        (0.006 + traits["belly"], 0.36 * length, 0, waist_depth + pad, waist_width + pad),
        (0.003 + bust - traits["hunch"] / 2, 0.64 * length, 0, chest_depth + bust + pad, chest_width + pad),
        (-0.005 - traits["hunch"], 0.84 * length, 0, 0.84 * chest_depth + pad, 0.95 * chest_width + pad / 2),
    ]
    body.add_tube(Bone.CHEST, "top", 9, sections)
    yoke = (0.042 * depth_scale + pad, 0.034 + pad / 2, traits["shoulders"] * 0.88)
    yoke_centre = -0.006 - traits["hunch"] / 2, length - 0.6 * traits["shoulder_drop"], 0
    body.add_ellipsoid(Bone.CHEST, "top", yoke_centre, yoke)
    neck = 0.032 * traits["neck_girth"] * traits["weight"] ** 0.5 * (1 - 0.04 * feminine)
    top = (traits["head_ahead"] - 0.008, length + traits["neck"] + 0.02, 0, neck, neck)
    body.add_tube(Bone.CHEST, "skin", 3, [(-0.006, length, 0, neck + pad / 2, neck + pad / 2), top])

    # A coat or skirt has one segment on the pelvis and one on each thigh.
    hem, flare = (0.04 + 0.17 * traits["coat"]).clip(0.04, 0.32), (1 + 0.13 * traits["flare"]).clip(0.8, 1.4)
    billow = 0.018 * traits["billow"].clip(0, 2)  # an open coat trails behind
    depth = hip_depth + pad
    sections = [
        (seat / 2, 0.06, 0, depth, hip_width + pad),
        (seat - billow, -hem, 0, depth * flare + billow, hip_width * flare),
    ]
    body.add_tube(Bone.PELVIS, "top", 5, sections, worn=traits["coat"])
    for side in range(2):
        radius = 0.056 * traits["weight"] + pad
        sections = [(0, -0.02, 0, radius, radius * 0.9), (0, -hem, 0, radius * flare, radius * 0.9)]
        body.add_tube(Bone.THIGH + side, "top", 5, sections, worn=traits["coat"])


def _add_head(body: _BodyBuilder, traits: Walkers) -> None:
    size, hair = traits["head"], traits["hair"].clip(0)
    depth = 0.055 * size * traits["head_depth"]
    hair_radius, hair_drop = 0.046 * size + hair, 0.03 + 0.045 * traits["hair_length"].clip(0, 2)
    add_part = partial(body.add_ellipsoid, Bone.HEAD)
    add_part("skin", (0.004, 0.072 * size, 0), (depth, 0.054 * size, 0.044 * size))  # skull
    add_part("skin", (0.020 * size, 0.040 * size, 0), (0.038 * size, 0.044 * size, 0.037 * size))  # jaw
    add_part("skin", (depth + 0.003, 0.052 * size, 0), (0.011, 0.013, 0.008))  # nose
    add_part("hair", (-0.004, 0.084 * size, 0), (depth + hair, hair_radius, hair_radius))
    long_hair_radii = 0.040, hair_drop + 0.03, 0.050 + hair
    add_part("hair", (-0.025, 0.08 - hair_drop, 0), long_hair_radii, traits["hair_length"])
    add_part("hair", (-depth - 0.012, 0.06, 0), (0.018, 0.042, 0.018), traits["ponytail"])
    add_part("bag", (0.012, 0.108 * size, 0), (depth + 0.018, 0.030, 0.052), traits["hat"])
    hood_centre = -0.045, traits["trunk"] + 0.005, 0
    body.add_ellipsoid(Bone.CHEST, "top", hood_centre, (0.042, 0.036, 0.058), traits["hood"])
    for side in SIDES:
        add_part("hair", (depth * 0.91, 0.071 * size, side * 0.018), (0.004, 0.004, 0.007))  # eye


def _add_limbs(body: _BodyBuilder, traits: Walkers) -> None:
    leg = traits["legs"] * traits["weight"] ** 0.8
    arm = traits["arms"] * traits["weight"] ** 0.8 * (1 - 0.04 * traits["feminine"])
    cuff, sleeve = (0.034 + 0.006 * traits["trousers"]).clip(0.018, 0.052), 0.8 * _compute_thickness(traits)

    def make_section(y: Size, radius: Size, x: Size = 0) -> Section:
        return x, y, 0, radius, radius * 0.93

    def make_leg_section(y: Size, radius: Size, taper: float, x: Size = 0) -> Section:
        return make_section(y, np.maximum(radius * leg + 0.002, cuff * taper), x)

    thigh, shank, foot = traits["thigh"], traits["shank"], traits["foot"]
    forearm = traits["forearm"]
    # Leg profiles list the arguments of `make_leg_section`.
    thigh_profile = [(-0.02, 0.053, 1.3, 0), (-thigh / 2, 0.046, 1.3, 0.003), (-thigh, 0.033, 1.12, 0)]
    shank_profile = [(-0.015, 0.031, 1.1, 0), (-shank * 0.35, 0.033, 1.05, -0.005)]
    shank_profile += [(-shank * 0.65, 0.025, 1, 0), (-shank * 0.93, 0.019, 0.92, 0)]
    upper_arm_ends: list[tuple[Size, float]] = [(-0.018, 0.031), (-traits["upper_arm"], 0.024)]  # (y, radius)
    forearm_ends: list[tuple[Size, float]] = [(-0.01, 0.024), (-forearm * 0.9, 0.017)]
    for side in range(2):
        body.add_tube(Bone.THIGH + side, "trousers", 6, [make_leg_section(*row) for row in thigh_profile])
        body.add_tube(Bone.SHANK + side, "trousers", 7, [make_leg_section(*row) for row in shank_profile])
        body.add_ellipsoid(Bone.FOOT + side, "shoes", (0, -0.016, 0), (0.036, 0.030, 0.024))
        body.add_ellipsoid(Bone.FOOT + side, "shoes", (0.26 * foot, -0.027, 0), (0.5 * foot, 0.020, 0.028))
        body.add_ellipsoid(Bone.FOOT + side, "shoes", (0.55 * foot, -0.031, 0), (0.22 * foot, 0.014, 0.025))
        for bone, ends in (Bone.ARM, upper_arm_ends), (Bone.FOREARM, forearm_ends):
            body.add_tube(
                bone + side, "top", 5, [make_section(y, radius * arm + sleeve) for y, radius in ends]
            )
        body.add_ellipsoid(Bone.FOREARM + side, "skin", (0.003, -forearm - 0.035, 0), (0.022, 0.046, 0.015))


def _add_bags(body: _BodyBuilder, traits: Walkers) -> None:
    size, side = traits["bag_size"].clip(0.5, 1.5), np.sign(traits["bag_side"])
    back = -0.065 * traits["weight"] - 0.03 * size
    sections: list[Section] = [
        (back - 0.005, 0.11, 0, 0.05 * size, 0.08),
        (back + 0.005, 0.23, 0, 0.04 * size, 0.075),
    ]
    body.add_tube(Bone.CHEST, "bag", 3, sections, traits["backpack"])
    sections = [(traits["bag_ahead"], y, side * 0.125, 0.085 * size, 0.035) for y in (-0.01, 0.06 * size)]
    body.add_tube(Bone.PELVIS, "bag", 2, sections, traits["shoulder_bag"])
    for hand, sign in enumerate(SIDES):
        sections = [(0, -traits["forearm"] - 0.08 - y, 0, 0.085 * size, 0.03) for y in (0.04, 0.11 * size)]
        body.add_tube(Bone.FOREARM + hand, "bag", 2, sections, (traits["hand_bag"] > 0) & (side == sign))


def build_body(walkers: Walkers, detail: int = 1) -> Body:
    """Return the bodies of `walkers`.

    `detail` multiplies the number of ellipsoids: 1 suffices for a silhouette, and 4 for a colour image.
    """
    body = _BodyBuilder(len(walkers), detail)
    for add_geometry in _add_trunk, _add_head, _add_limbs, _add_bags:
        add_geometry(body, walkers)

    size = walkers["head"]
    joints: list[tuple[int, Size, Size, Size]] = [(Bone.HEAD, 0.060 * size, 0.052 * size, 0)]
    for x, y, z in (0.048, 0.071, 0.018), (-0.002, 0.062, 0.043):  # eyes, ears
        joints += [(Bone.HEAD, x * size, y * size, side * z * size) for side in SIDES]
    limbs = [Bone.ARM, Bone.FOREARM, Bone.FOREARM, Bone.THIGH, Bone.SHANK, Bone.FOOT]
    for bone, drop in zip(limbs, [0, 0, walkers["forearm"], 0, 0, 0], strict=True):
        joints += [(bone + side, 0, -drop, 0) for side in range(2)]  # type: ignore[operator]

    centres, radii = np.split(np.concatenate(body.ellipsoids, axis=1, dtype=np.float32), 2, axis=2)
    joint_bones = np.array([joint[0] for joint in joints])
    positions = body.stack_values([joint[1:] for joint in joints])
    return Body(np.array(body.bones), body.materials, centres, radii, joint_bones, positions)
