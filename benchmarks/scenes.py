"""Composes 1080p camera footage in which any number of people walk at once."""

import argparse
import math
import subprocess
from pathlib import Path

import numpy as np
from common import REPOSITORY

from gaitcli.video.files import VideoFile
from gaitcli.video.frame import crop_window
from gaitcli.walk import FPS

SCENE_SIZE = np.array([1920, 1080])
CAMERA_OPTIONS = ["-preset", "veryfast", "-tune", "zerolatency", "-pix_fmt", "yuv420p"]
X264_OPTIONS = ["-c:v", "libx264", *CAMERA_OPTIONS]
X265_OPTIONS = ["-c:v", "libx265", *CAMERA_OPTIONS, "-x265-params", "log-level=none:scenecut=0"]
# Static noise restores the fine detail that makes a real key frame large. Temporal noise is the sensor's.
NOISE_FILTER = "format=yuv420p,noise=c0s=10,noise=c0s=4:c0f=t"


def add_scene_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `compose_scene` takes."""
    clips = [REPOSITORY / f"examples/clips/{name}-2.mp4" for name in ("ada", "ben", "cleo")]
    parser.add_argument("--walks", type=Path, nargs="+", default=clips, help="videos from a static camera")
    parser.add_argument("--pause", type=float, default=1, help="seconds of empty scene between passes")
    parser.add_argument("--codec", choices=["h264", "hevc"], default="h264")
    parser.add_argument("--gop", type=float, default=2, help="seconds between key frames")
    parser.add_argument("--crf", help="a constant quality, in place of a constant bit rate of 4 Mbit/s")


def read_frames(path: Path) -> list[np.ndarray]:
    return [frame.to_rgb() for frame in VideoFile(path)]


def compose_scene(output: Path, person_count: int, args: argparse.Namespace) -> float:
    """Write one period of a scene to `output`, and return its duration in seconds.

    The image is a grid. Each of its first `person_count` cells shows one of `args.walks`, in rotation, and
    then its background. `args` has the options of `add_scene_options`.
    """
    side = math.ceil(math.sqrt(max(person_count, 1)))
    clips = [read_frames(path) for path in args.walks[: side**2]]
    backgrounds = [np.median(clip[::4], axis=0).astype(np.uint8) for clip in clips]
    gop_size = round(args.gop * FPS)
    frame_count = max(map(len, clips)) + round(args.pause * FPS) if person_count else 2 * gop_size

    def draw_cell(cell_index: int, frame_index: int) -> np.ndarray:
        clip, background = clips[cell_index % len(clips)], backgrounds[cell_index % len(clips)]
        image = clip[frame_index] if cell_index < person_count and frame_index < len(clip) else background
        size = np.array(image.shape[1::-1])
        window_size = SCENE_SIZE * (size / SCENE_SIZE).max()
        window = np.concatenate([size - window_size, size + window_size]) / 2
        return crop_window(image, window, (SCENE_SIZE // side).tolist())

    size = "{}x{}".format(*SCENE_SIZE // side * side)
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-r", FPS, "-i", "-", "-vf", NOISE_FILTER]
    rate = ["-crf", args.crf] if args.crf else ["-b:v", "4M", "-maxrate", "4M", "-bufsize", "4M"]
    encoder = [*(X264_OPTIONS if args.codec == "h264" else X265_OPTIONS), "-g", gop_size, "-sc_threshold", 0]
    command = ["ffmpeg", "-v", "error", *source, *encoder, *rate, output]
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE) as ffmpeg:
        for frame_index in range(frame_count):
            cells = [draw_cell(cell_index, frame_index) for cell_index in range(side**2)]
            rows = [np.hstack(cells[start : start + side]) for start in range(0, side**2, side)]
            ffmpeg.stdin.write(np.vstack(rows).data)
    return frame_count / FPS
