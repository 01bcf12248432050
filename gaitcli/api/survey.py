"""Measures a camera from its recordings."""

from collections.abc import Iterable
from dataclasses import dataclass

from gaitcli.api.camera_reference import CameraReference
from gaitcli.api.recognizer import Identification


@dataclass(frozen=True, kw_only=True)
class Survey:
    """The result of `Gait.survey`.

    Attributes:
        passes: The number of usable tracks that were not identified.
        people: For "frontal" and "other" views, the effective number of different people in the stored
            aggregate, or 0 if there is none.
        failed: The error of each unreadable input.
    """

    passes: int
    people: dict[str, float]
    failed: dict[str, str]


def survey_camera(
    camera: CameraReference, results: Iterable[Identification], segmenter_type: str, erasure_count: int
) -> Survey:
    """Add the unidentified tracks of `results` to `camera`, as `CameraReference.add_pass` does."""
    pass_count, failed = 0, {}
    for result in results:
        if result.error and not result.embedded_input:
            failed[result.video] = result.error
        for answer in (answer for answer in result.tracks if answer.outcome == "unknown"):
            camera.add_pass(result.rankings[answer.track].probe, erasure_count)
            pass_count += 1
    aggregates = {
        view: camera.load_aggregate(segmenter_type, view == "frontal") for view in ("frontal", "other")
    }
    people = {view: round(item.person_count, 1) if item else 0 for view, item in aggregates.items()}
    return Survey(passes=pass_count, people=people, failed=failed)
