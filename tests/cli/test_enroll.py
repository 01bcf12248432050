import shutil
from datetime import UTC, datetime

import cv2
import numpy as np
import pytest

from gaitcli import Gait
from gaitcli.zoo import downloads
from tests.clips import get_clip_path, read_middle_frames, write_video
from tests.gallery.factories import execute_sql

INITIAL_WALK_COUNTS = {"ada": 1, "ben": 1, "cleo": 1}
UPDATE_POSE_SETTING = "UPDATE settings SET value = ? WHERE name = 'pose'"


def get_walk_counts():
    return {person.id: person.walks for person in Gait().people()}


def test_enrolment_records_time_consent_and_expiry(run_gait, warm_cache):
    options = ["--id", "ada", "--consent", "form 7", "--expires", "2999-12-31"]
    assert run_gait("enroll", get_clip_path("ada", 1), *options).status == 0
    (person,) = run_gait("list", "--json").records
    assert (person["walks"], person["consent"], person["expires"]) == (1, "form 7", "2999-12-31")
    assert (datetime.now(UTC) - datetime.fromisoformat(person["enrolled"])).days == 0


def test_enrolment_prints_duration_and_advice(run_gait, warm_cache):
    output = run_gait("enroll", get_clip_path("ada", 1), "--id", "ada").stdout
    assert all(text in output for text in ("s of usable walking", "More walking", "Another direction"))


def test_duplicate_walk_is_not_added(run_gait, enrolled_gallery, tmp_path):
    duplicate = shutil.copy(get_clip_path("ada", 1), tmp_path / "copy.mp4")
    (record,) = run_gait("enroll", duplicate, "--id", "ada", "--json").records
    assert (record["added"], record["already_enrolled"], get_walk_counts()) == (0, 1, INITIAL_WALK_COUNTS)


def test_walk_enrolled_under_another_name_is_rejected(run_gait, enrolled_gallery, tmp_path):
    duplicate = shutil.copy(get_clip_path("ada", 1), tmp_path / "copy.mp4")
    result = run_gait("enroll", get_clip_path("ada", 2), duplicate, "--id", "eve")
    assert result.status == 1 and "already enrolled as 'ada'" in result.stderr
    assert get_walk_counts() == INITIAL_WALK_COUNTS


def test_second_walk_of_the_same_person_gives_no_warning(run_gait, enrolled_gallery):
    assert run_gait("enroll", get_clip_path("ben", 2), "--id", "ben").stderr == ""


def test_new_name_that_matches_an_enrolled_person_gives_a_warning(run_gait, enrolled_gallery):
    result = run_gait("enroll", get_clip_path("ada", 2), "--id", "eve")
    assert result.status == 0 and "strongly matches 'ada'" in result.stderr and "gait move" in result.stderr


def test_unreadable_input_creates_no_gallery(run_gait, gait_home):
    result = run_gait("enroll", "missing.mp4", "--id", "ada")
    assert (result.status, len(result.stderr.splitlines())) == (1, 1)
    assert not (gait_home / "gallery.sqlite").exists()


def test_unreadable_input_does_not_block_the_others(run_gait, warm_cache):
    assert run_gait("enroll", "missing.mp4", get_clip_path("ada", 1), "--id", "ada").status == 1
    assert get_walk_counts() == {"ada": 1}


def test_concurrent_tracks_require_a_selection(run_gait, get_pair_video):
    result = run_gait("enroll", get_clip_path("cleo", 1), get_pair_video("ada", "ben"), "--id", "x", "--json")
    assert (result.status, get_walk_counts()) == (2, {})
    assert "several people walk at once" in result.stderr
    assert "--track" in result.stderr and "--all-tracks" not in result.stderr
    (record,) = result.records
    assert [track["track"] for track in record["tracks"] if track["reason"] is None] == [1, 2]
    assert cv2.imread(record["picture"]).shape[1] > 300


