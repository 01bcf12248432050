import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import number_tracks
from gaitcli.perception.tracking.track_builder import TrackBuilder

FRAME_SIZE = (2000, 400)


def create_person(frame_indices, start_x, speed, intensity, bottom=200):
    """Return detections by frame index, whose boxes widen with each step. `speed` is in pixels per frame."""
    detections = {}
    for index in frame_indices:
        x, half_width = 500 + start_x + speed * index, 12 + 15 * abs(np.sin(index / 4))
        box = np.array([x - half_width, bottom - 100, x + half_width, bottom], np.float32)
        detections[index] = Detection(box=box, score=0.9, colours=np.full(6, intensity, np.float32))
    return detections


def create_records(*people, fps=25, background=lambda index: 100):
    return [
        FrameDetections(
            time=index / fps,
            size=FRAME_SIZE,
            source_size=FRAME_SIZE,
            detections=[person[index] for person in people if index in person],
            background=np.full(48, background(index), np.float32),
        )
        for index in range(max(map(max, people)) + 1)
    ]


def build_numbered_tracks(records):
    return number_tracks(TrackBuilder().build_tracks(records))


def get_track_numbers(*people, **options):
    """Return, for each person, the numbers of the tracks that contain an unoccluded detection of them."""
    builder = TrackBuilder(keep_detections=True)
    numbers = {
        tracked.detection: track.number
        for track in number_tracks(builder.build_tracks(create_records(*people, **options)))
        for tracked in builder.detections_by_track_id[track.track_id]
        if not tracked.is_occluded
    }
    return [
        {numbers[detection] for detection in person.values() if detection in numbers} for person in people
    ]


def stream_records(records, delay):
    """Return a snapshot for every tenth frame, and the finished tracks. Frames are pushed `delay` late."""
    builder, snapshots, finished = TrackBuilder(), [], []
    for index in range(len(records)):
        if index >= delay:
            finished += builder.push(records[index - delay])
        if index % 10 == 9:
            snapshots.append(builder.snapshot(records[max(index - delay + 1, 0) : index + 1], seconds=5))
    return snapshots, number_tracks(finished + builder.build_tracks(records[len(records) - delay :]))


def test_separate_people_have_one_track_each():
    people = create_person(range(80), 0, 4, 50), create_person(range(5, 80), 400, -4, 50, bottom=350)
    assert get_track_numbers(*people) == [{1}, {2}]


def test_person_after_an_empty_scene_starts_a_new_track():
    people = create_person(range(30), 0, 0, 50), create_person(range(50, 80), 0, 0, 50)
    assert get_track_numbers(*people) == [{1}, {2}]


def test_colour_change_splits_a_track():
    people = create_person(range(40), 0, 3, 50), create_person(range(40, 80), 0, 3, 130)
    assert get_track_numbers(*people) == [{1}, {2}]


@pytest.mark.parametrize(
    ("background", "expected"),
    [
        pytest.param(lambda index: 100 + 6 * (index >= 40), [{1}, {2}], id="shot-boundary"),
        pytest.param(lambda index: 200 - 2 * index, [{1}, {1}], id="fade"),
        pytest.param(lambda index: 100 + 6 * (index % 2), [{1}, {1}], id="flicker"),
    ],
)
def test_only_an_abrupt_persistent_background_change_splits_a_track(background, expected):
    people = create_person(range(40), 0, 3, 50), create_person(range(40, 80), 0, 3, 50)
    assert get_track_numbers(*people, background=background) == expected


@pytest.mark.parametrize("fps", [25, 30, 60])
def test_parts_of_a_split_track_do_not_overlap(fps):
    people = create_person(range(41), 0, 1, 50), create_person(range(41, 80), 0, 1, 130)
    first, second = build_numbered_tracks(create_records(*people, fps=fps))
    assert not first.overlaps(second) and first.overlaps(first)


def test_single_frame_false_positive_is_ignored():
    people = create_person(range(60), 0, 3, 50), create_person([20], 100, 3, 90)
    assert get_track_numbers(*people) == [{1}, set()]


def test_person_partly_behind_another_is_occluded():
    people = create_person(range(80), 0, 3, 50), create_person(range(80), 15, 3, 150, bottom=185)
    assert build_numbered_tracks(create_records(*people))[1].reason is DropReason.OCCLUDED


def create_crossing(relative_speed, intensity, depth, turns_back):
    """Return two people of whom only one is detected while they overlap. They may then turn back."""
    first, speed = create_person(range(100), 100, 2, 20), 2 + relative_speed
    second = create_person(range(100), 200 - 50 * speed, speed, intensity, 200 + depth)
    for index in range(50, 100) if turns_back else []:
        first[index].box, second[index].box = second[index].box, first[index].box
    return first, {index: second[index] for index in second if abs((index - 50) * relative_speed) > 12}


CROSSINGS = st.builds(
    create_crossing, st.integers(-5, 5).filter(bool), st.integers(0, 120), st.integers(-8, 8), st.booleans()
)


@given(CROSSINGS)
def test_no_track_contains_both_people_of_a_crossing(people):
    first_numbers, second_numbers = get_track_numbers(*people)
    assert first_numbers and not first_numbers & second_numbers


@given(CROSSINGS, st.integers(1, 99), st.integers(1, 60))
def test_snapshot_and_empty_frames_do_not_change_the_tracks(people, snapshot_index, gap):
    people = [{index + gap * (index > 70): person[index] for index in person} for person in people]
    records, builder = create_records(*people), TrackBuilder()
    finished = [track for record in records[:snapshot_index] for track in builder.push(record)]
    snapshot = builder.snapshot(records[snapshot_index:], seconds=1000)
    finished_later = builder.build_tracks(records[snapshot_index:])
    expected = build_numbered_tracks([record for record in records if record.detections])
    assert number_tracks(finished + finished_later) == number_tracks(finished + snapshot) == expected


@pytest.mark.parametrize("delay", [0, 60])
def test_track_id_is_the_same_in_every_snapshot_and_in_the_finished_track(delay):
    people = create_person(range(160), 0, 3, 50), create_person(range(25, 160), 400, -3, 90, bottom=350)
    snapshots, finished = stream_records(create_records(*people), delay)
    ids = [track.track_id for track in finished]
    assert len(set(ids)) == 2
    snapshot_ids = [[track.track_id for track in number_tracks(snapshot)] for snapshot in snapshots]
    assert snapshot_ids == [ids[:1]] * 3 + [ids] * 13


@pytest.mark.parametrize("delay", [0, 60])
def test_split_gives_only_the_later_part_a_new_id(delay):
    people = create_person(range(40), 0, 3, 50), create_person(range(40, 160), 0, 3, 130)
    snapshots, (first, second) = stream_records(create_records(*people), delay)
    assert first.track_id != second.track_id
    assert {(track.start, track.track_id) for snapshot in snapshots for track in snapshot} == {
        (first.start, first.track_id),
        (second.start, second.track_id),
    }


def test_track_id_survives_a_backward_extension():
    records, builder = create_records(create_person(range(60), 0, 3, 50)), TrackBuilder()
    (partial,) = builder.snapshot(records[30:], seconds=5)
    (finished,) = builder.build_tracks(records)
    assert finished.start < partial.start and finished.track_id == partial.track_id


def test_track_id_is_not_reused_after_finish():
    records, builder = create_records(create_person(range(60), 0, 3, 50)), TrackBuilder()
    builder.snapshot(records, seconds=5)
    (first,), (second,) = builder.build_tracks(records[:30]), builder.build_tracks(records[30:])
    assert first.track_id != second.track_id
