"""Statistical model of synthetic walkers: traits that vary between people and between walks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

# name: (mean, between-person standard deviation, within-person standard deviation)
# Lengths are in body heights, around the usual anthropometric ratios.
_BODY_TRAITS = {
    "shank": (0.240, 0.008, 0),
    "thigh": (0.235, 0.008, 0),
    "trunk": (0.310, 0.010, 0),
    "neck": (0.040, 0.007, 0.001),
    "upper_arm": (0.175, 0.008, 0),
    "forearm": (0.148, 0.007, 0),
    "foot": (0.155, 0.008, 0.004),
    "shoulders": (0.098, 0.007, 0.001),
    "shoulder_drop": (0.036, 0.007, 0.002),
    "shoulders_ahead": (0.0, 0.008, 0.002),
    "hips": (0.050, 0.004, 0),
    "head": (1.0, 0.05, 0.005),
    "head_depth": (1.0, 0.04, 0.01),
    "head_ahead": (0.016, 0.010, 0.003),
    "neck_girth": (1.0, 0.08, 0.02),
    "weight": (1.0, 0.11, 0.012),
    "feminine": (0.0, 1.0, 0),
    "belly": (0.0, 0.007, 0.001),
    "seat": (0.0, 0.006, 0.001),
    "hunch": (0.0, 0.007, 0.002),
    "chest": (1.0, 0.06, 0.01),
    "waist": (1.0, 0.05, 0.01),
    "flatness": (1.0, 0.04, 0),
    "legs": (1.0, 0.06, 0.01),
    "arms": (1.0, 0.07, 0.01),
    "hair": (0.004, 0.004, 0.002),
    "hair_length": (-0.5, 1.0, 0.25),
    "ponytail": (-1.1, 0.9, 0.5),
}
# Angles are in radians, and cadence is in strides per second.
_MOTION_TRAITS = {
    "cadence": (0.90, 0.065, 0.025),
    "effort": (1.04, 0.04, 0.05),
    "toe_out": (0.12, 0.10, 0.015),
    "nod": (0.03, 0.10, 0.07),
    "glance": (0.0, 0.03, 0.15),
    "head_roll": (0.0, 0.03, 0.02),
    "list": (0.0, 0.015, 0.004),
}
# These vary mostly between walks. An item is worn if its value is positive.
_CLOTHING_TRAITS = {
    "padding": (0.0, 0.55, 0.85),
    "drape": (0.5, 0.2, 0.35),
    "coat": (-0.7, 0.4, 0.9),
    "flare": (0.0, 0.3, 1.0),
    "billow": (-0.3, 0.0, 1.0),
    "trousers": (0.0, 0.7, 0.7),
    "heels": (-1.2, 0.7, 0.7),
    "hood": (-1.1, 0.3, 1.0),
    "hat": (-1.5, 0.3, 1.0),
    "backpack": (-1.2, 0.3, 1.0),
    "shoulder_bag": (-1.3, 0.3, 1.0),
    "hand_bag": (-1.5, 0.3, 1.0),
    "bag_ahead": (0.0, 0.0, 0.05),
    "bag_size": (1.0, 0.0, 0.2),
    "bag_side": (0.0, 0.7, 0.7),
    "pockets": (-1.6, 0.4, 0.9),
    "phone": (-1.8, 0.3, 0.9),
}
_TRAITS = _BODY_TRAITS | _MOTION_TRAITS | _CLOTHING_TRAITS

# angle: (bias in degrees added to the captured mean, then between-person standard deviations of the mean in
# degrees, of the relative amplitude, and of the phase in radians). The markers overstate knee flexion.
_ANGLE_STATISTICS = {
    "thigh": (-5, 2.5, 0.10, 0.06),
    "knee": (-12, 3.0, 0.08, 0.06),
    "ankle": (0, 3.0, 0.20, 0.10),
    "thigh_out": (2, 1.3, 0.30, 0.20),
    "shank_out": (1, 1.8, 0.30, 0.20),
    "arm": (3, 4.0, 0.40, 0.20),
    "elbow": (-5, 6.0, 0.35, 0.25),
    "arm_out": (3, 2.5, 0.35, 0.30),
    "forearm_out": (-1, 4.0, 0.35, 0.30),
    "hip_turn": (0, 0.5, 0.30, 0.25),
    "hip_tilt": (0, 0.5, 0.30, 0.20),
    "chest_turn": (0, 1.0, 0.40, 0.30),
    "sway": (0, 0.3, 0.40, 0.30),
    "lean": (1, 2.0, 0.40, 0.30),
}
ANGLES = list(_ANGLE_STATISTICS)
PRIOR_ANGLES = ["thigh", "knee", "arm", "elbow", "lean"]  # measurable by a side-view depth camera
_PRIOR_INDICES = [ANGLES.index(name) for name in PRIOR_ANGLES]
_PRIOR_WEIGHT = 0.7  # fraction of the between-person deviation that a `CapturePrior` determines
_WITHIN_PERSON_SCALE = 0.27  # relative to the between-person deviation
_ASYMMETRY_SCALE = 0.3  # left-right asymmetry, relative to the between-person deviation


@dataclass(frozen=True)
class Walkers:
    """Parameters of a batch of walks, one row per walk. Indexing by a trait name returns that trait."""

    traits: dict[str, np.ndarray]  # [walks]
    curves: dict[str, np.ndarray]  # complex [walks, left and right, harmonics], radians over one stride

    def __getitem__(self, trait: str) -> np.ndarray:
        return self.traits[trait]

    def __len__(self) -> int:
        return len(self["trunk"])


@dataclass(frozen=True)
class CapturePrior:
    """Deviations of motion-captured people from their mean, loaded from a recipe's `ancestors` directory."""

    traits: dict[str, np.ndarray]  # [people], in standard deviations
    curves: list[np.ndarray]  # per person, complex [walks, PRIOR_ANGLES, harmonics]


