#!/usr/bin/env python3
"""Time each command and Python call in a new process, without the cache, at two input sizes.

VIDEO shows one walking person. The larger input is ten times the smaller: the video is looped, the directory
has more copies of it, and the gallery has more people. That needs ffmpeg. Without VIDEO, only the workloads
on the event history run, with 10,000 and 100,000 events, and with 2 and 20 sources for `status`.
"""

import json
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

from common import REPOSITORY, ProcessResult, create_parser, time_python

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.api.status import SourceStatus, StatusFile
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cli import console

VIDEO_COUNT, PERSON_COUNT = 2, 2000  # In the video directory and in the large gallery, at scale 1.
EVENT_COUNT, SOURCE_COUNT = 10_000, 2  # At scale 1.
COMMANDS = [
    "enroll video.mp4 --id walker --all-tracks --no-cache",
    "identify video.mp4 --no-cache",
    "identify video.mp4 --no-cache --annotate named.mp4",
    "identify video.mp4 --no-cache --report why.html",
    "identify videos --no-cache --recursive --who walker",
    "identify videos --no-cache --recursive --jobs 2",
    "survey videos --source door --no-cache",
    "compare video.mp4 video.mp4",
    "extract videos --out npz --no-cache",
    "extract videos --out pickles --format opengait --jobs 2 --no-cache",
    "prepare --dataset folder --root pickles",
    "watch video.mp4 --json",
    "confirm {ref} --id walker",
    "list --gallery large",
    "move 0 --walk 1 --to 1 --gallery large",
    "forget 2 --yes --gallery large",
    "export large.zip --gallery large",
    "import large.zip --gallery restored",
]
GALLERY_SCRIPT = """
from gaitcli.bench.search import Gallery, enrol_synthetic_people
enrol_synthetic_people(Gallery("large"), range({person_count}))
"""
PYTHON_PREAMBLE = """
import av, gaitcli
gait = gaitcli.Gait(cache=False)
frames = (frame.to_ndarray(format="rgb24") for frame in av.open("video.mp4").decode(video=0))
"""
PYTHON_CALLS = {
    "identify(frames)": "assert gait.identify(frames, fps=25).names",
    "embed(path)": "assert gait.embed('video.mp4')",
    "stream().update": "s = gait.stream(); assert any([s.update(f, n / 25) for n, f in enumerate(frames)])",
    "survey(directory)": "assert not gait.survey('videos', source='yard').failed",
}
HISTORY_COMMANDS = [
    "status",
    "events",
    "events --pending",
    "events --csv events.csv",
    "dismiss {refs[0]}",
    "confirm {refs[1]} --id ada",
    "forget ben --yes",
]
HISTORY_CALLS = [
    "list_events(limit=50)",
    "list_events()",
    "count_events(pending=True)",
    "dismiss('{refs[2]}')",
    "confirm('{refs[3]}', 'ada')",
    "undo('{refs[3]}')",
]


def create_inputs(directory: Path, video: Path, scale: int) -> None:
    ffmpeg = ["ffmpeg", "-v", "error", "-stream_loop"]
    subprocess.run([*ffmpeg, str(scale - 1), "-i", video, "-r", "25", directory / "video.mp4"], check=True)
    for index in range(VIDEO_COUNT * scale):
        (person := directory / "videos" / f"person{index}").mkdir(parents=True)
        subprocess.run([*ffmpeg, "0", "-i", video, "-crf", str(10 + index), person / "1.mp4"], check=True)
    # Use another process, because the peak memory of a child starts at that of its parent.
    time_python(directory, directory, "-c", GALLERY_SCRIPT.format(person_count=PERSON_COUNT * scale))


def time_video_workloads(home: Path, scale: int, video: Path) -> Iterator[tuple[str, ProcessResult]]:
    create_inputs(home, video, scale)
    ref = None
    for command in COMMANDS:
        yield command, (result := time_python(home, home, "-m", "gaitcli", *command.format(ref=ref).split()))
        if command.startswith("watch"):
            events = (json.loads(line) for line in result.output.splitlines() if line.startswith("{"))
            ref = next(event["ref"] for event in events if event["ref"])
    for label, call in PYTHON_CALLS.items():
        yield label, time_python(home, home, "-c", PYTHON_PREAMBLE + call)


def time_history_workloads(home: Path, scale: int) -> Iterator[tuple[str, ProcessResult]]:
    script = f"import review_page; review_page.create_history({EVENT_COUNT * scale})"
    time_python(REPOSITORY / "benchmarks", home, "-c", script)
    refs = [event.ref for event in GalleryManager().list_events(pending=True, limit=4)]
    for call in HISTORY_CALLS:
        yield call, time_python(home, home, "-c", f"import gaitcli; gaitcli.Gait().{call.format(refs=refs)}")
    sources = [SourceStatus(name=str(index), state="watching") for index in range(SOURCE_COUNT * scale)]
    with closing(StatusFile()) as status_file:
        status_file.write(sources, {})
        for command in HISTORY_COMMANDS:
            yield command, time_python(home, home, "-m", "gaitcli", *command.format(refs=refs).split())


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("video", type=Path, nargs="?")
    video, rows = parser.parse_args().video, defaultdict(list)
    suites = [partial(time_video_workloads, video=video)] if video else []
    for time_workloads, scale in product([*suites, time_history_workloads], (1, 10)):
        with use_temporary_home() as home:
            for label, result in time_workloads(home, scale):
                rows[label] += [f"{result.seconds:.2f}", f"{result.cpu_seconds:.2f}", round(result.peak_mb)]
    headings = ["workload", "s", "CPU s", "MB", "ten times, s", "CPU s", "MB"]
    console.print_table(headings, [[label, *figures] for label, figures in rows.items()])


if __name__ == "__main__":
    main()
