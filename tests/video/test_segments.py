from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.video.inputs import SourceError
from gaitcli.video.segment_names import parse_segment_name
from gaitcli.video.segments import BOUNDARY_FRAME_COUNT, JoinedRecording, SegmentFile, is_continuous
from tests import recorder
from tests.footage import write_video

TIMED, COUNTED = (parse_segment_name(Path(name)) for name in ("20300630_091800.mp4", "out001.mp4"))


@pytest.fixture(scope="module")
def walk_path(tmp_path_factory):
    return recorder.encode_walk(tmp_path_factory.mktemp("walk") / "ada.mp4", "ada")


@pytest.mark.parametrize(
    ("first", "second", "is_next"),
    [
        ("door_20300630_091800.mp4", "door_20300630_091810.mp4", True),
        ("door_20300630_091800.mp4", "door_20300630_091811.mp4", True),
        ("door_20300630_091800.mp4", "door_20300630_091812.mp4", False),
        ("door_20300630_091800.mp4", "door_20300630_091805.mp4", False),
        ("door_20300630_091800.mp4", "yard_20300630_091810.mp4", False),
        ("1/20300630_091800.mp4", "2/20300630_091810.mp4", False),
        ("door/2030/06/30/20300630235955.ts", "door/2030/07/01/20300701000005.ts", True),
        ("2030-06-30_09-18-00-123456.mp4", "2030-06-30_09-18-10-654321.mp4", True),
        ("ch1_20300630091800_20300630091810.dav", "ch1_20300630091810_20300630091820.dav", True),
        ("2030-06-30/23/door/59.55.mp4", "2030-07-01/00/door/00.05.mp4", True),
        ("2030-06-30/09/door/18.00.mp4", "2030-06-30/09/yard/18.10.mp4", False),
        ("2030-06-30/09/door/18.00.mp4", "2030-06-30/09/door@sub/18.10.mp4", False),
        ("out009.ts", "out010.ts", True),
        ("out009.ts", "out011.ts", False),
        ("a/out009.ts", "b/out010.ts", False),
        ("alice.mp4", "alice.mp4", False),
    ],
)
def test_only_adjacent_names_of_one_camera_are_consecutive(first, second, is_next):
    assert parse_segment_name(Path(first)).is_followed_by(parse_segment_name(Path(second)), 10) == is_next


def test_frigate_path_is_utc_even_when_relative(tmp_path, monkeypatch):
    (directory := tmp_path / "2030-06-30" / "09" / "door@sub").mkdir(parents=True)
    monkeypatch.chdir(directory)
    name = parse_segment_name(Path("18.04.mp4"))
    assert (name.camera, name.is_substream) == ("door", True)
    assert name.start_time == datetime(2030, 6, 30, 9, 18, 4, tzinfo=UTC).timestamp()


def test_image_is_continuous_only_at_a_true_boundary(walk_path):
    frames, count = list(SegmentFile(walk_path)), BOUNDARY_FRAME_COUNT
    for name in TIMED, COUNTED:
        assert is_continuous(name, frames[70 - count : 70], frames[70:][:count])
        assert not is_continuous(name, frames[70 - count : 70], frames[95:][:count])
    still_frames = frames[:count]
    assert is_continuous(TIMED, still_frames, still_frames)
    assert not is_continuous(COUNTED, still_frames, still_frames)


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
def test_joined_segments_have_the_frames_of_the_uncut_video(walk_path, tmp_path, suffix):
    paths = recorder.split_video(walk_path, tmp_path / "segments", 3, suffix)
    joined, uncut = list(JoinedRecording(paths, None)), list(SegmentFile(walk_path))
    assert len(paths) == 2 and [f.time for f in joined] == pytest.approx([f.time for f in uncut])
    assert np.array_equal([f.thumbnail for f in joined], [f.thumbnail for f in uncut])
    last_frames = SegmentFile(paths[0]).read_last_frames()
    assert np.array_equal([f.thumbnail for f in last_frames], [f.thumbnail for f in uncut[68:75]])


@pytest.fixture(scope="module", params=[".ts", ".mkv", ".mp4"])
def streamable_path(request, walk_path):
    options = ("-movflags", "faststart") if request.param == ".mp4" else ()
    return recorder.remux_video(walk_path, walk_path.with_name(f"streamable{request.param}"), *options)


@given(fraction=st.floats(0.3, 0.999), is_preallocated=st.booleans())
def test_fingerprint_of_an_incomplete_file_is_a_prefix(streamable_path, fraction, is_preallocated):
    content, path = streamable_path.read_bytes(), streamable_path.with_stem("partial")
    path.write_bytes(content[: int(len(content) * fraction)].ljust(len(content) * is_preallocated, b"\0"))
    partial, complete = (SegmentFile(video).compute_fingerprint() for video in (path, streamable_path))
    assert partial.head == complete.head and complete.checksums.startswith(partial.checksums)
    assert partial.checksums


def test_fingerprint_of_a_complete_clip_is_no_prefix_of_a_longer_one(tmp_path):
    frames = [np.full((32, 32, 3), index * 9, np.uint8) for index in range(20)]
    paths = [write_video(tmp_path / f"{n}.mp4", frames[:n], options={"bf": "0"}) for n in (10, 20)]
    short, long = (SegmentFile(path).compute_fingerprint() for path in paths)
    assert short.checksums[:10] == long.checksums[:10] and not long.checksums.startswith(short.checksums)


def test_file_with_only_a_header_has_no_fingerprint(streamable_path, tmp_path):
    path = recorder.write_file(tmp_path / streamable_path.name, streamable_path.read_bytes()[:700])
    with pytest.raises(SourceError):
        SegmentFile(path).compute_fingerprint()
