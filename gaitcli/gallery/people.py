"""The `people` table: names, consent and expiry. NumPy is not imported, so that listing starts quickly.

In this package, `db` is a connection from `Gallery.read_transaction` or `Gallery.write_transaction`, and a
person ID is a row ID of `people`.
"""

import json
import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from difflib import get_close_matches
from sqlite3 import Connection

from gaitcli.errors import GaitError, UsageError
from gaitcli.gallery.database import Gallery

MAX_NAME_LENGTH = 200  # characters
MAX_CONSENT_LENGTH = 10_000  # characters
RESERVED_NAMES = ("unknown", "unusable")  # outcomes that are displayed in place of a name
EVENT_CONTENT_PREFIX = "event:"  # with a reference, replaces the content hash of a confirmed walk
_BLANK_CHARACTERS = "\u034f\u115f\u1160\u2800\u3164\uffa0"  # letters and marks that render as nothing


@dataclass(frozen=True, kw_only=True)
class Person:
    """The summary of an enrolled person.

    Attributes:
        id: The person's name.
        walks: The number of enrolled walks.
        seconds: The total duration of those walks.
        enrolled: The time of first enrolment, in ISO 8601 (UTC).
        consent: The consent note, if any.
        expires: The last date on which the person can be matched, in ISO 8601, if any.
        expired: Whether that date has passed.
    """

    id: str
    walks: int
    seconds: float
    enrolled: str
    consent: str | None
    expires: str | None
    expired: bool


@dataclass(frozen=True, kw_only=True)
class WalkRecord:
    """The summary of an enrolled walk.

    Attributes:
        number: Counts from 1 for each person. Deleting a walk does not renumber the others.
        seconds: The walk's duration.
        source: The input's file name.
        start: The walk's offset in that input, in seconds.
        enrolled: The time of enrolment, in ISO 8601 (UTC).
        ref: The event that was confirmed, or None if the walk was enrolled from a file.
    """

    number: int
    seconds: float
    source: str
    start: float
    enrolled: str
    ref: str | None = None


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def get_current_date() -> str:
    """Return the local date in ISO 8601."""
    return date.today().isoformat()


def normalize_name(name: str) -> str:
    """Return `name` stripped and in Unicode NFC, because macOS and Linux encode accents differently.

    Raises:
        UsageError: `name` is not a string, is empty or too long, or contains control characters.
    """
    if not isinstance(name, str):
        raise UsageError(f"name must be a string, got {type(name).__name__}")
    name = unicodedata.normalize("NFC", name).strip()
    has_control_characters = any(unicodedata.category(char) in ("Cc", "Cs") for char in name)
    if not 0 < len(name) <= MAX_NAME_LENGTH or has_control_characters:
        raise UsageError(f"name must have 1 to {MAX_NAME_LENGTH} characters and no control characters")
    return name


def _get_visible_text(name: str) -> str:
    """Return `name` in NFKC, without invisible characters or repeated whitespace."""
    visible_chars = (
        char
        for char in unicodedata.normalize("NFKC", name)
        if unicodedata.category(char) != "Cf"
        and char not in _BLANK_CHARACTERS
        and not "\ufe00" <= char <= "\ufe0f"  # variation selectors
    )
    return " ".join("".join(visible_chars).split())


def fold_name(name: str) -> str:
    """Return the form in which names that differ only in case or in invisible text are equal."""
    return _get_visible_text(name).casefold()


def check_new_name(db: Connection, name: str, ignored_id: int | None = None) -> None:
    """Raise `UsageError` if `name` renders as blank, as a reserved name, or as an enrolled name in any case.

    The current name of the person `ignored_id` is not a conflict.
    """
    folded_name = fold_name(normalize_name(name))
    if not folded_name or folded_name in RESERVED_NAMES:
        raise UsageError(f"{name!r} cannot be a name: it would be mistaken for an unidentified track")
    # Any other name is plain ASCII, which NOCASE folds.
    query = """SELECT id, name FROM people
        WHERE name = ? COLLATE NOCASE OR name GLOB '*[^ -~]*' OR name LIKE '%  %'"""
    for person_id, other_name in db.execute(query, [folded_name]):
        if person_id == ignored_id or fold_name(other_name) != folded_name:
            continue
        if _get_visible_text(other_name) == _get_visible_text(name):
            raise UsageError(f"{name!a} differs from the enrolled {other_name!a} only in invisible text")
        raise UsageError(f"'{name}' differs from an enrolled name only in case; did you mean '{other_name}'?")