@cache
def _load_captured_curves() -> np.ndarray:
    """Return the Fourier coefficients in `curves.json`, complex [subjects, angles, harmonics]."""
    curves = json.loads((files(__package__) / "curves.json").read_text(encoding="utf-8"))
    return (np.array([curves[name] for name in ANGLES]) @ [1, 1j]).transpose(1, 0, 2)


def sample_walkers(
    people: Sequence[int], rng: np.random.Generator, prior: CapturePrior | None = None
) -> Walkers:
    """Sample the parameters of one walk per person.

    Args:
        people: Non-negative person IDs. An ID seeds the person's permanent traits.
        rng: Source of the variation between walks, such as clothing and pace.
        prior: Captured people on which the permanent traits are conditioned, or None.
    """
    captured = _load_captured_curves()
    subject_count, angle_count, harmonic_count = captured.shape
    scores, mixture_weights, curve_noise = [], [], []
    offsets = np.zeros((len(people), 1, angle_count, harmonic_count), complex)
    for walk, person in enumerate(people):
        person_rng = np.random.default_rng([0x6A17, person])
        scores.append(person_rng.standard_normal(len(_TRAITS)))
        mixture_weights.append(person_rng.dirichlet([0.5] * subject_count, size=3))
        curve_noise.append(person_rng.standard_normal((3, angle_count, 3 + 2 * harmonic_count)))
        if prior:
            offsets[walk, 0, _PRIOR_INDICES] = _apply_prior(prior, person, rng, scores[-1], curve_noise[-1])

    mean, between_std, within_std = np.array(list(_TRAITS.values())).T
    values = mean + between_std * scores + within_std * rng.standard_normal((len(people), len(_TRAITS)))
    traits = dict(zip(_TRAITS, values.T, strict=True))

    # Legs, arms and trunk each use their own mixture of the captured subjects.
    region_starts = [ANGLES.index("arm"), ANGLES.index("hip_turn")]
    region = np.searchsorted(region_starts, range(angle_count), side="right")
    mixture = np.einsum("was,sah->wah", np.array(mixture_weights)[:, region], captured)[:, None]
    common, per_side = np.split(np.array(curve_noise), [1], axis=1)
    noise = common + _ASYMMETRY_SCALE * per_side + _WITHIN_PERSON_SCALE * rng.standard_normal(common.shape)
    bias, mean_std, amplitude_std, phase_std = np.array(list(_ANGLE_STATISTICS.values())).T

    amplitude = np.exp(amplitude_std * noise[..., 1]) * traits["effort"][:, None, None]
    phase_shift = np.exp(1j * (phase_std * noise[..., 2])[..., None] * np.arange(harmonic_count))
    shape = 1 + 0.04 * np.arange(harmonic_count) * (noise[..., 3::2] + 1j * noise[..., 4::2])
    series = mixture * amplitude[..., None] * phase_shift * shape
    series[..., 0] = mixture[..., 0].real + np.radians(bias + mean_std * noise[..., 0])
    series += offsets
    traits["cadence"] = traits["cadence"] * traits["effort"] ** 0.8
    return Walkers(traits, {name: series[:, :, index] for index, name in enumerate(ANGLES)})


def _apply_prior(
    prior: CapturePrior, person: int, rng: np.random.Generator, scores: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Condition the trait `scores` and curve `noise` in place on one captured person of `prior`.

    `person` selects the captured person, and `rng` selects one of their walks.

    Returns:
        The offset of the curves, complex [PRIOR_ANGLES, harmonics].
    """
    source, residual_weight = person % len(prior.curves), np.sqrt(1 - _PRIOR_WEIGHT**2)
    for name, captured_scores in prior.traits.items():
        index = list(_TRAITS).index(name)
        scores[index] = residual_weight * scores[index] + _PRIOR_WEIGHT * captured_scores[source]
    noise[0, _PRIOR_INDICES] *= residual_weight
    walks = prior.curves[source]
    return _PRIOR_WEIGHT * (walks.mean(axis=0) + walks[rng.integers(len(walks))]) / 2
