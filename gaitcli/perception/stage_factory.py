"""Construction of pipeline stages from the selected networks. Importing this module loads no OpenCV."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gaitcli.perception.network_selection import STAGE_FIELDS, NetworkSelection

if TYPE_CHECKING:
    from gaitcli.perception.localization.base import PersonLocalizer
    from gaitcli.perception.pipeline import FramePipeline
    from gaitcli.perception.scene_diagnosis import SceneDiagnosis
    from gaitcli.perception.silhouettes.mask_pose_stage import MaskPoseStage, NetworkPass
    from gaitcli.perception.zones import Zones
    from gaitcli.video.frame import Image


class StageFactory:
    """Creates stages that share `networks`.

    A stage loads its network at the first inference, so a video without motion loads none.
    """

    def __init__(self, networks: NetworkSelection) -> None:
        self._networks = networks

    def create_pipeline(
        self, history_seconds: float = math.inf, zones: Zones | None = None, on_demand: bool = False
    ) -> FramePipeline:
        """Return a pipeline for one source. See `FramePipeline` for `history_seconds` and `zones`.

        With `on_demand`, and networks that support it, only the cycles that a search needs are segmented.
        """
        from gaitcli.perception.localization.segmentation_scheduler import SegmentationScheduler
        from gaitcli.perception.pipeline import FramePipeline

        on_demand = on_demand and self._networks.supports_on_demand
        stages = (
            self.create_localizer(on_demand),
            self.create_mask_pose_stage(),
            self.create_scene_diagnosis(),
        )
        scheduler = SegmentationScheduler(self._submit_window) if on_demand else None
        return FramePipeline(*stages, self._networks.profiler, history_seconds, zones, scheduler)

    def create_scene_diagnosis(self) -> SceneDiagnosis:
        """Return a diagnosis for one source."""
        from gaitcli.perception.scene_diagnosis import SceneDiagnosis

        return SceneDiagnosis(self._detect_people, partial(self._run_network, "pose", "estimate_bodies"))

    def create_localizer(self, on_demand: bool = False) -> PersonLocalizer:
        """Return the profile's localizer. Raises GaitError if a network fails validation."""
        from gaitcli.perception.localization.per_frame import PerFrameLocalizer
        from gaitcli.perception.localization.roi_tracker import RoiTracker

        self._networks.validate_networks()
        if not self._networks.roi_network:
            return PerFrameLocalizer(self._detect_people)
        estimate_in_boxes = partial(self._run_network, "follow", "estimate_in_boxes")
        return RoiTracker(self._detect_people, estimate_in_boxes, self._submit_window, on_demand)

    def create_mask_pose_stage(self, stages: Sequence[str] | None = None) -> MaskPoseStage:
        """Return a stage that runs `stages`: by default, those of `STAGE_FIELDS` that the localizer omits."""
        from gaitcli.perception.silhouettes.mask_pose_stage import MaskPoseStage

        if stages is None:
            stages = [stage for stage in STAGE_FIELDS if stage not in self._networks.roi_stages]
        passes: list[NetworkPass] = [
            (partial(self._run_network, stage, "estimate_bodies"), [STAGE_FIELDS[stage]]) for stage in stages
        ]
        if len(passes) == 2 and self._networks.segmenter.identity == self._networks.pose.identity:
            passes = [(passes[0][0], list(STAGE_FIELDS.values()))]  # one inference sets both fields
        return MaskPoseStage(passes)

    def _detect_people(self, images: Sequence[Image]) -> Sequence[np.ndarray]:
        if self._networks.roi_network:
            self._networks.preload_network(self._networks.roi_network)
        return self._run_network("detect", "detect_people", images)

    def _submit_window(self, image: Image, window: np.ndarray) -> Callable[[], Any]:
        future = self._networks.load_network(self._networks.by_stage["follow"]).submit_window(image, window)

        def wait_for_result() -> Any:
            with self._networks.profiler.measure_stage("segment", 1):
                return future.result()

        return wait_for_result

    def _run_network(self, stage: str, method_name: str, batch: Sequence) -> Any:
        network = self._networks.load_network(self._networks.by_stage[stage])
        with self._networks.profiler.measure_stage("segment" if stage == "follow" else stage, len(batch)):
            return getattr(network, method_name)(batch)
