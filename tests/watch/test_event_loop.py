"""`gait watch` in a thread of the test process, with a stub in place of the networks."""

import io
import json
import os
import queue
import subprocess
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from unittest import mock
from urllib.parse import urlsplit
from urllib.request import urlopen

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from gaitcli import Gait
from gaitcli.api.status import read_status
from gaitcli.events.database import EventStoreError
from gaitcli.events.records import Event, format_timestamp, generate_ref
from gaitcli.video.images import ArrayFrame
from gaitcli.video.live import ReceivedFrame, StreamDiscontinuity
from gaitcli.video.streams import StreamSource
from gaitcli.watch import event_loop, source_monitor
from tests.command import run_command
from tests.footage import write_video
from tests.processes import TIMEOUT_SECONDS, wait_until
from tests.video.test_urls import MARKERS, passwords, templates

ZONE = [(0.0, 0.0), (1.0, 0.0), (0.5, 1.0)]
CONFIG = """
false_name_rate = 0.05
thumbnails = false
[sources.door]
url = "rtsp://127.0.0.1/door"
rotate = 90
false_name_rate = 0.001
zones.path = [[0, 0], [1, 0], [1, 1]]  # drawn in May
[sources.yard]
url = "rtsp://127.0.0.1/yard"
"""


class StubStream:
    """Treats all frames until `close` as one track. `options` are the arguments of `Gait.stream`."""

    visible_labels, pending_since, error = (), 0.0, None

    def __init__(self, gait, source, zones, **options):
        self.gait, self.source, self.zones, self.options, self.frames = gait, source, zones, options, []

    def process_frame(self, frame, epoch):
        if self.error:
            raise self.error
        self.frames.append(frame)
        return []

    def reset(self):
        self.frames = []

    def close(self):
        event = Event(
            event="unusable", source=self.source, time=format_timestamp(time.time()), ref=generate_ref()
        )
        frames, self.frames = self.frames, []
        return [self.gait.events.add_event(event)] if frames else []


