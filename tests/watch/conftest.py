import subprocess

import pytest


@pytest.fixture
def start_process():
    """A function that starts a subprocess, which is killed when the test ends."""
    processes = []

    def start(*command, **options):
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen([str(argument) for argument in command], **defaults | options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def broker(start_process, tmp_path, monkeypatch):
    """A Mosquitto broker that is not started yet. The integrations' delays are shortened."""
    from tests.watch.broker import Broker

    for name, seconds in {
        "mqtt_connection.RECONNECT_DELAY_SECONDS": 0.05,
        "mqtt.CONNECT_TIMEOUT_SECONDS": 0.05,
        "home_assistant.DISCOVERY_DELAY_SECONDS": 0.05,
        "home_assistant.REFRESH_SECONDS": 0.1,
        "outbox.DRAIN_RETRY_SECONDS": 0,
        "outbox.POLL_SECONDS": 0.05,
        "outbox.MAX_BACKOFF_SECONDS": 0.1,
    }.items():
        monkeypatch.setattr(f"gaitcli.watch.{name}", seconds)
    return Broker(start_process, tmp_path)
