"""`gait watch --demo`."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.api.status import read_status
from gaitcli.watch import demo, event_loop
from tests.processes import wait_until


def test_demo_serves_the_page_and_leaves_the_users_data_alone(
    run_gait, enrolled_gallery, gait_home, monkeypatch
):
    (gait_home / "gait.toml").write_text('exec = "no-such-program"')
    monkeypatch.setattr(demo, "ENROLLED_CLIPS", {"ada": "ada-1.mp4"})
    monkeypatch.setattr(demo, "PLAYED_CLIPS", ["cleo-1.mp4"])
    monkeypatch.setattr(demo, "_select_port", lambda: 0)
    run_loop, results = event_loop.EventLoop.run, []

    def read_page(stop_requested: threading.Event):
        try:
            wait_until(GalleryManager().list_events)
            with urlopen(read_status().review_url) as response:
                return Path(os.environ["GAIT_HOME"]), GalleryManager().people(), response.read().decode()
        finally:
            stop_requested.set()

    def run_until_page_is_read(loop):
        with ThreadPoolExecutor() as executor:
            results.append(executor.submit(read_page, loop._context.stop_requested))
            return run_loop(loop)

    def read_files():
        return {path: path.read_bytes() for path in gait_home.glob("**/*.*") if path.name[0] != "."}

    monkeypatch.setattr(event_loop.EventLoop, "run", run_until_page_is_read)
    files = read_files()
    result = run_gait("watch", "--demo", "--json")
    home, people, page = results[0].result()
    event = json.loads(result.stdout.splitlines()[0])
    assert (result.status, event["event"], [person.id for person in people]) == (0, "unknown", ["ada"])
    assert event["ref"] in page
    assert read_files() == files and not home.exists() and os.environ["GAIT_HOME"] == str(gait_home)
