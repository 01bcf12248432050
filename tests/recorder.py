"""Writes walks as a recorder would, with ffmpeg's muxers."""

import subprocess
from datetime import UTC, datetime

from tests.clips import get_clip_path
from tests.processes import find_program

CLIP_SECONDS = 6  # of the result of `encode_walk`


def run_ffmpeg(*arguments):
    """Run ffmpeg with `arguments`, and fail if it does."""
    command = [find_program("ffmpeg"), "-nostdin", "-v", "error", "-y", *map(str, arguments)]
    subprocess.run(command, check=True)


def encode_walk(path, name):
    """Write `name` crossing a scene that is empty before and after, with a key frame every second."""
    padding = "tpad=start_duration=1:start_mode=clone:stop_duration=1:stop_mode=clone"
    filters = f"crop=360:288:140:0,scale=240:192,{padding}"
    codec = "-c:v", "libx264", "-preset", "veryfast", "-crf", 18, "-x264-params", "repeat-headers=1"
    run_ffmpeg("-i", get_clip_path(name, 2), "-vf", filters, *codec, "-g", 25, "-sc_threshold", 0, path)
    return path


def remux_video(video, path, *options, serial_number=0):
    """Copy the frames of `video` to `path`. Each `serial_number` gives different packets. Return `path`."""
    bitstream_filter = f"h264_metadata=sei_user_data={'0' * 32}+{serial_number}"
    run_ffmpeg("-i", video, "-c", "copy", "-bsf:v", bitstream_filter, *options, path)
    return path


def split_video(video, directory, seconds, suffix=".mp4", serial_number=0):
    """Write `video` to the new `directory` in segments of `seconds`, and return their paths in order."""
    directory.mkdir(parents=True)
    options = "-f", "segment", "-segment_time", seconds, "-reset_timestamps", 1, "-segment_time_delta", 0.05
    remux_video(video, directory / f"%03d{suffix}", *options, serial_number=serial_number)
    return sorted(directory.iterdir())


def format_frigate_path(camera, start_time):
    """Return the relative path at which Frigate stores the segment that starts at the Unix `start_time`."""
    return f"{datetime.fromtimestamp(start_time, UTC):%Y-%m-%d/%H/{camera}/%M.%S}.mp4"


def format_timed_name(camera, start_time, suffix=".mp4"):
    """Return a file name with `camera` and the Unix `start_time` in the local time zone."""
    return f"{camera}_{datetime.fromtimestamp(start_time):%Y%m%d_%H%M%S}{suffix}"


def write_file(path, content):
    """Write the bytes `content` to `path`, creating its directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
