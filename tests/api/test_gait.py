import inspect
import runpy
from unittest.mock import Mock

import numpy as np
import pytest

import gaitcli
from gaitcli import Gait, InputError, UsageError
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.recognition.embed import GaitModel
from tests.clips import PEOPLE, REPOSITORY, get_clip_path, read_middle_frames

ADA_1, ADA_2 = get_clip_path("ada", 1), get_clip_path("ada", 2)
BEN_1, BEN_2 = get_clip_path("ben", 1), get_clip_path("ben", 2)
FRAME = np.zeros((48, 64, 3), np.uint8)


def test_public_signatures_are_inspectable():
    """Inspection evaluates annotations, which fails for a name that only type checkers import."""
    classes = [getattr(gaitcli, name) for name in gaitcli.__all__]
    members = [member for cls in classes for member in inspect.getmembers(cls, inspect.isfunction)]
    methods = [method for name, method in members if name.endswith("__") or not name.startswith("_")]
    assert gaitcli.Stream in [inspect.signature(method).return_annotation for method in methods]


def test_example_identifies_each_walker(warm_cache, capsys):
    runpy.run_path(str(REPOSITORY / "examples" / "enroll_and_identify.py"))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" (")[0] for line in lines] == [f"{name}-2.mp4: {name}" for name in PEOPLE]


def test_renamed_person_is_identified_by_new_name(warm_cache):
    gait = Gait()
    assert gait.enroll(ADA_1, "ada").added == 1
    gait.rename("ada", "Ada")
    assert gait.identify(ADA_1).names == ["Ada"]


def test_forgotten_person_is_restored_from_export(warm_cache, tmp_path):
    gait = Gait()
    gait.enroll(ADA_1, "ada")
    assert gait.export(tmp_path / "ada.zip", "ada").walks == 1
    assert (gait.forget("ada"), gait.people()) == (1, [])
    gait.restore(tmp_path / "ada.zip")
    assert gait.identify(ADA_1).names == ["ada"]


def test_missing_file_raises_input_error(enrolled_gallery):
    with pytest.raises(InputError, match="no such file"):
        Gait().identify("missing.mp4")


def test_enroll_selects_tracks_by_video_and_number(warm_cache):
    assert Gait().enroll([ADA_1, ADA_2], "ada", tracks=[f"{ADA_1}:1", "ada-2.mp4:1"]).added == 2


def test_identify_all_expands_directory(enrolled_gallery):
    results = Gait().identify_all(ADA_1.parent)
    assert [result.names for result in results][:4] == [["ada"], ["ada"], ["ben"], ["ben"]]


def test_cached_input_does_not_preload_model(warm_cache, monkeypatch):
    monkeypatch.setattr(GaitModel, "preload", preload := Mock())
    assert len(Gait().embed(ADA_2)) == 1
    preload.assert_not_called()


def test_uncached_input_preloads_model_before_processing_frames(monkeypatch):
    monkeypatch.setattr(GaitModel, "preload", preload := Mock())
    monkeypatch.setattr(WalkExtractor, "process_video", Mock(side_effect=InputError("interrupted")))
    with pytest.raises(InputError, match="interrupted"):
        Gait().embed(ADA_2)
    preload.assert_called_once()


def iter_with_shared_buffer(frames):
    buffer = np.empty_like(frames[0])
    for frame in frames:
        buffer[:] = frame
        yield buffer


def test_enroll_accepts_frames_that_share_a_buffer(warm_cache):
    gait = Gait()
    assert gait.enroll(iter_with_shared_buffer(read_middle_frames(ADA_2)), "ada", fps=25).added == 1
    assert gait.identify(ADA_1).names == ["ada"]


def test_enroll_accepts_paths_mixed_with_frame_arrays(warm_cache):
    assert Gait().enroll([BEN_1, np.array(read_middle_frames(BEN_2))], "ben").added == 2


def test_identify_accepts_frames_at_another_frame_rate(enrolled_gallery):
    frames = (frame for frame in read_middle_frames(BEN_2) for _ in range(2))
    assert Gait().identify(frames, fps=50).names == ["ben"]


def test_frames_and_path_have_similar_embeddings(warm_cache):
    gait = Gait()
    (from_frames,), (from_path,) = gait.embed(read_middle_frames(ADA_2)), gait.embed(ADA_2)
    assert np.linalg.norm(from_frames.vector) == pytest.approx(1)
    assert from_frames.vector @ from_path.vector > 0.9
    assert [len(walk) for walk in from_frames.walks] == [50]


@pytest.mark.parametrize(
    "call",
    [
        lambda gait: gait.identify(None),
        lambda gait: gait.identify(b"clip.mp4"),
        lambda gait: gait.identify(FRAME),
        lambda gait: gait.identify([FRAME / 255]),
        lambda gait: gait.identify([FRAME[..., 0]]),
        lambda gait: gait.identify([ADA_1, ADA_2]),
        lambda gait: gait.identify(ADA_1.parent),
        lambda gait: gait.identify([FRAME], fps=0),
        lambda gait: gait.identify(ADA_1, fps="25"),
        lambda gait: gait.embed([FRAME], silhouettes=True),
        lambda gait: gait.compare(7, ADA_1),
        lambda gait: gait.compare([FRAME], 7),
        lambda gait: gait.enroll(ADA_2, 7),
        lambda gait: gait.enroll([], "ada"),
        lambda gait: gait.enroll(ADA_2, "ada", tracks=1),
        lambda gait: gait.enroll(ADA_2, "ada", tracks=["first"]),
        lambda gait: gait.enroll(ADA_2, "ada", tracks=["other.mp4:1"]),
        lambda gait: gait.enroll([ADA_1, ADA_2], "ada", tracks=[1]),
        lambda gait: gait.enroll(ADA_2, "ada", expires="2030-01-01"),
        lambda gait: gait.enroll_tracks(ADA_2, [1]),
        lambda gait: gait.forget("ada", "1"),
        lambda gait: gait.export(3),
        lambda gait: gait.stream().update(FRAME, None),
        lambda gait: gait.stream().update(FRAME[..., 0], 0),
        lambda gait: gait.stream().update(FRAME, 0, boxes=[1, 2, 3, 4]),
        lambda gait: gait.stream().update(FRAME, 0, boxes=[[30, 20, 10, 40]]),
        lambda gait: Gait(false_name_rate="1%"),
        lambda gait: Gait(gallery=3),
    ],
)
def test_invalid_argument_raises_usage_error(enrolled_gallery, call):
    with pytest.raises(UsageError):
        call(Gait())
