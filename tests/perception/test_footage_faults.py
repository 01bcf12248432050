"""Faults of home cameras.

The networks run once on a clean clip. Its detections are then paired with altered frames, as if the networks
had completed the body from their prior.
"""

from copy import deepcopy
from dataclasses import replace

import cv2
import numpy as np
import pytest

from gaitcli import Gait
from gaitcli.perception import detection_cache
from gaitcli.perception.detection import FrameDetections, Mask
from gaitcli.perception.localization.base import create_detection
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.pipeline import FramePipeline
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.scene_diagnosis import DARK_NOTE, LIGHT_CHANGE_NOTE, NOISE_NOTES, SceneDiagnosis
from gaitcli.perception.silhouettes.mask_pose_stage import MaskPoseStage
from gaitcli.perception.tracking.track_builder import TrackBuilder
from gaitcli.perception.video_processor import process_recording
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.video.images import ArrayFrame, ArrayRecording
from tests.footage import CLIP_DIRECTORY, read_frames, write_video

FRAME_COUNT, FEET_ROW = 70, 238


@pytest.fixture(scope="module")
def images():
    return read_frames(CLIP_DIRECTORY / "ada-1.mp4")[:FRAME_COUNT]


@pytest.fixture(scope="module")
def detections(images):
    """The walker's detection in each image."""
    pipeline = WalkExtractor(PerceptionSettings(device="cpu"), None).stages.create_pipeline()
    video = process_recording(ArrayRecording(images, 25), pipeline, StageProfiler(), None)
    return [record.detections[0] for record in video.records]


def replay_detections(images, detections, damaged_indices=()):
    """Return the tracks and the pipeline for `images` with the masks and keypoints of `detections`."""
    frames, records = [], []
    for index, (image, found) in enumerate(zip(images, detections, strict=True)):
        frame = ArrayFrame.from_array(np.clip(image, 0, 255).astype(np.uint8), index / 25)
        frames.append(replace(frame, is_damaged=index in damaged_indices))
        detection = create_detection(frame.pixels, found.box, 1, found.mask)
        records.append(FrameDetections.from_frame(frame))
        records[-1].add_detection(replace(detection, keypoints=found.keypoints), frame)
    diagnosis = SceneDiagnosis(lambda images: [np.empty((0, 5))], lambda regions: [])
    pipeline = FramePipeline(
        detection_cache.ReplayLocalizer(records), MaskPoseStage([]), diagnosis, StageProfiler()
    )
    return [track for frame in frames for track in pipeline.push(frame)] + pipeline.finish(), pipeline


def add_hedge(image, index, detection):
    return cv2.rectangle(image.copy(), (0, FEET_ROW - 35), image.shape[1::-1], (60, 80, 60), -1)


def add_fence(image, index, detection):
    fenced = image.copy()
    fenced[FEET_ROW - 85 :, np.arange(image.shape[1]) % 24 < 8] = 240
    return fenced


def add_fence_behind(image, index, detection):
    left, top, right, bottom = detection.mask.box.round().astype(int)
    is_body, fenced = (
        cv2.resize(detection.mask.to_array(), (right - left, bottom - top)) > 127,
        add_fence(image, index, detection),
    )
    fenced[top:bottom, left:right][is_body] = image[top:bottom, left:right][is_body]
    return fenced


def add_night_noise(image, index, detection):
    return image // 4 + np.random.default_rng(index).integers(-30, 31, (*image.shape[:2], 1), np.int16)


def add_rain(image, index, detection):
    drops = np.random.default_rng(index).random(image.shape[:2]) > 0.997
    return np.maximum(image, 255 * cv2.dilate(drops.view(np.uint8), np.ones((20, 3)))[..., None])


def add_smear(image, index, detection):
    return image[np.minimum(np.arange(len(image)), FEET_ROW - 60)] if index % 25 > 12 else image


def add_flicker(image, index, detection):
    return image * np.float32(1 + 0.3 * np.sin(1.3 * index))


def add_lamp(image, index, detection):
    return image * np.float32(0.45 if index < 35 else 1)


def add_uneven_lamp(image, index, detection):
    return image * np.linspace(0.3, 0.7, image.shape[1], dtype=np.float32)[:, None] if index < 35 else image


def apply_fault(add_fault, images, detections):
    return replay_detections(
        list(map(add_fault, images, range(FRAME_COUNT), detections, strict=True)), detections
    )


