"""Records a video's tracks as a live stream sees them, and replays them through any number of streams."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from gaitcli.api.model_context import ModelContext
from gaitcli.api.stream import RETAINED_SECONDS, Stream, is_round_due
from gaitcli.cache import Cache, compute_digest
from gaitcli.cores import limit_blas_threads
from gaitcli.events.records import Event
from gaitcli.perception.result_cache import pack_result, unpack_result
from gaitcli.perception.results import PerceptionResult, Track
from gaitcli.perception.zones import Zones
from gaitcli.recognition.decision import QUERY_INTERVAL_SECONDS, QUERY_WINDOW_SECONDS
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.window_cache import WindowCache
from gaitcli.video.frame import Frame
from gaitcli.video.images import ArrayFrame
from gaitcli.video.loader import open_recording
from gaitcli.walk import Walk

EMBEDDINGS_KEY = "replayed windows"


class MemoizedModel(GaitModel):
    """A gait model that keeps the embedding of every window in `cache`. See `GaitModel` for the rest."""

    def __init__(self, name_or_path: str | None, device: str, cache: Cache | None) -> None:
        super().__init__(name_or_path, device)
        self._cache, self._windows = cache, WindowCache(super().embed_walks)
        if arrays := cache and cache.load(compute_digest(EMBEDDINGS_KEY), self.hash):
            self._windows.embeddings.update(
                zip(map(bytes, arrays["keys"]), arrays["embeddings"], strict=True)
            )

    def embed_walks(self, walks: Sequence[Walk]) -> np.ndarray:
        return self._windows.embed_walks(walks)

    def save_embeddings(self) -> None:
        """Write the embeddings to the cache, for the next run."""
        if self._cache and (embeddings := self._windows.embeddings):
            keys = np.array([list(key) for key in embeddings], np.uint8)
            arrays = {"keys": keys, "embeddings": np.stack(list(embeddings.values()))}
            self._cache.store(compute_digest(EMBEDDINGS_KEY), self.hash, arrays)


class ReplayContext(ModelContext):
    """A `ModelContext` whose model is memoized, for many `Gait` objects that see the same walks."""

    @cached_property
    def model(self) -> MemoizedModel:
        """The gait model."""
        return MemoizedModel(self.model_name, self.device, self.cache)


@dataclass(frozen=True)
class RecordedClip:
    """The output of the live pipeline for one video.

    Attributes:
        round_times: The time of each query round.
        track_lists: For each round, the tracks that finished before it and then its snapshot. The last list
            has the tracks that finished at the end.
    """

    round_times: list[float]
    track_lists: list[list[Track]]

    @classmethod
    @limit_blas_threads()
    def from_video(cls, video: Path, context: ModelContext) -> Self:
        """Run `video` through the perception networks of `context`, or load the result from its cache."""
        extractor, cache = context.walk_extractor, context.cache
        keys = extractor.open_video(video, use_cache=False, on_demand=True).keys
        key = compute_digest("live tracks", keys.walks, QUERY_INTERVAL_SECONDS, QUERY_WINDOW_SECONDS)
        if arrays := cache and cache.load(keys.content_hash, key):
            stored = unpack_result(arrays, keys.content_hash, key).tracks
            tracks = (replace(track, track_id=track.number) for track in stored)
            return cls(
                arrays["times"].tolist(), [[next(tracks) for _ in range(count)] for count in arrays["counts"]]
            )

        pipeline, finished = extractor.stages.create_pipeline(RETAINED_SECONDS, on_demand=True), []
        clip = cls([], [])
        with closing(iter(open_recording(video, None))) as frames:
            for frame in frames:
                finished += pipeline.push(frame)
                if is_round_due(frame.time, clip.round_times[-1] if clip.round_times else -math.inf):
                    clip.round_times.append(frame.time)
                    clip.track_lists.extend([finished, pipeline.snapshot(QUERY_WINDOW_SECONDS)])
                    finished = []
        clip.track_lists.append(finished + pipeline.finish())
        if cache:
            stored = [
                replace(track, number=track.track_id) for tracks in clip.track_lists for track in tracks
            ]
            result = PerceptionResult(content_hash=keys.content_hash, cache_key=key, seconds=0, tracks=stored)
            layout = {
                "times": np.array(clip.round_times),
                "counts": np.array(list(map(len, clip.track_lists))),
            }
            cache.store(keys.content_hash, key, pack_result(result) | layout)
        return clip

    @property
    def finished_tracks(self) -> list[Track]:
        """The complete tracks, as perception finds them in a file."""
        return [track for tracks in self.track_lists[::2] for track in tracks]

    def replay(self, stream: Stream, epoch: float) -> list[Event]:
        """Pass the tracks through `stream` as if they began at the Unix time `epoch`, without images."""
        stream.reset(ReplayPipeline(self))
        image = np.zeros((2, 2, 3), np.uint8)
        frames = (ArrayFrame.from_array(image, time) for time in self.round_times)
        return [event for frame in frames for event in stream.process_frame(frame, epoch)] + stream.close()


class ReplayPipeline:
    """A `TrackSource` that returns the track lists of `clip` in order. Each frame must be a query round."""

    def __init__(self, clip: RecordedClip) -> None:
        self.zones, self._track_lists = Zones(), iter(clip.track_lists)
        self.notes: list[str] = []

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[Track]:
        return next(self._track_lists)

    def set_demand(self, undecided_tracks: Sequence[Track], is_overloaded: bool) -> None:
        """A recording cannot respond to demand."""

    def snapshot(self, seconds: float) -> list[Track]:
        return next(self._track_lists)

    def finish(self) -> list[Track]:
        return next(self._track_lists, [])
