"""`gait survey`, and the camera aggregate that it shares with streams."""

import pytest

from gaitcli import Gait
from gaitcli.synthetic.silhouettes import generate_synthetic_walks
from gaitcli.walk import MAX_FRONTAL_STRIDE
from tests.clips import get_clip_path, read_middle_frames, write_masks


@pytest.fixture(scope="module")
def mask_directories(tmp_path_factory):
    """One walk, not frontal, of each of ten synthetic people."""
    walks = [
        walk for walk in generate_synthetic_walks(range(24), 60) if walk.stride_width > MAX_FRONTAL_STRIDE + 4
    ]
    directory = tmp_path_factory.mktemp("masks")
    return [write_masks(directory / str(index), walk) for index, walk in enumerate(walks[:10])]


def test_survey_changes_threshold_of_its_source_until_somebody_is_forgotten(run_gait, mask_directories):
    resident, *passersby = mask_directories

    def get_threshold(*options):
        (record,) = run_gait("identify", resident, "--silhouettes", "--json", *options).records
        return record["tracks"][0]["threshold"]

    assert run_gait("enroll", resident, "--silhouettes", "--id", "ada").status == 0
    (survey,) = run_gait("survey", *passersby, "--silhouettes", "--source", "door", "--json").records
    assert survey["people"]["other"] >= 5 and survey["people"]["frontal"] == 0
    assert get_threshold("--source", "door") < get_threshold() == get_threshold("--source", "hall")

    assert run_gait("forget", "ada", "--yes").status == 0
    assert run_gait("enroll", resident, "--silhouettes", "--id", "ada").status == 0
    assert get_threshold("--source", "door") == get_threshold()


def test_stream_adds_unknown_pass_to_its_camera(monkeypatch):
    monkeypatch.setattr("gaitcli.recognition.camera.MIN_PEOPLE", 1)
    gait = Gait()
    stream = gait.stream("door")
    for index, frame in enumerate(read_middle_frames(get_clip_path("cleo", 1))):
        stream.update(frame, index / 25)
    assert [event.event for event in stream.close()] == ["unknown"]
    camera, segmenter_type = (
        gait.create_recognizer(source="door").camera,
        gait.context.walk_extractor.segmenter_type,
    )
    assert camera.load_aggregate(segmenter_type, False).person_count == 1