def test_selected_tracks_are_enrolled_separately(run_gait, get_pair_video):
    video = get_pair_video("ada", "ben")
    assert run_gait("enroll", video, "--id", "one", "--track", 1).status == 0
    assert run_gait("enroll", video, "--id", "two", "--track", f"{video.name}:2").status == 0
    records = run_gait("identify", get_clip_path("ada", 1), get_clip_path("ben", 1), "--json").records
    assert {record["tracks"][0]["id"] for record in records} == {"one", "two"}


@pytest.mark.parametrize("options", ["--all-tracks", "--track 1 --track 2", "--track 1 --track 2 --force"])
def test_concurrent_tracks_cannot_share_a_name(run_gait, get_pair_video, options):
    assert run_gait("enroll", get_pair_video("ada", "ben"), "--id", "both", *options.split()).status == 2


def test_concurrent_tracks_cannot_share_a_name_across_commands(run_gait, get_pair_video):
    command = ["enroll", get_pair_video("ada", "ben"), "--id", "both"]
    assert run_gait(*command, "--track", 1).status == 0
    assert "in view together" in run_gait(*command, "--track", 2, "--force").stderr


def test_concurrent_tracks_cannot_be_moved_to_one_name(run_gait, get_pair_video):
    run_gait("enroll", get_pair_video("ada", "ben"), "--track", "1=one", "--track", "2=two")
    assert "two people" in run_gait("move", "one", "--walk", 1, "--to", "two").stderr


def test_track_names_may_contain_separators(run_gait, get_pair_video):
    twins = get_pair_video("ada", "ada")
    result = run_gait("enroll", twins, "--track", "1=Ada: 1", "--track", f"{twins}:2=b=c", "--json")
    assert [(record["id"], record["added"]) for record in result.records] == [("Ada: 1", 1), ("b=c", 1)]


def test_similar_person_who_was_in_view_concurrently_gives_no_warning(run_gait, get_pair_video):
    twins = get_pair_video("ada", "ada")
    assert run_gait("enroll", twins, "--track", "1", "--id", "ada").status == 0
    assert run_gait("enroll", twins, "--track", "2", "--id", "twin").stderr == ""


def test_walk_that_matches_another_person_is_rejected(run_gait, enrolled_gallery):
    result = run_gait("enroll", get_clip_path("ben", 2), "--id", "ada")
    assert (result.status, get_walk_counts()) == (1, INITIAL_WALK_COUNTS)
    assert "walks like 'ben'" in result.stderr and "--force" in result.stderr


def test_force_enrols_a_walk_that_matches_another_person(run_gait, enrolled_gallery):
    video = get_clip_path("ben", 2)
    assert run_gait("enroll", video, "--id", "ada", "--force").status == 0
    assert run_gait("identify", video, "--json").records[0]["tracks"][0]["id"] == "ada"


def test_outlier_input_is_stored_with_a_warning(run_gait, warm_cache):
    videos = get_clip_path("ada", 1), get_clip_path("ben", 1), get_clip_path("ada", 2)
    result = run_gait("enroll", *videos, "--id", "x")
    warning, hint = result.stderr.splitlines()
    assert "ben-1.mp4 is unlike" in warning and "gait move" in hint
    assert (result.status, get_walk_counts()) == (0, {"x": 3})


def test_bystander_is_not_enrolled_for_a_truncated_subject(run_gait, tmp_path):
    subject, bystander = (read_middle_frames(get_clip_path(name, 1)) for name in ("ada", "ben"))
    shift = len(subject[0]) // 4
    truncated = [np.pad(frame, ((shift, 0), (0, 0), (0, 0)), "edge")[:-shift] for frame in subject]
    frames = [np.hstack(pair) for pair in zip(truncated, bystander, strict=True)]
    result = run_gait("enroll", write_video(tmp_path / "truncated.mp4", frames), "--id", "ada")
    assert result.status == 2 and "may be the person meant" in result.stderr and get_walk_counts() == {}


