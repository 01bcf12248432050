"""The entry point of perception: extracts walks from a video, an image directory or provided frames.

Reading a cached result loads no decoder and no network.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gaitcli.cache import Cache, compute_digest
from gaitcli.errors import InputError
from gaitcli.perception.network_selection import NetworkSelection, PerceptionSettings
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.result_cache import STAGE_VERSIONS, CacheKeys, pack_result, unpack_result
from gaitcli.perception.results import PerceptionResult
from gaitcli.perception.stage_factory import StageFactory
from gaitcli.video import inputs
from gaitcli.video.loader import hash_images, hash_input, open_recording
from gaitcli.walk import FPS

if TYPE_CHECKING:
    from gaitcli.perception.overlay import PersonOverlay
    from gaitcli.perception.video_processor import ProcessedVideo, ProgressCallback
    from gaitcli.video.frame import Recording


@dataclass(frozen=True)
class VideoInput:
    """A video that `WalkExtractor.open_video` has hashed and looked up in the cache."""

    path: Path
    fps: float | None
    keys: CacheKeys
    cache: Cache | None  # None if caching is disabled for this input
    cached_result: PerceptionResult | None
    rotate: int = 0
    next_paths: tuple[Path, ...] = ()  # the segments that continue `path`

    def open_recording(self) -> Recording:
        """Open the video's frames, retimed by `fps` and turned by `rotate`."""
        from gaitcli.video.frame import rotate_recording

        if self.next_paths:
            from gaitcli.video.segments import JoinedRecording

            return rotate_recording(JoinedRecording([self.path, *self.next_paths], self.fps), self.rotate)
        return rotate_recording(open_recording(self.path, self.fps), self.rotate)


