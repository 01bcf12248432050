"""Extraction of walks: the segments of a track in which the person is fully visible and walking."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from itertools import compress, pairwise
from typing import Self

import numpy as np

from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import Track
from gaitcli.perception.silhouettes import periodicity
from gaitcli.perception.silhouettes.quality import (
    SilhouetteSample,
    confirm_suspected_faults,
    find_outlier_samples,
)
from gaitcli.walk import FPS, PackedWalk, Walk

MIN_WALK_FRAMES = 24  # about one second: one step with each foot
MAX_GAP_SECONDS = 0.21  # between the valid frames of one walk: one dropped frame at 10 frames per second
MAX_LOW_RATE_GAP_SECONDS = 0.33  # the same at frame rates so low that jitter alone exceeds `MAX_GAP_SECONDS`
CHUNK_SECONDS = 120  # analysed together, so that memory does not grow with a track's length
ANOMALY_WINDOW_FRAMES = 100  # the minimum, if the walk is long enough: two steps in slow motion
TRAJECTORY_INTERVAL_SECONDS = 0.19
# Faults that interrupt a walk, with the number of dropped frames from which each explains a too short one.
INTERRUPTIONS = {
    DropReason.DAMAGED: 1,
    DropReason.TOO_DARK: 3,
    DropReason.NOISY: 3,
    DropReason.OCCLUDED: 3,
    DropReason.LEGS_HIDDEN: 3,
}


class WalkBuilder:
    """Builds one track from its samples. It retains the last `history_seconds` of walks and trajectory."""

    def __init__(self, history_seconds: float = np.inf) -> None:
        self._history_seconds = history_seconds
        self._pending: list[SilhouetteSample] = []
        self._walks: list[tuple[float, Walk]] = []  # with their start times
        self._dropped: Counter[DropReason] = Counter()
        self._trajectory: list[list[float]] = []
        self._last_sample: SilhouetteSample

    def add_sample(self, sample: SilhouetteSample) -> None:
        """Append `sample`, which must be later than the previous one."""
        if not self._trajectory or sample.time - self._trajectory[-1][0] >= TRAJECTORY_INTERVAL_SECONDS:
            self._trajectory.append(_create_trajectory_point(sample))
        self._pending.append(sample)
        self._last_sample = sample
        if sample.time - self._pending[0].time >= min(CHUNK_SECONDS, self._history_seconds):
            self._analyse_pending_samples()

    def fork(self, seconds: float) -> Self:
        """Return an independent builder with the trajectory and the last `seconds` of samples and walks."""
        fork = copy(self)
        fork._pending = [sample for sample in self._pending if self._last_sample.time - sample.time < seconds]
        fork._walks = [item for item in self._walks if self._last_sample.time - item[0] < seconds]
        fork._dropped, fork._trajectory = self._dropped.copy(), list(self._trajectory)
        return fork

    def finish(self) -> Track:
        """Return the track, without a number or an ID. At least one sample must have been added."""
        self._analyse_pending_samples()
        last_point = _create_trajectory_point(self._last_sample)
        return Track(
            start=self._trajectory[0][0],
            end=round(last_point[0] + 1 / FPS, 3),
            walks=[walk for _, walk in self._walks],
            walk_starts=[start for start, _ in self._walks],
            reason=None if self._walks else _select_main_reason(self._dropped),
            dropped=dict(self._dropped.most_common()),
            path=self._trajectory + ([last_point] if last_point[0] > self._trajectory[-1][0] else []),
        )

    def _analyse_pending_samples(self) -> None:
        samples, self._pending = confirm_suspected_faults(self._pending), []
        self._dropped.update(sample.drop_reason for sample in samples if sample.drop_reason)
        if aligned := [sample for sample in samples if not sample.drop_reason]:
            is_outlier = find_outlier_samples(aligned)
            self._dropped.update([DropReason.BAD_MASK] * int(is_outlier.sum()))
            interval = np.median(np.diff([sample.time for sample in samples])) if len(samples) > 1 else 0
            max_gap = float(np.clip(1.7 * interval, MAX_GAP_SECONDS, MAX_LOW_RATE_GAP_SECONDS))
            for segment in _split_at_gaps(list(compress(aligned, ~is_outlier)), max_gap):
                self._walks += _extract_walks(segment, self._dropped)
        while sum(walk.seconds for _, walk in self._walks[1:]) >= self._history_seconds:
            del self._walks[0]
        now = self._last_sample.time
        self._trajectory[1:] = [
            point for point in self._trajectory[1:] if now - point[0] < self._history_seconds
        ]


def _create_trajectory_point(sample: SilhouetteSample) -> list[float]:
    return [round(sample.time, 3), *(round(edge) for edge in sample.box.tolist())]


def _select_main_reason(dropped: Counter[DropReason]) -> DropReason:
    """Prefer a root cause: an abnormal pace also yields NOT_WALKING, and an interruption TOO_SHORT."""
    reasons = (reason for reason, _ in dropped.most_common() if reason is not DropReason.NOT_NEEDED)
    reason = next(reasons, DropReason.TOO_SHORT)
    pace_reason = max(DropReason.SLOW_MOTION, DropReason.RUNNING, key=dropped.__getitem__)
    if reason is DropReason.NOT_WALKING and dropped[pace_reason] > dropped[reason] / 4:
        return pace_reason
    causes = [cause for cause, min_count in INTERRUPTIONS.items() if dropped[cause] >= min_count]
    return max(causes, key=dropped.__getitem__) if causes and reason is DropReason.TOO_SHORT else reason


def _split_at_gaps(samples: list[SilhouetteSample], max_gap: float) -> list[list[SilhouetteSample]]:
    starts = [index for index, (a, b) in enumerate(pairwise(samples), start=1) if b.time - a.time > max_gap]
    return [samples[start:end] for start, end in pairwise([0, *starts, len(samples)]) if end > start]


def _find_runs(flags: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return [slice(start, end) for start, end in edges.tolist()]


def _extract_walks(
    segment: list[SilhouetteSample], dropped: Counter[DropReason]
) -> Iterator[tuple[float, Walk]]:
    """Resample `segment` to `FPS`, yield each walk with its start time, and count the rest in `dropped`."""
    times = np.array([sample.time for sample in segment])
    frame_indices = np.arange(round(times[0] * FPS), round(times[-1] * FPS) + 1)
    if len(frame_indices) < MIN_WALK_FRAMES:
        dropped[DropReason.TOO_SHORT] += len(segment)
        return
    nearest_indices = np.interp(frame_indices / FPS, times, np.arange(len(times))).round().astype(int)
    samples = [segment[index] for index in nearest_indices]
    silhouettes = np.array([sample.silhouette for sample in samples])
    keypoints = np.array([sample.keypoints for sample in samples], np.float32)
    boxes = np.array([sample.box for sample in samples]) if segment[0].has_position else None
    reasons = _classify_frames(silhouettes, boxes, is_rough=False)
    # Only provided masks lack keypoints. A network's masks fragment for other reasons, such as an occlusion.
    if reasons.astype(bool).mean() > 0.5 and keypoints.ndim == 1 and periodicity.has_rough_masks(silhouettes):
        reasons = _classify_frames(silhouettes, boxes, is_rough=True)
    for run in _find_runs(~reasons.astype(bool)):
        if run.stop - run.start < MIN_WALK_FRAMES:
            reasons[run] = DropReason.NOT_WALKING
            continue
        has_keypoints = keypoints.ndim > 1 and keypoints[run, :, 2].any()
        walk = Walk(silhouettes[run], keypoints[run] if has_keypoints else None)
        yield float(frame_indices[run.start] / FPS), PackedWalk.from_walk(walk)
    dropped.update(filter(None, (reasons[round(time * FPS) - frame_indices[0]] for time in times.tolist())))


def _expand_run(run: slice) -> slice:
    """Return `run` with enough context to estimate a period, limited to the length that this needs."""
    margin = periodicity.WINDOW_FRAMES // 2
    return slice(max(run.start - margin, 0), min(run.stop + margin, run.start + 2 * ANOMALY_WINDOW_FRAMES))


def _classify_frames(silhouettes: np.ndarray, boxes: np.ndarray | None, is_rough: bool) -> np.ndarray:
    """Return an object array [frames] with a `DropReason` for each frame, or None where it shows walking."""
    is_walking = periodicity.find_walking_frames(silhouettes, is_rough=is_rough)
    for context in map(_expand_run, _find_runs(~is_walking)):
        period = periodicity.estimate_periodicity(silhouettes[context]).period
        if period and period < periodicity.MAX_STRIDE_FRAMES:
            is_walking[context] |= periodicity.find_walking_frames(silhouettes[context], is_periodic=True)
    if boxes is not None:
        # A stationary box is a walk (on a treadmill, or with a panning camera) only if the legs are periodic.
        for run in _find_runs(is_walking & periodicity.find_stationary_frames(boxes)):
            is_walking[run] = periodicity.has_periodic_gait(silhouettes[_expand_run(run)])
    reasons = np.full(len(silhouettes), None)
    for run in _find_runs(~is_walking):  # legs that swing too slowly or too quickly get a specific reason
        reasons[run] = (
            periodicity.detect_abnormal_pace(silhouettes[_expand_run(run)]) or DropReason.NOT_WALKING
        )
    for run in (run for run in _find_runs(is_walking) if run.stop - run.start >= MIN_WALK_FRAMES):
        indices = np.arange(run.start, run.stop)
        for window in np.array_split(indices, max(len(indices) // ANOMALY_WINDOW_FRAMES, 1)):
            reasons[window] = _detect_window_anomaly(silhouettes, window)
    return reasons


def _detect_window_anomaly(silhouettes: np.ndarray, window: np.ndarray) -> DropReason | None:
    estimate = periodicity.estimate_periodicity(silhouettes[window])
    if anomaly := periodicity.detect_anomaly(silhouettes[window], estimate):
        return anomaly
    if not estimate.period:  # the window may hold only part of one slow step
        context = silhouettes[max(window[0] - ANOMALY_WINDOW_FRAMES, 0) : window[-1] + ANOMALY_WINDOW_FRAMES]
        if periodicity.detect_abnormal_pace(context) is DropReason.SLOW_MOTION:
            return DropReason.SLOW_MOTION
    return DropReason.REPEATED_FRAMES if periodicity.has_repeated_frames(silhouettes[window]) else None
