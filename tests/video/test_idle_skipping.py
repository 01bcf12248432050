"""Skipping of idle GOPs, on streams from real encoders. A dark rectangle stands for the walker."""

import threading
from contextlib import closing
from functools import cache
from itertools import takewhile

import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaitcli.config.schema import Config, SourceConfig
from gaitcli.video import idle_skipping
from gaitcli.video.clock import MAX_LIVE_GAP_SECONDS, TimestampNormalizer
from gaitcli.video.decode import Decoder
from gaitcli.video.live import ReceivedFrame, StreamDiscontinuity
from gaitcli.watch.frame_buffer import FrameBuffer
from gaitcli.watch.sources import create_idle_policy, create_sources
from tests.footage import write_video
from tests.processes import wait_until
from tests.video.test_damage import drop_packets
from tests.watch.test_streams import serve_content

FPS, FRAME_COUNT, WALK_FRAME_COUNT = 10, 200, 21
BACKGROUND = cv2.resize(np.random.default_rng(0).integers(120, 200, (6, 8), np.uint8), (96, 64))
CBR = "bitrate=40:vbv-maxrate=40:vbv-bufsize=8"
ENCODERS = {  # the codec, and its parameters without the key-frame interval
    "h264": ("libx264", "bframes=0"),
    "h264 open GOP": ("libx264", "bframes=3:open-gop=1"),
    "h264 CBR": ("libx264", f"bframes=0:nal-hrd=cbr:{CBR}"),
    "h264 intra refresh": ("libx264", "bframes=0:intra-refresh=1"),
    "hevc open GOP": ("libx265", "bframes=3:open-gop=1:log-level=none"),
    "hevc CBR": ("libx265", f"bframes=0:strict-cbr=1:log-level=none:{CBR}"),
}


