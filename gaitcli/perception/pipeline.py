"""The chain of perception stages that files, cameras and caller-provided frames all pass through."""

from collections.abc import Sequence

import numpy as np

from gaitcli.perception.detection import FrameDetections, LocalizedFrame
from gaitcli.perception.image_inspection import ImageInspector
from gaitcli.perception.localization.base import PersonLocalizer
from gaitcli.perception.localization.segmentation_scheduler import SegmentationScheduler
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.results import Track
from gaitcli.perception.scene_diagnosis import SceneDiagnosis
from gaitcli.perception.silhouettes.mask_pose_stage import MaskPoseStage
from gaitcli.perception.tracking.track_builder import TrackBuilder
from gaitcli.perception.zones import Zones
from gaitcli.video.frame import Frame, Size


class FramePipeline:
    """Converts one source's frames, in time order, to tracks.

    Args:
        localizer: Finds the people in each frame.
        mask_pose_stage: Adds the masks and keypoints that `localizer` does not.
        scene_diagnosis: Explains a scene in which nobody can be tracked.
        profiler: Receives the time spent in building tracks.
        history_seconds: How much of its walks and trajectory each track retains. See `TrackBuilder`.
        zones: Where people are tracked. Those outside are not segmented and get no track. None is everywhere.
        scheduler: Segments the detections that `localizer` skips, if it runs on demand.

    Attributes:
        records: The final detections of every frame that has any. They are collected only if
            `history_seconds` is infinite.
    """

    def __init__(
        self,
        localizer: PersonLocalizer,
        mask_pose_stage: MaskPoseStage,
        scene_diagnosis: SceneDiagnosis,
        profiler: StageProfiler,
        history_seconds: float = np.inf,
        zones: Zones | None = None,
        scheduler: SegmentationScheduler | None = None,
    ) -> None:
        self._scheduler = scheduler
        self._localizer, self._mask_pose_stage, self._profiler = localizer, mask_pose_stage, profiler
        self._inspector, self._scene_diagnosis = ImageInspector(), scene_diagnosis
        self._track_builder = TrackBuilder(history_seconds)
        self._frame_size: Size | None = None
        self._keeps_records = history_seconds == np.inf
        self._source_size: Size = (0, 0)
        self.records: list[FrameDetections] = []
        self.zones = zones or Zones()

    @property
    def zones(self) -> Zones:
        """Where people are tracked. A new value applies from the next frame."""
        return self._localizer.zones

    @zones.setter
    def zones(self, zones: Zones | None) -> None:
        self._localizer.zones = zones or Zones()

    @property
    def notes(self) -> list[str]:
        """The faults of the scene so far, as messages for the user. The list only grows."""
        return self._scene_diagnosis.notes

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[Track]:
        """Process `frame`, and return the tracks that have finished.

        Args:
            frame: The next frame. Its size may differ from that of the previous one.
            provided_boxes: Replaces the detector. See `PersonLocalizer.push`.

        Raises:
            InputError: More than `MAX_PEOPLE` people are in view.
        """
        finished = (
            self._process_finalized(self._localizer.finish())
            if self._frame_size not in (None, frame.size)
            else []
        )
        self._frame_size, self._source_size = frame.size, frame.source_size
        if sample := self._inspector.add_frame(frame):
            # Zones are drawn on an upright frame, and motion outside them must cost no inference.
            self._scene_diagnosis.add_sample(sample, frame, check_rotation=not self.zones)
        return finished + self._process_finalized(self._localizer.push(frame, provided_boxes))

    def set_demand(self, undecided_tracks: Sequence[Track], is_overloaded: bool) -> None:
        """See `SegmentationScheduler.set_demand`. It has no effect if every frame is segmented."""
        if self._scheduler:
            self._scheduler.set_demand(undecided_tracks, is_overloaded)

    def snapshot(self, seconds: float) -> list[Track]:
        """Return the last `seconds` of each unfinished track, including frames that are still buffered."""
        if self._scheduler:
            self._scheduler.collect_results()
        buffered = self._mask_pose_stage.peek_buffered_records(self._localizer.peek_buffered_frames())
        self._inspector.inspect_records(buffered)
        return self._select_in_zones(self._track_builder.snapshot(buffered, seconds))

    def finish(self) -> list[Track]:
        """Finish and return all remaining tracks. More frames may be pushed afterwards."""
        tracks = self._process_finalized(self._localizer.finish()) + self._extend_tracks(
            self._mask_pose_stage.finish()
        )
        self._scene_diagnosis.finish_window()
        with self._profiler.measure_stage("align"):
            return tracks + self._select_in_zones(self._track_builder.finish())

    def _process_finalized(self, finalized: list[LocalizedFrame]) -> list[Track]:
        if self._scheduler:
            frames = finalized + self._localizer.peek_buffered_frames()
            self._scheduler.update(frames, len(finalized), self._inspector.inspect_records)
        return self._extend_tracks(self._mask_pose_stage.push(finalized))

    def _extend_tracks(self, records: list[FrameDetections]) -> list[Track]:
        self._inspector.inspect_records(records)
        self._inspector.release_frames(len(records))
        finished = []
        for record in records:
            if self._keeps_records and record.detections:
                self.records.append(record)
            with self._profiler.measure_stage("align", len(record.detections)):
                finished += self._track_builder.push(record)
        return self._select_in_zones(finished)

    def _select_in_zones(self, tracks: list[Track]) -> list[Track]:
        zones = self.zones
        return [track for track in tracks if not zones or zones.list_entered(track.path, self._source_size)]
