"""The Frigate integration, against Mosquitto and a stub of Frigate's HTTP API."""

import io
import itertools
import time
from dataclasses import replace
from datetime import datetime

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli import Gait
from gaitcli.api.feature_extractor import FeatureExtractor
from gaitcli.config.schema import Config
from gaitcli.events.records import generate_ref
from gaitcli.perception.results import Track
from gaitcli.perception.zones import Zones
from gaitcli.recognition.embed import GaitModel
from gaitcli.video.urls import parse_url
from gaitcli.watch.frigate import clip_download, worker
from gaitcli.watch.frigate.client import FrigateClient, FrigateError, FrigateEvent, NotStoredError
from gaitcli.watch.frigate.clip_identification import EventClip
from gaitcli.watch.frigate.jobs import load_jobs
from gaitcli.watch.frigate.path_matching import select_track
from tests.clips import get_clip_path, read_frames
from tests.processes import wait_until
from tests.watch.broker import create_certificate, run_integrations
from tests.watch.frigate_stub import FrigateStub

LEAD_FRAME_COUNT, TRAILING_FRAME_COUNT = 110, 40  # the padding, and at the start an early key frame
SIZE = (1000, 500)


def encode_clip(frames):
    """Return `frames` as a fragmented MP4, as Frigate streams it."""
    options = {"movflags": "frag_keyframe+empty_moov"}
    with av.open(buffer := io.BytesIO(), "w", format="mp4", options=options) as container:
        stream = container.add_stream(
            "libx264", rate=25, options={"preset": "ultrafast", "crf": "16", "g": "50"}
        )
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def footage():
    """The frames of a camera that sees ada above ben, and their paths as Frigate would report them."""
    walks, backgrounds, paths = [], [], {}
    for row, name in enumerate(("ada", "ben")):
        walks.append(frames := read_frames(get_clip_path(name, 2)))
        backgrounds.append(background := np.median(frames[::10], axis=0).astype(np.uint8))
        paths[name] = []
        for index in range(0, len(frames), 5):  # background subtraction is independent of the product
            mask = np.abs(frames[index].astype(int) - background).max(axis=2) > 40
            rows, columns = np.flatnonzero(mask.sum(axis=1) > 3), np.flatnonzero(mask.sum(axis=0) > 3)
            if len(rows) and len(columns):
                point = [(columns[0] + columns[-1]) / 2 / mask.shape[1], (row + rows[-1] / mask.shape[0]) / 2]
                paths[name].append((point, index / 25))
    empty = np.vstack(backgrounds)
    walking = [np.vstack(pair) for pair in zip(*walks, strict=True)]
    return [empty] * LEAD_FRAME_COUNT + walking + [empty] * TRAILING_FRAME_COUNT, paths


@pytest.fixture(scope="module")
def clip(footage):
    return encode_clip(footage[0])


@pytest.fixture(scope="module")
def network_results():
    return {}


@pytest.fixture
def gait(enrolled_gallery, network_results, monkeypatch):
    """A `Gait` whose networks process the module's clip only once."""
    extract_tracks = EventClip._extract_tracks

    def extract_tracks_once(self, gait):
        if (key := self.video.declared_seconds) not in network_results:
            network_results[key] = yield from extract_tracks(self, gait)
        return network_results[key]

    def memoize_method(owner, name, get_key):
        method = getattr(owner, name)

        def call_once(self, argument, **options):
            if (key := (name, get_key(argument))) not in network_results:
                network_results[key] = method(self, argument, **options)
            return network_results[key]

        monkeypatch.setattr(owner, name, call_once)

    memoize_method(FeatureExtractor, "split_and_embed", lambda embedded: embedded.perception.seconds)
    memoize_method(GaitModel, "embed_perturbed_walks", lambda walks: walks[0].silhouettes.tobytes())
    monkeypatch.setattr(EventClip, "_extract_tracks", extract_tracks_once)
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.06)
    monkeypatch.setattr(worker, "OUTAGE_RETRY_SECONDS", 0.05)
    return Gait(false_name_rate=0.2)


@pytest.fixture
def create_event(footage):
    """A function that returns the event `event_id`, which follows the walker `name`."""
    start_times = itertools.count(time.time() - 1000, 20)

    def create(event_id, name, sub_label=None, **fields):
        start = fields.pop("start_time", None) or next(start_times)
        path = [[point, start + seconds] for point, seconds in footage[1][name]]
        event = {"id": event_id, "camera": "door", "label": "person", "has_clip": True, "path_data": path}
        return event | {"start_time": start, "end_time": start + 4, "sub_label": sub_label} | fields

    return create


def announce_event(subscriber, event, message_type="end"):
    subscriber.publish("frigate/events", {"type": message_type, "before": event, "after": event})


