"""History queries: their filters, and the conversion of rows to events."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from sqlite3 import Connection, Row
from typing import Any

from gaitcli.errors import UsageError
from gaitcli.events.database import IS_PENDING, IS_TRACK_EVENT, UnknownEventError
from gaitcli.events.records import Event, ReviewStatus, StoredEvent
from gaitcli.gallery.people import replace_surrogates

TimeLimit = datetime | date | str | None

SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
DAYS_AGO_BY_WORD = {"today": 0, "yesterday": 1}


def parse_time_limit(parameter: str, value: TimeLimit) -> float | None:
    """Return `value` as a Unix time. A date means its start, and a time without a zone is local.

    Raises:
        UsageError: `value`, the argument `parameter`, is not a supported time.
    """
    try:
        moment = _parse_time_text(value.strip()) if isinstance(value, str) else value
        if moment is None:
            return None
        return (moment if isinstance(moment, datetime) else datetime.combine(moment, time.min)).timestamp()
    except OSError, OverflowError, TypeError, ValueError:
        raise UsageError(
            f"{parameter} must be an age such as 30m, 2h or 7d, 'today', 'yesterday', or an ISO 8601 date or "
            f"time, got {value!r}",
            parameters=(parameter,),
        ) from None


def _parse_time_text(text: str) -> datetime | date:
    if text.lower() in DAYS_AGO_BY_WORD:
        return date.today() - timedelta(days=DAYS_AGO_BY_WORD[text.lower()])
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text):
        return datetime.now().astimezone() - timedelta(seconds=float(match[1]) * SECONDS_BY_UNIT[match[2]])
    if re.match(r"[0-9]{1,2}:", text):
        return datetime.combine(date.today(), time.fromisoformat(text if text[2] == ":" else f"0{text}"))
    return datetime.fromisoformat(text)


@dataclass(frozen=True, kw_only=True)
class EventFilter:
    """The conditions of a history query. None matches every event.

    Attributes:
        since: The earliest Unix time.
        until: The Unix time before which events must lie.
        token: The person to whom events are attributed.
        source: The name of the stream.
        pending: Whether to match only the events that await review.
        before: A `StoredEvent.cursor`, which events must precede.
        after: A `StoredEvent.cursor`, which events must follow.
    """

    since: float | None = None
    until: float | None = None
    token: str | None = None
    source: str | None = None
    pending: bool = False
    before: str | None = None
    after: str | None = None

    def build_condition(self) -> tuple[str, list[object]]:
        """Return the SQL condition and its values. Raises `UsageError` for an invalid cursor."""
        # Source events have no person and no walks. Omitting their exclusion lets one index cover a count.
        conditions = [IS_PENDING if self.pending else IS_TRACK_EVENT if self.token is None else "1"]
        values: list[object] = []
        for condition, value in (
            ("time >= ?", self.since),
            ("time < ?", self.until),
            ("person = ?", self.token),
            ("source = ?", self.source and replace_surrogates(self.source)),
        ):
            if value is not None:
                conditions.append(condition)
                values.append(value)
        for operator, cursor in ("<", self.before), (">", self.after):
            if cursor is not None:
                conditions.append(f"(time, id) {operator} (?, ?)")
                values += _parse_cursor(cursor)
        return " AND ".join(conditions), values


def _parse_cursor(cursor: object) -> tuple[float, int]:
    if not (match := re.fullmatch(r"(-?[0-9]+\.[0-9]+)_([0-9]{1,18})", str(cursor))):
        raise UsageError(f"before must be the cursor of an event, got {cursor!r}")
    return float(match[1]), int(match[2])


def select_rows(db: Connection, query: str, values: list[Any]) -> list[Row]:
    """Execute `query` with `values`, and return rows that are indexed by column name."""
    cursor = db.cursor()
    cursor.row_factory = Row
    return cursor.execute(query, values).fetchall()


def normalize_ref(ref: object) -> str:
    """Return `ref` as it is stored."""
    return replace_surrogates(str(ref).strip().lower())


def get_event_row(db: Connection, ref: str) -> Row:
    """Return the row of the event `ref`, or raise `UnknownEventError`."""
    if rows := select_rows(db, "SELECT * FROM events WHERE ref = ?", [normalize_ref(ref)]):
        return rows[0]
    raise UnknownEventError(
        f"there is no event '{ref}' in this gallery's history; it may have expired, belong to another "
        "gallery, or have been erased with a forgotten person",
        operation="events",
    )


def create_published_event(row: Row, names: Mapping[str, str]) -> Event:
    """Return the event in `row` without any later review. `names` maps tokens to names."""
    return Event(**_create_fields(row, json.loads(row["fields"]), names.get(row["matched"]), names))


def create_stored_event(row: Row, names: Mapping[str, str]) -> StoredEvent:
    """Return the event in `row` with the result of its review. `names` maps tokens to names."""
    fields = json.loads(row["fields"])
    if row["rescored_fields"]:
        fields |= json.loads(row["rescored_fields"])
    return StoredEvent(
        **_create_fields(row, fields, names.get(row["person"]), names),
        status=_get_status(row),
        has_thumbnail=bool(row["has_thumbnail"] and not row["is_dismissed"]),
        has_walks=bool(row["has_walks"] and not row["is_dismissed"]),
        cursor=f"{row['time']:.3f}_{row['id']}",
    )


def _create_fields(
    row: Row, fields: dict[str, Any], name: str | None, names: Mapping[str, str]
) -> dict[str, Any]:
    fields |= {"source": row["source"], "ref": row["ref"]}
    if name:
        return fields | {"event": "match", "id": name, "reason": None}
    kind = "unknown" if row["kind"] == "match" else row["kind"]
    return fields | {"event": kind, "candidate": names.get(row["candidate"])}


def _get_status(row: Row) -> ReviewStatus | None:
    if row["is_dismissed"] and row["review"] != "confirmed":
        return "dismissed"
    return "pending" if row["has_walks"] and row["person"] is None else row["review"]
