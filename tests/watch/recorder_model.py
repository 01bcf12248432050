"""A seeded random walk over a recorder, `gait watch` and Mosquitto, checked against a list of passes.

Each pass has its own minute on the clock, so an event's time says which pass it belongs to.
"""

import getpass
import json
import logging
import os
import random
import shlex
import shutil
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime

import paho.mqtt.client as mqtt
import psutil

from gaitcli import Gait
from gaitcli.events.recordings import DirectoryProgress
from gaitcli.video.directory_scanner import DirectoryScanner
from tests import recorder
from tests.clips import PEOPLE
from tests.processes import find_free_port, find_program, is_listening, wait_until
from tests.watch.killable_watch import start_watch

logger = logging.getLogger(__name__)

SOURCE = "nvr"
PASS_INTERVAL_SECONDS = 60
# About the CPU time from a pass's first frame to its match, and from there to its end.
MAX_KILL_DELAY_SECONDS, MAX_MEMOIZED_KILL_DELAY_SECONDS = 2.0, 0.4


@dataclass
class ExpectedPass:
    """One walk that the recorder has started to write. `method` names the way in which it is written."""

    serial_number: int
    name: str
    start_time: int
    method: str
    source: str = SOURCE
    is_written: bool = False


class Recorder:
    """Writes passes to `directory` in several steps each, and changes the files that it has finished."""

    METHODS = "write_segments", "pause_stream", "preallocate_clip", "write_frigate_segments", "overwrite_clip"

    def __init__(self, directory, scratch_directory, rng):
        self.passes, self.counts = [], Counter()
        self._directory, self._scratch, self._rng = directory, scratch_directory, rng
        self._first_time = int(time.time()) // 3600 * 3600 - 86_400 - 2  # the first pass crosses an hour
        self._writers, self._finished_paths, self._latest_pass = [], [], None
        self._videos = {
            name: recorder.encode_walk(scratch_directory / f"{name}.mp4", name) for name in PEOPLE
        }
        self._methods = ["write_frigate_segments"]  # the first, so that even the shortest run has it
        old_clip = self._remux_pass(ExpectedPass(-1, PEOPLE[0], 0, "archive"), ".mp4")
        self._finished_paths.append(recorder.write_file(directory / "archive" / "old.mp4", old_clip))

    def find_pass_index(self, iso_time):
        """Return the index in `passes` that the event time `iso_time` belongs to. It may be out of range."""
        return round(
            (datetime.fromisoformat(iso_time).timestamp() - self._first_time) / PASS_INTERVAL_SECONDS
        )

    def start_pass(self, stored_indices):
        """Write the first step of a new pass. `latest.mp4` is overwritten only once its pass is stored."""
        self._methods = self._methods or self._rng.sample(self.METHODS, len(self.METHODS))
        method, index = self._methods.pop(), len(self.passes)
        if method == "overwrite_clip" and self._latest_pass not in (None, *stored_indices):
            method = "write_segments"
        start_time = self._first_time + index * PASS_INTERVAL_SECONDS
        self.passes.append(expected := ExpectedPass(index, self._rng.choice(PEOPLE), start_time, method))
        self._writers.append((expected, getattr(self, method)(expected)))
        self.counts[method] += 1

    def advance_writers(self):
        """Perform one step of each unfinished pass."""
        for expected, writer in self._writers:
            expected.is_written = next(writer, "done") == "done"
        self._writers = [(expected, writer) for expected, writer in self._writers if not expected.is_written]

    def change_finished_file(self):
        """Rename, copy or touch a finished clip, or rename its directory. None of these is a new pass."""
        index = self._rng.randrange(len(self._finished_paths))
        path, new_name = self._finished_paths[index], f"{self._rng.getrandbits(32):x}x"
        change = self._rng.choice(["rename_file", "rename_directory", "copy_file", "touch_file"])
        self.counts[change] += 1
        if change == "rename_file":
            self._finished_paths[index] = path.rename(path.with_stem(new_name))
        elif change == "rename_directory":
            self._finished_paths[index] = path.parent.rename(path.parent.with_name(new_name)) / path.name
        elif change == "copy_file":
            shutil.copy2(path, self._scratch / "copy").rename(path.with_stem(new_name))
        else:
            os.utime(path, (path.stat().st_mtime + 0.001,) * 2)

    def write_segments(self, expected):
        suffix, camera = self._rng.choice([".mp4", ".ts"]), f"camera{expected.serial_number}"
        for start_time, content in self._split_pass(expected, suffix):
            yield recorder.write_file(
                self._directory / recorder.format_timed_name(camera, start_time, suffix), content
            )

    def write_frigate_segments(self, expected):
        camera = f"camera{expected.serial_number % 4}"
        expected.source = f"{SOURCE}/{camera}"
        for start_time, content in self._split_pass(expected, ".mp4"):
            for directory_name in camera, f"{camera}@sub":
                path = self._directory / recorder.format_frigate_path(directory_name, start_time)
                recorder.write_file(path, content if directory_name == camera else content + b"\0" * 8)
            yield

    def pause_stream(self, expected):
        content, path = self._remux_pass(expected, ".ts"), self._get_clip_path(expected, ".ts")
        size = int(len(content) * self._rng.uniform(0.3, 0.8))
        yield self._write_range(expected, path, content[:size])
        self._write_range(expected, path, content[size:], offset=size)
        self._finished_paths.append(path)

    def preallocate_clip(self, expected):
        options = self._rng.choice([(), ("-movflags", "faststart")])
        content, path = self._remux_pass(expected, ".mp4", *options), self._get_clip_path(expected, ".mp4")
        size = int(len(content) * self._rng.uniform(0.3, 0.8))
        yield self._write_range(expected, path, content[:size].ljust(len(content), b"\0"))
        self._write_range(expected, path, content[size:], offset=size, mtime_shift=1)
        self._finished_paths.append(path)

    def overwrite_clip(self, expected):
        self._latest_pass, path = expected.serial_number, self._directory / "latest.mp4"
        path.write_bytes(b"")
        self._write_range(expected, path, self._remux_pass(expected, ".mp4"))
        yield from ()

    def _get_clip_path(self, expected, suffix):
        return self._directory / f"clips-{expected.serial_number}" / f"clip{suffix}"

    def _write_range(self, expected, path, content, offset=0, mtime_shift=0):
        """The mtime is the only clock of a clip that has no time in its name."""
        path.parent.mkdir(exist_ok=True)
        with path.open("r+b" if path.exists() else "wb") as file:
            file.seek(offset)
            file.write(content)
        os.utime(path, (expected.start_time + recorder.CLIP_SECONDS + mtime_shift,) * 2)

    def _remux_pass(self, expected, suffix, *options):
        video, path = self._videos[expected.name], self._scratch / f"clip{suffix}"
        return recorder.remux_video(video, path, *options, serial_number=expected.serial_number).read_bytes()

    def _split_pass(self, expected, suffix):
        seconds, number = self._rng.choice([2, 3]), expected.serial_number
        paths = recorder.split_video(
            self._videos[expected.name], self._scratch / str(number), seconds, suffix, number
        )
        return [
            (expected.start_time + index * seconds, path.read_bytes()) for index, path in enumerate(paths)
        ]


