"""Deletion and reassignment of enrolled walks, with the updates to the index, the cache and the history."""

from collections.abc import Collection, Iterable
from sqlite3 import Connection
from typing import Protocol

from gaitcli.cache import Cache
from gaitcli.database import schedule_erasure
from gaitcli.errors import GaitError
from gaitcli.gallery import index, people, walks
from gaitcli.gallery.database import Gallery


class HistoryListener(Protocol):
    """The event history's side of a gallery edit. `events.editing.EventEditor` documents the methods.

    Each is called before the gallery commits, because afterwards nothing links a name to its token.
    """

    def mark_confirmed(self, refs: Collection[str], token: str) -> None: ...
    def reassign_person(self, token: str, new_token: str | None) -> None: ...
    def erase_walks(self, refs: Collection[str]) -> None: ...
    def erase_person(self, token: str, refs: Collection[str]) -> None: ...
    def finish_erasure(self) -> None: ...


class GalleryEditor:
    """Edits `gallery`, and keeps `cache` and `history` consistent with it.

    A person who is left with no walks is deleted. Every method raises `GaitError` if the person or the walk
    does not exist, or if the gallery cannot be written.
    """

    def __init__(self, gallery: Gallery, cache: Cache, history: HistoryListener) -> None:
        self._gallery, self._cache, self._history = gallery, cache, history

    def forget_person(self, name: str, walk_number: int | None = None) -> int:
        """Erase the person `name`, or only their walk `walk_number`.

        Returns:
            The number of walks deleted. It is 0 if the call only completed an interrupted erasure.
        """
        if self.resume_interrupted_forget(name, walk_number):
            return 0
        with self._gallery.write_transaction(create=False) as db:
            person_id = people.get_person_id(db, name)
            query = "SELECT id, content, number FROM walks WHERE person = ?"
            rows = db.execute(query, [person_id]).fetchall()
            selected = {
                walk_id: content for walk_id, content, number in rows if walk_number in (None, number)
            }
            if not selected:
                raise people.create_missing_walk_error(name, walk_number)
            for content_hash in set(selected.values()):
                self._cache.remove_input(content_hash)
            refs = {ref for content in selected.values() if (ref := people.get_event_ref(content))}
            _delete_walks(db, selected)
            if len(selected) == len(rows):
                self._history.erase_person(people.get_token(db, person_id), refs)
                self._delete_person(db, person_id)
            else:
                self._history.erase_walks(refs)
        self._finish_erasure()
        return len(selected)

    def resume_interrupted_forget(self, name: str, walk_number: int | None) -> bool:
        """Complete any interrupted erasure.

        Returns:
            True if one was pending and `walk_number` (None for every walk) of `name` no longer exists. The
            caller is then retrying that erasure and has nothing left to delete.
        """
        if not self._finish_erasure():
            return False
        with self._gallery.read_transaction() as db:
            remaining_walks = people.list_walks(db, name) if people.find_person_id(db, name) else []
        return not any(walk_number in (None, walk.number) for walk in remaining_walks)

    def move_walk(self, name: str, number: int, to: str) -> int:
        """Reassign walk `number` of `name` to the person `to`, and return its new number.

        If `to` is not enrolled, they are added with the consent note and the expiry date of `name`.

        Raises:
            GaitError: `to` appears alongside this walk in its video.
        """
        with self._gallery.write_transaction(create=False) as db:
            source_id, walk_id = people.get_person_id(db, name), people.get_walk_id(db, name, number)
            if people.find_person_id(db, to) == source_id:
                return number
            new_number = self._reassign_walk(db, walk_id, source_id, to, inherits_history=True)
        self._finish_erasure()
        return new_number

    def move_event_walks(self, refs: Iterable[str], to: str) -> list[float]:
        """Reassign the walks that `refs` added to other people to `to`, and return their durations."""
        if not self._gallery.size:
            return []
        with self._gallery.write_transaction() as db:
            target_id = people.find_person_id(db, to)
            rows = [row for row in _list_event_walks(db, refs) if row[1] != target_id]
            for walk_id, source_id, _ in rows:
                self._reassign_walk(db, walk_id, source_id, to, inherits_history=False)
        self._finish_erasure()
        return [seconds for _, _, seconds in rows]

    def withdraw_event_walks(self, refs: Iterable[str]) -> None:
        """Delete the walks that the events `refs` added. Unlike `forget_person`, this erases no event."""
        with self._gallery.write_transaction(create=False) as db:
            rows = _list_event_walks(db, refs)
            _delete_walks(db, [walk_id for walk_id, _, _ in rows])
            for person_id in {person_id for _, person_id, _ in rows}:
                if not _has_walks(db, person_id):
                    self._history.reassign_person(people.get_token(db, person_id), None)
                    self._delete_person(db, person_id)
        self._finish_erasure()

    def _reassign_walk(
        self, db: Connection, walk_id: int, source_id: int, to: str, inherits_history: bool
    ) -> int:
        """Move one walk. With `inherits_history`, `to` gets the events of an owner who has no other walk."""
        is_new = people.find_person_id(db, to) is None
        target_id, walk = people.get_or_add_person(db, to), walks.load_sourced_walk(db, walk_id)
        if target_id in walks.find_co_occurring_people(db, walk):
            raise GaitError(f"'{to}' walks beside that person in {walk.source}, so they are two people")
        if is_new:
            query = """UPDATE people
                SET (consent, expires) = (SELECT consent, expires FROM people WHERE id = ?) WHERE id = ?"""
            db.execute(query, [source_id, target_id])
        new_number = walks.get_next_walk_number(db, target_id)
        db.execute("UPDATE walks SET person = ?, number = ? WHERE id = ?", [target_id, new_number, walk_id])
        index.refresh_blocks(db, [walk_id])

        source_token, target_token = people.get_token(db, source_id), people.get_token(db, target_id)
        # Videos in which the previous owner was identified may actually show the new owner.
        self._cache.copy_tag(source_token, target_token)
        ref = people.get_event_ref(walk.content)
        if ref and all(owner_id == target_id for _, owner_id, _ in _list_event_walks(db, [ref])):
            self._history.mark_confirmed([ref], target_token)
        if not _has_walks(db, source_id):
            self._history.reassign_person(source_token, target_token if inherits_history else None)
            db.execute("DELETE FROM people WHERE id = ?", [source_id])
            schedule_erasure(db)
        return new_number

    def _delete_person(self, db: Connection, person_id: int) -> None:
        self._cache.remove_tagged_inputs(people.get_token(db, person_id))
        db.execute("DELETE FROM people WHERE id = ?", [person_id])
        if not people.count_people(db):
            db.execute(
                "DELETE FROM settings WHERE name != 'erasing'"
            )  # an empty gallery accepts any segmenter

    def _finish_erasure(self) -> bool:
        """Rewrite the history and then the gallery, whose flag therefore marks an interruption of either."""
        self._history.finish_erasure()
        return self._gallery.finish_erasure()


def _delete_walks(db: Connection, walk_ids: Collection[int]) -> None:
    db.executemany("DELETE FROM walks WHERE id = ?", [[walk_id] for walk_id in walk_ids])
    index.refresh_blocks(db, list(walk_ids))
    schedule_erasure(db)


def _has_walks(db: Connection, person_id: int) -> bool:
    return db.execute("SELECT 1 FROM walks WHERE person = ?", [person_id]).fetchone() is not None


def _list_event_walks(db: Connection, refs: Iterable[str]) -> list[tuple[int, int, float]]:
    """Return the ID, the owner's ID and the duration of each walk that was enrolled from one of `refs`."""
    query = "SELECT id, person, seconds FROM walks WHERE content = ? ORDER BY id"
    return [row for ref in refs for row in db.execute(query, [people.EVENT_CONTENT_PREFIX + ref])]
