import threading
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gaitcli.errors import InputError
from gaitcli.video.clock import compute_frame_index
from gaitcli.video.files import VideoFile
from gaitcli.video.inputs import MAX_SIDE, MAX_VIDEO_BYTES, SourceError
from tests.footage import write_video

allow_shared_tmp_path = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def create_indexed_frames(count):
    """Return `count` noisy frames whose mean brightness encodes their index."""
    noise = np.random.default_rng(0).integers(0, 20, (count, 48, 64, 3))
    return (noise + 2 * np.arange(count)[:, None, None, None]).astype(np.uint8)


def decode_index(frame):
    """Return the index that `create_indexed_frames` encoded in `frame`."""
    return round((frame.to_rgb().mean() - 9) / 2)


def write_mjpeg(directory):
    return write_video(
        directory / "v.mjpeg", create_indexed_frames(21), codec="mjpeg", pixel_format="yuvj420p"
    )


@allow_shared_tmp_path
@given(st.lists(st.integers(4, 150), min_size=1, max_size=40))
def test_variable_rate_video_yields_nearest_frame_per_index(tmp_path, intervals_ms):
    times = np.cumsum([0, *intervals_ms]) / 1000
    images = create_indexed_frames(len(times))
    path = write_video(tmp_path / "v.mkv", images, times=times, codec="ffv1", pixel_format="bgr0")
    frames = list(VideoFile(path))
    indices = [compute_frame_index(frame.time) for frame in frames]
    assert indices == sorted(set(indices))
    assert all(np.abs(np.array(indices) / 25 - time).min() < 0.0201 for time in times)
    for frame, index in zip(frames, indices, strict=True):
        assert frame.time == pytest.approx(times[decode_index(frame)])
        assert abs(frame.time - index / 25) < np.abs(times - index / 25).min() + 1e-6


@pytest.fixture(params=["v.mp4", "v.mkv", "v.avi", "v.ts"])
def video_path(request, tmp_path):
    """A file of 100 frames, in each container that remains readable after truncation."""
    muxer_options = {"movflags": "faststart"} if request.param == "v.mp4" else None
    return write_video(tmp_path / request.param, create_indexed_frames(100), muxer_options=muxer_options)


def test_intact_file_yields_all_frames_without_notes(video_path):
    video = VideoFile(video_path)
    assert len(list(video)) == 100
    assert video.notes == []