class Broker:
    """Mosquitto on the loopback interface, and a subscriber whose session survives its restarts."""

    def __init__(self, directory):
        self.port, self.refs, self._process = find_free_port(), [], None
        self._config_path = directory / "mosquitto.conf"
        self._config_path.write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\n"
            f"persistence true\npersistence_location {directory}/\n"
        )
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "model", clean_session=False)
        self._client.reconnect_delay_set(0.1, 0.1)
        self._client.on_message = lambda _, __, message: self.refs.append(json.loads(message.payload)["ref"])
        self.start()
        subscriptions = []
        self._client.on_subscribe = lambda *_: subscriptions.append(True)
        self._client.connect("127.0.0.1", self.port)
        self._client.subscribe("gait/+/event", qos=1)
        self._client.loop_start()
        wait_until(lambda: subscriptions)

    @property
    def is_running(self):
        return self._process is not None

    def start(self):
        if not self._process:
            command = [find_program("mosquitto"), "-c", self._config_path]
            self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            wait_until(lambda: is_listening(self.port))

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None

    def close(self):
        self._client.loop_stop()
        self.stop()


class ModelRun:
    """One run in the empty `directory`. The example people must be enrolled in the default gallery."""

    def __init__(self, directory, seed, memoizes_networks=True):
        self._rng, self._directory, self._counts = random.Random(seed), directory, Counter()
        self._recordings, self._gait = directory / "recordings", Gait()
        self._exec_path, self._log_path = directory / "exec.jsonl", directory / "watch.log"
        self._process = self._read_notifications = None
        self._memo_directory = directory / "scratch" if memoizes_networks else None
        self._max_delay = MAX_MEMOIZED_KILL_DELAY_SECONDS if memoizes_networks else MAX_KILL_DELAY_SECONDS
        (directory / "scratch").mkdir()
        self._exec_path.touch()
        self._recorder = Recorder(self._recordings, directory / "scratch", self._rng)

    def run(self, kill_count):
        """Send `kill_count` SIGKILLs and some SIGTERMs, let `watch` finish, and check every pass.

        Returns:
            The number of each type of action and result.
        """
        with ExitStack() as stack:
            self._broker = stack.enter_context(closing(Broker(self._directory)))
            stack.callback(lambda: self._process and self._process.kill())
            self._start_watch()
            progress = DirectoryProgress(self._gait.gallery.path, self._recordings.resolve())
            self._wait_until(progress.is_registered)
            while True:
                self._advance_recorder()
                self._toggle_broker()
                self._stop_watch()
                self._check_events(is_final=False)
                logger.info("%s", dict(self._counts))
                if self._rng.random() < 0.5:
                    self._advance_recorder()
                self._start_watch()
                if self._counts["SIGKILL"] >= kill_count:
                    break
            self._finish_run(progress)
        return self._counts + self._recorder.counts

    def _advance_recorder(self):
        """Write until a finished pass is not yet stored, so that the next signal interrupts some work."""
        self._recorder.advance_writers()
        if self._rng.random() < 0.4:
            self._recorder.change_finished_file()
        stored = self._group_events().keys()
        while not any(p.is_written and p.serial_number not in stored for p in self._recorder.passes):
            if sum(not expected.is_written for expected in self._recorder.passes) < 2:
                self._recorder.start_pass(stored)
            self._recorder.advance_writers()

    def _toggle_broker(self):
        if not self._broker.is_running and self._rng.random() < 0.5:
            self._broker.start()
        elif self._broker.is_running and self._rng.random() < 0.2:
            self._broker.stop()
            self._counts["broker stops"] += 1

    def _start_watch(self):
        command = shlex.join(["sh", "-c", 'echo "$(cat)" >> "$0"', str(self._exec_path)])
        sinks = "--mqtt", f"mqtt://127.0.0.1:{self._broker.port}", "--exec", command
        arguments = f"{SOURCE}={self._recordings}", *sinks, "--json"
        self._process, self._read_notifications = start_watch(arguments, self._log_path, self._memo_directory)

    def _stop_watch(self):
        """Send a signal at a random stage of reading, storing or delivering a pass."""
        waits_for_event, waits_for_transaction = self._rng.random() < 0.5, self._rng.random() < 0.25
        delay = self._rng.uniform(0, self._max_delay) if self._rng.random() < 0.75 else 0
        is_killed = self._rng.random() < 0.93
        process, stored_count = psutil.Process(self._process.pid), len(self._group_events())
        journal_path = self._gait.events.database.path.with_name("events.sqlite-journal")

        def get_cpu_seconds():
            return sum(process.cpu_times()[:2])

        def is_idle():
            """Return whether `watch` has used almost no CPU time in the last second."""
            cpu_samples.append((time.monotonic(), get_cpu_seconds()))
            earlier = [seconds for moment, seconds in cpu_samples if moment < cpu_samples[-1][0] - 1]
            return bool(earlier) and cpu_samples[-1][1] - earlier[-1] < 0.03

        cpu_samples = []
        self._wait_until(self._read_notifications.poll)
        if waits_for_event:
            self._wait_until(lambda: len(self._group_events()) > stored_count or is_idle())
        deadline = get_cpu_seconds() + delay
        self._wait_until(lambda: get_cpu_seconds() >= deadline or is_idle())
        if waits_for_transaction:
            timeout = time.monotonic() + 2
            wait_until(lambda: journal_path.exists() or time.monotonic() > timeout, interval=0.001)
        self._process.kill() if is_killed else self._process.terminate()
        self._process.join()
        assert is_killed or self._process.exitcode == 0, self._log_path.read_text()
        self._counts["SIGKILL" if is_killed else "SIGTERM"] += 1
        if is_killed:
            self._counts["SIGKILL inside a transaction"] += journal_path.exists()
            self._count_work_in_flight()

    def _count_work_in_flight(self):
        queries = {
            "SIGKILL with a partly read file": "SELECT 1 FROM watched_contents WHERE NOT is_complete",
            "SIGKILL with an undelivered event": "SELECT 1 FROM outbox",
            "SIGKILL with a stored pass to read again": "SELECT 1 FROM events JOIN watched_contents "
            "USING (recording_id) WHERE NOT is_complete AND start_time + position < last_seen",
        }
        with closing(sqlite3.connect(self._gait.events.database.path)) as db:
            self._counts.update(label for label, query in queries.items() if db.execute(query).fetchone())

    def _finish_run(self, progress):
        while not all(expected.is_written for expected in self._recorder.passes):
            self._recorder.advance_writers()
        self._broker.start()
        files = list(DirectoryScanner(self._recordings.resolve()).scan_tree())
        self._wait_until(lambda: not progress.select_unread(files))
        refs = self._check_events(is_final=True)
        self._wait_until(lambda: refs <= set(self._broker.refs) and refs <= set(self._read_exec_refs()))
        for sink, delivered in ("MQTT", self._broker.refs), ("exec", self._read_exec_refs()):
            assert set(delivered) - {None} == refs
            self._counts[f"repeated {sink} deliveries"] = sum(map(bool, delivered)) - len(refs)
        self._process.terminate()
        self._process.join()
        assert self._process.exitcode == 0, self._log_path.read_text()
        self._counts["passes"] = len(self._check_events(is_final=True))
        self._counts["passes identified"] = sum(event.id is not None for event in self._gait.list_events())

    def _check_events(self, is_final):
        """Assert that no pass has two events or a wrong one and, if `is_final`, that each has one."""
        events, passes = self._group_events(), self._recorder.passes
        for index, pass_events in events.items():
            assert 0 <= index < len(passes), pass_events
            expected = passes[index]
            assert [event.source for event in pass_events] == [expected.source], (expected, pass_events)
            assert pass_events[0].id in (expected.name, None), (expected, pass_events)
        assert not is_final or len(events) == len(passes), [
            p for p in passes if p.serial_number not in events
        ]
        return {pass_events[0].ref for pass_events in events.values()}

    def _group_events(self):
        groups = {}
        for event in self._gait.list_events():
            groups.setdefault(self._recorder.find_pass_index(event.time), []).append(event)
        return groups

    def _read_exec_refs(self):
        lines = self._exec_path.read_text().split("\n")[:-1]
        return [json.loads(line)["ref"] for line in lines if line]

    def _wait_until(self, condition):
        wait_until(lambda: not self._process.is_alive() or condition())
        assert self._process.is_alive(), self._log_path.read_text()
