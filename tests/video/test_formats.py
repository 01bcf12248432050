"""Each common encoding of a video yields the same walk and identity as a reference encoding."""

import struct
from fractions import Fraction
from functools import partial

import cv2
import numpy as np
import pytest

from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.recognition.embed import GaitModel
from gaitcli.video.files import VideoFile
from tests.footage import CLIP_DIRECTORY, read_frames, write_video

FRAME_COUNT = 40
NAMES = ("ada", "ben", "cleo")
PROBE_NAME = "ben"


def write_resampled(path, frames, fps):
    indices = [min(round(index * 25 / fps), FRAME_COUNT - 1) for index in range(FRAME_COUNT * fps // 25)]
    return write_video(path, [frames[index] for index in indices], fps=fps)


def write_rotated(path, frames, degrees):
    return write_video(path, [np.rot90(frame, -degrees // 90) for frame in frames], rotation=degrees)


def write_variable_rate(path, frames):
    indices = [index for index in range(FRAME_COUNT) if index < 20 or index % 3 != 1]
    return write_video(
        path, [frames[index] for index in indices], times=[7 + index / 25 for index in indices]
    )


def write_interlaced(path, frames):
    interlaced = [frame.copy() for frame in frames]
    for frame, next_frame in zip(interlaced, frames[1:], strict=False):
        frame[1::2] = next_frame[1::2]
    return write_video(path, interlaced, options={"x264-params": "tff=1"})


def write_wrong_frame_count(path, frames):
    data = bytearray(write_video(path, frames, codec="mpeg4").read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 7)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 7)
    path.write_bytes(data)
    return path


def write_latin1_metadata(path, frames):
    path.write_bytes(write_video(path, frames).read_bytes().replace(b"Lavf", b"L\xe9vf"))
    return path


def write_infrared(path, frames):
    noise = np.random.default_rng(0).normal(0, 2, (FRAME_COUNT, *frames[0].shape[:2], 1))
    gray = np.mean(frames, axis=3, keepdims=True) * 0.5 + 20 + noise
    return write_video(path, gray.astype(np.uint8).repeat(3, axis=3))


def write_scaled(path, frames, x_scale, y_scale, **options):
    height, width = frames[0].shape[:2]
    size = (round(width * x_scale / 2) * 2, round(height * y_scale / 2) * 2)
    return write_video(path, frames, size=size, **options)


def write_4k(path, frames):
    scale = 3840 / frames[0].shape[1]
    return write_scaled(path, frames[::2], scale, scale, fps=12)


VARIANT_WRITERS = {
    "90.mp4": partial(write_rotated, degrees=90),
    "180.mov": partial(write_rotated, degrees=180),
    "270.mp4": partial(write_rotated, degrees=270),
    "variable.mkv": write_variable_rate,
    "10fps.mp4": partial(write_resampled, fps=10),
    "30fps.mp4": partial(write_resampled, fps=30),
    "120fps.mp4": partial(write_resampled, fps=120),
    "interlaced.ts": write_interlaced,
    "wide-pixels.mp4": partial(write_scaled, x_scale=1 / 2, y_scale=1, sample_aspect_ratio=Fraction(2)),
    "10-bit.mov": partial(write_video, codec="libx265", pixel_format="yuv420p10le"),
    "4k.mp4": write_4k,
    "gray.mkv": partial(write_video, codec="ffv1", pixel_format="gray"),
    "infrared.mp4": write_infrared,
    "b-frames.avi": write_video,
    "wrong-count.avi": write_wrong_frame_count,
    "vp9.webm": partial(write_video, codec="libvpx-vp9"),
    "latin-1-title.mkv": write_latin1_metadata,
    "audio and cover [1] (散歩) %d: é.mp4": partial(write_video, audio=True, cover_art=True),
}


@pytest.fixture(scope="module")
def frames_by_name():
    return {name: read_frames(CLIP_DIRECTORY / f"{name}-1.mp4")[30 : 30 + FRAME_COUNT] for name in NAMES}


@pytest.fixture(scope="module")
def reference(frames_by_name, download_directory, tmp_path_factory):
    """The extractor, the model, the probe person's reference walk, and the embeddings of `NAMES`."""
    directory = tmp_path_factory.mktemp("reference")
    (directory / "models").symlink_to(download_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(directory))
        extractor, model = WalkExtractor(PerceptionSettings(device="cpu"), None), GaitModel()
        paths = [write_video(directory / f"{name}.mp4", frames_by_name[name]) for name in NAMES]
        walks = [extractor.extract_from_video(path).tracks[0].walks[0] for path in paths]
        return extractor, model, walks[NAMES.index(PROBE_NAME)], model.embed_walks(walks)


@pytest.mark.parametrize("filename", VARIANT_WRITERS)
def test_variant_yields_reference_walk(filename, frames_by_name, reference, tmp_path):
    extractor, model, reference_walk, embeddings = reference
    path = VARIANT_WRITERS[filename](tmp_path / filename, frames_by_name[PROBE_NAME])
    result = extractor.extract_from_video(path)
    ((walk,),) = [track.walks for track in result.tracks]
    assert result.notes == []
    assert abs(len(walk) - FRAME_COUNT) <= 3
    assert np.abs(walk.silhouettes.mean(axis=0) - reference_walk.silhouettes.mean(axis=0)).mean() < 4
    assert NAMES[(embeddings @ model.embed_walks([walk])[0]).argmax()] == PROBE_NAME


def test_interlaced_video_is_deinterlaced(frames_by_name, tmp_path):
    def measure_combing(image):
        return np.abs(cv2.Sobel(image[..., 1], cv2.CV_32F, 0, 2, ksize=1)).clip(40).mean() - 40

    path = write_interlaced(tmp_path / "interlaced.ts", frames_by_name[PROBE_NAME])
    assert measure_combing(list(VideoFile(path))[20].to_rgb()) < measure_combing(read_frames(path)[20]) / 3


@pytest.mark.parametrize("value", ["cuda:999", "drm", "nonexistent"])
def test_unusable_hardware_decoder_falls_back_with_one_warning(tmp_path, monkeypatch, caplog, value):
    monkeypatch.setenv("GAIT_HWACCEL", value)
    path = write_video(tmp_path / "clip.mp4", [np.zeros((32, 32, 3), np.uint8)] * 3)
    assert len(list(VideoFile(path)) + list(VideoFile(path))) == 6
    assert caplog.text.count(f"GAIT_HWACCEL={value} is unusable") == 1
