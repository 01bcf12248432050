import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.errors import UsageError
from gaitcli.perception.localization.per_frame import PerFrameLocalizer
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.perception.zones import Zones
from gaitcli.video.images import ArrayFrame, ArrayRecording
from tests.footage import CLIP_DIRECTORY, read_frames


def create_rectangle(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


@pytest.fixture(scope="module")
def extractor():
    return WalkExtractor(PerceptionSettings(device="cpu"), None)


def run_pipeline(extractor, polygons):
    """Return the tracks of a clip that starts at the left edge, and the inference counts by stage."""
    extractor.networks.validate_networks()
    extractor.networks.profiler = profiler = StageProfiler()
    pipeline = extractor.stages.create_pipeline(zones=Zones(polygons))
    frames = ArrayRecording(read_frames(CLIP_DIRECTORY / "ada-1.mp4")[:45], 25)
    return [
        track for frame in frames for track in pipeline.push(frame)
    ] + pipeline.finish(), profiler.frame_counts


def test_track_and_segmentation_end_where_the_feet_leave_the_zone(extractor):
    (track,), counts = run_pipeline(extractor, {"left": create_rectangle(0, 0.7, 0.33, 1)})
    _, left, _, right, _ = track.path[-1]
    assert 0.3 < (left + right) / 2 / 640 < 0.38 and counts["segment"] < 40


def test_person_whose_feet_are_outside_every_zone_costs_no_segmentation(extractor):
    tracks, counts = run_pipeline(extractor, {"head": create_rectangle(0, 0, 1, 0.5)})
    assert not tracks and counts["detect"] and not counts["segment"] and not counts["pose"]


def test_motion_away_from_the_zones_starts_no_network(extractor):
    tracks, counts = run_pipeline(extractor, {"right": create_rectangle(0.8, 0, 1, 1)})
    assert not tracks and not counts["detect"] and not counts["segment"] and not counts["pose"]


def test_per_frame_localizer_omits_boxes_outside_the_zones():
    localizer = PerFrameLocalizer(detect_people=None)
    localizer.zones = Zones({"left": create_rectangle(0, 0, 0.5, 1)})
    rows = np.float32([[10, 10, 30, 90, 1], [60, 10, 80, 90, 1]])
    ((_, record),) = localizer.push(ArrayFrame.from_array(np.zeros((100, 100, 3), np.uint8), 0), rows)
    assert [detection.box[0] for detection in record.detections] == [10]


@given(st.integers(0, 200), st.integers(50, 120))
def test_zone_is_entered_only_by_the_bottom_centre_of_a_box(x, bottom):
    zones = Zones({"door": create_rectangle(0.25, 0.75, 0.5, 1), "all": create_rectangle(0, 0, 1, 1)})
    expected = ["door", "all"] if 50 <= x <= 100 and bottom >= 75 else ["all"]
    assert zones.list_entered([[0, x - 30, 0, x + 30, bottom]], (200, 100)) == expected


@pytest.mark.parametrize(
    "points",
    [[[0, 0], [1, 1]], [[0, 0], [2, 0], [1, 1]], [[0, 0], [0.5, 0.5], [1, 1]], "door", [[0], [1, 1]]],
)
def test_invalid_polygon_is_rejected_by_name(points):
    with pytest.raises(UsageError, match="zone 'door'"):
        Zones({"door": points})
