#!/usr/bin/env python3
"""Measure `gait watch`. `passes` and `cameras` need ffmpeg and mediamtx, and serve RTSP on loopback.

passes KTH   streams KTH's clips with pauses, and compares the events with identification of the files
cameras      CPU load, lag and events with 1080p cameras, of which one shows --people and the others nobody
memory       memory over a simulated day, and then with a person who never leaves
"""

import argparse
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil
from common import REPOSITORY, Version, add_gallery_options, create_parser, prepare_versions
from scenes import X264_OPTIONS, add_scene_options, compose_scene, read_frames

from gaitcli import Gait
from gaitcli.api.status import read_status
from gaitcli.bench.commands import CLIP_DIRECTORY
from gaitcli.bench.measurement import override_gait_home
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cli import console
from gaitcli.walk import FPS

PAUSE_SECONDS = 2
WARM_UP_SECONDS = 8  # from the connection, so that an idle camera has been recognized as idle
RTSP_OPTIONS = ["-rtsp_transport", "tcp", "-f", "rtsp"]


@contextmanager
def start_process(*arguments: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([str(argument) for argument in arguments], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_rtsp_server() -> Iterator[str]:
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*free_socket.getsockname())
    with tempfile.TemporaryDirectory() as directory:
        disabled = "".join(f"{protocol}: no\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
        config = f"rtspAddress: {address}\nrtspTransports: [tcp]\n{disabled}paths:\n  all_others:\n"
        Path(directory, "mediamtx.yml").write_text(config, encoding="utf-8")
        with start_process("mediamtx", cwd=directory, stdout=subprocess.DEVNULL):
            time.sleep(1)
            yield f"rtsp://{address}"


@contextmanager
def start_watch(*arguments: str, checkout: Path = REPOSITORY) -> Iterator[tuple[psutil.Process, list[dict]]]:
    """Yield the process and a growing list of its events, each with its monotonic `received` time."""
    events: list[dict] = []
    command = [sys.executable, "-m", "gaitcli", "watch", *arguments, "--json"]
    with start_process(*command, stdout=subprocess.PIPE, cwd=checkout) as process:
        records = (json.loads(line) | {"received": time.monotonic()} for line in process.stdout)
        reader = threading.Thread(target=lambda: [events.append(record) for record in records])
        reader.start()
        yield psutil.Process(process.pid), events
        process.terminate()
        reader.join()


def publish_video(video: Path, url: str) -> AbstractContextManager[subprocess.Popen]:
    """Send `video` to the RTSP server at `url` in real time, in a loop."""
    replay = ["ffmpeg", "-nostdin", "-v", "fatal", "-re", "-stream_loop", -1, "-i", video, "-c", "copy"]
    return start_process(*replay, *RTSP_OPTIONS, url)


def stream_clips(clips: list[list[np.ndarray]]) -> tuple[list[dict], list[float]]:
    """Stream `clips` in real time. Returns the events and the monotonic times of the clip boundaries."""
    blank = np.full_like(clips[0][0], 128)
    segments = [
        [blank] * 10 * FPS,
        *(clip + [blank] * PAUSE_SECONDS * FPS for clip in clips),
        [blank] * 5 * FPS,
    ]
    size = "{1}x{0}".format(*blank.shape)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", FPS, "-i", "-"]
    ffmpeg = ["ffmpeg", "-v", "fatal", *source, *X264_OPTIONS, "-g", FPS, "-crf", 16, *RTSP_OPTIONS]
    with (
        start_rtsp_server() as url,
        start_process(*ffmpeg, f"{url}/door", stdin=subprocess.PIPE, bufsize=0) as camera,
        start_watch(f"{url}/door") as (_, events),
    ):
        deadline, start_times = time.monotonic(), []
        for segment in segments:
            start_times.append(deadline)
            for frame in segment:
                time.sleep(max(deadline - time.monotonic(), 0))
                camera.stdin.write(frame.tobytes())
                deadline += 1 / FPS
    return events, start_times[1:]


def measure_passes(kth: Path) -> None:
    """Enrol eight people from two passes, then stream two other passes of them and of four impostors."""
    gait, people = Gait(), sorted(kth.glob("person*"))
    for person in people[:8]:
        gait.enroll([person / "d1-1.mp4", person / "d1-2.mp4"], person.name, all_tracks=True)
    clips = [person / f"d1-{number}.mp4" for number in (3, 4) for person in people]
    file_results = [gait.identify(clip) for clip in clips]
    events, boundaries = stream_clips([read_frames(clip) for clip in clips])

    clock_offset = time.time() - time.monotonic()
    timed_events = [
        (datetime.fromisoformat(event["time"]).timestamp() - clock_offset, event) for event in events
    ]
    agreement_count, single_event_count, in_view_count, latencies = 0, 0, 0, []
    for expected, start, end in zip(file_results, boundaries, boundaries[1:], strict=False):
        clip_events = [event for seconds, event in timed_events if event["track"] and start <= seconds < end]
        matches = [event for event in clip_events if event["id"]]
        single_event_count += len(clip_events) == 1
        if [event["id"] for event in matches] == expected.names:
            agreement_count += 1
        else:
            actual = [(event["id"], event["score"], event["threshold"]) for event in clip_events]
            print(f"{expected.video} gives {expected.names} as a file, and {actual} as a stream")
        for event in matches:
            track = expected.embedded_input.usable[0]
            latencies.append(event["received"] - (start + track.walk_starts[0] + 1))
            in_view_count += event["received"] < start + track.end
    print(f"{len(clips)} passes: {agreement_count} agree with the files, {single_event_count} have one event")
    print(f"{len(latencies)} matches, {in_view_count} while the person was in view")
    print(f"latency after 1 s of walking: median {np.median(latencies):.2f} s, max {max(latencies):.2f} s")


def measure_watch(version: Version, urls: list[str], detector: str, seconds: float) -> list[object]:
    """Return the cores, maximum lag, outcomes and source events of watching `urls` for `seconds`."""
    sources = [f"camera{index}={url}" for index, url in enumerate(urls)]
    with (
        override_gait_home(version.home),
        start_watch(*sources, "--detector", detector, checkout=version.checkout) as (process, events),
    ):
        while len(process.net_connections("tcp")) < len(urls):
            if process.status() == psutil.STATUS_ZOMBIE:
                sys.exit(f"gait watch failed in {version.checkout}")
            time.sleep(0.5)
        time.sleep(WARM_UP_SECONDS)
        process.cpu_percent()
        start_time, lags = time.monotonic(), []
        while (remaining_seconds := start_time + seconds - time.monotonic()) > 0:
            time.sleep(min(remaining_seconds, 1))
            lags += [source.lag_seconds for source in read_status().sources]  # none before `gait status`
        cores, events = process.cpu_percent() / 100, list(events)
    # A later event with the same `ref` revises the outcome.
    tracks = {(event["source"], event["track"]): event for event in events if event["received"] > start_time}
    outcomes = Counter(event["event"] for event in tracks.values())
    reasons = {event["reason"] for event in events if event["event"] == "source"}
    counts = [outcomes[name] for name in ("match", "unknown", "unusable")]
    return [version.label, f"{cores:.3f}", max(lags, default="-"), *counts, "; ".join(sorted(reasons))]


def measure_cameras(args: argparse.Namespace) -> None:
    """Watch for a whole number of the scene's periods, so that the expected number of events is known."""
    directory = Path(os.environ["GAIT_HOME"])
    versions = prepare_versions(directory, args.commit, args.enroll, args.detector)
    person_counts = [args.people] + [0] * (args.cameras - 1)
    periods = {count: compose_scene(directory / f"{count}.mp4", count, args) for count in set(person_counts)}
    period_count = math.ceil(args.seconds / periods[args.people])
    seconds = period_count * periods[args.people]
    with start_rtsp_server() as server_url, ExitStack() as stack:
        for count in periods:
            stack.enter_context(publish_video(directory / f"{count}.mp4", f"{server_url}/{count}"))
        urls = [f"{server_url}/{count}" for count in person_counts]
        time.sleep(1)
        rows = [measure_watch(version, urls, args.detector, seconds) for version in versions]
    print(f"{args.cameras} cameras for {seconds:.0f} s, with {period_count * args.people} passes")
    headings = ["version", "cores", "max lag, s", "match", "unknown", "unusable", "source events"]
    console.print_table(headings, rows)


def measure_memory() -> None:
    gait, walk = Gait(), [frame[::2, ::2].copy() for frame in read_frames(CLIP_DIRECTORY / "ada-2.mp4")]
    gait.enroll(CLIP_DIRECTORY / "ada-1.mp4", "ada")
    background = np.median(walk, axis=0).astype(np.uint8)
    stream, seconds, event_count = gait.stream(), 0.0, 0

    def push_frames(frames: list[np.ndarray], interval: float) -> None:
        nonlocal seconds, event_count
        for frame in frames:
            seconds += interval
            event_count += len(stream.update(frame, seconds))

    def print_memory(label: str) -> None:
        print(f"{label}: {psutil.Process().memory_info().rss / 1e6:.0f} MB, {event_count} events", flush=True)

    for hour in range(1, 25):  # One walk per hour, and otherwise two background frames per second.
        push_frames(walk, 1 / FPS)
        push_frames([background] * 7192, 0.5)
        if hour in (2, 12, 24):
            print_memory(f"{hour} hours")
    for minute in range(1, 31):  # The person walks forwards and backwards, and then stands still.
        push_frames(walk[20:80:2] + walk[80:20:-2] + [walk[20]] * 690, 2 / FPS)
        if minute in (3, 15, 30):
            print_memory(f"then in view for {minute} minutes")


def main() -> None:
    parser = create_parser(__doc__)
    benchmarks = parser.add_subparsers(required=True)
    passes, cameras, memory = map(benchmarks.add_parser, ("passes", "cameras", "memory"))
    passes.add_argument("kth", type=Path)
    passes.set_defaults(run=lambda args: measure_passes(args.kth))
    cameras.add_argument("--commit", help="another commit to measure first")
    cameras.add_argument("--cameras", type=int, default=8)
    cameras.add_argument("--people", type=int, default=0, help="in view of the first camera")
    cameras.add_argument("--seconds", type=float, default=30)
    add_scene_options(cameras)
    add_gallery_options(cameras)
    cameras.set_defaults(run=measure_cameras)
    memory.set_defaults(run=lambda args: measure_memory())
    args = parser.parse_args()
    with use_temporary_home():
        args.run(args)


if __name__ == "__main__":
    main()
