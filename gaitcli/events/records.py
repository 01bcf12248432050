"""The records that the event store accepts and returns. NumPy is not imported."""

import hashlib
import os
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

REF_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # Omits characters that are easily confused.
REF_LENGTH = 10  # With 100,000 stored events, a new ref collides with a probability of 1e-10.

ReviewStatus = Literal["pending", "confirmed", "relabelled", "corrected", "dismissed"]


def generate_ref(*parts: object) -> str:
    """Return an event reference that is determined by `repr(parts)`, or a random one without `parts`."""
    number = int.from_bytes(hashlib.sha256(repr(parts).encode()).digest() if parts else os.urandom(32))
    base = len(REF_ALPHABET)
    return "".join(REF_ALPHABET[number // base**index % base] for index in range(REF_LENGTH))


def format_timestamp(seconds: float) -> str:
    """Format the Unix time `seconds` as ISO 8601 in the local time zone."""
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


@dataclass(frozen=True, kw_only=True)
class Event:
    """The result for one track of a stream, or a change in the state of a source.

    Attributes:
        event: The outcome for a track, or "source".
        source: The name of the stream.
        time: When the person was last seen, or the state changed, in ISO 8601.
        track: The track number, from 1 for each stream.
        id: The matched person's name.
        score: The top candidate's score.
        threshold: The score that a match requires.
        seconds: The duration of usable walking.
        box: The person's last box in source pixels: left, top, right and bottom.
        reason: Why there is no match, or what happened to the source.
        ref: The reference to pass to `Gait.confirm`, and the key by which a receiver detects duplicates.
        candidate: For "unknown", the top candidate if plausible. It is a question, never an identity.
        thumbnail_box: The box in the frame that shows the person best.
        zones: The configured zones that the track entered.
    """

    event: Literal["match", "unknown", "unusable", "source"]
    source: str
    time: str
    track: int | None = None
    id: str | None = None
    score: float | None = None
    threshold: float | None = None
    seconds: float | None = None
    box: list[int] | None = None
    reason: str | None = None
    ref: str | None = None
    candidate: str | None = None
    thumbnail_box: list[int] | None = None
    zones: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class StoredEvent(Event):
    """An event in the history. `event`, `id` and `candidate` reflect any review since it was published.

    Attributes:
        status: "pending" if nobody is named and the walks are retained; "confirmed" if they were enrolled;
            "relabelled" if it matched after another event was confirmed; "corrected" if the user changed
            only its name; "dismissed" if the user deleted its walks; otherwise None.
        has_thumbnail: Whether a thumbnail is retained.
        has_walks: Whether the walks are retained, so that the event can be confirmed.
        cursor: The value of `before` that lists the events that precede this one.
    """

    status: ReviewStatus | None = None
    has_thumbnail: bool = False
    has_walks: bool = False
    cursor: str = field(default="", repr=False)

    def as_json(self) -> dict[str, Any]:
        """Return the event as a JSON-serializable record."""
        return {name: value for name, value in vars(self).items() if name != "cursor"}


@dataclass(frozen=True, kw_only=True)
class OutboxEntry:
    """An `event` that a sink has not acknowledged, with the row's `id` and the writer's `context`."""

    id: int
    event: Event
    context: dict[str, Any]
