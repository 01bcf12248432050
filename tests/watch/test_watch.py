import json
import math
import os
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import numpy as np
import pytest
from paho.mqtt import client as mqtt

from gaitcli import Gait
from gaitcli.api.status import read_status
from tests.clips import get_clip_path, read_middle_frames
from tests.footage import write_video
from tests.processes import (
    TIMEOUT_SECONDS,
    WatchProcess,
    find_free_port,
    find_program,
    is_listening,
    wait_until,
)
from tests.watch.servers import PASSWORD, publish_video, start_mediamtx

SECRET = "hunter2"


@pytest.fixture
def create_video(tmp_path):
    """A function that writes a person's walk and then an empty scene, with a key frame every 0.5 s."""

    def create(name, suffix=".ts"):
        frames = read_middle_frames(get_clip_path(name, 2))
        frames += [frames[0] * 0 + 90] * 20
        return write_video(tmp_path / f"{name}{suffix}", frames, options={"g": "12", "bf": "0"})

    return create


def test_service_survives_a_camera_restart_and_delivers_after_its_own(
    enrolled_gallery, run_gait, gait_home, start_process, create_video, monkeypatch, tmp_path
):
    rtsp_port, mqtt_port, messages = find_free_port(), find_free_port(), []
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    monkeypatch.setenv("PASSWORD_FILE", str(tmp_path / "password"))
    (gait_home / "gait.toml").write_text(
        f'mqtt = "mqtt://gait:${{PASSWORD}}@127.0.0.1:{mqtt_port}"\n'
        f'sources.door.url = "rtsp://admin:${{PASSWORD}}@127.0.0.1:{rtsp_port}/door"\n'
        f"sources.clip.url = '{create_video('ada')}'"
    )
    # The camera shows nobody, because a loaded machine would drop the frames of a walk.
    empty_scene = write_video(
        tmp_path / "empty.mp4", [np.zeros((64, 64, 3), np.uint8)] * 12, options={"bf": "0"}
    )

    def start_camera():
        server = start_mediamtx(start_process, tmp_path, rtsp_port)
        publish_video(start_process, empty_scene, rtsp_port)
        return server

    server, watch = start_camera(), WatchProcess(start_process, "--verbose")
    match = watch.wait_for_event("match")
    assert (match["id"], match["source"]) == ("ada", "clip")
    wait_until(lambda: read_status().healthy and read_status().sources[0].fps > 0)
    server.kill()
    server.wait()
    watch.wait_for_event("source", "lost")
    wait_until(lambda: not read_status().healthy)
    start_camera()
    watch.wait_for_event("source", "came back")
    status, log = watch.wait_for_exit()
    assert status == 0 and "door: reconnected" in log and "undelivered events are kept" in log

    (tmp_path / "mosquitto.conf").write_text(f"listener {mqtt_port} 127.0.0.1\nallow_anonymous true\n")
    start_process(find_program("mosquitto"), "-c", tmp_path / "mosquitto.conf")
    wait_until(lambda: is_listening(mqtt_port))
    subscriber, is_subscribed = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2), Event()
    subscriber.on_message = lambda client, userdata, message: messages.append(json.loads(message.payload))
    subscriber.message_callback_add(  # as Home Assistant does, for which events wait after an outage
        "gait/+/status", lambda *_: subscriber.publish("homeassistant/status", "online")
    )
    subscriber.on_subscribe = lambda *_: is_subscribed.set()
    subscriber.connect("127.0.0.1", mqtt_port)
    subscriber.subscribe([("gait/+/event", 1), ("gait/+/status", 1)])
    subscriber.loop_start()
    wait_until(is_subscribed.is_set)
    monkeypatch.setattr("gaitcli.watch.outbox.DRAIN_RETRY_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(Gait, "warm_up", lambda gait: None)
    assert run_gait("watch", empty_scene).status == 0
    wait_until(lambda: len(messages) >= len(watch.events))
    subscriber.disconnect()
    assert messages == watch.events and SECRET not in f"{messages} {log}"
    assert not [path for path in gait_home.glob("*.sqlite*") if SECRET.encode() in path.read_bytes()]
    assert run_gait("confirm", match["ref"], "--id", "ada").status == 0


def test_command_receives_the_events_of_stdin_and_http_as_text(
    enrolled_gallery, run_gait, create_video, monkeypatch, tmp_path
):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    origin, name = f"http://127.0.0.1:{server.server_port}", "$(touch ran); `touch ran`"
    (tmp_path / "log it.py").write_text(
        "import sys; open('log', 'a').write(sys.stdin.read()); print('noise')"
    )
    assert run_gait("rename", "ada", name).status == 0
    monkeypatch.chdir(tmp_path)
    url, stdin = f"{origin}/{create_video('ben').name}?password={SECRET}", os.dup(0)
    for limit in ("DECIMATE_LAG", "SKIP_LAG"):  # a pipe is a real-time source
        monkeypatch.setattr(f"gaitcli.watch.frame_buffer.{limit}", math.inf)
    monkeypatch.setattr("gaitcli.watch.source_monitor.STALL_TIMEOUT", math.inf)
    with subprocess.Popen(["cat", create_video("ada")], stdout=subprocess.PIPE) as sender:
        os.dup2(sender.stdout.fileno(), 0)
        result = run_gait("watch", "-", url, "--json", "--exec", f"{sys.executable} 'log it.py'")
        os.dup2(stdin, 0)
    server.shutdown()
    assert sorted((event["source"], event["id"]) for event in result.records) == [
        ("-", name),
        (f"{origin}/...", "ben"),
    ]
    assert (tmp_path / "log").read_text() == result.stdout
    assert result.status == 0 and not (tmp_path / "ran").exists()


def test_verbose_logs_connections_and_deliveries_without_names(run_gait, enrolled_gallery, create_video):
    run_gait("rename", "ben", "Benedikta")
    result = run_gait("watch", f"door={create_video('ben', '.mp4')}", "--json", "--verbose")
    assert [event["id"] for event in result.records] == ["Benedikta"] and "Benedikta" not in result.stderr
    for message in "connected", "passed a 'match' event to stdout", "ended with 70 frames":
        assert f"door: {message}" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        [f"ftp://admin:{SECRET}@127.0.0.1/a"],
        [f"admin:{SECRET}@127.0.0.1/a"],
        [f"rtsp:/admin:{SECRET}@127.0.0.1/a"],
        [f"door=rtsp://127.0.0.1:{SECRET}#@127.0.0.1/a"],
        [f"127.0.0.1:7441/{SECRET}"],
        [],
        ["-", "--config", "missing.toml"],
        ["-", "--ca-file", "missing.pem"],
        ["-", "--exec", "no-such-program"],
        ["-", "--mqtt", f"http://admin:{SECRET}@127.0.0.1"],
        ["-", "--fps", "0"],
    ],
)
def test_usage_error_prints_one_line_without_the_password(run_gait, arguments):
    result = run_gait("watch", *arguments)
    assert (result.status, len(result.stderr.splitlines())) == (2, 1) and SECRET not in result.stderr
