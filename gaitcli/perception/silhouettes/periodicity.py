"""Analysis of leg motion: separates walking from standing, running, slow motion and distorted video.

Functions take `silhouettes`, uint8 [frames, 64, 64]: consecutive aligned frames at `FPS`, which are free of
camera motion. A region's variation is the summed temporal variance of its pixels, in percent of its area.

The walking thresholds lie between CASIA-B's frontal views, where the legs move least, and the standing people
in PETS09. The anomaly thresholds lie at the extremes of real walks in CASIA-B, CASIA-C, TUM-IITKGP, KTH and
PETS09. Milder anomalies pass, and need a higher match score because they are out of distribution.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gaitcli.perception.reasons import DropReason
from gaitcli.walk import (
    FPS,
    MAX_FRONTAL_STRIDE,
    MIN_LATERAL_STRIDE,
    SILHOUETTE_SIZE,
    Walk,
    measure_leg_spreads,
)

WINDOW_FRAMES = 40  # classified together: three steps
NOISE_SIGMA, DRIFT_SIGMA = 1.2, 10.0  # frames; the band-pass filter between these two Gaussians keeps steps
TORSO_ROWS, LEG_ROWS = slice(0, 15), slice(21, 32)  # of a half-size silhouette

MIN_SWING = 0.9  # band-passed leg variation is about 16 from the side, 2.5 from the front and 0.5 standing
MIN_SWING_FRACTION = 0.35  # of the total leg variation; walking gives 0.55, and mask noise 0.15
# A walker's torso variation is 1 to 3, and more with a wide swing. Above that, the torso shifts the
# alignment, which only makes the legs appear to move.
BASE_TORSO_VARIATION, TORSO_VARIATION_PER_SWING, MAX_TORSO_VARIATION = 1.2, 0.5, 6.0

# Per frame of a rough mask: detached fragments, or changes in the number of holes and fragments.
MIN_ROUGH_FRAGMENTS, MIN_ROUGH_CONTOUR_CHANGES = 0.2, 0.3

MIN_FILL, BULKY_FILL, MAX_FILL = 0.1, 0.25, 0.31  # of the silhouette; 0.11 to 0.25 with coats and bags
MAX_STRIDE_WIDTH = 46  # pixels; real strides reach 44, and BlazePose's masks are at most about 50 wide
MAX_STEP_FRAMES = 22  # from the side, the legs differ most after half a step
MAX_STRIDE_FRAMES = 36  # at a normal pace
MAX_BENT_KNEE_CADENCE, MAX_CADENCE = 2.15, 2.7  # steps per second
MIN_RUNNING_OPENING = 1.3  # the widest leg spread of a runner from the side, relative to the narrowest
MAX_PASSING_KNEE_SPREAD = 19  # pixels: a walker's legs pass within this, whereas a runner's stay bent
# A local minimum of the pose distance is a repetition if it is below this fraction of the maximum so far.
REPETITION_RATIO, STRICT_REPETITION_RATIO = 0.65, 0.5
MAX_STATIONARY_SPEED, MAX_STATIONARY_GROWTH = 0.15, 0.035  # body heights per second
# The median leg change over this lag, as a fraction of the mean change, is about 1 for a walk.
REPEATED_FRAME_LAG, MIN_MEDIAN_CHANGE_RATIO = 4, 0.25


class Periodicity(NamedTuple):
    """The repetition of the leg pose: once per step from the side, and otherwise once per stride."""

    period: float | None  # frames; None if no pose clearly repeats
    peak_lag: int  # frames to the first maximum of the pose distance
    is_smooth: bool  # whether the distances come from motion and not from mask noise


def find_walking_frames(
    silhouettes: np.ndarray, is_periodic: bool = False, is_rough: bool = False
) -> np.ndarray:
    """Return bool [frames]: whether the legs swing under a steady torso in the window around each frame.

    `is_periodic` states that the legs are known to move periodically. It doubles the permitted torso
    variation, which is higher in noisy masks. With `is_rough` only the swing's size is tested: lost heads
    and feet shift the alignment and holes add variation, so the other measures describe only the defects.
    """
    window = min(WINDOW_FRAMES, len(silhouettes))
    downsampled = _downsample_silhouettes(silhouettes)
    legs, torso = (downsampled[:, rows].reshape(len(downsampled), -1) for rows in (LEG_ROWS, TORSO_ROWS))

    def view_windows(values: np.ndarray) -> np.ndarray:
        return sliding_window_view(values, window, axis=0)

    def compute_percent_scale(region: np.ndarray) -> np.ndarray:
        return 100 / (view_windows(region.sum(axis=1)).mean(axis=1) + 1)

    def compute_variation(region: np.ndarray) -> np.ndarray:
        variance = view_windows(region**2).mean(axis=-1) - view_windows(region).mean(axis=-1) ** 2
        return variance.sum(axis=1) * compute_percent_scale(region)

    band_passed = _smooth_over_time(legs, NOISE_SIGMA) - _smooth_over_time(legs, DRIFT_SIGMA)
    frame_swings = view_windows((band_passed**2).sum(axis=1)) * compute_percent_scale(legs)[:, None]
    swing, torso_variation = (
        frame_swings.mean(axis=1),
        compute_variation(_smooth_over_time(torso, NOISE_SIGMA)),
    )
    torso_limit = np.minimum(MAX_TORSO_VARIATION, BASE_TORSO_VARIATION + TORSO_VARIATION_PER_SWING * swing)
    median_swing = np.median(frame_swings, axis=1)
    is_walking = median_swing >= MIN_SWING
    if not is_rough:
        is_walking &= (
            (median_swing >= swing / 2)  # sustained, not a single kick
            & (swing >= MIN_SWING_FRACTION * compute_variation(legs))
            & (torso_variation <= torso_limit * (2 if is_periodic else 1))
        )
    return np.pad(is_walking, (window // 2, (window - 1) // 2), mode="edge")


def has_rough_masks(silhouettes: np.ndarray) -> bool:
    """Return whether the body breaks into fragments or has flickering holes, as in background subtraction."""
    bodies = (silhouettes > 127).view(np.uint8)
    fragment_counts = [cv2.connectedComponents(body)[0] - 2 for body in bodies]
    contour_counts = [
        len(cv2.findContours(body, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]) for body in bodies
    ]
    return bool(
        np.mean(fragment_counts) > MIN_ROUGH_FRAGMENTS
        or np.abs(np.diff(contour_counts)).mean() > MIN_ROUGH_CONTOUR_CHANGES
    )


def find_stationary_frames(boxes: np.ndarray) -> np.ndarray:
    """Return bool [frames]: whether `boxes` [frames, 4] keep their position and size around each frame."""
    window = min(WINDOW_FRAMES, len(boxes))
    heights = boxes[:, 3] - boxes[:, 1]
    features = np.column_stack([(boxes[:, 0] + boxes[:, 2]) / 2, boxes[:, 3], heights])
    ramp = np.arange(window) - (window - 1) / 2
    slopes = sliding_window_view(features, window, axis=0) @ ramp * FPS / (ramp @ ramp)
    slopes /= np.convolve(heights, np.full(window, 1 / window), "valid")[:, None]
    speed, growth = np.hypot(slopes[:, 0], slopes[:, 1]), np.abs(slopes[:, 2])
    is_stationary = (speed < MAX_STATIONARY_SPEED) & (growth < MAX_STATIONARY_GROWTH)
    return np.pad(is_stationary, (window // 2, (window - 1) // 2), mode="edge")


def estimate_periodicity(silhouettes: np.ndarray, repetition_ratio: float = REPETITION_RATIO) -> Periodicity:
    """Estimate the period from the mean distance between leg poses at each lag.

    A lower `repetition_ratio` requires a more exact repetition.
    """
    legs = _downsample_silhouettes(silhouettes)[:, LEG_ROWS.start - 3 :].reshape(len(silhouettes), -1)
    legs = cv2.GaussianBlur(legs - legs.mean(axis=0), (1, 0), 0, sigmaY=0.8)
    products = legs @ legs.T
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    by_lag = np.array([distances.diagonal(lag).mean() for lag in range(len(legs) - 4)])
    ratios = by_lag / np.maximum.accumulate(by_lag).clip(1e-9)
    minima = [lag for lag in range(5, len(by_lag) - 1) if by_lag[lag - 1] >= by_lag[lag] < by_lag[lag + 1]]
    peak_lag = int(by_lag[: next((lag for lag in minima if ratios[lag] < 0.95), None)].argmax())
    period = None
    if lag := next((lag for lag in minima if ratios[lag] < repetition_ratio), None):
        before, minimum, after = by_lag[lag - 1 : lag + 2]
        period = lag + (before - after) / (2 * (before - 2 * minimum + after))  # parabolic interpolation
    return Periodicity(period, peak_lag, bool(by_lag[2] < 0.12 * by_lag[peak_lag]))


def detect_anomaly(silhouettes: np.ndarray, periodicity: Periodicity) -> DropReason | None:
    """Return why a few seconds of moving legs with `periodicity` are no normal walk, or None if they are."""
    period, peak_lag, is_smooth = periodicity
    spreads = measure_leg_spreads(silhouettes)
    fill, (closed_width, stride) = (
        _downsample_silhouettes(silhouettes).mean(),
        np.percentile(spreads, [10, 90]),
    )
    if not MIN_FILL < fill < MAX_FILL or (fill > BULKY_FILL and stride > MAX_STRIDE_WIDTH):
        return DropReason.STRETCHED
    is_lateral, is_frontal = stride >= MIN_LATERAL_STRIDE, stride <= MAX_FRONTAL_STRIDE
    max_peak_lag = MAX_STEP_FRAMES * (0.5 if is_lateral else 1.2 if is_frontal else 1.1)
    is_reliable = is_smooth or (
        period is not None and is_lateral and _has_one_step_per_period(spreads, peak_lag)
    )
    if is_reliable and max_peak_lag < peak_lag <= len(silhouettes) / 2:
        return DropReason.SLOW_MOTION
    if period is None:
        return None
    if is_lateral:
        knee_spread = np.percentile(measure_leg_spreads(silhouettes, slice(44, 56)), 10)
        max_cadence = MAX_BENT_KNEE_CADENCE if knee_spread > MAX_PASSING_KNEE_SPREAD else MAX_CADENCE
        return _classify_fast_motion(stride, closed_width) if FPS / period > max_cadence else None
    # Short steps seen from the side repeat as often as a runner's strides, but open and close symmetrically.
    has_short_steps = peak_lag > 0.42 * period and (not is_frontal or stride > 1.6 * closed_width)
    cadence = FPS / period * (1 if has_short_steps or period < 13 else 2)
    return _classify_fast_motion(stride, closed_width) if cadence > MAX_CADENCE else None


def detect_abnormal_pace(silhouettes: np.ndarray) -> DropReason | None:
    """Return SLOW_MOTION, RUNNING or None for frames that may show no walk, so a clear period is required."""
    periodicity = estimate_periodicity(silhouettes)
    anomaly = detect_anomaly(silhouettes, periodicity) if periodicity.period else None
    is_running = anomaly is DropReason.RUNNING and Walk(silhouettes).stride_width >= MIN_LATERAL_STRIDE
    return anomaly if anomaly is DropReason.SLOW_MOTION or is_running else None


def has_repeated_frames(silhouettes: np.ndarray) -> bool:
    """Return whether the legs jump between static poses, as when a recorder repeats each frame many times."""
    legs = _downsample_silhouettes(silhouettes)[:, LEG_ROWS]
    changes = np.square(legs[REPEATED_FRAME_LAG:] - legs[:-REPEATED_FRAME_LAG]).sum(axis=(1, 2))
    return bool(np.median(changes) < MIN_MEDIAN_CHANGE_RATIO * changes.mean())


def has_periodic_gait(silhouettes: np.ndarray) -> bool:
    """Return whether the legs pass a stricter periodicity test, for a person whose box does not move."""
    period = estimate_periodicity(silhouettes, STRICT_REPETITION_RATIO).period
    return period is not None and period < min(MAX_STRIDE_FRAMES, 0.7 * len(silhouettes))


def _classify_fast_motion(stride: float, closed_width: float) -> DropReason:
    """Legs that stay apart belong to a still figure, whose mask repeats with the camera's shake."""
    is_rigid = closed_width > MAX_FRONTAL_STRIDE and stride < MIN_RUNNING_OPENING * closed_width
    return DropReason.NOT_WALKING if is_rigid else DropReason.RUNNING