def test_truncated_file_yields_remaining_frames_with_note(video_path):
    video_path.write_bytes(video_path.read_bytes()[: video_path.stat().st_size * 6 // 10])
    video = VideoFile(video_path)
    assert 40 < len(list(video)) < 70
    assert "truncated" in video.notes[0]


def test_concatenated_recordings_continue_across_resolution_change(tmp_path):
    parts = [
        write_video(tmp_path / f"{side}.ts", create_indexed_frames(50), size=(side, side))
        for side in (64, 96)
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = list(VideoFile(tmp_path / "joined.ts"))
    assert [compute_frame_index(frame.time) for frame in frames] == list(range(100))
    assert [frame.to_rgb().shape[0] for frame in frames] == [64] * 50 + [96] * 50


@pytest.mark.parametrize(("name", "codec"), [("v.h264", "libx264"), ("v.hevc", "libx265")])
@pytest.mark.parametrize("fps", [12, Fraction(25, 2), 13, 30])
def test_raw_stream_uses_codec_frame_rate(tmp_path, name, codec, fps):
    video = VideoFile(write_video(tmp_path / name, create_indexed_frames(26), fps=fps, codec=codec))
    assert list(video)[-1].time == pytest.approx(25 / fps, abs=0.04)
    assert video.notes == []


def test_file_without_timing_gets_note_about_fps(tmp_path):
    video = VideoFile(write_mjpeg(tmp_path))
    assert len(list(video)) == 21
    assert "set fps" in video.notes[0]


def test_fps_overrides_timing_with_or_without_timestamps(tmp_path):
    for path in write_mjpeg(tmp_path), write_video(tmp_path / "v.mp4", create_indexed_frames(21)):
        video = VideoFile(path, fps=10)
        assert list(video)[-1].time == pytest.approx(2)
        assert video.notes == []


@pytest.mark.parametrize("name", ["v.mkv", "v.ts"])
def test_constant_timestamps_fall_back_to_codec_frame_rate(tmp_path, name):
    original = write_video(tmp_path / "original.mp4", create_indexed_frames(30), options={"bf": "0"})
    with av.open(str(original)) as source, av.open(str(tmp_path / name), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.time_base = stream, Fraction(1, 90_000)
            packet.pts = packet.dts = index if name == "v.ts" else 0  # MPEG-TS rejects equal timestamps
            target.mux(packet)
    assert [compute_frame_index(frame.time) for frame in VideoFile(tmp_path / name)] == list(range(30))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flips", [{}, {"hflip": True}, {"vflip": True}])
def test_display_matrix_is_applied(tmp_path, degrees, flips):
    stored = np.zeros((48, 64, 3), np.uint8)
    stored[:16, :24] = 255
    with av.open(str(tmp_path / "v.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48)
        stream.set_display_rotation(degrees, **flips)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(stored)) + stream.encode())
    expected = np.rot90(stored, degrees // 90)
    expected = expected[:, ::-1] if "hflip" in flips else expected[::-1] if flips else expected
    (frame,) = VideoFile(tmp_path / "v.mp4")
    assert frame.size == expected.shape[1::-1]
    assert np.abs(frame.to_rgb().astype(int) - expected).mean() < 5


@pytest.mark.parametrize("matrix", ["YCgCo", "bt2020c"])
def test_unsupported_colorspace_preserves_luminance(tmp_path, matrix):
    options = {"x264-params": f"colormatrix={matrix}"}
    frames = list(VideoFile(write_video(tmp_path / "v.mp4", create_indexed_frames(20), options=options)))
    assert decode_index(frames[12]) == 12


def test_largest_video_stream_is_read_with_note(tmp_path):
    (image,) = create_indexed_frames(1)
    with av.open(str(tmp_path / "v.mkv"), "w") as container:
        for stream in [container.add_stream("libx264", 25, width=side, height=side) for side in (32, 64)]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)) + stream.encode())
    video = VideoFile(tmp_path / "v.mkv")
    assert [frame.size for frame in video] == [(64, 64)]
    assert "2 video streams" in video.notes[0]


@allow_shared_tmp_path
@given(st.sampled_from(["v.mp4", "v.mkv", "v.avi", "v.ts"]), st.integers(0, 2**32))
def test_corrupt_file_yields_valid_frames_or_input_error(tmp_path, name, seed):
    data = np.fromfile(write_video(tmp_path / name, create_indexed_frames(20)), np.uint8)
    rng = np.random.default_rng(seed)
    data[rng.integers(0, len(data), 60)] = rng.integers(0, 256, 60)
    data.tofile(tmp_path / name)
    with suppress(InputError):
        assert all(frame.to_rgb().shape[1::-1] == frame.size for frame in VideoFile(tmp_path / name))


def write_audio_only(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(stream.encode(silence) + stream.encode())


def write_playlist(path):
    write_video(path.with_name("other.ts"), create_indexed_frames(5))
    path.write_text("ffconcat version 1.0\nfile other.ts\n")


def write_without_index(path):
    path.write_bytes(write_video(path, create_indexed_frames(50)).read_bytes()[:9000])


def write_oversized_frame(path):
    write_video(path, create_indexed_frames(1), size=(MAX_SIDE + 16, 16))


def write_oversized_file(path):
    with path.open("wb") as file:
        file.truncate(MAX_VIDEO_BYTES + 1)


@pytest.mark.parametrize(
    ("create_input", "reason"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "not a file"),
        (lambda path: path.write_text("minutes of the meeting\n" * 99), "not a video"),
        (write_without_index, "truncated before its index"),
        (write_playlist, "not a video"),
        (write_audio_only, "no video stream"),
        (write_oversized_frame, "over the limit of 8192"),
        (write_oversized_file, "over the limit of 256 GB"),
    ],
)
def test_invalid_input_raises_source_error(create_input, reason, tmp_path):
    path = tmp_path / "v.mp4"
    create_input(path)
    with pytest.raises(SourceError) as raised:
        VideoFile(path)
    assert raised.value.source == str(path)
    assert reason in raised.value.reason


def test_closing_iterator_stops_decoder_thread(tmp_path):
    initial_threads = set(threading.enumerate())
    frames = iter(VideoFile(write_video(tmp_path / "v.mp4", create_indexed_frames(100))))
    next(frames)
    frames.close()
    assert set(threading.enumerate()) <= initial_threads
