import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.backends.base import DETECTOR_BATCH_SIZE
from gaitcli.perception.localization.per_frame import PerFrameLocalizer
from gaitcli.video.images import ArrayFrame
from gaitcli.walk import FPS

# Runs of frames: their count, whether they have motion, and whether a snapshot follows them.
RUNS = st.lists(st.tuples(st.integers(1, 50), st.booleans(), st.booleans()), max_size=6)


@given(RUNS)
def test_each_frame_is_returned_once_in_order_with_its_own_detections(runs):
    detected_times, moving_times, returned, frame_count, level = [], [], [], 0, 0

    def detect_people(frames):
        detected_times.extend(frame.time for frame in frames)
        return [np.array([[0, 0, 4, 8, frame.time]]) for frame in frames]

    localizer = PerFrameLocalizer(detect_people)
    for run_length, is_moving, has_snapshot in runs:
        for _ in range(run_length):
            time = frame_count / FPS
            if is_moving and frame_count:
                level = 255 - level
                moving_times.append(time)
            finalized = localizer.push(ArrayFrame.from_array(np.full((8, 8, 3), level, np.uint8), time))
            returned += [(frame.time, [d.score for d in record.detections]) for frame, record in finalized]
            frame_count += 1
            assert frame_count - len(returned) < 2 * DETECTOR_BATCH_SIZE
        if has_snapshot:
            buffered = localizer.peek_buffered_frames()
            assert all(record.detections for frame, record in buffered if frame.time in moving_times)
    returned += [(frame.time, [d.score for d in record.detections]) for frame, record in localizer.finish()]
    times = [index / FPS for index in range(frame_count)]
    assert returned == [(time, [time] * detected_times.count(time)) for time in times]
    assert set(moving_times) <= set(detected_times) and len(set(detected_times)) == len(detected_times)
