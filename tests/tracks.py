"""Tracks that are composed from stored walks, and their replay through a stream without perception."""

from dataclasses import replace

import numpy as np

from gaitcli.bench.replay import RecordedClip
from gaitcli.perception.results import Track
from gaitcli.perception.silhouettes.walk_builder import MIN_WALK_FRAMES
from gaitcli.recognition.decision import QUERY_INTERVAL_SECONDS, QUERY_WINDOW_SECONDS
from gaitcli.walk import FPS, Walk


def concatenate_walks(*walks):
    silhouettes, keypoints = zip(*((walk.silhouettes, walk.keypoints) for walk in walks), strict=True)
    return Walk(np.concatenate(silhouettes), np.concatenate(keypoints))


def create_track(*walks, start=0.0, gap=0.0, track_id=1):
    """Return a track of `walks`, which are `gap` seconds apart. Each `track_id` has another position."""
    starts = start + np.cumsum([0, *(walk.seconds + gap for walk in walks)])
    end, box = round(starts[-1] - gap, 3), [100 * track_id, 0, 100 * track_id + 40, 100]
    path = [[start, *box], [round(end - 1 / FPS, 3), *box]]
    return Track(
        track_id=track_id,
        start=start,
        end=end,
        walks=list(walks),
        walk_starts=starts[:-1].tolist(),
        path=path,
    )


def create_clip(*tracks):
    """Return the snapshots that a live pipeline would take of `tracks`, which all finish at the end."""
    times = np.arange(0, max(track.end for track in tracks), QUERY_INTERVAL_SECONDS).tolist()
    snapshots = ([_create_snapshot(track, time) for track in tracks if track.start < time] for time in times)
    return RecordedClip(times, [*(item for snapshot in snapshots for item in ([], snapshot)), list(tracks)])


def list_frames(*walks):
    """Return the silhouettes of `walks` as a set, for testing where stored frames came from."""
    return {silhouette.tobytes() for walk in walks for silhouette in walk.silhouettes}


def _create_snapshot(track, time):
    end, walks, starts = min(time, track.end), [], []
    for walk, start in zip(track.walks, track.walk_starts, strict=True):
        times = start + np.arange(len(walk)) / FPS
        indices = np.flatnonzero((times < end - 0.001) & (times >= end - QUERY_WINDOW_SECONDS))
        if len(indices) >= MIN_WALK_FRAMES:
            walks.append(walk.select_frames(indices))
            starts.append(float(times[indices[0]]))
    path = [track.path[0], [end - 1 / FPS, *track.path[0][1:]]]
    return replace(track, end=end, walks=walks, walk_starts=starts, path=path)
