import numpy as np
import pytest

from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.stage_factory import StageFactory
from gaitcli.perception.walk_extractor import WalkExtractor
from tests.clips import get_clip_path, read_middle_frames


@pytest.mark.parametrize("has_second_walker", [True, False])
def test_walker_whom_a_key_frame_missed_is_tracked_although_gone_by_the_next(monkeypatch, has_second_walker):
    detect_people, calls = StageFactory._detect_people, []

    def miss_once(self, images):
        calls.append(images)
        is_miss = len(calls) == 1 or (len(calls) == 2 and not has_second_walker)
        return [np.empty((0, 5), np.float32)] if is_miss else detect_people(self, images)

    monkeypatch.setattr(StageFactory, "_detect_people", miss_once)
    first, second = (read_middle_frames(get_clip_path(name, 2)) for name in ("ada", "ben"))
    blank = np.full_like(first[0], 90)
    frames = [np.hstack([frame, blank]) for frame in first] + [
        np.hstack([blank, frame]) for frame in second[:15]
    ]
    tracks = WalkExtractor(PerceptionSettings(device="cpu"), None).extract_from_frames(frames, 25).tracks
    assert tracks[0].start < 0.5 and tracks[0].walking_seconds > 1.4
