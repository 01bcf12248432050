import shutil
from pathlib import Path

import pytest

from gaitcli import Gait
from gaitcli.api.segment_joining import SUBSTREAM_NOTE
from gaitcli.video.files import VideoFile
from tests import recorder

START_TIME = 1_900_000_800 - 3  # the second segment is in the next hour


@pytest.fixture(scope="module")
def split_walk(tmp_path_factory, populated_home):
    """A home in which one walk was identified uncut and in two segments, those segments and that answer."""
    directory = tmp_path_factory.mktemp("split")
    home = shutil.copytree(populated_home, directory / "home", symlinks=True)
    video = recorder.encode_walk(directory / "uncut.mp4", "ben")
    segments = recorder.split_video(video, directory / "segments", 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(home))
        gait = Gait()
        (uncut_answer,) = gait.identify(video).tracks
        list(gait.identify_all(segments))
    return home, [path.read_bytes() for path in segments], uncut_answer


@pytest.fixture
def write_segments(split_walk, monkeypatch, tmp_path):
    """A function that writes the two cached segments under two relative paths, and returns their paths."""
    home, contents, _ = split_walk
    monkeypatch.setenv("GAIT_HOME", str(home))
    return lambda *names: [
        recorder.write_file(tmp_path / name, content) for name, content in zip(names, contents, strict=True)
    ]


def test_walk_across_a_boundary_gets_the_uncut_answer_once(split_walk, write_segments, run_gait, tmp_path):
    paths = write_segments(*(recorder.format_timed_name("door", START_TIME + shift) for shift in (0, 3)))
    result, uncut = (
        run_gait("identify", tmp_path, "--json", "--report", tmp_path / "report.html"),
        split_walk[2],
    )
    first, second = result.records
    assert result.status == 0 and [first["video"], second["video"]] == list(map(str, paths))
    (track,) = first["tracks"]
    assert (track["id"], track["start"], track["end"]) == ("ben", uncut.start, uncut.end) and uncut.end > 3
    assert track["candidates"][0]["score"] == pytest.approx(uncut.candidates[0].score, abs=1e-3)
    assert not second["tracks"] and second["notes"] == [
        f"track 1 continues from {paths[0]}, and is reported there"
    ]
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


def test_repeated_search_decodes_nothing_in_any_order_and_with_jobs(write_segments, monkeypatch):
    paths = write_segments("000.mp4", "001.mp4")
    monkeypatch.setattr(VideoFile, "__init__", None)
    results = list(Gait().identify_all(paths))
    assert [result.names for result in results] == [["ben"], []]
    assert list(Gait().identify_all(paths[::-1], jobs=2)) == results[::-1]


def test_frigate_tree_gives_one_sighting_for_each_camera(write_segments, tmp_path):
    for camera in "door", "door@sub", "yard":
        write_segments(*(recorder.format_frigate_path(camera, START_TIME + shift) for shift in (0, 3)))
    results = list(Gait().identify_all(tmp_path, recursive=True))
    sightings = [(Path(result.video).parent.name, result.recorded) for result in results if result.tracks]
    assert sightings == [(camera, "2030-03-17T17:59:57+00:00") for camera in ("door", "yard")]
    assert [result.notes == [SUBSTREAM_NOTE] for result in results] == [False, True, False] * 2


@pytest.mark.parametrize(("camera", "shift"), [("yard", 3), ("door", 8), ("door", -3)])
def test_other_cameras_gaps_and_unrelated_clips_are_not_joined(write_segments, camera, shift):
    names = (
        recorder.format_timed_name("door", START_TIME),
        recorder.format_timed_name(camera, START_TIME + shift),
    )
    paths, gait = write_segments(*names), Gait()
    results = list(gait.identify_all(paths))
    assert results == [gait.identify(path) for path in paths] and all(result.tracks for result in results)
