"""`gait list`, `rename`, `move`, `forget`, `export` and `import`."""

import csv
import io
import shutil
import sys

import pytest

from tests.clips import get_clip_path


def test_empty_gallery_is_listed_without_error(run_gait):
    assert (run_gait("list").status, run_gait("list", "--json").stdout) == (0, "")


def test_renamed_person_is_listed_as_csv(run_gait, enrolled_gallery):
    assert run_gait("rename", "ada", "Ada, Countess").status == 0
    assert next(csv.DictReader(io.StringIO(run_gait("list", "--csv").stdout)))["id"] == "Ada, Countess"


def test_name_may_contain_a_zero_width_non_joiner(run_gait, enrolled_gallery):
    assert run_gait("rename", "ben", "\u0639\u0644\u06cc\u200c\u0631\u0636\u0627").status == 0


def test_forgetting_one_walk_keeps_the_numbers_of_the_others(run_gait, enrolled_gallery):
    run_gait("enroll", get_clip_path("ada", 2), "--id", "ada")
    assert run_gait("forget", "ada", "--walk", "1", "--yes").status == 0
    (walk,) = run_gait("list", "ada", "--json").records
    assert (walk["number"], walk["source"]) == (2, "ada-2.mp4")


@pytest.mark.parametrize(
    ("answer", "status", "person_count"), [("y\n", 0, 2), ("\n", 1, 3), ("no\n", 1, 3), ("", 2, 3)]
)
def test_forget_asks_for_confirmation(run_gait, enrolled_gallery, monkeypatch, answer, status, person_count):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    result = run_gait("forget", "ben")
    assert "Forget 'ben'" in result.stderr
    assert (result.status, len(run_gait("list", "--json").records)) == (status, person_count)


def test_moved_walk_is_identified_as_its_new_owner(run_gait, enrolled_gallery):
    video = get_clip_path("ben", 2)
    run_gait("enroll", video, "--id", "ada", "--force")
    assert run_gait("move", "ada", "--walk", 2, "--to", "ben", "--json").records[0]["walk"] == 2
    assert run_gait("identify", video, "--json").records[0]["tracks"][0]["id"] == "ben"
    assert [person["walks"] for person in run_gait("list", "--json").records] == [1, 2, 1]


def test_moving_the_last_walk_erases_the_old_name(run_gait, enrolled_gallery):
    assert run_gait("move", "cleo", "--walk", 1, "--to", "Cleopatra").status == 0
    walk_counts = {person["id"]: person["walks"] for person in run_gait("list", "--json").records}
    assert walk_counts == {"ada": 1, "ben": 1, "Cleopatra": 1}
    assert b"cleo\0" not in enrolled_gallery.read_bytes()


def test_moving_a_nonexistent_walk_fails(run_gait, enrolled_gallery):
    assert run_gait("move", "ada", "--walk", 7, "--to", "ben").status == 1


@pytest.mark.parametrize(
    "command", ["rename a b", "forget a --yes", "forget a", "export x.zip", "import x.zip"]
)
def test_missing_gallery_gives_one_error_line_and_no_file(run_gait, gait_home, monkeypatch, command):
    monkeypatch.chdir(gait_home)
    result = run_gait(*command.split())
    assert (result.status, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert [path.name for path in gait_home.iterdir()] == ["models"]


def test_imported_gallery_gives_the_same_scores(run_gait, enrolled_gallery, tmp_path):
    def get_candidates(*options):
        (record,) = run_gait("identify", get_clip_path("ben", 2), "--json", *options).records
        return record["tracks"][0]["candidates"]

    other_gallery = ["--gallery", tmp_path / "other"]
    assert run_gait("export", tmp_path / "all.zip").status == 0
    assert run_gait("import", tmp_path / "all.zip", *other_gallery).status == 0
    expected = [item | {"score": pytest.approx(item["score"], abs=1e-3)} for item in get_candidates()]
    assert get_candidates(*other_gallery) == expected


def test_import_merges_a_name_only_if_the_gait_matches_or_on_request(run_gait, enrolled_gallery, tmp_path):
    for walker, expected_status in ("ada", 0), ("ben", 1):
        other, export = ["--gallery", tmp_path / walker], tmp_path / f"{walker}.zip"
        run_gait("enroll", get_clip_path(walker, 2), "--id", "ada", *other)
        run_gait("export", export, *other)
        assert (result := run_gait("import", export)).status == expected_status
    assert "--merge" in result.stderr and len(run_gait("list", "ada", "--json").records) == 2
    assert run_gait("import", export, "--merge").status == 0


def test_list_marks_another_persons_walk_as_an_outlier(run_gait, enrolled_gallery):
    run_gait("enroll", get_clip_path("ada", 2), get_clip_path("ben", 2), "--id", "ada", "--force")
    assert [walk["is_outlier"] for walk in run_gait("list", "ada", "--json").records] == [False, False, True]
    assert run_gait("list", "ada").stdout.splitlines()[-1].endswith("(outlier)")


def test_new_owner_of_a_moved_walk_keeps_the_expiry_and_consent(run_gait, enrolled_gallery):
    run_gait("enroll", get_clip_path("ada", 2), "--id", "ada", "--consent", "form", "--expires", "2020-01-01")
    run_gait("move", "ada", "--walk", 1, "--to", "dora")
    run_gait("move", "ada", "--walk", 2, "--to", "ben")
    terms = {
        person["id"]: (person["consent"], person["expired"]) for person in run_gait("list", "--json").records
    }
    assert (terms["dora"], terms["ben"]) == (("form", True), (None, False))


@pytest.mark.skipif(sys.platform == "win32", reason="requires a newline in a file name")
def test_newline_in_a_file_name_adds_no_table_row(run_gait, warm_cache, tmp_path):
    run_gait("enroll", shutil.copy(get_clip_path("ada", 1), tmp_path / "a\n2   9.9   b.mp4"), "--id", "ada")
    assert len(run_gait("list", "ada").stdout.splitlines()) == 3


@pytest.mark.parametrize("command", [["move", "ada", "--to", "ben"], ["forget", "ada", "--yes"]])
def test_walk_number_beyond_64_bits_is_a_usage_error(run_gait, enrolled_gallery, command):
    assert run_gait(*command, "--walk", "9" * 20).status == 2
