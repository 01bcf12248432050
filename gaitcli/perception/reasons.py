"""Reasons for which a frame is excluded from a walk."""

from enum import StrEnum


class DropReason(StrEnum):
    """The keys of `Track.dropped` and the value of `Track.reason`. The strings are part of the public API."""

    NOT_WALKING = "not walking"
    TOO_SHORT = "too short"
    TOO_SMALL = "too small"
    TRUNCATED = "cut by the picture's edge"
    OCCLUDED = "hidden by someone else"
    BAD_MASK = "badly masked"
    RUNNING = "not walking: running, or sped up"
    SLOW_MOTION = "slow motion"
    STRETCHED = "stretched or squeezed"
    REPEATED_FRAMES = "too few new pictures"
    LEGS_HIDDEN = "legs hidden"
    TOO_DARK = "too dark"
    NOISY = "badly masked: noise, rain or snow"
    DAMAGED = "damaged video"
    IDENTITY_SWITCH = "between two people"
    NOT_NEEDED = "not needed"


REMEDIES = {
    DropReason.SLOW_MOTION: "set fps to the rate at which it was filmed",
    DropReason.STRETCHED: "the body is too wide or too narrow for its height; restore its aspect ratio",
    DropReason.LEGS_HIDDEN: "an obstacle or a border covers the legs; film where the feet are visible",
    DropReason.TOO_DARK: "sensor noise hides the body's outline; add light",
    DropReason.DAMAGED: "frames were lost or corrupt; check the camera's connection",
}
