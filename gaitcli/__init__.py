"""Recognize enrolled people by their gait. `Gait` is the entry point of the Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gaitcli.errors import GaitError, InputError, UsageError

if TYPE_CHECKING:
    from gaitcli.api.comparison import Comparison as Comparison
    from gaitcli.api.comparison import Embedding as Embedding
    from gaitcli.api.enrolment import Enrolment as Enrolment
    from gaitcli.api.enrolment_checks import SomebodyElse as SomebodyElse
    from gaitcli.api.extraction import Extraction as Extraction
    from gaitcli.api.gait import Gait as Gait
    from gaitcli.api.recognizer import Identification as Identification
    from gaitcli.api.stream import Stream as Stream
    from gaitcli.api.survey import Survey as Survey
    from gaitcli.api.track_selection import WhichTrack as WhichTrack
    from gaitcli.api.walk_outliers import WalkScore as WalkScore
    from gaitcli.events.records import Event as Event
    from gaitcli.events.records import StoredEvent as StoredEvent
    from gaitcli.gallery.people import Person as Person
    from gaitcli.gallery.transfer import TransferSummary as TransferSummary
    from gaitcli.recognition.decision import Answer as Answer
    from gaitcli.recognition.decision import Candidate as Candidate
    from gaitcli.walk import Walk as Walk

_MODULE_BY_NAME = {
    "Answer": "recognition.decision",
    "Candidate": "recognition.decision",
    "Comparison": "api.comparison",
    "Embedding": "api.comparison",
    "Enrolment": "api.enrolment",
    "Event": "events.records",
    "Extraction": "api.extraction",
    "Gait": "api.gait",
    "Identification": "api.recognizer",
    "Person": "gallery.people",
    "SomebodyElse": "api.enrolment_checks",
    "StoredEvent": "events.records",
    "Stream": "api.stream",
    "Survey": "api.survey",
    "TransferSummary": "gallery.transfer",
    "Walk": "walk",
    "WalkScore": "api.walk_outliers",
    "WhichTrack": "api.track_selection",
}
__all__ = ["GaitError", "InputError", "UsageError", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    """Import the public class `name` on first use, because even `gait --help` imports this package."""
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
