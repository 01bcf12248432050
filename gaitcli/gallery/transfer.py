"""Gallery export and import. An export is a zip of `manifest.json` and `.npy` files (docs/gallery.md)."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from sqlite3 import Connection
from tokenize import TokenError
from typing import IO, Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np

from gaitcli.errors import GaitError, InputError, UsageError
from gaitcli.gallery import people, walks
from gaitcli.gallery.database import Gallery
from gaitcli.outputs import write_output
from gaitcli.walk import Walk

EXPORT_KIND = "gait gallery export"
FORMAT_VERSION = 1
MAX_MEMBER_BYTES = 2**29  # uncompressed: an 87-minute walk, or a manifest of a million walks
MAX_COMPARED_ENROLLED_WALKS, MAX_COMPARED_IMPORTED_WALKS = 16, 4  # each is embedded, which takes time

# Returns whether some enrolled walks and some imported ones show the same person.
IdentityCheck = Callable[[list[walks.SourcedWalk], list[walks.SourcedWalk]], bool]


@dataclass(frozen=True, kw_only=True)
class TransferSummary:
    """The result of an export or import.

    Attributes:
        people: The number of people in the archive.
        walks: The number of walks written or added.
        already_enrolled: The number of walks that an import skipped as duplicates.
    """

    people: int
    walks: int
    already_enrolled: int = 0


def export_gallery(gallery: Gallery, target: Path, name: str | None = None) -> TransferSummary:
    """Write the person `name`, or everyone if it is None, from `gallery` to the zip file `target`.

    Embeddings are omitted, because they can be recomputed from the walks.

    Raises:
        GaitError: The gallery is empty or unreadable, or `name` is not enrolled.
        UsageError: `target` exists and is not an export.
    """
    with gallery.read_transaction() as db:
        selected = people.list_people(db, name)
        if not selected:
            raise gallery.create_empty_error()
        with write_output(target, EXPORT_KIND) as path, ZipFile(path, "w", ZIP_DEFLATED) as archive:
            archive.comment = EXPORT_KIND.encode()
            manifest = {
                "kind": EXPORT_KIND,
                "format": FORMAT_VERSION,
                "perception": walks.get_perception_settings(db),
                "people": [_export_person(db, archive, person) for person in selected],
            }
            archive.writestr("manifest.json", json.dumps(manifest, ensure_ascii=False, indent=1))
    return TransferSummary(people=len(selected), walks=sum(person.walks for person in selected))


def _export_person(db: Connection, archive: ZipFile, person: people.Person) -> dict[str, Any]:
    """Write the arrays of `person` to `archive`, and return their manifest record."""
    person_id = people.get_person_id(db, person.id)
    records = []
    query = "SELECT id, number FROM walks WHERE person = ? ORDER BY number"
    for walk_id, number in db.execute(query, [person_id]).fetchall():
        record = {"number": number} | vars(walks.load_sourced_walk(db, walk_id))
        for key, array in vars(record.pop("walk")).items():
            record[key] = None if array is None else f"walks/{walk_id}/{key}.npy"
            if array is not None:
                with archive.open(record[key], "w") as member:
                    np.save(member, array, allow_pickle=False)
        records.append(record)
    return {
        "id": person.id,
        "token": people.get_token(db, person_id),
        "enrolled": person.enrolled,
        "consent": person.consent,
        "expires": person.expires,
        "walks": records,
    }


def import_gallery(
    gallery: Gallery, source: Path, is_same_person: IdentityCheck | None = None
) -> TransferSummary:
    """Add the export at `source` to `gallery` in one transaction. An enrolled name gains its missing walks.

    Args:
        gallery: The gallery to modify.
        source: The export.
        is_same_person: Decides for an enrolled name whose entry has neither the export's token nor one of
            its walks. None merges such entries without a check.

    Raises:
        InputError: `source` is malformed or has a newer format.
        GaitError: The export uses another segmenter or pose model, one of its walks is enrolled under
            another name, or one of its names may belong to a different person.
    """
    with _translate_parse_errors(source), ZipFile(source) as archive:
        manifest = json.load(_open_member(archive, "manifest.json"))
        if manifest["kind"] != EXPORT_KIND:
            raise ValueError(f"the manifest's kind is not {EXPORT_KIND!r}")
        if manifest["format"] > FORMAT_VERSION:
            raise InputError(
                f"{source} has export format {manifest['format']}, newer than this release's "
                f"{FORMAT_VERSION}; upgrade gait to import it"
            )
        settings = {stage: _require_type(value, str) for stage, value in manifest["perception"].items()}
        known_settings = {stage: settings[stage] for stage in walks.PERCEPTION_STAGES if stage in settings}
        if is_same_person:
            _check_identities(gallery, archive, manifest["people"], is_same_person)
        with gallery.write_transaction() as db:
            walks.pin_perception_settings(db, known_settings)
            tokens = {token for (token,) in db.execute("SELECT token FROM people")}
            added_count = sum(_import_person(db, archive, record, tokens) for record in manifest["people"])
    skipped_count = sum(len(record["walks"]) for record in manifest["people"]) - added_count
    return TransferSummary(people=len(manifest["people"]), walks=added_count, already_enrolled=skipped_count)


def _check_identities(
    gallery: Gallery, archive: ZipFile, records: list[dict[str, Any]], is_same_person: IdentityCheck
) -> None:
    """Raise `GaitError` if one of the manifest's `records` has the name of a different enrolled person."""
    with gallery.read_transaction() as db:
        tokens = dict(db.execute("SELECT name, token FROM people").fetchall())
    names_by_folded_name = {people.fold_name(name): name for name in tokens}
    for record in records:
        name = people.normalize_name(record["id"])
        if name not in tokens and (similar_name := names_by_folded_name.get(people.fold_name(name))):
            raise GaitError(
                f"the export's '{name}' would be mistaken for the enrolled '{similar_name}', so nothing was "
                "imported; rename the enrolled person first"
            )
        if name not in tokens or tokens[name] == record["token"]:
            continue
        imported = [_read_walk(archive, walk_record) for walk_record in record["walks"]]
        with gallery.read_transaction() as db:
            person_id = people.get_person_id(db, name)
            if any(walks.find_duplicate_owner(db, sourced) == person_id for sourced in imported):
                continue
            query = "SELECT id FROM walks WHERE person = ? ORDER BY seconds DESC LIMIT ?"
            rows = db.execute(query, [person_id, MAX_COMPARED_ENROLLED_WALKS]).fetchall()
            enrolled = [walks.load_sourced_walk(db, walk_id) for (walk_id,) in rows]
        imported.sort(key=lambda sourced: -len(sourced.walk))
        if not is_same_person(enrolled, imported[:MAX_COMPARED_IMPORTED_WALKS]):
            raise GaitError(
                f"the export's '{name}' does not walk like the enrolled '{name}', so nothing was imported; "
                "rename the enrolled person, or set merge if they are the same person",
                parameters=("merge",),
            )


