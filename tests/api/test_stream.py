"""`Stream`, with frames from the caller's own loop."""

import gc
import tracemalloc
from dataclasses import replace
from datetime import datetime

import cv2
import numpy as np
import pytest

from gaitcli import Gait, GaitError, UsageError
from gaitcli.api.stream import RETAINED_SECONDS
from gaitcli.api.thumbnail_selection import (
    OLDER_CROP_COUNT,
    RECENT_SECONDS,
    THUMBNAIL_SIZE,
    ThumbnailSelector,
    crop_person,
)
from gaitcli.bench.replay import RecordedClip
from gaitcli.perception.detection import Detection, FrameDetections, Mask
from gaitcli.perception.pipeline import FramePipeline
from gaitcli.perception.results import Track
from gaitcli.perception.silhouettes.quality import create_aligned_sample
from gaitcli.perception.tracking.track_builder import TrackBuilder
from gaitcli.video.images import ArrayFrame
from gaitcli.video.loader import open_recording
from gaitcli.walk import FPS, Walk
from tests.clips import get_clip_path, read_frames, read_middle_frames, write_video
from tests.footage import draw_stick_walker

ADA_1, ADA_2, BEN_2 = get_clip_path("ada", 1), get_clip_path("ada", 2), get_clip_path("ben", 2)


def push_frames(stream, frames, start=0.0, get_boxes=lambda index: None):
    """Return each event with its delay, in seconds from the first of `frames`."""
    return [
        (index / FPS, event)
        for index, frame in enumerate(frames)
        for event in stream.update(frame, start + index / FPS, get_boxes(index))
    ]


def test_match_is_published_once_within_two_seconds(enrolled_gallery):
    stream = Gait().stream("door")
    ((delay, event),) = push_frames(stream, read_frames(ADA_2), start=1.7e9)
    assert (event.event, event.id, event.source, event.track) == ("match", "ada", "door", 1)
    assert delay <= 2 and event.score >= event.threshold and event.seconds >= 0.96
    assert abs((datetime.now().astimezone() - datetime.fromisoformat(event.time)).total_seconds()) < 60
    assert stream.visible_labels == ["ada"] and stream.close() == []


def test_stream_follows_confirm_and_forget_by_another_object(enrolled_gallery):
    gait, frames = Gait(), read_middle_frames(BEN_2)
    Gait().forget("ben")
    stream, frames = gait.stream(), frames + [np.full_like(frames[0], 90)] * (5 * FPS)
    ((_, unknown),) = push_frames(stream, frames)
    assert (unknown.event, unknown.id, len(gait.people())) == ("unknown", None, 2)

    assert Gait().confirm(unknown.ref, "ben").added == 1
    ((_, match),) = push_frames(stream, frames, start=100)
    assert (match.id, match.track) == ("ben", 2)

    Gait().forget("ben")
    for ref in unknown.ref, match.ref:
        with pytest.raises(GaitError, match="no event"):
            gait.confirm(ref, "ben")
    assert [event.event for _, event in push_frames(stream, frames, start=0)] == ["unknown"]  # Clock reset.


def test_rotation_zones_and_thumbnail(enrolled_gallery):
    gait, frames = Gait(), read_middle_frames(ADA_2)
    height, width = frames[0].shape[:2]
    pairs = zip(frames, read_middle_frames(BEN_2), strict=True)
    sideways_frames = [np.rot90(np.hstack(pair)) for pair in pairs]
    zones = {"sky": [[0, 0], [1, 0], [1, 0.01]], "path": [[0, 0.02], [0.5, 0.02], [0.5, 1], [0, 1]]}
    stream = gait.stream(zones=zones, rotate=90)
    (event,) = [event for _, event in push_frames(stream, sideways_frames)] + stream.close()
    assert (event.id, event.zones) == ("ada", ["path"])

    (stored,) = gait.list_events()
    _, top, right, bottom = stored.thumbnail_box
    assert right <= width and bottom - top > 0.4 * height
    thumbnail = cv2.imdecode(
        np.frombuffer(gait.events.load_thumbnail(event.ref), np.uint8), cv2.IMREAD_COLOR_RGB
    )
    crops = (
        crop_person(
            ArrayFrame.from_array(np.hstack([frame, frame]), 0),
            np.array(stored.thumbnail_box),
            THUMBNAIL_SIZE,
        )
        for frame in frames
    )
    errors = [np.abs(crop.astype(int) - thumbnail)[:, 60:180].mean() for crop in crops]
    assert min(errors) < 4 < np.median(errors)


