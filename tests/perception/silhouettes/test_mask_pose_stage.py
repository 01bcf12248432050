import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.perception.backends.base import DETECTOR_BATCH_SIZE, ESTIMATOR_BATCH_SIZE, BodyEstimate
from gaitcli.perception.detection import Detection, FrameDetections
from gaitcli.perception.silhouettes.mask_pose_stage import MAX_BUFFERED_FRAMES, MaskPoseStage
from gaitcli.runtime import decode_on_host
from gaitcli.video.images import ArrayFrame

PERSON_COUNTS = st.lists(st.sampled_from([0, 0, 0, 1, 2, 40]), max_size=120)


def create_frame(index, boxes):
    """Return a frame whose time and pixel values are `index`, and its record with `boxes`."""
    frame = ArrayFrame.from_array(np.full((8, 8, 3), index, np.uint8), index)
    record = FrameDetections.from_frame(frame)
    record.detections += [Detection(box=box, score=1, colours=None) for box in boxes]
    return frame, record


def run_stage(person_counts, push_size):
    """Return the output records, the size of each batch, and the maximum number of buffered frames."""
    batch_sizes, records, max_buffered = [], [], 0

    def estimate_bodies(regions):
        batch_sizes.append(len(regions))
        return [BodyEstimate(keypoints=(image.to_rgb()[0, 0, 0], box[0])) for image, box in regions]

    frames = [
        create_frame(index, [np.full(4, person) for person in range(count)])
        for index, count in enumerate(person_counts)
    ]
    stage = MaskPoseStage([(estimate_bodies, ["keypoints"])])
    for start in range(0, len(frames), push_size):
        records += stage.push(frames[start : start + push_size])
        assert all(detection.keypoints for record in records for detection in record.detections)
        max_buffered = max(max_buffered, min(start + push_size, len(frames)) - len(records))
    return records + stage.finish(), batch_sizes, max_buffered


@given(PERSON_COUNTS, st.integers(1, 50))
def test_each_detection_is_estimated_once_from_its_own_frame(person_counts, push_size):
    records, batch_sizes, _ = run_stage(person_counts, push_size)
    assert [[detection.keypoints for detection in record.detections] for record in records] == [
        [(index, person) for person in range(count)] for index, count in enumerate(person_counts)
    ]
    assert sum(batch_sizes) == sum(person_counts)


@given(PERSON_COUNTS, st.integers(1, 50))
def test_batches_and_buffer_are_bounded(person_counts, push_size):
    _, batch_sizes, max_buffered = run_stage(person_counts, push_size)
    assert all(0 < size <= ESTIMATOR_BATCH_SIZE for size in batch_sizes)
    assert max_buffered <= MAX_BUFFERED_FRAMES + push_size


def test_crowded_scene_fills_every_batch():
    _, batch_sizes, _ = run_stage([5] * 250, DETECTOR_BATCH_SIZE)
    assert set(batch_sizes[:-1]) == {ESTIMATOR_BATCH_SIZE}


def test_batch_is_read_after_the_next_one_starts():
    calls = []

    def estimate_bodies(regions):
        calls.append(f"start {(time := regions[0][0].time)}")
        return decode_on_host([torch.ones(1)], lambda _: calls.append(f"read {time}") or estimates)

    estimates, stage = [BodyEstimate()] * ESTIMATOR_BATCH_SIZE, MaskPoseStage([(estimate_bodies, ["mask"])])
    frames = [create_frame(index, np.zeros((ESTIMATOR_BATCH_SIZE, 4))) for index in range(2)]
    assert [len(stage.push([frame])) for frame in frames] + [len(stage.finish())] == [0, 1, 1]
    assert calls == ["start 0", "start 1", "read 0", "read 1"]
