import io
import json
import os
import zipfile
from datetime import date

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gaitcli.cache import Cache
from gaitcli.errors import GaitError, InputError, UsageError
from gaitcli.gallery import people, transfer, walks
from gaitcli.gallery.database import Gallery
from tests.gallery.factories import enroll_person, execute_sql, forget_person, read_contents


@pytest.fixture
def export_path(gallery, tmp_path):
    with gallery.write_transaction() as db:
        walks.pin_perception_settings(db, {"segmenter": "blazepose", "pose": "blazepose"})
        people.record_consent(db, people.get_person_id(db, "alice"), "form 7, «signed»", date(2040, 1, 31))
    forget_person(gallery, Cache(tmp_path), "bob", 1)
    transfer.export_gallery(gallery, tmp_path / "all.zip")
    return tmp_path / "all.zip"


def rewrite_archive(export_path, suffix, transform):
    """Return a copy of the archive with `transform` applied to each member whose name ends in `suffix`."""
    copy_path = export_path.with_name("changed.zip")
    with zipfile.ZipFile(export_path) as original, zipfile.ZipFile(copy_path, "w") as modified:
        for name in original.namelist():
            modified.writestr(
                name, transform(original.read(name)) if name.endswith(suffix) else original.read(name)
            )
    return copy_path


def test_import_restores_all_contents(gallery, export_path, tmp_path):
    target = Gallery(tmp_path / "new")
    assert transfer.import_gallery(target, export_path) == transfer.TransferSummary(people=2, walks=4)
    assert read_contents(target) == read_contents(gallery)
    with gallery.read_transaction() as old_db, target.read_transaction() as new_db:
        assert people.list_people(new_db) == people.list_people(old_db)


def test_repeated_import_adds_nothing(gallery, export_path, tmp_path):
    target = Gallery(tmp_path / "new")
    transfer.import_gallery(target, export_path)
    summary = transfer.import_gallery(target, export_path)
    assert summary == transfer.TransferSummary(people=2, walks=0, already_enrolled=4)
    assert read_contents(target) == read_contents(gallery)


@pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
def test_export_is_owner_only(export_path):
    assert export_path.stat().st_mode & 0o777 == 0o600


def test_export_overwrites_previous_export(gallery, export_path):
    assert transfer.export_gallery(gallery, export_path).walks == 4


def test_single_person_export_excludes_others(gallery, tmp_path):
    transfer.export_gallery(gallery, tmp_path / "alice.zip", "alice")
    with zipfile.ZipFile(tmp_path / "alice.zip") as archive:
        assert b"bob" not in archive.read("manifest.json")
        assert sum(name.endswith("silhouettes.npy") for name in archive.namelist()) == 2


def test_salvage_exports_only_intact_people(gallery, tmp_path):
    execute_sql(gallery.path, "UPDATE frames SET silhouettes = x'00' WHERE walk = 5")
    assert (
        transfer.export_gallery(Gallery(gallery.path, salvage=True), tmp_path / "a.zip", "alice").walks == 2
    )
    with pytest.raises(GaitError, match="damaged"):
        transfer.export_gallery(Gallery(gallery.path, salvage=True), tmp_path / "b.zip", "bob")
    assert not (tmp_path / "b.zip").exists()


def test_export_does_not_overwrite_other_file(gallery):
    before = read_contents(gallery)
    with pytest.raises(UsageError, match="exists"):
        transfer.export_gallery(gallery, gallery.path)
    assert read_contents(gallery) == before


def test_walk_enrolled_under_other_name_aborts_import(export_path, tmp_path):
    target = Gallery(tmp_path / "new")
    enroll_person(target, "robert", [5])
    before = read_contents(target)
    with pytest.raises(GaitError, match="already enrolled as 'robert'"):
        transfer.import_gallery(target, export_path)
    assert read_contents(target) == before


def test_newer_format_is_rejected(export_path, tmp_path):
    newer_path = rewrite_archive(
        export_path, "manifest.json", lambda text: json.dumps(json.loads(text) | {"format": 2})
    )
    with pytest.raises(InputError, match="upgrade gait"):
        transfer.import_gallery(Gallery(tmp_path / "new"), newer_path)


def test_pickled_array_is_rejected(export_path, tmp_path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], object), allow_pickle=True)
    with pytest.raises(InputError, match="allow_pickle"):
        transfer.import_gallery(
            Gallery(tmp_path / "new"), rewrite_archive(export_path, ".npy", lambda _: pickled.getvalue())
        )


@pytest.mark.parametrize("value", [None, -1, "", [], {"a": 1}, float("nan"), 10**30, "\udc80"])
def test_invalid_manifest_value_is_rejected_or_leaves_valid_gallery(export_path, tmp_path, value):
    with zipfile.ZipFile(export_path) as archive:
        text = archive.read("manifest.json")

    def list_records(manifest):
        return [manifest, manifest["perception"], manifest["people"][1], manifest["people"][1]["walks"][0]]

    for level, record in enumerate(list_records(json.loads(text))):
        for key in record:
            list_records(manifest := json.loads(text))[level][key] = value
            target = Gallery(tmp_path / f"{level}-{key}")
            try:
                transfer.import_gallery(
                    target,
                    rewrite_archive(
                        export_path, "manifest.json", lambda _, manifest=manifest: json.dumps(manifest)
                    ),
                )
            except InputError:
                assert read_contents(target) == ({}, [])
            else:
                with target.read_transaction() as db:
                    for person in people.list_people(db):
                        assert isinstance(person.consent, str | None) and person.expires != ""
                        assert all(walk.number > 0 for walk in people.list_walks(db, person.id))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(position=st.floats(0, 1, exclude_max=True), truncate=st.booleans())
def test_import_of_corrupt_export_is_atomic(gallery, export_path, tmp_path_factory, position, truncate):
    data = bytearray(export_path.read_bytes())
    offset = int(position * len(data))
    data[offset:] = b"" if truncate else bytes([data[offset] ^ 0x10]) + data[offset + 1 :]
    directory = tmp_path_factory.mktemp("damaged")
    (directory / "export.zip").write_bytes(data)
    try:
        transfer.import_gallery(Gallery(directory / "new"), directory / "export.zip")
    except InputError, OSError:
        assert read_contents(Gallery(directory / "new")) == ({}, [])
    else:
        assert read_contents(Gallery(directory / "new")) == read_contents(gallery)


@pytest.mark.parametrize(("name", "message"), [("alice", "does not walk like"), ("Alice", "mistaken for")])
def test_different_person_with_the_same_name_aborts_import(export_path, tmp_path, name, message):
    enroll_person(other := Gallery(tmp_path / "other"), name, [9])
    with pytest.raises(GaitError, match=message):
        transfer.import_gallery(other, export_path, lambda enrolled, imported: False)
    assert len(read_contents(other)[1]) == 1


def test_shared_token_or_walk_proves_identity(gallery, export_path, tmp_path):
    enroll_person(other := Gallery(tmp_path / "other"), "alice", [1])
    for target in gallery, other:
        transfer.import_gallery(target, export_path, lambda enrolled, imported: False)
    assert len(read_contents(other)[1]) == len(read_contents(gallery)[1])


def test_import_does_not_give_two_people_one_token(gallery, export_path, tmp_path):
    people.rename_person(gallery, "alice", "ada")
    enroll_person(gallery, "ada", [9])
    for number in 1, 2:
        forget_person(gallery, Cache(tmp_path), "ada", number)
    transfer.import_gallery(gallery, export_path)
    assert execute_sql(gallery.path, "SELECT count(DISTINCT token) FROM people") == [(3,)]
