import pickle

from gaitcli.video.inputs import SourceError, list_videos


def test_list_videos_returns_visible_videos_in_natural_order(tmp_path):
    for name in "walk10.MOV", "walk9.mp4", "._walk9.mp4", "notes.txt", "x.264", "y.hevc", "z.mjpeg":
        (tmp_path / name).touch()
    expected = ["walk9.mp4", "walk10.MOV", "x.264", "y.hevc", "z.mjpeg"]
    assert [path.name for path in list_videos(tmp_path)] == expected


def test_source_error_keeps_its_fields_when_pickled():
    error = pickle.loads(pickle.dumps(SourceError("a.mp4", "too slow", parameters=("fps",))))
    assert (error.source, error.reason, error.parameters) == ("a.mp4", "too slow", ("fps",))
    assert str(error) == "a.mp4: too slow"
