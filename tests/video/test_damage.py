import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.video.files import VideoFile
from gaitcli.video.h264 import has_frame_number_gap
from tests.footage import write_video

FRAMES = [
    np.roll(np.arange(64, dtype=np.uint8) * 4, index)[None, :, None].repeat(64, 0).repeat(3, 2)
    for index in range(60)
]
H264_OPTIONS = {"g": "25", "bf": "0", "sc_threshold": "0"}
HEVC_OPTIONS = {"x265-params": "keyint=25:min-keyint=25:bframes=0:scenecut=0:open-gop=0:log-level=none"}


def drop_packets(source, output, indices):
    """Remux the video `source` to `output` without the packets at `indices`, and return `output`."""
    with av.open(source) as reader, av.open(output, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for index, packet in enumerate(reader.demux(video=0)):
            if packet.size and index not in indices:
                packet.stream = stream
                writer.mux(packet)
    return output


def read_damage(path):
    """Return the indices of the damaged frames of the video at `path`, and whether it has a note on that."""
    video = VideoFile(path)
    indices = [round(frame.time * 25) for frame in video if frame.is_damaged]
    return indices, any("corrupt" in note for note in video.notes)


@pytest.mark.parametrize("suffix", ["ts", "mp4", "mkv"])
@pytest.mark.parametrize(
    "options", [{}, {"preset": "fast", "x264-params": "cqm=jvt"}], ids=["baseline", "high"]
)
def test_lost_h264_frames_damage_those_up_to_the_next_key_frame(tmp_path, suffix, options):
    source = write_video(tmp_path / f"whole.{suffix}", FRAMES, options=H264_OPTIONS | options)
    assert read_damage(source) == ([], False)
    assert read_damage(drop_packets(source, tmp_path / f"lost.{suffix}", [30, 31])) == (
        [29, *range(32, 50)],
        True,
    )


@pytest.mark.parametrize("lost_index", [25, 50])
def test_lost_hevc_key_frame_is_noted(tmp_path, lost_index):
    source = write_video(tmp_path / "whole.ts", FRAMES, codec="libx265", options=HEVC_OPTIONS)
    indices, has_note = read_damage(drop_packets(source, tmp_path / "lost.ts", [lost_index]))
    assert has_note and set(indices) <= set(range(lost_index - 1, 60))
    assert lost_index == 50 or {24, 50} <= set(indices)


@pytest.mark.parametrize("b_frames", ["0", "3"])
@pytest.mark.parametrize("suffix", ["ts", "mkv"])
def test_frames_skipped_before_encoding_are_no_damage(tmp_path, suffix, b_frames):
    times = np.cumsum(np.random.default_rng(0).choice([0.04, 0.04, 0.2], len(FRAMES)))
    options = {"preset": "fast", "bf": b_frames}
    assert read_damage(write_video(tmp_path / f"clip.{suffix}", FRAMES, times=times, options=options)) == (
        [],
        False,
    )


@given(st.sampled_from([b"", b"\1", b"\0\0\1\x67"]), st.binary(), st.binary(), st.binary())
def test_malformed_headers_raise_no_error(prefix, extradata, previous, current):
    assert has_frame_number_gap(prefix + extradata, b"\0\0\1\x41" + previous, b"\0\0\1\x41" + current) in (
        True,
        False,
    )
