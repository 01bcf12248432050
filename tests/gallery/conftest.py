import pytest

from gaitcli.gallery.database import Gallery
from tests.gallery.factories import enroll_person


@pytest.fixture
def gallery(tmp_path):
    """A gallery with two walks of alice and three of bob."""
    gallery = Gallery(tmp_path / "gallery.sqlite")
    enroll_person(gallery, "alice", [1, 2])
    enroll_person(gallery, "bob", [3, 4, 5])
    return gallery