class WalkExtractor:
    """Extracts tracks and their walks from inputs.

    In every method, `fps` overrides the input's own timing and raises UsageError if it is out of range.
    `rotate` turns each frame clockwise by that many degrees, and must be one of `ROTATIONS`.
    `on_demand` segments only the gait cycles that a search needs. See `StageFactory.create_pipeline`.
    `progress` is called with the seconds processed and the total duration, or None if that is unknown.

    Args:
        settings: Selects the networks.
        cache: Stores the result of each stage. None disables caching.
        profiler: Receives the time spent in each stage.
    """

    def __init__(
        self, settings: PerceptionSettings, cache: Cache | None, profiler: StageProfiler | None = None
    ) -> None:
        self.networks = NetworkSelection(settings, profiler)
        self.stages = StageFactory(self.networks)
        self._cache = cache
        # The latest video by cache key, so that its overlay needs no second inference without a cache.
        self._last_video: dict[str, ProcessedVideo] = {}

    @property
    def segmenter(self) -> str:
        """The selected segmenter, as `PerceptionSettings.segmenter` would name it."""
        return self.networks.segmenter.label

    @property
    def pose(self) -> str:
        """The selected pose model, as `PerceptionSettings.pose` would name it."""
        return self.networks.pose.label

    @property
    def segmenter_type(self) -> str:
        """The name of the segmenter's backend, which selects the calibration."""
        return self.networks.segmenter.backend

    def open_video(
        self,
        path: Path,
        fps: float | None = None,
        use_cache: bool = True,
        rotate: int = 0,
        on_demand: bool = False,
    ) -> VideoInput:
        """Hash the video or image directory at `path` and, if `use_cache` is set, look up its result.

        Raises:
            InputError: The input is unreadable.
        """
        inputs.check_fps(fps)
        keys = CacheKeys(hash_input(Path(path)), self.networks, fps and float(fps), rotate, on_demand)
        cache = self._cache if use_cache else None
        cached_result = _load_result(cache, keys.content_hash, keys.walks)
        return VideoInput(Path(path), fps, keys, cache, cached_result, rotate)

    def open_segments(
        self, paths: list[Path], content_hash: str, fps: float | None, rotate: int, on_demand: bool
    ) -> VideoInput:
        """Look up the result of the video files `paths`, joined into one input with `content_hash`."""
        keys = CacheKeys(content_hash, self.networks, fps and float(fps), rotate, on_demand)
        cached_result = _load_result(self._cache, content_hash, keys.walks)
        return VideoInput(paths[0], fps, keys, self._cache, cached_result, rotate, tuple(paths[1:]))

    def process_video(self, video: VideoInput, progress: ProgressCallback | None = None) -> PerceptionResult:
        """Return the cached result of `video`, or compute and cache it. With nobody in view it has no tracks.

        Raises:
            InputError: The input is unreadable, or has too many people in view.
        """
        result, keys = video.cached_result, video.keys
        if result is None:
            result = self._run_stages(video, progress).to_result(keys.content_hash, keys.walks)
            if video.cache:
                video.cache.store(keys.content_hash, keys.walks, pack_result(result))
        return replace(result, recorded=result.recorded or inputs.parse_filename_time(video.path))

    def extract_from_video(
        self, path: Path, fps: float | None = None, progress: ProgressCallback | None = None
    ) -> PerceptionResult:
        """Call `open_video` on `path`, and return the result of `process_video`."""
        return self.process_video(self.open_video(path, fps), progress)

    def extract_from_frames(
        self,
        images: Iterable[object],
        fps: float,
        progress: ProgressCallback | None = None,
        rotate: int = 0,
        on_demand: bool = False,
    ) -> PerceptionResult:
        """Return the tracks in `images`, RGB uint8 [height, width, 3]. They are read once and not cached.

        Raises:
            InputError: `images` is empty, or has too many people in view.
        """
        from gaitcli.perception.video_processor import process_recording
        from gaitcli.video.frame import rotate_recording
        from gaitcli.video.images import ArrayRecording

        inputs.check_fps(fps)
        recording = rotate_recording(ArrayRecording(images, fps), rotate)
        pipeline = self.stages.create_pipeline(on_demand=on_demand)
        video = process_recording(recording, pipeline, self.networks.profiler, progress)
        if not video.seconds:
            raise InputError("there are no frames")
        return video.to_result(os.urandom(32).hex(), None)

    def extract_from_masks(
        self, directory: Path, fps: float | None = None, *, use_cache: bool = True
    ) -> PerceptionResult:
        """Return the single track of the mask images in `directory`, through the cache if `use_cache` is set.

        Raises:
            InputError: The directory has no images, or they are unreadable or are not masks.
        """
        inputs.check_fps(fps)
        files, fps = inputs.list_images(Path(directory)), float(fps or FPS)
        if not files:
            raise inputs.SourceError(directory, "the directory contains no mask images")
        cache, content_hash = self._cache if use_cache else None, hash_images(files)
        key = compute_digest("masks", STAGE_VERSIONS["align"], fps, content_hash)
        if result := _load_result(cache, content_hash, key):
            return result
        from gaitcli.perception.silhouettes.mask_directory import read_mask_track

        with self.networks.profiler.measure_stage("align", len(files)):
            tracks = [read_mask_track(files, fps)]
        result = PerceptionResult(
            content_hash=content_hash, cache_key=key, seconds=len(files) / fps, tracks=tracks
        )
        if cache:
            cache.store(content_hash, key, pack_result(result))
        return result

    def iter_overlays(
        self, path: Path, fps: float | None = None, rotate: int = 0, on_demand: bool = False
    ) -> Iterator[tuple[np.ndarray, list[PersonOverlay]]]:
        """Yield each frame of the video at `path` with the people in it. See `overlay.iter_overlays`."""
        from gaitcli.perception.overlay import iter_overlays

        video = self.open_video(path, fps, rotate=rotate, on_demand=on_demand)
        processed = self._last_video.get(video.keys.walks) or self._run_stages(video, None)
        with closing(iter(video.open_recording())) as frames:
            yield from iter_overlays(frames, processed)

    def _run_stages(self, video: VideoInput, progress: ProgressCallback | None) -> ProcessedVideo:
        from gaitcli.perception.video_processor import process_recording, process_with_cache

        self._last_video.clear()  # release the previous video's detections first
        networks = self.networks
        if video.cache:
            processed = process_with_cache(video.open_recording, networks, video.cache, video.keys, progress)
        else:
            pipeline = self.stages.create_pipeline(on_demand=video.keys.on_demand)
            processed = process_recording(video.open_recording(), pipeline, networks.profiler, progress)
        self._last_video[video.keys.walks] = processed
        return processed


def _load_result(cache: Cache | None, content_hash: str, key: str) -> PerceptionResult | None:
    entry = cache.load(content_hash, key) if cache else None
    return unpack_result(entry, content_hash, key) if entry else None
