"""The time and memory of each stage from video to embedding, without the cache."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gaitcli.bench.commands import enrol_example
from gaitcli.bench.measurement import BenchmarkConfig, Measurement, get_peak_megabytes, run_in_subprocess
from gaitcli.perception.profiler import STAGES, StageProfiler

OVERHEAD_LABELS = {  # Stages that are reported without a frame count.
    "load": "loading the networks",
    "decode": "waiting for the decoder",
    "track": "following, besides its networks",
}


class MemoryProfiler(StageProfiler):
    """Also attributes each increase in the process's peak memory to the innermost running stage."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds["embed"], self.frame_counts["embed"] = 0.0, 0
        self.added_mb = dict.fromkeys(self.seconds, 0.0)
        self.peak_mb: dict[str, float | None] = {}

    @contextmanager
    def measure_stage(self, stage: str, frame_count: int = 0) -> Iterator[None]:
        unattributed_mb = (get_peak_megabytes() or 0) - sum(self.added_mb.values())
        with super().measure_stage(stage, frame_count):
            yield
        self.peak_mb[stage] = get_peak_megabytes()
        self.added_mb[stage] += (self.peak_mb[stage] or 0) - sum(self.added_mb.values()) - unattributed_mb


def _time_decoding(config: BenchmarkConfig) -> Measurement:
    from gaitcli.video.files import VideoFile

    start_time = time.perf_counter()
    frame_count = sum(1 for video in config.videos for _ in VideoFile(video))
    seconds = time.perf_counter() - start_time
    return Measurement(
        name="decoding alone", seconds=seconds, frames=frame_count, peak_mb=get_peak_megabytes()
    )


def _time_stages(config: BenchmarkConfig) -> list[Measurement]:
    from gaitcli.bench.networks import create_random_walk
    from gaitcli.perception.network_selection import PerceptionSettings
    from gaitcli.perception.walk_extractor import WalkExtractor
    from gaitcli.recognition.embed import GaitModel
    from gaitcli.recognition.shape_perturbation import create_perturbed_walks

    profiler, settings = MemoryProfiler(), PerceptionSettings(profile=config.profile, device=config.device)
    extractor = WalkExtractor(settings, cache=None, profiler=profiler)
    model = GaitModel(config.model, config.device)
    with profiler.measure_stage("load"):
        model.embed_perturbed_walks([create_random_walk()])
        extractor.networks.load_networks()
    for video in config.videos:
        for track in extractor.extract_from_video(video).tracks:
            if track.walks:
                with profiler.measure_stage("embed", sum(map(len, track.walks))):
                    model.embed_groups([track.walks, create_perturbed_walks(track.walks)])

    labels = OVERHEAD_LABELS | {"embed": f"embed ({model.name}, with mirror images and copies)"}
    for stage in ("detect", "segment", "pose"):
        labels[stage] = f"{stage} ({extractor.networks.by_stage[stage].backend})"
    if not profiler.frame_counts["pose"]:
        labels["segment"] = f"segment and pose ({extractor.segmenter_type})"
    return [
        Measurement(
            name=labels.get(stage, stage),
            seconds=profiler.seconds[stage],
            frames=None if stage in OVERHEAD_LABELS else profiler.frame_counts[stage],
            peak_mb=peak_mb,
            details={"added_mb": profiler.added_mb[stage] if peak_mb else None},
        )
        for stage in (*STAGES, "embed")
        if (peak_mb := profiler.peak_mb.get(stage)) or profiler.seconds[stage]
    ]


def measure_section(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time decoding alone, and then every stage, on `config.videos`."""
    yield run_in_subprocess(_time_decoding, config)
    enrol_example(config)  # Keeps the first run's downloads and compilation out of the measurements.
    yield from run_in_subprocess(_time_stages, config)
