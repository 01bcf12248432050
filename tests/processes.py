"""Helpers for tests that run servers on the loopback interface, or `gait watch` as a subprocess."""

import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests.clips import REPOSITORY

TIMEOUT_SECONDS = 90  # long enough for a loaded machine; only a failing test waits this long


def find_program(name):
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    directories = [os.environ["PATH"], "/usr/sbin", str(REPOSITORY / ".venv" / "servers" / "bin")]
    return shutil.which(name, path=os.pathsep.join(directories)) or pytest.skip(f"requires {name}")


def find_free_port():
    """Return an unused TCP port on the loopback interface."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


def wait_until(condition, interval=0.05):
    """Call `condition` every `interval` seconds until it is true. Fail after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


def is_listening(port):
    """Return whether `port` accepts TCP connections on the loopback interface."""
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class WatchProcess:
    """A `gait watch --json` subprocess. `events` lists the records that have been consumed."""

    def __init__(self, start_process, *arguments, **options):
        command = [sys.executable, "-m", "gaitcli", "watch", *arguments, "--json"]
        self.process = start_process(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        self.events, self._queue = [], queue.Queue()
        threading.Thread(target=self._read_events, daemon=True).start()

    def _read_events(self):
        for line in self.process.stdout:
            self._queue.put(json.loads(line))
        self._queue.put(None)

    def wait_for_event(self, event_type, reason_prefix=""):
        """Return the next record of `event_type` whose reason starts with `reason_prefix`."""
        deadline = time.monotonic() + 2 * TIMEOUT_SECONDS
        while (record := self._queue.get(timeout=max(deadline - time.monotonic(), 0))) is not None:
            self.events.append(record)
            if record["event"] == event_type and (record["reason"] or "").startswith(reason_prefix):
                return record
        pytest.fail(f"the process exited after {self.events}: {self.process.stderr.read()}")

    def wait_for_exit(self, terminate=True):
        """Return the exit status and standard error, after sending SIGTERM if `terminate` is set."""
        if terminate:
            self.process.terminate()
        self.events += iter(lambda: self._queue.get(timeout=TIMEOUT_SECONDS), None)
        return self.process.wait(TIMEOUT_SECONDS), self.process.stderr.read().decode()
