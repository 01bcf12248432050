#!/usr/bin/env python3
"""Measure the review page with a large history.

latency   the median CPU and wall-clock time of each page, image and action
frames    the frames that `gait watch` drops without and with a client of its page; needs ffmpeg and mediamtx
"""

import os
import statistics
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import requests
from common import create_parser
from live_streams import publish_video, start_rtsp_server, start_watch
from scenes import X264_OPTIONS, read_frames

from gaitcli import Gait
from gaitcli.api.status import read_status
from gaitcli.bench.commands import CLIP_DIRECTORY
from gaitcli.bench.runner import use_temporary_home
from gaitcli.events.records import Event, format_timestamp, generate_ref
from gaitcli.review.app import create_app
from gaitcli.walk import FPS

NAMES, SOURCES = ("ada", "ben"), ("door", "drive", "garden")
PENDING_INTERVAL = 100  # one event in this many awaits review
REPEAT_COUNT, SAMPLE_SECONDS, REQUEST_INTERVAL_SECONDS = 5, 20, 0.2


def create_history(event_count: int) -> str:
    """Enrol `NAMES`, store `event_count` events over six days, and return the ref of a pending one."""
    gait = Gait()
    stream = gait.stream("door")
    for index, frame in enumerate(read_frames(CLIP_DIRECTORY / "ada-2.mp4")):
        stream.update(frame, index / FPS)
    stream.close()
    (pending,) = gait.list_events(pending=True)
    store = gait.events
    retained, thumbnail = store.load_track(pending.ref), store.load_thumbnail(pending.ref)
    for name in NAMES:
        gait.enroll(CLIP_DIRECTORY / f"{name}-1.mp4", name)
    with gait.gallery.read_transaction() as db:
        people = [
            SimpleNamespace(name=row[0], token=row[1]) for row in db.execute("SELECT name, token FROM people")
        ]
    with store.transaction():
        for index in range(1, event_count):
            person, timestamp = people[index % len(people)], time.time() - 6 * 86_400 * index / event_count
            event = Event(
                event="match", source=SOURCES[index % 3], time=format_timestamp(timestamp), ref=generate_ref()
            )
            if index % PENDING_INTERVAL:
                store.add_event(replace(event, id=person.name), top_person=person)
            else:
                event = replace(event, event="unknown", candidate=person.name)
                store.add_event(event, top_person=person, retained=retained, thumbnail=thumbnail)
    return pending.ref


def list_urls(ref: str) -> list[str]:
    filters = ["", "who=ada", "source=drive", f"who=ben&source=door&day={date.today() - timedelta(days=3)}"]
    images = [f"thumbnail?ref={ref}", f"event-walk?ref={ref}", f"person-walk?name=ada&ref={ref}"]
    pages = ["/", "/people", "/person?name=ada", "/cameras", "/api/queue"]
    return [*pages, *(f"/timeline?{query}" for query in filters), *(f"/images/{image}" for image in images)]


def measure_latency(ref: str) -> None:
    client = create_app(Gait(device="cpu")).test_client()
    actions = [("confirm", {"name": "ada"}), ("dismiss", {}), ("relabel", {"name": "ben"})]
    calls = [(url, url, None) for url in list_urls(ref)]
    for action, body in actions:
        calls += [
            (action, f"/api/{action}", body | {"ref": ref}),
            (f"undo {action}", "/api/undo", {"ref": ref, "name": None}),
        ]
    samples = defaultdict(list)
    for label, url, body in [*calls * REPEAT_COUNT, ("forget", "/api/forget", {"name": "ben"})]:
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        response = client.post(url, json=body) if body else client.get(url)
        samples[label].append((time.process_time() - cpu_start, time.perf_counter() - wall_start))
        assert response.status_code == 200, response.text
    print(f"{'request':60} CPU ms  wall ms  first CPU ms")
    for label, times in samples.items():
        cpu, wall = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        print(f"{label:60} {cpu:6.0f} {wall:8.0f} {1000 * times[0][0]:13.0f}")


def measure_dropped_frames(ref: str) -> None:
    home = Path(os.environ["GAIT_HOME"])
    (home / "gait.toml").write_text("[review]\nport = 0\n", encoding="utf-8")
    video = home / "camera.mp4"
    encode = ["ffmpeg", "-v", "error", "-i", CLIP_DIRECTORY / "ben-2.mp4", *X264_OPTIONS, "-g", str(FPS)]
    subprocess.run([*encode, video], check=True)
    with (
        start_rtsp_server() as server_url,
        publish_video(video, f"{server_url}/door"),
        start_watch(f"door={server_url}/door"),
        requests.Session() as session,
    ):
        while not any(source.last_event for source in read_status().sources):
            time.sleep(1)
        page_url = read_status().review_url.rstrip("/")
        for urls in ([], [*list_urls(ref), "/images/frame?source=door"]):
            (before,), request_count = read_status().sources, 0
            deadline = time.monotonic() + SAMPLE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(REQUEST_INTERVAL_SECONDS)
                if urls:
                    session.get(page_url + urls[request_count % len(urls)]).raise_for_status()
                    request_count += 1
            (after,) = read_status().sources
            frame_count, dropped_count = (
                after.frame_count - before.frame_count,
                after.dropped_count - before.dropped_count,
            )
            print(f"{request_count} requests: {frame_count} frames processed, {dropped_count} dropped")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("measurements", nargs="+", choices=["latency", "frames"])
    parser.add_argument("--events", type=int, default=100_000, help="the number of stored events")
    arguments = parser.parse_args()
    with use_temporary_home():
        ref = create_history(arguments.events)
        if "frames" in arguments.measurements:
            measure_dropped_frames(ref)
        if "latency" in arguments.measurements:  # last, because it forgets a person
            measure_latency(ref)


if __name__ == "__main__":
    main()
