"""The event store's public types, and retention for every command. NumPy is not imported."""

import logging
from contextlib import suppress

from gaitcli.events.database import UnknownEventError as UnknownEventError
from gaitcli.events.database import list_store_paths
from gaitcli.events.records import Event as Event
from gaitcli.events.records import StoredEvent as StoredEvent
from gaitcli.events.retention import clear_attachments as clear_attachments
from gaitcli.events.retention import delete_expired_data
from gaitcli.events.retention import open_cache as open_cache
from gaitcli.events.store import EventStore as EventStore

logger = logging.getLogger(__name__)


def enforce_retention() -> None:
    """Delete the expired cache entries and the expired events of every gallery. A failure is only logged."""
    with suppress(ModuleNotFoundError):  # A bare training server lacks platformdirs, and has no events.
        for failure in delete_expired_data(list_store_paths()):
            logger.warning("expired events were not deleted: %s", failure)