@pytest.fixture(autouse=True)
def stub_networks(monkeypatch):
    monkeypatch.setattr(Gait, "warm_up", lambda gait: None)
    monkeypatch.setattr(Gait, "stream", lambda *arguments, **options: StubStream(*arguments, **options))
    monkeypatch.setattr(event_loop, "MAINTENANCE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(source_monitor, "STALL_TIMEOUT", TIMEOUT_SECONDS)
    monkeypatch.setattr("gaitcli.watch.frame_buffer.SKIP_LAG", TIMEOUT_SECONDS)


@pytest.fixture
def cameras(monkeypatch, gait_home):
    """Queues of the items that the configured sources yield, by name."""
    queues = {"door": queue.Queue(), "yard": queue.Queue()}

    def read_frames(source, stop):
        while not stop.is_set():
            try:
                yield queues[source.name].get(timeout=0.05)
            except queue.Empty:
                continue

    monkeypatch.setattr(StreamSource, "read_frames", read_frames)
    (gait_home / "gait.toml").write_text(CONFIG)
    return queues


def send_frame(context, cameras, name):
    """Pass one frame to the camera `name`, and return its stream."""
    camera = context.cameras[name]
    frame_count = camera.frame_count
    cameras[name].put(ReceivedFrame(ArrayFrame.from_array(np.zeros((20, 40, 3), np.uint8), frame_count / 25)))
    wait_until(lambda: len(camera.streams[0].frames) and camera.frame_count > frame_count)
    context.submit(lambda gait: None).result(TIMEOUT_SECONDS)  # the loop has finished with the frame
    return camera.streams[0]


@contextmanager
def start_watch(*arguments):
    """Yield the running command's `WatchContext`, with its exit status as the future `exit_status`."""
    contexts = queue.Queue()
    with (
        mock.patch("gaitcli.cli.watch._stop_on_signal", lambda context: nullcontext([contexts.put(context)])),
        ThreadPoolExecutor(1) as executor,
    ):
        exit_status = executor.submit(run_command, "watch", "--json", *arguments)
        wait_until(lambda: contexts.qsize() or exit_status.done(), 0.005)
        context = contexts.get_nowait() if contexts.qsize() else mock.Mock()
        context.exit_status = exit_status
        try:
            wait_until(lambda: context.cameras or exit_status.done(), 0.005)
            yield context
        finally:
            context.stop_requested.set()
            context.ready.set()
    exit_status.result()


@pytest.mark.parametrize(
    ("arguments", "names", "rate", "size"),
    [
        ([], ["door", "yard"], 0.001, (20, 40)),
        (["door", "--false-name-rate", 0.01, "--rotate", 0], ["door"], 0.01, (40, 20)),
        (["door=udp://127.0.0.1:1"], ["door"], 0.001, (20, 40)),
    ],
)
def test_configuration_reaches_the_stream_unless_an_option_overrides_it(
    cameras, arguments, names, rate, size
):
    with start_watch(*arguments) as context:
        stream = send_frame(context, cameras, "door")
        assert list(context.cameras) == names and stream.frames[0].size == size
        assert context.get_current_frame("door").shape[1::-1] == size
        assert (stream.options["false_name_rate"], stream.options["thumbnails"]) == (rate, False)
        assert list(stream.zones) == ["path"]
        assert stream.gait.false_name_rate == (0.01 if "--false-name-rate" in arguments else 0.05)


def test_saved_and_edited_zones_take_effect_without_a_restart(cameras, gait_home, tmp_path, caplog):
    config_path = (gait_home / "gait.toml").rename(tmp_path / "other.toml")
    with start_watch("--config", config_path) as context:
        context.save_zones("yard", {"lawn": ZONE})
        assert send_frame(context, cameras, "yard").zones == {"lawn": ZONE}
        text = config_path.read_text()
        assert "# drawn in May" in text
        config_path.write_text(text + "[")
        wait_until(lambda: "zones were not reloaded" in caplog.text)
        config_path.write_text(text.replace("zones.path", "zones.steps"))
        wait_until(lambda: list(send_frame(context, cameras, "door").zones) == ["steps"])
        assert list(context.config.resolve_source("door").zones) == ["steps"]
    assert not (gait_home / "gait.toml").exists()


def test_status_follows_the_sources_and_a_stop_finishes_open_tracks(cameras, run_gait, monkeypatch):
    assert run_gait("status").status == 1
    with start_watch() as context:
        send_frame(context, cameras, "door")
        assert not read_status().healthy  # the yard has not connected
        send_frame(context, cameras, "yard")
        wait_until(lambda: run_gait("status").status == 0)
        cameras["door"].put(StreamDiscontinuity("lost: Connection refused", is_lost=True))
        cameras["door"].put(StreamDiscontinuity())
        wait_until(lambda: not (status := read_status()).healthy and not status.undelivered["stdout"])
        result = run_gait("status", "--json")
        door, yard = result.records[-1]["sources"]
        assert (result.status, door["state"], yard["state"]) == (1, "lost", "watching")
        assert door["last_event"] and not yard["last_event"]
        assert "door: lost: Connection refused" in run_gait("status").stderr
        monkeypatch.setattr("gaitcli.api.status.HEARTBEAT_TIMEOUT_SECONDS", 0)
        assert "not responding" in run_gait("status").stderr
    assert [event.source for event in Gait().list_events()] == ["door", "yard"]
    assert not read_status().running


def test_killed_process_is_not_running(gait_home):
    code = "import os; from gaitcli.api.status import *; (file := StatusFile()).write([], {}); os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(gait_home.glob("status/*.json"))
    assert not read_status().running and not list(gait_home.glob("status/*"))


def test_idle_watch_enforces_the_retention_period(cameras, gait_home, monkeypatch):
    monkeypatch.setattr("gaitcli.events.store.RETENTION_INTERVAL_SECONDS", 0.05)
    (gait_home / "gait.toml").write_text("retention_days = 1e-5\n" + CONFIG)
    with start_watch() as context:
        store = send_frame(context, cameras, "door").gait.events
        store.add_event(Event(event="unusable", source="door", time=format_timestamp(0), ref="a"), sinks=())

        def count_rows():
            with store.database.read_transaction() as db:  # unlike the store's methods, this deletes nothing
                return db.execute("SELECT count(*) FROM events").fetchone()[0]

        wait_until(lambda: count_rows() == 0)


def test_review_page_is_served_when_configured(cameras, gait_home):
    (gait_home / "gait.toml").write_text(CONFIG + "[review]\nport = 0")
    with start_watch(), urlopen(read_status().review_url.rstrip("/") + "/cameras") as response:
        assert b"yard" in response.read()


def test_long_task_does_not_block_the_cameras_and_is_cancelled_at_exit(cameras):
    def run_forever(gait):
        while True:
            yield time.sleep(0.001)

    with start_watch() as context:
        endless, failing = context.submit_steps(run_forever), context.submit(lambda gait: 1 / 0)
        send_frame(context, cameras, "door")
        assert isinstance(failing.exception(TIMEOUT_SECONDS), ZeroDivisionError)
    for future in endless, context.submit(print):
        with pytest.raises(CancelledError):
            future.result(0)


def test_camera_frames_precede_a_backlog_of_recordings(cameras, monkeypatch):
    sources = []
    monkeypatch.setattr(event_loop, "MAX_BACKLOG_DELAY_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr("gaitcli.watch.frame_buffer.monotonic", lambda: 0.0)
    monkeypatch.setattr(StubStream, "process_frame", lambda stream, *_: sources.append(stream.source) or [])
    frame = ArrayFrame.from_array(np.zeros((2, 2, 3), np.uint8), 0)

    def fill_buffers(gait):
        for name, epoch in [("door", 1e9), ("yard", None)] * 5:
            cameras[name].put(ReceivedFrame(frame, epoch))
        wait_until(lambda: all(items.empty() for items in cameras.values()))

    with start_watch() as context:
        context.submit(fill_buffers)
        wait_until(lambda: len(sources) == 10)
    assert sources[:4] == ["yard"] * 4


def test_file_name_that_is_not_utf_8_is_printed_as_text(run_gait, tmp_path):
    video = write_video(tmp_path / "clip.mp4", [np.zeros((16, 16, 3), np.uint8)] * 5)
    result = run_gait("watch", video.rename(tmp_path / os.fsdecode(b"\xff\n.mp4")))
    assert result.status == 0 and len(result.stdout.splitlines()) == 1


def test_frames_are_reported_as_dropped_even_if_none_follows(cameras, monkeypatch, capsys):
    monkeypatch.setattr("gaitcli.watch.frame_buffer.SKIP_LAG", -1)
    with start_watch("door") as context:
        cameras["door"].put(ReceivedFrame(ArrayFrame.from_array(np.zeros((2, 2, 3), np.uint8), 0)))
        wait_until(lambda: context.list_sources()[0].dropped_count == 1)
    assert source_monitor.OVERLOAD_REASON in capsys.readouterr().out


def test_stalled_camera_finishes_its_tracks(cameras, monkeypatch, capsys):
    with start_watch("door") as context:
        send_frame(context, cameras, "door")
        monkeypatch.setattr(source_monitor, "STALL_TIMEOUT", 0)
        wait_until(lambda: context.cameras["door"].state == "lost")
    track_event, source_event = map(json.loads, capsys.readouterr().out.splitlines())
    assert track_event["event"] == "unusable" and source_event["reason"].startswith("stalled")


def test_store_failure_skips_live_frames_but_no_recording(cameras, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(StubStream, "error", EventStoreError("the disk is full"))
    with start_watch("door", tmp_path) as context:
        cameras["door"].put(ReceivedFrame(ArrayFrame.from_array(np.zeros((2, 2, 3), np.uint8), 0)))
        wait_until(lambda: context.cameras["door"].frame_count)
        write_video(tmp_path / "clip.mp4", [np.zeros((16, 16, 3), np.uint8)] * 30)
        assert context.exit_status.result(TIMEOUT_SECONDS) == 1
    assert "skipped frames: the disk is full" in capsys.readouterr().out
    monkeypatch.setattr(StubStream, "error", None)
    with start_watch(tmp_path) as context:
        wait_until(lambda: context.cameras[str(tmp_path)].frame_count == 30)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(templates, passwords)
def test_no_output_or_stored_file_contains_a_secret(gait_home, template, password):
    address = "127.0.0.1:1"

    def refuse_connection(url, **options):
        opened_addresses.append(urlsplit(url).netloc.rpartition("@")[2])
        raise av.error.ConnectionRefusedError(111, "Connection refused", url)

    for text in password, "${PASSWORD}":
        url, output, opened_addresses = template.format(address=address, password=text), io.StringIO(), []
        with (
            mock.patch.dict(os.environ, PASSWORD=password),
            mock.patch("av.open", refuse_connection),
            mock.patch("gaitcli.video.streams.resolve_ffmpeg_tls_options", return_value={}),
            redirect_stdout(output),
            redirect_stderr(output),
            start_watch(url, "--verbose") as context,
        ):
            wait_until(lambda: context.exit_status.done() or "refused" in output.getvalue(), 0.005)  # noqa: B023
            output.write(repr(read_status()))
        is_refused = context.exit_status.result() == 2 and text == password
        assert set(opened_addresses) == (set() if is_refused else {address})
        stored = b"".join(path.read_bytes() for path in gait_home.glob("*.sqlite*")).decode("latin-1")
        assert MARKERS[0] not in output.getvalue() + stored
