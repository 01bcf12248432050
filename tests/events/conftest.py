import pytest

from gaitcli.api.gallery_manager import GalleryManager
from tests.gallery.factories import enroll_person


@pytest.fixture
def manager():
    """The default gallery, with two walks each of alice and bob, and a store with one sink."""
    manager = GalleryManager()
    enroll_person(manager.gallery, "alice", [1001, 1002])
    enroll_person(manager.gallery, "bob", [1003, 1004])
    manager.events.sinks = ("mqtt",)
    return manager