def normalize_consent(consent: str) -> str:
    """Return `consent` in a storable form, or raise `UsageError` if it exceeds `MAX_CONSENT_LENGTH`."""
    if len(consent) > MAX_CONSENT_LENGTH:
        raise UsageError(f"consent must have at most {MAX_CONSENT_LENGTH:,} characters, got {len(consent):,}")
    return replace_surrogates(consent)


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates in `text`, which come from undecodable file names and SQLite rejects."""
    return text.encode(errors="replace").decode()


def list_people(db: Connection, name: str | None = None) -> list[Person]:
    """Return everyone in name order, or only the person `name`. Raises `GaitError` if `name` is unknown."""
    rows = db.execute(
        """SELECT name, count(*), total(seconds), people.enrolled, consent, expires, expires < :today
        FROM people JOIN walks ON person = people.id WHERE :id IS NULL OR people.id = :id
        GROUP BY name ORDER BY name""",
        {"today": get_current_date(), "id": None if name is None else get_person_id(db, name)},
    )
    return [
        Person(
            id=stored_name,
            walks=walk_count,
            seconds=round(seconds, 2),
            enrolled=enrolled,
            consent=consent,
            expires=expires,
            expired=bool(expired),
        )
        for stored_name, walk_count, seconds, enrolled, consent, expires, expired in rows
    ]


def list_walks(db: Connection, name: str) -> list[WalkRecord]:
    """Return the walks of the person `name` in number order. Raises `GaitError` if `name` is unknown."""
    query = "SELECT number, seconds, source, start, enrolled, content FROM walks WHERE person = ? ORDER BY 1"
    rows = db.execute(query, [get_person_id(db, name)])
    return [
        WalkRecord(
            number=number,
            seconds=seconds,
            source=source,
            start=start,
            enrolled=enrolled,
            ref=get_event_ref(content),
        )
        for number, seconds, source, start, enrolled, content in rows
    ]


def get_event_ref(content: str) -> str | None:
    """Return the event reference in a walk's `content` column, or None if it holds a file's hash."""
    return content.removeprefix(EVENT_CONTENT_PREFIX) if content.startswith(EVENT_CONTENT_PREFIX) else None


def format_event_label(ref: str, camera: str) -> str:
    """Return the `source` column of a walk that is confirmed from the event `ref` on `camera`."""
    return f"event {ref} on {camera}".replace("/", " ")


def parse_event_camera(label: str) -> str:
    """Return the camera in a `label` from `format_event_label`."""
    return label.partition(" on ")[2]


def get_walk_id(db: Connection, name: str, number: int) -> int:
    """Return the row ID of walk `number` of the person `name`, or raise `GaitError`."""
    query = "SELECT id FROM walks WHERE person = ? AND number = ?"
    if (row := db.execute(query, [get_person_id(db, name), number]).fetchone()) is None:
        raise create_missing_walk_error(name, number)
    return row[0]


def create_missing_walk_error(name: str, number: int | None) -> GaitError:
    """Return the error for a walk `number` that the person `name` does not have."""
    return GaitError(f"'{name}' has no walk {number}", operation="list NAME")


def count_people(db: Connection) -> int:
    """Return the number of enrolled people, including expired ones."""
    return db.execute("SELECT count(*) FROM people").fetchone()[0]


def list_expired_ids(db: Connection) -> list[int]:
    """Return the IDs of the people whose expiry date is before today."""
    return [row[0] for row in db.execute("SELECT id FROM people WHERE expires < ?", [get_current_date()])]


def find_person_id(db: Connection, name: str) -> int | None:
    """Return the ID of the person `name`, or None if the name is not enrolled."""
    row = db.execute("SELECT id FROM people WHERE name = ?", [normalize_name(name)]).fetchone()
    return row and row[0]


def get_person_id(db: Connection, name: str) -> int:
    """Return the ID of the person `name`, or raise a `GaitError` that suggests a similar enrolled name."""
    if person_id := find_person_id(db, name):
        return person_id
    names = {enrolled.casefold(): enrolled for (enrolled,) in db.execute("SELECT name FROM people")}
    if matches := get_close_matches(name.casefold(), names, n=1):
        raise GaitError(f"nobody is enrolled as '{name}'; did you mean '{names[matches[0]]}'?")
    raise GaitError(f"nobody is enrolled as '{name}'", operation="list")


def get_name(db: Connection, person_id: int) -> str:
    """Return the name of the person `person_id`."""
    return db.execute("SELECT name FROM people WHERE id = ?", [person_id]).fetchone()[0]


def get_token(db: Connection, person_id: int) -> str:
    """Return the random pseudonym of `person_id`, used outside the gallery so that no name appears there."""
    return db.execute("SELECT token FROM people WHERE id = ?", [person_id]).fetchone()[0]


def get_names_by_token(db: Connection, tokens: Iterable[str]) -> dict[str, str]:
    """Return the name of each enrolled person among `tokens`."""
    query = "SELECT token, name FROM people WHERE token IN (SELECT value FROM json_each(?))"
    return dict(db.execute(query, [json.dumps(list(tokens))]).fetchall())


def add_person(db: Connection, name: str, *, enrolled: str | None = None, token: str | None = None) -> int:
    """Insert the person `name` and return the ID. `enrolled` defaults to now and `token` to a random one."""
    values = [normalize_name(name), token or os.urandom(16).hex(), enrolled or get_timestamp()]
    return db.execute("INSERT INTO people (name, token, enrolled) VALUES (?, ?, ?)", values).lastrowid or 0


def get_or_add_person(db: Connection, name: str) -> int:
    """Return the ID of the person `name`, inserting a new person if `check_new_name` accepts the name."""
    if person_id := find_person_id(db, name):
        return person_id
    check_new_name(db, name)
    return add_person(db, name)


def record_consent(db: Connection, person_id: int, consent: str | None, expires: date | None) -> None:
    """Set `consent` and `expires` for `person_id`. None keeps a value; `date.max` removes the expiry."""
    if consent is not None:
        db.execute("UPDATE people SET consent = ? WHERE id = ?", [normalize_consent(consent), person_id])
    if expires is not None:
        expiry_date = None if expires == date.max else date.isoformat(expires)
        db.execute("UPDATE people SET expires = ? WHERE id = ?", [expiry_date, person_id])


def rename_person(gallery: Gallery, old: str, new: str) -> None:
    """Change the name `old` to `new` in `gallery`.

    Raises:
        GaitError: `old` is not enrolled, or `new` is invalid or belongs to another person.
    """
    with gallery.write_transaction(create=False) as db:
        person_id = get_person_id(db, old)
        if find_person_id(db, new) not in (None, person_id):
            raise GaitError(f"'{new}' is already enrolled; choose another name, or forget one of the two")
        check_new_name(db, new, ignored_id=person_id)
        db.execute("UPDATE people SET name = ? WHERE id = ?", [normalize_name(new), person_id])