def test_thumbnails_are_bounded_and_prefer_a_walk():
    walk, selector = Walk(np.zeros((FPS, 64, 64), np.uint8)), ThumbnailSelector(include_images=False)
    for seconds in range(200):  # The person approaches the camera, and walks only in the second second.
        path = [[0, 40, 0, 60, 10], [seconds, 40, 0, 60, 10 + seconds]]
        walks = {"walks": [walk], "walk_starts": [1.0]} if seconds == 3 else {}
        frame = ArrayFrame.from_array(np.zeros((300, 100, 3), np.uint8), seconds)
        selector.add_frames([frame], Track(start=0, end=seconds + 1 / FPS, path=path, **walks))
    assert (selector.select_best().time, selector.select_best().jpeg) == (1, None)
    assert len(selector._thumbnails) <= RECENT_SECONDS + OLDER_CROP_COUNT


@pytest.mark.parametrize("arguments", [{"rotate": 45}, {"false_name_rate": 2}, {"zones": {"path": [[0, 0]]}}])
def test_invalid_stream_argument_is_named(arguments):
    with pytest.raises(UsageError) as error:
        Gait().stream(**arguments)
    assert error.value.parameters == tuple(arguments)


def test_recorded_clip_replays_the_events_of_the_live_stream(enrolled_gallery, tmp_path):
    video, gait = write_video(tmp_path / "clip.mp4", read_middle_frames(ADA_2)[:40]), Gait()
    stream = gait.stream("live", thumbnails=False)
    (live,) = [event for frame in open_recording(video, None) for event in stream.process_frame(frame, 1e9)]
    assert gait.events.load_track(live.ref) and gait.events.load_thumbnail(live.ref) is None
    RecordedClip.from_video(video, gait.context)
    (replayed,) = RecordedClip.from_video(video, gait.context).replay(
        gait.stream("live"), 1e9
    )  # from the cache
    assert replace(replayed, ref=None, thumbnail_box=None) == replace(live, ref=None, thumbnail_box=None)


def test_provided_boxes_replace_detector(enrolled_gallery):
    gait = Gait(cache=False)
    trajectory = np.array(Gait().identify(ADA_2).tracks[0].path)
    frames = map(np.hstack, zip(read_middle_frames(ADA_2), read_middle_frames(BEN_2), strict=True))

    def get_boxes(index):
        return [trajectory[np.abs(trajectory[:, 0] - 1 - index / FPS).argmin(), 1:]]

    stream = gait.stream()
    events = push_frames(stream, frames, get_boxes=get_boxes)
    assert [(event.id, event.ref) for _, event in events] == [("ada", None)] and stream.close() == []
    assert gait.context.walk_extractor.networks.profiler.frame_counts["detect"] == 0


def test_identical_concurrent_walkers_do_not_share_a_name(enrolled_gallery):
    stream, twin_frames = Gait().stream(), [np.hstack([frame, frame]) for frame in read_middle_frames(ADA_2)]
    frames = twin_frames + read_middle_frames(BEN_2)  # The frame size changes too.
    events = [event for _, event in push_frames(stream, frames)] + stream.close()
    assert sorted(event.id or event.event for event in events) == ["ada", "ben", "unknown"]
    assert "in view at the same time" in next(event.reason for event in events if not event.id)


@pytest.mark.parametrize("videos", [(ADA_1, ADA_2), (ADA_2, ADA_1)])
def test_higher_score_gets_name_within_a_query_round(enrolled_gallery, monkeypatch, videos):
    gait = Gait()
    tracks = [
        replace(gait.identify(video).embedded_input.usable[0], track_id=track_id)
        for track_id, video in enumerate(videos, 10)
    ]
    monkeypatch.setattr(FramePipeline, "push", lambda *_: [])
    monkeypatch.setattr(FramePipeline, "snapshot", lambda *_: tracks)
    (event,) = gait.stream().update(np.zeros((48, 64, 3), np.uint8), 0)
    assert (event.id, event.track) == ("ada", videos.index(ADA_1) + 1)  # The enrolled clip scores higher.


def test_memory_is_bounded_for_track_that_never_ends():
    window, size = np.array([0, 0, 160, 240], np.float32), (160, 240)
    masks = [Mask.from_array(mask, window) for mask in draw_stick_walker(25, steps_per_second=2)]
    builder, allocated_bytes = TrackBuilder(RETAINED_SECONDS), []
    tracemalloc.start()
    for index in range(FPS * 140):
        mask = masks[index % 25]
        detection = Detection(box=mask.box, score=1, colours=np.zeros(6), mask=mask)
        frame = FrameDetections(
            time=index / FPS, size=size, source_size=size, detections=[detection], background=np.zeros(48)
        )
        assert not builder.push(frame)
        if index % 1503 == 0 or index == 1503 + 4 * 501:
            create_aligned_sample.cache_clear()
            gc.collect()
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    (track,) = builder.finish()
    assert allocated_bytes[-1] < 1.15 * allocated_bytes[1]
    assert 20 <= track.walking_seconds <= 41 and len(track.path) < 220