@pytest.mark.parametrize("name", ["unknown", "Unusable", "ada\u200b", "a\u00adda", "\u200b", "\u3164"])
def test_reserved_or_confusable_name_is_rejected(run_gait, enrolled_gallery, name):
    assert run_gait("enroll", get_clip_path("ben", 2), "--id", name).status == 2
    assert run_gait("rename", "ben", name).status == 2
    assert get_walk_counts() == INITIAL_WALK_COUNTS


def test_identity_check_tolerates_other_clothing_and_scenes(run_gait, shared_directory):
    kth = shared_directory / "data" / "kth"
    for name in "person03", "person09":
        run_gait("enroll", kth / name / "d1-1.mp4", kth / name / "d1-2.mp4", "--id", name)
    assert run_gait("enroll", kth / "person09" / "d1-3.mp4", "--id", "person03").status == 1
    for video in (kth / "person03" / f"{scene}-1.mp4" for scene in ("d2", "d4")):
        assert run_gait("enroll", video, "--id", "person03").status == 0
        assert run_gait("identify", video, "--json").records[0]["tracks"][-1]["id"] == "person03"


@pytest.mark.parametrize(("second", "status", "walk_counts"), [("ada", 0, {"x": 2}), ("ben", 2, {})])
def test_successive_tracks_must_match_each_other(run_gait, tmp_path, second, status, walk_counts):
    frames = read_middle_frames(get_clip_path("ada", 1))
    frames += [np.zeros_like(frames[0])] * 40 + read_middle_frames(get_clip_path(second, 2))
    result = run_gait("enroll", write_video(tmp_path / "successive.mp4", frames), "--id", "x")
    assert (result.status, get_walk_counts()) == (status, walk_counts)
    assert (
        ("look like different people" in result.stderr) == ("--all-tracks" in result.stderr) == bool(status)
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["--track", "9"],
        ["--track", "first"],
        ["--track", "other.mp4:1"],
        ["--track", "1", "--all-tracks"],
        ["--track", "1", get_clip_path("ada", 2)],
        ["--expires", "01/02/2030"],
        ["--id", " "],
        ["--track", "1=a", "--track", "1=b"],
    ],
)
def test_usage_error_prints_one_line_and_stores_nothing(run_gait, warm_cache, arguments):
    result = run_gait("enroll", get_clip_path("ada", 1), "--id", "ada", *arguments)
    assert (result.status, len(result.stderr.splitlines()), get_walk_counts()) == (2, 1, {})


def test_gallery_segmenter_overrides_the_profile(enrolled_gallery):
    assert Gait(profile="full").context.walk_extractor.segmenter == "blazepose"


def test_pose_model_that_differs_from_the_gallery_is_rejected(run_gait, enrolled_gallery):
    result = run_gait("enroll", get_clip_path("ada", 2), "--id", "ada", "--pose", "hrnet")
    assert result.status == 2 and "created with pose blazepose" in result.stderr and "--pose" in result.stderr


def test_relocated_custom_weights_are_matched_by_file_name(run_gait, enrolled_gallery, tmp_path):
    relocated = shutil.copy(downloads.fetch_weights("blazepose"), tmp_path / "mine.tflite")
    renamed = shutil.copy(relocated, tmp_path / "other.tflite")
    execute_sql(enrolled_gallery, UPDATE_POSE_SETTING, str(tmp_path / "old" / relocated.name))
    assert Gait(pose=str(relocated)).context.walk_extractor.pose == str(relocated)
    assert run_gait("identify", get_clip_path("ada", 2), "--pose", renamed).status == 2


def test_config_file_named_by_a_gallery_is_not_executed(run_gait, enrolled_gallery, tmp_path):
    (tmp_path / "config.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    (tmp_path / "weights.pth").touch()
    execute_sql(enrolled_gallery, UPDATE_POSE_SETTING, f"{tmp_path}/config.py,{tmp_path}/weights.pth")
    result = run_gait("identify", get_clip_path("ada", 1))
    assert result.status == 1 and "a config is code" in result.stderr
    assert not (tmp_path / "executed").exists()
