"""Validation and fallback when some networks cannot be downloaded or do not work."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from gaitcli.errors import GaitError
from gaitcli.perception.backends import validation
from gaitcli.perception.backends.registry import resolve_network
from gaitcli.perception.network_selection import NetworkSelection, PerceptionSettings
from gaitcli.zoo import downloads, http_download
from tests.clips import get_clip_path

INVALID_WEIGHTS = b"no checkpoint" * 100


@pytest.fixture
def requested_names(gait_home, download_directory, monkeypatch):
    """The requested downloads. DETR and BlazePose are present, YOLO's are invalid, and HRNet's fails."""
    file_names = [downloads.fetch_weights(name).name for name in ("detr", "blazepose")]
    (gait_home / "models").unlink()
    (gait_home / "models").mkdir()
    (download_directory / "compiled").mkdir(exist_ok=True)
    for file_name in [*file_names, "compiled"]:
        (gait_home / "models" / file_name).symlink_to(download_directory / file_name)
    digest, names = hashlib.sha256(INVALID_WEIGHTS).hexdigest(), []
    catalog = [
        replace(entry, sha256=digest) if "yolo" in entry.name else entry for entry in downloads.load_catalog()
    ]

    def download_file(url, target, name):
        names.append(name)
        if "yolo" not in name:
            raise ConnectionError("no route")
        target.write_bytes(INVALID_WEIGHTS)

    monkeypatch.setattr(downloads, "load_catalog", lambda: catalog)
    monkeypatch.setattr(http_download, "download_file", download_file)
    return names


def test_fallback_is_reported_once_and_persists_across_commands(requested_names, run_gait, monkeypatch):
    enrolment = run_gait("enroll", get_clip_path("ada", 1), "--id", "ada", "--profile", "full")
    assert enrolment.status == 0 and enrolment.stderr.count("instead") == 3
    assert "yolo-seg does not load" in enrolment.stderr and "no route" in enrolment.stderr
    assert "gait models fetch yolo-seg" in enrolment.stderr
    identification = run_gait("identify", get_clip_path("ada", 2), "--json")
    assert identification.records[0]["tracks"][0]["id"] == "ada" and not identification.stderr
    assert sorted(requested_names) == ["hrnet", "yolo", "yolo-seg"]

    monkeypatch.setattr("gaitcli.api.diagnostics.LIBRARIES", ("numpy",))
    details = {finding["subject"]: finding["detail"] for finding in run_gait("doctor", "--json").records}
    assert all("fallback" in details[name] for name in requested_names)


def test_fetch_command_fails_if_the_weights_do_not_load(requested_names, run_gait):
    result = run_gait("models", "fetch", "yolo")
    assert result.status == 1 and "yolo does not load" in result.stderr


def test_explicitly_selected_network_has_no_fallback(requested_names):
    with pytest.raises(GaitError, match="yolo-seg does not load"):
        NetworkSelection(PerceptionSettings(segmenter="yolo", device="cpu")).validate_networks()


def test_failure_is_not_stored_if_no_fallback_works(requested_names, gait_home):
    (gait_home / "models" / downloads.get_download("detr").file).unlink()
    with pytest.raises(GaitError, match=r"yolo does not load.*\n.*no route"):
        NetworkSelection(PerceptionSettings(device="cpu")).validate_networks()
    assert validation.read_validation_failure(resolve_network("detector", "yolo"), "cpu") is None


def test_network_passes_only_when_it_detects_the_sample_person(requested_names):
    class EmptyDetector:
        def detect_people(self, images):
            return [np.empty((0, 5))]

    network = resolve_network("detector", "detr")
    with pytest.raises(GaitError, match="does not find the person"):
        validation.validate_network(network, "cpu", lambda _: EmptyDetector())
    validation.validate_network(network, "cpu", lambda _: network.load("cpu"))
    assert validation.read_validation_failure(network, "cpu") == ""


@pytest.mark.parametrize(("stage", "task"), [("detector", "seg"), ("segmenter", "seg"), ("pose", "pose")])
def test_trained_yolo_weights_pass_the_smoke_test(shared_directory, stage, task):
    network = resolve_network(stage, str(next((shared_directory / "models").glob(f"*-{task}_*"))))
    assert validation._passes_smoke_test(stage, network.load("cpu"))
