"""Helpers that the benchmark scripts share."""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gaitcli.files import get_models_directory

REPOSITORY = Path(__file__).resolve().parents[1]
ENROLMENT_SCRIPT = """
import sys, gaitcli
gait = gaitcli.Gait(detector=sys.argv[1])
for index, path in enumerate(sys.argv[2:]):
    gait.enroll(path, f"person{index}", all_tracks=True, force=True)
"""


class ProcessResult(NamedTuple):
    """A process's wall-clock time, the CPU time and largest peak memory of its tree, and its output."""

    seconds: float
    cpu_seconds: float
    peak_mb: float
    output: str


class Version(NamedTuple):
    """A `checkout` of the project that is called `label` in tables, and its `GAIT_HOME`."""

    label: str
    checkout: Path
    home: Path


def create_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser that keeps the line breaks of `description` and accepts no abbreviated options."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )


def time_python(
    directory: Path, home: Path, *arguments: object, success_text: str | None = None
) -> ProcessResult:
    """Run and measure Python with `arguments`, in `directory` and with `home` as its `GAIT_HOME`.

    Raises:
        SystemExit: The process failed, and its output does not contain `success_text`.
    """
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    process = subprocess.Popen(
        command,
        cwd=directory,
        env=os.environ | {"GAIT_HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status and not (success_text and success_text in output):
        sys.exit(f"{shlex.join(command)} failed in {directory}:\n{output}")
    seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    return ProcessResult(seconds, cpu_seconds, usage.ru_maxrss / 1024, output)


def add_gallery_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `prepare_versions` takes."""
    clips = [REPOSITORY / f"examples/clips/{name}-1.mp4" for name in ("ada", "ben", "cleo")]
    parser.add_argument("--enroll", type=Path, nargs="+", default=clips, help="one video for each person")
    parser.add_argument("--detector", default="detr", type=_resolve_detector, help="detr, yolo or a path")


def prepare_versions(
    directory: Path, commit: str | None, enrolment_videos: Sequence[Path], detector: str
) -> list[Version]:
    """Return `commit`, unless it is None, and this checkout, each with a gallery of `enrolment_videos`.

    Their files are created in `directory`. The enrolment also compiles the networks.
    """
    versions = [Version("now", REPOSITORY, directory / "home")]
    if commit:
        archive = ["git", "archive", "--prefix=other/", "-o", directory / "other.tar", commit]
        subprocess.run(archive, cwd=REPOSITORY, check=True)
        subprocess.run(["tar", "xf", "other.tar"], cwd=directory, check=True)
        versions.insert(0, Version(commit, directory / "other", directory / "other-home"))
    for _, checkout, home in versions:
        home.mkdir()
        (home / "models").symlink_to(get_models_directory())
        time_python(checkout, home, "-c", ENROLMENT_SCRIPT, detector, *map(Path.resolve, enrolment_videos))
    return versions


def _resolve_detector(text: str) -> str:
    return str(Path(text).resolve()) if Path(text).exists() else text
