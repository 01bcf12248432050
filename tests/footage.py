"""Test footage: reads the example clips, encodes videos in many formats, and draws stick-figure masks."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

CLIP_DIRECTORY = Path(__file__).resolve().parents[1] / "examples" / "clips"
FAST_CODEC_OPTIONS = {
    "libx264": {"preset": "ultrafast", "crf": "16", "bf": "2"},
    "libx265": {"preset": "ultrafast", "crf": "16", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "16"},
}


def read_frames(path):
    """Return every frame of the video at `path` as an RGB array."""
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def write_video(
    path, frames, *, times=None, fps=25, codec="libx264", pixel_format="yuv420p", options=None,
    muxer_options=None, size=None, sample_aspect_ratio=None, rotation=0, audio=False, cover_art=False,
):  # fmt: skip
    """Encode the RGB `frames` to `path`, and return `path`.

    `times` are timestamps in seconds, for a variable frame rate. `size` is the stored width and height.
    """
    codec_options = FAST_CODEC_OPTIONS.get(codec, {"qmax": "3"}) | (options or {})
    with av.open(str(path), "w", options=muxer_options) as container:
        if cover_art:
            cover_stream = container.add_stream("mjpeg", width=1024, height=1024, pix_fmt="yuvj420p")
            cover_stream.disposition = av.stream.Disposition.attached_pic
        stream = container.add_stream(codec, fps, options=codec_options)
        stream.codec_context.width, stream.codec_context.height = size or frames[0].shape[1::-1]
        stream.codec_context.pix_fmt = pixel_format
        time_base = stream.codec_context.time_base = 1 / Fraction(fps if times is None else 1000)
        if sample_aspect_ratio:
            stream.codec_context.sample_aspect_ratio = sample_aspect_ratio
        if rotation:
            stream.set_display_rotation(rotation)
        if audio:
            audio_stream = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * 5), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio_stream.encode(silence) + audio_stream.encode())
        if cover_art:
            cover = av.VideoFrame.from_ndarray(np.zeros((8, 8, 3), np.uint8))
            container.mux(cover_stream.encode(cover) + cover_stream.encode())
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts, frame.time_base = index if times is None else round(times[index] * 1000), time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def draw_stick_walker(frame_count, fps=25, steps_per_second=1.9, stride=35, foot_lift=0, arm_swing=0):
    """Return masks [frame_count, 240, 160]. `stride`, `foot_lift` and `arm_swing` are in pixels."""
    masks = np.zeros((frame_count, 240, 160), np.uint8)
    for index, mask in enumerate(masks):
        phase = np.sin(np.pi * steps_per_second * index / fps)
        cv2.circle(mask, (80, 42), 12, 255, -1)
        cv2.line(mask, (80, 68), (80, 115), 255, 30)
        for side in (-1, 1):
            foot = 80 + side * (9 + stride * phase), 195 - foot_lift * max(side * phase, 0)
            cv2.line(mask, (80 + side * 8, 120), np.round(foot).astype(int).tolist(), 255, 13)
            cv2.line(mask, (80, 65), (80 + round(side * arm_swing * abs(phase)), 100), 255, 12)
    return masks


def draw_stick_runner(frame_count, steps_per_second):
    """Return masks as `draw_stick_walker` does, with bent knees and raised heels."""
    masks = np.zeros((frame_count, 240, 160), np.uint8)
    for index, mask in enumerate(masks):
        cv2.circle(mask, (84, 42), 12, 255, -1)
        cv2.line(mask, (84, 68), (80, 115), 255, 30)
        for phase in np.pi * (steps_per_second * index / 25 + np.arange(2)):
            thigh_angle = 0.25 + 0.55 * np.sin(phase)
            shin_angle = thigh_angle - 1.15 - 0.7 * np.cos(phase)
            knee = np.array([80, 120]) + 42 * np.array([np.sin(thigh_angle), np.cos(thigh_angle)])
            foot = knee + 42 * np.array([np.sin(shin_angle), np.cos(shin_angle)])
            cv2.polylines(mask, [np.array([(80, 120), knee, foot], np.int32)], False, 255, 15)
    return masks