def wait_for_jobs(gait, *event_ids):
    def list_finished():
        return {job.event_id for job in load_jobs(gait.events) if job.state == "finished"}

    wait_until(lambda: list_finished() >= set(event_ids))


def test_each_event_gets_its_own_walker_once(
    gait, broker, footage, clip, create_event, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker, "SHORT_CLIP_TIMEOUT_SECONDS", 1000)
    subscriber, (certificate, key) = broker.start(), create_certificate(tmp_path)
    events = [create_event("1", "ada"), create_event("2", "ben"), create_event("3", "ben", ["courier", 0.99])]
    events.append(create_event("4", "ada", ["ada", 0.99]))
    ignored = [create_event("5", "ada", **fields) for fields in ({"label": "cat"}, {"camera": "yard"})]
    short_clip = encode_clip(footage[0][:20])
    with FrigateStub(certificate, key) as stub:
        frigate = {"url": stub.url, "cameras": ["door"]}
        with run_integrations(gait, (), mqtt=broker.url, frigate=frigate, ca_file=str(certificate)):
            subscriber.wait_until_online()
            subscriber.publish("frigate/events", "not JSON")
            announce_event(subscriber, create_event("5", "ada"), "update")
            for event in [*ignored, *events, *events]:
                announce_event(subscriber, event)
            wait_until(lambda: "/api/events/1" in stub.requests)  # which is not stored yet
            stub.token = "second"
            for event in events:
                stub.add_event(event, [None, short_clip, clip])
            wait_for_jobs(gait, *"1234")
    assert sorted(stub.labels) == [("1", "ada"), ("2", "ben")] and "/api/events/5" not in stub.requests
    stored = gait.list_events()
    assert [(event.source, event.id) for event in stored] == [
        ("door", n) for n in ("ada", "ben", "ben", "ada")
    ]
    assert all(event.has_walks and event.has_thumbnail and event.status is None for event in stored)
    assert sorted(record["ref"] for record in subscriber.list_records("gait/door/event")) == sorted(
        event.ref for event in stored
    )
    seen_time = datetime.fromisoformat(stored[0].time).timestamp()
    assert seen_time == pytest.approx(events[0]["end_time"], abs=0.3)
    assert stored[0].thumbnail_box[3] <= 288 < stored[1].thumbnail_box[3]


def test_short_clip_with_an_early_key_frame_is_awaited(gait, broker, clip, create_event, monkeypatch):
    monkeypatch.setattr(worker.Job, "age_seconds", worker.SHORT_CLIP_TIMEOUT_SECONDS - 0.05)
    subscriber, event = broker.start(), create_event("1", "ada")
    event["end_time"] += 2.5  # after the clip's end, although the clip is 3.5 s longer than the event
    with FrigateStub() as stub, run_integrations(gait, (), mqtt=broker.url, frigate={"url": stub.url}):
        subscriber.wait_until_online()
        stub.add_event(event, [clip])
        announce_event(subscriber, event)
        wait_until(lambda: stub.requests.count("/api/events/1/clip.mp4?padding=2") >= 2)
        assert not gait.list_events()
        monkeypatch.setattr(worker.Job, "age_seconds", worker.SHORT_CLIP_TIMEOUT_SECONDS)
        wait_for_jobs(gait, "1")
    assert stub.labels == [("1", "ada")]


def test_only_a_confident_foreign_label_of_an_enrolled_person_teaches(
    gait, broker, clip, create_event, caplog
):
    subscriber = broker.start()
    labels = {"own": None, "weak": ["ada", 0.8], "manual": ["ada", None], "guest": ["Guest", 0.99]}
    labels |= {"wrong": ["cleo", 0.99], "face": ["Ada", 0.95]}
    with FrigateStub() as stub:
        document = {"mqtt": broker.url, "frigate": {"url": stub.url, "learn_from_faces": True}}
        with run_integrations(gait, (), **document):
            subscriber.wait_until_online()
            for event_id, label in labels.items():
                stub.add_event(event := create_event(event_id, "ada", label), [clip])
                announce_event(subscriber, event)
            wait_for_jobs(gait, *labels)
        wait_until(lambda: subscriber.list_payloads("/status")[-1] == b"offline")
        own_label = ["ada", stub.events["own"]["data"]["sub_label_score"]]
        with run_integrations(gait, (), **document):
            subscriber.wait_until_online()
            announce_event(subscriber, create_event("own", "ada", ["ada", 1.0]))
            stub.add_event(event := create_event("other-installation", "ada", own_label), [clip])
            announce_event(subscriber, event)
            wait_for_jobs(gait, event["id"])
    assert stub.labels == [("own", "ada")] and stub.requests.count("/api/events/own/clip.mp4?padding=2") == 1
    learned = {
        (person.id, walk.ref) for person in gait.people() for walk in gait.list_walks(person.id) if walk.ref
    }
    assert learned == {("ada", generate_ref("frigate", "face"))} and len(gait.people()) == 3
    assert "cleo" not in caplog.text


