"""Finds, from the gait alone, where a track passes from one person to another, and splits it there.

The tracker follows boxes and colours, so it can continue with a similar person who emerges from behind an
obstacle. One person's embedding drifts gradually with the view, whereas a switch changes it at once.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from gaitcli.perception.boxes import interpolate_boxes
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import Track
from gaitcli.recognition.calibration import Calibration
from gaitcli.recognition.plausibility import compute_plausibility_floor
from gaitcli.recognition.score import compute_fisher_z, normalize_l2
from gaitcli.recognition.windows import MAX_SKIPPED_FRAMES, WINDOW_FRAMES, compute_window_starts
from gaitcli.walk import FPS, MAX_FRONTAL_STRIDE, MIN_LATERAL_STRIDE, PackedWalk, Walk

SWITCH_VERSION = 2  # Increment when the same embeddings would give other switch times.
# The fractions of impostors who score above the two thresholds: that of a pair of windows, below which the
# frames between them are searched, and that of the two sides of a switch. Lower values split more tracks.
SCREENING_MISS_RATE, SWITCH_MISS_RATE = 0.003, 0.02
SCREENING_DISTANCE = 3  # in windows; up to two consecutive windows can show both people
SEARCH_STEP_FRAMES = 6
SEARCH_CONTEXT_FRAMES = 60  # The walking on each side of a switch that is compared.
GUARD_SECONDS = 0.2  # Dropped on each side of a switch, whose time is uncertain by about this much.
MIN_PART_FRAMES = 24  # `walk_builder.MIN_WALK_FRAMES`, which cannot be imported without OpenCV.

EmbedWindows = Callable[[Iterable[Walk]], np.ndarray]  # as `WindowCache.embed_windows`


@dataclass(frozen=True)
class Window:
    """`WINDOW_FRAMES` frames of `walk`, from `index`. `walk_start` is the walk's start time in seconds."""

    walk: Walk
    walk_start: float
    index: int

    @property
    def start(self) -> float:
        """The time of the first frame."""
        return self.walk_start + self.index / FPS

    @property
    def end(self) -> float:
        """The time after the last frame."""
        return self.start + min(WINDOW_FRAMES, len(self.walk)) / FPS

    def load_frames(self) -> Walk:
        """Return the frames as `split_into_windows` would."""
        return self.walk.select_frames((self.index + np.arange(WINDOW_FRAMES)) % len(self.walk))


def list_windows(track: Track) -> list[Window]:
    """Return the windows that the embeddings of the walks of `track` consist of, in time order."""
    return [
        Window(walk, start, int(index))
        for walk, start in zip(track.walks, track.walk_starts, strict=True)
        for index in compute_window_starts(len(walk))
    ]


@dataclass(frozen=True)
class SwitchDetector:
    """Detects switches with the embeddings of `embed_windows` and the thresholds of `calibration`.

    With `has_user_masks`, only a switch to a clearly different gait counts. The user has declared such
    masks to be one person's, and their defects can vary within a walk.
    """

    embed_windows: EmbedWindows
    calibration: Calibration
    has_user_masks: bool = False

    def find_switches(self, track: Track) -> list[float]:
        """Return the times, in ascending order, at which the walker of `track` changes.

        Most tracks need only the windows that their walks are embedded with anyway.
        """
        windows = list_windows(track)
        if len(windows) < 2:
            return []
        embeddings, switches = self.embed(windows), list[float]()
        search_windows = _list_search_windows(track)
        for index in range(len(windows)):
            earliest_start = switches[-1] if switches else -math.inf
            if windows[index].start < earliest_start:
                continue
            later = np.arange(index + 1, min(index + 1 + SCREENING_DISTANCE, len(windows)))
            if not self.may_differ(embeddings[index], embeddings[later]):
                continue
            other = later[np.argmin(embeddings[later] @ embeddings[index])]
            candidates = [window for window in search_windows if window.start >= earliest_start]
            switch = self._locate_transition(windows[index], windows[other], candidates)
            if self._separates_people(switch, candidates):
                switches.append(switch)
        return switches

    def embed(self, windows: Sequence[Window]) -> np.ndarray:
        """Return [windows, dimensions], without the nuisance components."""
        embeddings = self.embed_windows(window.load_frames() for window in windows)
        return self.calibration.remove_nuisance_components(embeddings)

    def may_differ(self, embedding: np.ndarray, others: np.ndarray) -> bool:
        """Return whether a row of `others` may show another person than `embedding`, all from `embed`."""
        threshold = self.calibration.tail.compute_upper_quantile(SCREENING_MISS_RATE)
        return bool((compute_fisher_z(others @ embedding) < threshold).any())

    def _locate_transition(self, first: Window, last: Window, candidates: list[Window]) -> float:
        """Return the centre time of the window that resembles `first` and `last` equally."""
        windows = [first, *(window for window in candidates if first.start < window.start < last.start), last]
        direction = np.subtract(*self.embed([last, first]))

        def project(window: Window) -> float:  # negative at `first`, and positive at `last`
            return float(self.embed([window])[0] @ direction)

        index = bisect_left(windows, 0.0, 1, len(windows) - 1, key=project)
        pair = windows[index - 1 : index + 1]
        return float(np.interp(0, list(map(project, pair)), [(item.start + item.end) / 2 for item in pair]))

    def _separates_people(self, switch: float, candidates: list[Window]) -> bool:
        """Return whether the walking before the time `switch` scores as an impostor's against the rest."""
        count = (SEARCH_CONTEXT_FRAMES - WINDOW_FRAMES) // SEARCH_STEP_FRAMES + 1
        before = [window for window in candidates if window.end <= switch + GUARD_SECONDS / 2][-count:]
        after = [window for window in candidates if window.start >= switch - GUARD_SECONDS / 2][:count]
        if not before or not after:
            return False
        # The first and the last window of a side contain all of its frames.
        first, second = (
            normalize_l2(self.embed([side[0], side[-1]]).sum(axis=0)) for side in (before, after)
        )
        narrow, wide = sorted(window.load_frames().stride_width for window in (before[0], after[-1]))
        threshold = self.calibration.tail.compute_upper_quantile(SWITCH_MISS_RATE)
        may_have_turned = narrow <= MAX_FRONTAL_STRIDE and wide >= MIN_LATERAL_STRIDE
        if may_have_turned or self.has_user_masks:
            threshold = compute_plausibility_floor(self.calibration)
        return bool(compute_fisher_z(first @ second) < threshold)


