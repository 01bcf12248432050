"""`gait doctor`, and the `gait models` commands that it recommends."""

import os

import pytest

from gaitcli.api import diagnostics
from gaitcli.zoo import downloads, modelfile


@pytest.fixture
def get_remedies(run_gait, monkeypatch):
    """A function that runs `gait doctor` and returns the remedy of each problem by subject."""
    monkeypatch.setattr(diagnostics, "LIBRARIES", ("numpy",))  # the others take seconds to import

    def run_doctor():
        result = run_gait("doctor", "--json")
        remedies = {item["subject"]: item["remedy"] for item in result.records if item["status"] == "problem"}
        assert result.status == bool(remedies) and all(remedies.values())
        return remedies

    return run_doctor


def test_working_installation_has_no_problem(run_gait, enrolled_gallery):
    result = run_gait("doctor")
    assert result.status == 0 and "is intact (people: 3, walks: 3)" in result.stdout


def test_corrupt_gallery_is_reported(get_remedies, enrolled_gallery):
    os.truncate(enrolled_gallery, 10_000)
    assert "restore a backup" in get_remedies()["gallery"]


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX permissions")
def test_world_readable_gallery_is_reported(get_remedies, enrolled_gallery):
    enrolled_gallery.chmod(0o644)
    assert get_remedies()["gallery"].startswith("chmod go= ")


def test_corrupt_download_is_reported(get_remedies, gait_home):
    (gait_home / "models").unlink()
    (gait_home / "models").mkdir()
    downloads.get_download("blazepose").path.write_bytes(b"half a file")
    assert get_remedies()["blazepose"] == "run `gait models fetch blazepose`"


def test_unimportable_library_is_reported(get_remedies, monkeypatch):
    monkeypatch.setattr(diagnostics, "LIBRARIES", ("a_missing_library",))
    assert get_remedies()["libraries"] == diagnostics.REINSTALL


def test_models_are_listed_with_their_terms(run_gait):
    models = {record["name"]: record for record in run_gait("models", "--json").records}
    assert {*modelfile.SHIPPED_MODELS, "detr", "blazepose"} <= set(models)
    assert models[modelfile.DEFAULT_MODEL]["default"] and models[modelfile.DEFAULT_MODEL]["terms"]
    assert "Apache-2.0" in run_gait("models").stdout


def test_fetch_accepts_weights_that_are_already_downloaded(run_gait, populated_home):
    result = run_gait("models", "fetch", "--profile", "light", "--json")
    assert result.status == 0 and "blazepose" in [record["name"] for record in result.records]


def test_fetch_rejects_an_unknown_name(run_gait):
    assert run_gait("models", "fetch", "nonsense").status == 2
