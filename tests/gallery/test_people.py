from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.errors import GaitError, UsageError
from gaitcli.gallery import people
from gaitcli.gallery.database import Gallery


def list_names(gallery):
    with gallery.read_transaction() as db:
        return [person.id for person in people.list_people(db)]


@given(st.text(st.characters(exclude_categories=["Cc", "Cs", "Z"]), min_size=1, max_size=30))
def test_any_printable_name_is_stored_literally(tmp_path_factory, name):
    with Gallery(tmp_path_factory.mktemp("names") / "gallery").write_transaction() as db:
        person_id = people.add_person(db, name)
        assert people.get_person_id(db, f" {name} ") == person_id
        assert people.find_person_id(db, name + "%") is None


@pytest.mark.parametrize("name", ["", "  ", "a\nb", "\x1b[31m", "\udcff", "x" * 201])
def test_invalid_name_is_rejected(name):
    with pytest.raises(UsageError):
        people.normalize_name(name)


def test_composed_and_decomposed_accents_are_equivalent(gallery):
    people.rename_person(gallery, "alice", "Zoe\u0308")
    people.rename_person(gallery, "Zo\u00eb", "'); DROP TABLE people; --")
    assert list_names(gallery) == ["'); DROP TABLE people; --", "bob"]


def test_rename_to_enrolled_name_is_rejected(gallery):
    with pytest.raises(GaitError, match="already enrolled"):
        people.rename_person(gallery, "alice", "bob")
    assert list_names(gallery) == ["alice", "bob"]


def test_misspelled_name_gets_suggestion(gallery):
    with pytest.raises(GaitError, match="did you mean 'alice'"):
        people.rename_person(gallery, "Alise", "ada")


def test_expiry_is_inclusive_and_removable(gallery):
    with gallery.write_transaction() as db:
        person_id = people.get_person_id(db, "alice")
        yesterday = date.today() - timedelta(1)
        for expires, is_expired in [
            (date.today(), False),
            (yesterday, True),
            (None, True),
            (date.max, False),
        ]:
            people.record_consent(db, person_id, None, expires)
            assert people.list_expired_ids(db) == [person_id] * is_expired
            assert people.list_people(db, "alice")[0].expired is is_expired


@pytest.mark.parametrize(("enrolled", "name"), [("dad", "Dad"), ("Zoë", "ZOË"), ("strasse", "Straße")])
def test_name_that_differs_only_in_case_is_rejected_with_a_suggestion(gallery, enrolled, name):
    people.rename_person(gallery, "alice", enrolled)
    with gallery.write_transaction() as db, pytest.raises(UsageError, match=f"did you mean '{enrolled}'"):
        people.get_or_add_person(db, name)
    people.rename_person(gallery, enrolled, name)
