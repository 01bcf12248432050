import time
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from gaitcli import Gait
from gaitcli.api.status import SourceStatus
from gaitcli.config.editing import save_zones
from gaitcli.events.records import Event, format_timestamp, generate_ref
from gaitcli.events.retained_track import RetainedTrack
from gaitcli.gallery import people
from gaitcli.review.app import create_app
from tests.clips import PEOPLE, get_clip_path

THUMBNAIL = cv2.imencode(".jpg", np.full((64, 48, 3), 128, np.uint8))[1].tobytes()


@pytest.fixture(scope="session")
def retained_tracks(populated_home):
    """The track of each example person's second clip, as the event store keeps it, by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(populated_home))
        gait, tracks = Gait(), {}
        for name in PEOPLE:
            embedded = gait._extractor.extract_features(
                str(get_clip_path(name, 2)), False, None, perturb=True
            )
            (track,) = embedded.usable
            tracks[name] = RetainedTrack(
                track=track,
                segmenter_type=embedded.segmenter_type,
                network_labels=gait.context.network_labels,
                model_hash=gait.context.model.hash,
                embeddings=embedded.embeddings[track.number],
                perturbed_embeddings=embedded.perturbed_embeddings[track.number],
            )
    return tracks


@pytest.fixture
def gait(enrolled_gallery):
    return Gait()


@pytest.fixture
def add_pass(gait, retained_tracks):
    """A function that stores an event with the walk of `walker`, and returns its reference."""

    def add(walker, *, candidate=None, name=None, source="door", age_seconds=0.0):
        top_person = None
        if top_name := name or candidate:
            with gait.gallery.read_transaction() as db:
                token = people.get_token(db, people.get_person_id(db, top_name))
            top_person = SimpleNamespace(name=top_name, token=token)
        event = Event(
            event="match" if name else "unknown",
            source=source,
            time=format_timestamp(time.time() - age_seconds),
            ref=generate_ref(),
            id=name,
            candidate=candidate,
        )
        gait.events.add_event(
            event, top_person=top_person, retained=retained_tracks[walker], thumbnail=THUMBNAIL
        )
        return event.ref

    return add


class FakeCameras:
    """One camera, "door", that shows a grey frame and saves its zones in the file at `config_path`."""

    def __init__(self, config_path):
        self.config_path, self.zones = config_path, {}

    def list_sources(self):
        return [SourceStatus(name="door", state="watching", fps=25, frame_count=1, zones=self.zones)]

    def get_current_frame(self, source):
        return np.full((1080, 1920, 3), 128, np.uint8) if source == "door" else None

    def save_zones(self, source, zones):
        self.zones = save_zones(self.config_path, source, zones)


@pytest.fixture
def cameras(gait_home):
    return FakeCameras(gait_home / "gait.toml")


@pytest.fixture
def client(gait, cameras):
    app = create_app(Gait(), cameras)
    app.testing = True
    return app.test_client()