def _list_search_windows(track: Track) -> list[Window]:
    """Return closely spaced windows. They are aligned to the source's clock, so snapshots share them."""
    windows = []
    for walk, start in zip(track.walks, track.walk_starts, strict=True):
        last_index = max(len(walk) - WINDOW_FRAMES, 0)
        aligned = range(-round(start * FPS) % SEARCH_STEP_FRAMES, last_index, SEARCH_STEP_FRAMES)
        indices = sorted({0, *aligned, last_index}) if last_index > MAX_SKIPPED_FRAMES else [last_index // 2]
        windows += [Window(walk, start, index) for index in indices]
    return windows


def split_track(track: Track, switches: Sequence[float]) -> list[Track]:
    """Return the parts of `track` between the times `switches`. The first part keeps `track.dropped`."""
    return [slice_track(track, start, end) for start, end in pairwise([-math.inf, *switches, math.inf])]


def slice_track(track: Track, start: float, end: float) -> Track:
    """Return the part of `track` between the switch times `start` and `end`, which may be infinite."""
    if math.isinf(start) and math.isinf(end):
        return track
    first_frame, end_frame = (np.round(time * FPS) for time in (start, end))
    guard_frames = round(GUARD_SECONDS * FPS)
    walks: list[Walk] = []
    walk_starts, dropped = [], Counter(track.dropped if math.isinf(start) else {})
    for walk, walk_start in zip(track.walks, track.walk_starts, strict=True):
        frames = round(walk_start * FPS) + np.arange(len(walk))
        indices = np.flatnonzero((frames >= first_frame + guard_frames) & (frames < end_frame - guard_frames))
        if len(indices) >= MIN_PART_FRAMES:
            is_whole = len(indices) == len(walk)
            walks.append(walk if is_whole else PackedWalk.from_walk(walk.select_frames(indices)))
            walk_starts.append(float(frames[indices[0]] / FPS))
        else:
            dropped[DropReason.TOO_SHORT] += len(indices)
        part_frame_count = int(np.count_nonzero((frames >= first_frame) & (frames < end_frame)))
        dropped[DropReason.IDENTITY_SWITCH] += part_frame_count - len(indices)
    first_time = float(np.clip(first_frame / FPS, track.start, track.last_frame_time))
    last_time = float(np.clip((end_frame - 1) / FPS, first_time, track.last_frame_time))
    inner_times = (point[0] for point in track.path if first_time < point[0] < last_time)
    times = sorted({round(time, 3) for time in (first_time, *inner_times, last_time)})
    boxes = interpolate_boxes(track.path, np.array(times)).round().astype(int).tolist()
    return replace(
        track,
        start=times[0],
        end=round(last_time + 1 / FPS, 3),
        walks=walks,
        walk_starts=walk_starts,
        reason=None if walks else track.reason or DropReason.TOO_SHORT,
        dropped=dict((+dropped).most_common()),
        path=[[time, *box] for time, box in zip(times, boxes, strict=True)],
    )