def test_pending_and_missed_events_are_read_after_a_restart(gait, broker, clip, create_event, monkeypatch):
    subscriber = broker.start()
    with FrigateStub() as stub:
        document = {"mqtt": broker.url, "frigate": {"url": stub.url}}
        stub.add_event(create_event("history", "ada"), [clip])
        with run_integrations(gait, (), **document):
            subscriber.wait_until_online()
            announce_event(subscriber, pending := create_event("pending", "ada"))
            announce_event(subscriber, create_event("deleted", "ada"))
            wait_until(lambda: "/api/events/deleted" in stub.requests)
        stub.add_event(pending, [clip])
        stub.add_event(create_event("missed", "ben", start_time=time.time()), [clip])
        stub.add_event(create_event("corrupt", "ben", start_time=time.time()), [b"not a video"])
        monkeypatch.setattr(worker, "MISSING_CLIP_TIMEOUT_SECONDS", 0)
        with run_integrations(gait, (), **document):
            wait_for_jobs(gait, "pending", "missed", "deleted", "corrupt")
    assert stub.labels == [("pending", "ada"), ("missed", "ben")]


def test_client_names_each_refusal_and_follows_no_redirect(tmp_path):
    certificate, key = create_certificate(tmp_path)

    def check_error(url, ca_file, pattern):
        with pytest.raises(FrigateError, match=pattern):
            FrigateClient(parse_url(url, ("https",)), ca_file).fetch_event("1")

    with FrigateStub(certificate, key) as stub, FrigateStub() as other_server:
        check_error(stub.url, None, "TLS certificate is not trusted")
        assert not stub.requests
        check_error(stub.url.replace("%23", ""), certificate, "login is missing or wrong")
        stub.redirect_url = other_server.url
        check_error(stub.url, certificate, "redirect")
    assert not other_server.requests
    check_error(stub.url, certificate, "connection failed")


def test_long_event_is_limited_to_its_movement_in_the_zones():
    path = [((0.9, 0.9), 0), *(((index / 10, 0.5), 500 + index) for index in range(10))]
    event = FrigateEvent(id="1", camera="door", label="person", start_time=0, path_data=path)
    zones = Zones({"right": [[0.45, 0], [1, 0], [1, 1], [0.45, 1]]})
    start, end, rows = clip_download._select_span(event, 3600, zones)
    assert (start, end, rows[:, 0].tolist()) == (505, 565, [0, 1, 2, 3, 4])

    event = event.model_copy(update={"end_time": 3600})
    with FrigateStub() as stub, pytest.raises(NotStoredError):
        client = FrigateClient(parse_url(stub.url, ("http",)), None)
        with clip_download.download_clip(client, event, "ref", Config(), accepts_short=True):
            pass
    assert stub.requests == ["/api/door/start/498.000/end/562.000/clip.mp4"]


def create_track(start, y=0.8, direction=1):
    """Return a track that crosses the frame in 4 s from the time `start`, with its feet at `y`."""
    centres = np.linspace(50, 950, 100)[::direction]
    path = [[start + index / 25, x - 30, y * 500 - 150, x + 30, y * 500] for index, x in enumerate(centres)]
    return Track(start=start, end=start + 4, path=path)


PATH = np.column_stack([np.linspace(0, 3.96, 14), np.linspace(0.05, 0.95, 14), np.full(14, 0.8)])


@given(st.floats(0, 6), st.floats(0, 6), st.integers(0, 2**32))
def test_track_is_found_at_any_offset_among_others(offset, other_offset, seed):
    noisy_path = PATH + np.random.default_rng(seed).uniform(-0.015, 0.015, PATH.shape)
    others = [create_track(other_offset, direction=-1), create_track(other_offset, y=0.6)]
    match = select_track([*others, track := create_track(offset)], SIZE, noisy_path, 7, 2)
    assert match.track is track and match.is_certain and match.offset == pytest.approx(offset, abs=0.1)
    assert select_track(others, SIZE, noisy_path, 7, 2) is None


def test_similar_tracks_are_never_certain():
    first, follower, companion = create_track(2), create_track(5), create_track(2, y=0.81)
    match = select_track([first, follower], SIZE, PATH, 7, expected_offset=4.5)
    assert match.track is follower and not match.is_certain
    assert select_track([first, companion], SIZE, PATH, 7, 2) is None
    assert select_track([create_track(2, y=0.87)], SIZE, PATH, 7, 2) is None  # only the companion has a track
    assert not select_track([replace(first, end=3.5)], SIZE, PATH, 7, 2).is_certain
