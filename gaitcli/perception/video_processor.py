"""Runs a recording through the pipeline, skipping the stages whose results are cached."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from gaitcli.cache import Cache
from gaitcli.perception import detection_cache
from gaitcli.perception.detection import FrameDetections
from gaitcli.perception.network_selection import NetworkSelection
from gaitcli.perception.pipeline import FramePipeline
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.result_cache import CacheKeys
from gaitcli.perception.results import PerceptionResult, Track, number_tracks
from gaitcli.perception.stage_factory import StageFactory
from gaitcli.perception.tracking.track_builder import TrackBuilder
from gaitcli.video.frame import Frame, FrameRateMonitor, Recording
from gaitcli.video.inputs import MIN_FPS

logger = logging.getLogger(__name__)

UNTRACKED_PERSON_NOTE = (
    "a person was detected, but was never fully visible for long enough to track; "
    "check that nothing hides the legs"
)
LOW_FRAME_RATE_NOTE = f"steps cannot be resolved at fewer than {MIN_FPS} distinct frames per second"

ProgressCallback = Callable[[float, float | None], None]  # seconds processed; the header's duration, if any


@dataclass(frozen=True)
class ProcessedVideo:
    """The detections of every frame that has any (`records`), and the fields of a `PerceptionResult`."""

    records: list[FrameDetections]
    tracks: list[Track]
    seconds: float
    notes: list[str]
    recorded: str | None

    def to_result(self, content_hash: str, cache_key: str | None) -> PerceptionResult:
        """Return the result for the input with `content_hash`, to be cached under `cache_key`."""
        return PerceptionResult(
            content_hash=content_hash,
            cache_key=cache_key,
            seconds=self.seconds,
            tracks=self.tracks,
            notes=self.notes,
            recorded=self.recorded,
        )


def process_recording(
    recording: Recording, pipeline: FramePipeline, profiler: StageProfiler, progress: ProgressCallback | None
) -> ProcessedVideo:
    """Push every frame of `recording` through a new `pipeline`, reporting to `profiler` and `progress`.

    Raises:
        InputError: The recording is unreadable, or has too many people in view.
    """
    tracks, rate_monitor = [], FrameRateMonitor()
    for frame in _iter_frames(recording, profiler):
        if progress:
            progress(frame.time, recording.declared_seconds)
        rate_monitor.add_frame(frame)
        with profiler.measure_stage("track"):
            tracks += pipeline.push(frame)
    tracks += pipeline.finish()
    notes = recording.notes + pipeline.notes
    if pipeline.records and not tracks and not pipeline.notes:
        notes.append(UNTRACKED_PERSON_NOTE)
    if pipeline.records and rate_monitor.is_too_slow and not any(track.walks for track in tracks):
        notes.append(LOW_FRAME_RATE_NOTE)
    logger.info("processed %.1f s of video: %d tracks", recording.seconds, len(tracks))
    return ProcessedVideo(
        pipeline.records, number_tracks(tracks), recording.seconds, notes, recording.recorded
    )


def process_with_cache(
    open_recording: Callable[[], Recording],
    networks: NetworkSelection,
    cache: Cache,
    keys: CacheKeys,
    progress: ProgressCallback | None,
) -> ProcessedVideo:
    """Process a video, computing and storing only the entries of `keys` that `cache` lacks.

    If the boxes, masks and keypoints are all cached, `open_recording` is not called.

    Raises:
        InputError: As `process_recording`.
    """
    box_entry = cache.load(keys.content_hash, keys.detect)
    records = detection_cache.unpack_boxes(box_entry) if box_entry else []
    missing_stages = []
    for stage, key in keys.estimates.items():
        if box_entry and (entry := cache.load(keys.content_hash, key)):
            detection_cache.UNPACKERS[stage](entry, detection_cache.list_detections(records))
        else:
            missing_stages.append(stage)
    logger.debug("boxes cached: %s; stages not cached: %s", bool(box_entry), missing_stages)
    if box_entry and not missing_stages:
        with networks.profiler.measure_stage("align", len(records)):
            tracks = number_tracks(TrackBuilder().build_tracks(records))
        seconds, notes, recorded = (box_entry[name].tolist() for name in ("seconds", "notes", "recorded"))
        return ProcessedVideo(records, tracks, seconds, notes, recorded or None)

    recording, factory = open_recording(), StageFactory(networks)
    # `RoiTracker` produces masks and keypoints only together with boxes, so it cannot reuse cached boxes.
    if box_entry and set(missing_stages).isdisjoint(networks.roi_stages):
        localizer = detection_cache.ReplayLocalizer(records)
        stages = localizer, factory.create_mask_pose_stage(missing_stages), factory.create_scene_diagnosis()
        pipeline = FramePipeline(*stages, networks.profiler)
        video = process_recording(recording, pipeline, networks.profiler, progress)
    else:
        pipeline = factory.create_pipeline(on_demand=keys.on_demand)
        video = process_recording(recording, pipeline, networks.profiler, progress)
        metadata = {
            "seconds": np.array(video.seconds),
            "notes": np.array(video.notes, str),
            "recorded": np.array(video.recorded or ""),
        }
        cache.store(keys.content_hash, keys.detect, detection_cache.pack_boxes(video.records) | metadata)
        missing_stages = list(keys.estimates)
    detections = detection_cache.list_detections(video.records)
    for stage in missing_stages:
        cache.store(keys.content_hash, keys.estimates[stage], detection_cache.PACKERS[stage](detections))
    return video


def _iter_frames(recording: Recording, profiler: StageProfiler) -> Iterator[Frame]:
    with closing(iter(recording)) as frames:
        while True:
            # This measures only the wait, because decoding runs concurrently with the networks.
            with profiler.measure_stage("decode"):
                frame = next(frames, None)
            if frame is None:
                return
            profiler.frame_counts["decode"] += 1
            yield frame