@pytest.fixture(scope="module")
def encode_scene(tmp_path_factory):
    @cache
    def encode(encoder="h264", gop_size=20, start=None, noise_level=6):
        """Return a video in which the walker is visible from the frame `start`."""
        noise = np.random.default_rng(0).integers(
            -noise_level, noise_level + 1, (FRAME_COUNT, *BACKGROUND.shape)
        )
        noise[np.arange(FRAME_COUNT) // 20 % 2 == 0] //= 3  # the packet sizes vary from one GOP to the next
        frames = (BACKGROUND + noise).astype(np.uint8)
        for step in range(WALK_FRAME_COUNT if start else 0):
            frames[start + step, 12:52, 4 * step : 4 * step + 12] = 20
        codec, parameters = ENCODERS[encoder]
        parameters += f":keyint={gop_size}:min-keyint={gop_size}:scenecut=0"
        options = {"preset": "ultrafast", "crf": "-1" if "CBR" in encoder else "23"}
        options[f"{codec.removeprefix('lib')}-params"] = parameters
        path = tmp_path_factory.mktemp("scene") / "scene.ts"
        return write_video(path, frames[..., None].repeat(3, 3), fps=FPS, codec=codec, options=options)

    return encode


def read_stream(path, is_occupied=False, **source_settings):
    """Return the received frames by their index in the video, after checking their order."""
    policy = create_idle_policy(SourceConfig(**source_settings))
    policy.is_occupied = is_occupied
    with closing(av.open(path)) as container:
        decoder, normalizer = Decoder(container, path), TimestampNormalizer(MAX_LIVE_GAP_SECONDS)
        items = idle_skipping.IdleSkipper(decoder, normalizer, policy).read_items()
        received = [item for item in items if isinstance(item, ReceivedFrame)]
        start_ticks, frame_ticks = decoder.stream.start_time, 1 / (FPS * decoder.stream.time_base)
    assert (np.diff([item.frame.time for item in received]) > 0).all()
    return {round((item.frame.av_frame.pts - start_ticks) / float(frame_ticks)): item for item in received}


@settings(max_examples=15)
@given(st.sampled_from(sorted(ENCODERS)), st.sampled_from([5, 20, 60]), st.integers(80, 170))
def test_every_frame_of_a_walk_is_decoded_exactly(encode_scene, encoder, gop_size, start):
    path = encode_scene(encoder, gop_size, start)
    with pytest.MonkeyPatch.context() as monkeypatch:  # as if the walker did not change the packet sizes
        monkeypatch.setattr(idle_skipping, "MAX_PACKET_GROWTH", np.inf)
        received = read_stream(path)
    expected = read_stream(path, max_skip_seconds=0)
    assert len(expected) == FRAME_COUNT
    for index in range(start, start + WALK_FRAME_COUNT):
        np.testing.assert_array_equal(received[index].frame.to_rgb(), expected[index].frame.to_rgb())
        assert not received[index].frame.is_damaged


@pytest.mark.parametrize("encoder", [name for name in ENCODERS if "intra refresh" not in name])
def test_idle_stream_yields_its_key_frames(encode_scene, encoder):
    received = read_stream(encode_scene(encoder))
    assert [index for index in received if 100 <= index <= 180] == list(range(100, 181, 20))


def test_nothing_is_skipped_in_long_gops_or_while_a_person_is_tracked(encode_scene):
    assert len(read_stream(encode_scene(gop_size=40))) == FRAME_COUNT
    assert len(read_stream(encode_scene(gop_size=40), max_skip_seconds=4)) < FRAME_COUNT * 0.7
    assert len(read_stream(encode_scene(), is_occupied=True)) == FRAME_COUNT
    assert len(read_stream(encode_scene("h264 intra refresh"))) == FRAME_COUNT


def test_larger_packets_resume_decoding_before_the_next_key_frame(encode_scene, monkeypatch):
    path = encode_scene(gop_size=10, start=113, noise_level=0)
    assert read_stream(path)[113].delay_seconds < 0.3
    monkeypatch.setattr(idle_skipping, "MAX_PACKET_GROWTH", np.inf)
    assert read_stream(path)[113].delay_seconds == pytest.approx(1.7, abs=0.15)


def test_lost_key_frame_resumes_decoding(encode_scene, tmp_path):
    received = read_stream(drop_packets(encode_scene(start=110), tmp_path / "lost.ts", [120]))
    assert set(range(110, 120)) <= set(received)


def test_loss_in_a_buffered_gop_damages_its_frames(encode_scene, tmp_path):
    received = read_stream(drop_packets(encode_scene(start=110), tmp_path / "lost.ts", [105, 106]))
    assert [index for index, item in received.items() if item.frame.is_damaged] == [104, *range(107, 120)]


@pytest.mark.parametrize(
    ("max_skip_seconds", "is_occupied", "is_skipped"), [(2, False, True), (0, False, False), (2, True, False)]
)
def test_configured_camera_skips_through_its_buffer(
    encode_scene, tmp_path, max_skip_seconds, is_occupied, is_skipped
):
    with serve_content(encode_scene().read_bytes()) as (port, _):
        table = {"url": f"http://127.0.0.1:{port}/video", "max_skip_seconds": max_skip_seconds}
        config = Config.from_document({"sources": {"door": table}}, tmp_path / "gait.toml")
        (source,) = create_sources([], config, tmp_path / "gallery.sqlite")
        source.idle_policy.is_occupied = is_occupied
        buffer, entries = FrameBuffer(source, threading.Event()), []

        def read_until_disconnected():
            entries.extend(iter(buffer.pop_entry, None))
            return any(isinstance(entry.item, StreamDiscontinuity) for entry in entries)

        wait_until(read_until_disconnected, interval=0.001)
        buffer.stop()
    frame_count = len(list(takewhile(lambda entry: isinstance(entry.item, ReceivedFrame), entries)))
    assert (frame_count + buffer.dropped_count < FRAME_COUNT / 2) == is_skipped