def _downsample_silhouettes(silhouettes: np.ndarray) -> np.ndarray:
    """Return float32 [frames, 32, 32], with the torso filled so that holes in a noisy mask are not motion."""
    torso = silhouettes[:, : 2 * TORSO_ROWS.stop + 2]
    closed = cv2.morphologyEx(torso.reshape(-1, SILHOUETTE_SIZE), cv2.MORPH_CLOSE, np.ones((5, 1), np.uint8))
    from_left, from_right = (
        np.maximum.accumulate(closed, axis=1),
        np.maximum.accumulate(closed[:, ::-1], axis=1),
    )
    filled_torso = np.minimum(from_left, from_right[:, ::-1]).reshape(torso.shape)
    filled = np.concatenate([filled_torso, silhouettes[:, torso.shape[1] :]], axis=1)
    return np.array([cv2.pyrDown(silhouette) for silhouette in filled], np.float32) / 255


def _smooth_over_time(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian of `sigma` frames along the first axis of `pixels` [frames, pixels]."""
    return cv2.GaussianBlur(pixels, (1, 0), 0, sigmaY=sigma, borderType=cv2.BORDER_REFLECT)


def _has_one_step_per_period(spreads: np.ndarray, peak_lag: int) -> bool:
    """Uneven steps have as long a period as slow ones, but the legs open a second time halfway through it."""
    centred = spreads - spreads.mean()
    return bool(centred[peak_lag:] @ centred[: len(centred) - peak_lag] < -0.3 * (centred @ centred))