@pytest.mark.parametrize(
    ("add_fault", "expected"),
    [
        (add_hedge, DropReason.LEGS_HIDDEN),
        (add_fence, DropReason.LEGS_HIDDEN),
        (add_night_noise, DropReason.TOO_DARK),
        (add_rain, DropReason.NOISY),
        (add_smear, DropReason.DAMAGED),
    ],
)
def test_fault_is_the_reason_and_survives_the_cache(images, detections, add_fault, expected):
    tracks, pipeline = apply_fault(add_fault, images, detections)
    assert {track.reason for track in tracks} == {expected}
    assert pipeline.notes == ([NOISE_NOTES[expected]] if expected in NOISE_NOTES else [])
    records = detection_cache.unpack_boxes(detection_cache.pack_boxes(pipeline.records))
    for stage, pack in detection_cache.PACKERS.items():
        entry = pack(detection_cache.list_detections(pipeline.records))
        detection_cache.UNPACKERS[stage](entry, detection_cache.list_detections(records))
    assert TrackBuilder().build_tracks(records) == tracks


@pytest.mark.parametrize("add_fault", [add_fence_behind, add_flicker, add_lamp, add_uneven_lamp])
def test_visible_walker_keeps_one_whole_walk(images, detections, add_fault):
    (clean_track,), _ = replay_detections(images, detections)
    (track,), pipeline = apply_fault(add_fault, images, detections)
    assert track.walking_seconds == clean_track.walking_seconds > 2.5
    assert add_fault not in (add_lamp, add_uneven_lamp) or LIGHT_CHANGE_NOTE in pipeline.notes


def test_change_of_light_with_another_pose_is_a_shot_boundary(images, detections):
    later = deepcopy(detections[41:])
    shift = np.tile([(detections[35].box - detections[41].box)[::2].mean(), 0], 2)
    for detection in later:
        detection.box = (detection.box + shift).astype(np.float32)
        detection.mask = replace(detection.mask, box=detection.box)
        detection.keypoints[:, 0] += shift[0]
    spliced = images[:35] + [np.roll(image // 2, round(shift[0]), 1) for image in images[41:]]
    assert len(replay_detections(spliced, detections[:35] + later)[0]) == 2


def test_dark_clear_image_gives_a_walk_and_a_note(images, detections):
    (track,), pipeline = replay_detections([image // 4 for image in images], detections)
    assert track.walks and pipeline.notes == [DARK_NOTE]


def test_moving_camera_over_texture_is_not_noise(images, detections):
    texture = cv2.resize(np.random.default_rng(0).normal(120, 40, (100, 220)), images[0].shape[1::-1])
    texture = texture.clip(0, 255).astype(np.uint8)
    panned = [np.roll(texture, 3 * index, 1)[..., None].repeat(3, 2) for index in range(FRAME_COUNT)]
    (track,), pipeline = replay_detections(panned, detections)
    assert track.walks and not pipeline.notes


def test_damaged_frames_explain_the_short_pieces_between_them(images, detections):
    (track,), _ = replay_detections(images, detections, [*range(15, 22), *range(42, 49)])
    assert track.reason is DropReason.DAMAGED and track.dropped[DropReason.TOO_SHORT] > 40


def cut_mask(detection, visible_fraction):
    """Return `detection` with only the top `visible_fraction` of its mask, and with all its keypoints."""
    body = detection.mask.to_array()
    body[int(visible_fraction * len(body)) :] = 0
    mask = Mask.from_array(body, detection.mask.box)
    return replace(detection, mask=mask, box=mask.box)


def test_ankles_below_the_mask_show_hidden_legs(images, detections):
    (track,), _ = replay_detections(images, [cut_mask(detection, 0.87) for detection in detections])
    assert track.reason is DropReason.LEGS_HIDDEN


def test_passing_behind_an_obstacle_does_not_split_the_track(images, detections):
    passing = [cut_mask(found, 0.5) if 20 <= index < 50 else found for index, found in enumerate(detections)]
    (track,), _ = replay_detections(images, passing)
    assert track.reason is DropReason.LEGS_HIDDEN


def test_sideways_video_gets_a_hint_and_rotate_restores_it(images, tmp_path, enrolled_gallery, run_gait):
    video = write_video(tmp_path / "sideways.mp4", [np.rot90(image) for image in images[15:55]])
    assert Gait().identify(video).notes == [
        "the image seems to be sideways; set rotate to turn it a further 90 degrees clockwise"
    ]
    assert Gait().identify(video, rotate=90).names == ["ada"]
    annotated, report = tmp_path / "annotated.mp4", tmp_path / "report.html"
    result = run_gait("identify", video, "--rotate", "90", "--annotate", annotated, "--report", report)
    assert result.status == 0 and read_frames(annotated)[0].shape == images[0].shape


def test_stream_logs_a_scene_fault_once(images, caplog):
    with Gait(cache=False).stream("porch") as stream:
        for index in range(30):
            stream.update(images[0] // 4, float(index))
    assert [message for message in caplog.messages if "porch" in message] == [f"porch: {DARK_NOTE}"]
