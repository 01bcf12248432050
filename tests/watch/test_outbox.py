import sys
import threading

import pytest

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.events.records import Event, format_timestamp
from gaitcli.watch import outbox as outbox_module
from gaitcli.watch.event_sinks import CommandSink, DeliveryError, split_command
from gaitcli.watch.outbox import Outbox
from tests.processes import wait_until


class RecordingSink:
    """Records each event's reason. It raises `error` instead, and blocks until `is_released` is set."""

    def __init__(self, name="exec", error=None):
        self.name, self.error, self.reasons, self.attempt_count = name, error, [], 0
        self.is_released = threading.Event()
        self.is_released.set()

    def deliver(self, event):
        self.attempt_count += 1
        self.is_released.wait()
        if self.error:
            raise self.error
        self.reasons.append(event.reason)


@pytest.fixture
def store(monkeypatch):
    for name in ("MIN_BACKOFF_SECONDS", "DRAIN_RETRY_SECONDS"):
        monkeypatch.setattr(outbox_module, name, 0.01)
    return GalleryManager().events


def create_event(reason="x"):
    return Event(event="source", source="door", time=format_timestamp(0), reason=reason)


def add_events(store, outbox, reasons):
    for reason in reasons:
        store.add_event(create_event(reason), sinks=outbox.keys)
    outbox.notify()


@pytest.mark.parametrize("error", [DeliveryError("down"), ValueError("hunter2")])
def test_failing_sink_is_retried_in_order_and_delays_no_other(store, caplog, error):
    failing, working = RecordingSink("mqtt", error), RecordingSink()
    outbox = Outbox(store, [failing, working])
    add_events(store, outbox, "abc")
    wait_until(lambda: len(working.reasons) == 3 and failing.attempt_count > 2)
    failing.error = None
    outbox.close(threading.Event())
    assert failing.reasons == working.reasons == list("abc")
    assert caplog.text.count("WARNING") == 1 and "hunter2" not in caplog.text


@pytest.mark.parametrize("is_blocked", [False, True])
def test_undelivered_events_are_sent_by_the_next_run(store, monkeypatch, caplog, is_blocked):
    first, second, stop_requested = (
        RecordingSink(error=DeliveryError("down")),
        RecordingSink(),
        threading.Event(),
    )
    with monkeypatch.context() as patch:
        if is_blocked:
            patch.setattr(outbox_module, "DRAIN_TIMEOUT_SECONDS", 0.01)
            first.is_released.clear()
            stop_requested.set()
        outbox = Outbox(store, [first])
        add_events(store, outbox, "ab")
        outbox.close(stop_requested)
    assert "2 undelivered events" in caplog.text
    for _ in range(2):
        Outbox(store, [second]).close(threading.Event())
    assert second.reasons == ["a", "b"]
    first.is_released.set()


def test_concurrent_processes_keep_their_events_apart_until_one_exits(store):
    sinks = RecordingSink(), RecordingSink(error=DeliveryError("down")), RecordingSink()
    outboxes = [Outbox(store, [sink]) for sink in sinks[:2]]
    for outbox, reason in zip(outboxes, "ab", strict=True):
        add_events(store, outbox, reason)
    for outbox in outboxes:
        outbox.close(threading.Event())
    Outbox(store, [sinks[2]]).close(threading.Event())
    assert [sink.reasons for sink in sinks] == [["a"], [], ["b"]]


@pytest.mark.parametrize(
    ("code", "is_retried"),
    [("pass", False), ("exit(1)", False), ("exit(75)", True), ("import os; os.kill(os.getpid(), 15)", True)],
)
def test_command_is_retried_only_on_request_or_termination(code, is_retried):
    try:
        CommandSink([sys.executable, "-c", code]).deliver(create_event())
    except DeliveryError:
        assert is_retried
    else:
        assert not is_retried


@pytest.mark.parametrize(
    ("command", "is_windows", "expected"),
    [
        (r'"C:\My Tools\a.exe" D:\it' + "'s #1", True, [r"C:\My Tools\a.exe", r"D:\it's", "#1"]),
        (r"""notify 'a b' c\ d "" #1""", False, ["notify", "a b", "c d", "", "#1"]),
    ],
)
def test_command_is_split_by_the_rules_of_the_platform(command, is_windows, expected):
    assert split_command(command, is_windows) == expected