def _import_person(
    db: Connection, archive: ZipFile, record: dict[str, Any], enrolled_tokens: set[str]
) -> int:
    """Add the person in the manifest `record`, and their token to `enrolled_tokens`. Count the new walks."""
    if not record["walks"]:
        raise ValueError("a person has no walks")
    person_id = people.find_person_id(db, record["id"])
    is_new = person_id is None
    if person_id is None:
        token, enrolled = _require_type(record["token"], str), _normalize_time(record["enrolled"])
        # The owner of a token in use was renamed. Sharing it would give two people one history.
        unused_token = None if token in enrolled_tokens else token
        person_id = people.add_person(db, record["id"], enrolled=enrolled, token=unused_token)
        enrolled_tokens.add(token)
    # The gallery's consent and expiry take precedence over the export's.
    consent, expires = db.execute("SELECT consent, expires FROM people WHERE id = ?", [person_id]).fetchone()
    expires = expires or record["expires"]
    expiry_date = None if expires is None else date.fromisoformat(expires)
    people.record_consent(db, person_id, consent or record["consent"], expiry_date)
    added_count = 0
    for walk_record in record["walks"]:
        number = _require_type(walk_record["number"], int) if is_new else None
        if number is not None and number < 1:
            raise ValueError(f"a walk's number must be at least 1, got {number}")
        added_count += walks.add_walk(db, person_id, _read_walk(archive, walk_record), number) is not None
    return added_count


def _read_walk(archive: ZipFile, record: dict[str, Any]) -> walks.SourcedWalk:
    def read_array(key: str) -> np.ndarray:
        return np.lib.format.read_array(_open_member(archive, record[key]), allow_pickle=False)

    keypoints = None if record["keypoints"] is None else read_array("keypoints").astype(np.float32)
    if not np.isfinite(record["start"]) or (keypoints is not None and not np.isfinite(keypoints).all()):
        raise ValueError("a walk's start or keypoints are not finite")
    return walks.SourcedWalk(
        walk=Walk(read_array("silhouettes"), keypoints),
        family=_require_type(record["family"], str),
        source=_require_type(record["source"], str),
        content=_require_type(record["content"], str),
        start=float(record["start"]),
        path=np.array(record["path"], float).reshape(-1, 5).tolist() if record.get("path") else None,
        enrolled=_normalize_time(record["enrolled"]),
    )


def _open_member(archive: ZipFile, name: str) -> IO[bytes]:
    if archive.getinfo(name).file_size > MAX_MEMBER_BYTES:
        raise ValueError(f"{name} decompresses to more than {MAX_MEMBER_BYTES // 2**20} MB")
    return archive.open(name)


def _require_type[T](value: object, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise TypeError(f"expected {expected_type.__name__}, got {type(value).__name__}")
    return value


def _normalize_time(text: str) -> str:
    return datetime.fromisoformat(text).isoformat()


@contextmanager
def _translate_parse_errors(source: Path) -> Iterator[None]:
    """Convert every exception that a malformed export at `source` can cause to `InputError`."""
    manifest_errors = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, UsageError)
    array_errors = (MemoryError, SyntaxError, TokenError)  # NumPy parses an array's header as Python
    archive_errors = (BadZipFile, EOFError, RuntimeError, zlib.error)
    try:
        yield
    except (*manifest_errors, *array_errors, *archive_errors) as error:
        raise InputError(f"{source} is not a valid gait export ({error}); nothing was imported") from error
