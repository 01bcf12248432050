import threading
import time
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.config.schema import Config
from gaitcli.video.clock import TimestampNormalizer
from gaitcli.video.images import ArrayFrame
from gaitcli.video.live import ReceivedFrame
from gaitcli.watch import frame_buffer
from gaitcli.watch.source_monitor import OVERLOAD_REASON, SourceMonitor
from tests.processes import wait_until


@given(st.lists(st.one_of(st.none(), st.floats(-1e6, 1e6), st.floats(0, 3)), max_size=30))
def test_normalized_timestamps_increase_for_any_input(timestamps):
    normalizer = TimestampNormalizer(5, 1)
    normalized = [normalizer.normalize_timestamp(timestamp, 0.04) for timestamp in timestamps]
    assert all(0 < step < 5.01 for step in np.diff([value for value in normalized if value is not None]))


class FakeCamera:
    """Sends 25 frames for each second by which the test advances `now`."""

    name = "camera"

    def __init__(self):
        self.now, self.frame_count = 0.0, 0

    def read_frames(self, stop):
        while not stop.is_set():
            if self.frame_count / 25 > self.now:
                time.sleep(0.0005)
                continue
            yield ReceivedFrame(ArrayFrame.from_array(np.zeros((2, 2, 3), np.uint8), self.frame_count / 25))
            self.frame_count += 1


class FakeStream:
    """Advances the camera's clock by `seconds_per_frame` for each frame, and records the frame's lag."""

    def __init__(self, camera, seconds_per_frame):
        self.camera, self.seconds_per_frame, self.lags = camera, seconds_per_frame, []
        self.visible_labels = []

    def process_frame(self, frame, epoch):
        self.lags.append(self.camera.now - frame.time)
        self.camera.now += self.seconds_per_frame
        return []


@pytest.mark.parametrize(("seconds_per_frame", "is_overloaded"), [(0.04, False), (0.06, True), (0.3, True)])
def test_slow_consumer_drops_frames_to_bound_the_lag(monkeypatch, seconds_per_frame, is_overloaded):
    camera = FakeCamera()
    monkeypatch.setattr(frame_buffer, "monotonic", lambda: camera.now)
    stream, buffer = (
        FakeStream(camera, seconds_per_frame),
        frame_buffer.FrameBuffer(camera, threading.Event()),
    )
    monitor, events = (
        SourceMonitor(mock.Mock(stream=lambda *_, **options: stream), buffer, mock.Mock(config=Config())),
        [],
    )
    while camera.now < 6:
        wait_until(lambda: camera.frame_count / 25 > camera.now, interval=0.0005)
        events += monitor.process_next_entry()
        camera.now += 0.001 * buffer.is_empty
    buffer.stop()
    assert max(stream.lags) < 2 and bool(buffer.dropped_count) == is_overloaded
    assert [event.reason for event in events] == [OVERLOAD_REASON] * is_overloaded
