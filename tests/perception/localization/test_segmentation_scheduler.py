"""Segmentation on demand, in a pipeline whose networks report stick figures at known positions."""

from dataclasses import dataclass
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaitcli.perception import boxes
from gaitcli.perception.backends.blazepose import PoseResult
from gaitcli.perception.detection import Mask
from gaitcli.perception.localization.roi_tracker import RoiTracker
from gaitcli.perception.localization.segmentation_scheduler import SegmentationScheduler
from gaitcli.perception.pipeline import FramePipeline
from gaitcli.perception.profiler import StageProfiler
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.silhouettes.mask_pose_stage import MaskPoseStage
from gaitcli.video.images import ArrayFrame
from gaitcli.walk import FPS, JOINT_COUNT
from tests.footage import draw_stick_walker

WIDTH, HEIGHT = 480, 240
TILE_SIZE = np.array([52, 78])


@dataclass
class Figure:
    """Walks `speed` pixels per frame from `x`, and changes its gray level at the frame `change_index`."""

    x: float = 10
    y: float = 0
    speed: float = 1.3
    steps_per_second: float = 1.9
    change_index: float = np.inf
    pause: range = range(0)  # the frames in which it stands still

    def draw_tile(self, index):
        """Return the figure's mask in the frame `index`, and the box that the mask covers."""
        index -= sum(paused < index for paused in self.pause)
        mask = draw_stick_walker(2, 1 / max(index / FPS, 1e-6), self.steps_per_second, stride=15)[1]
        corner = np.array([round(self.x + self.speed * index), self.y])
        return mask, np.concatenate([corner, corner + TILE_SIZE]).astype(np.float32)


class Scene:
    """Runs `figures` through a pipeline, and counts the inferences."""

    def __init__(self, *figures):
        self.figures, self.inference_count = figures, 0
        tracker = RoiTracker(self.detect_people, self.estimate_in_boxes, self.submit_window, on_demand=True)
        stages = tracker, MaskPoseStage([]), Mock(notes=[])
        scheduler = SegmentationScheduler(self.submit_window)
        self.pipeline = FramePipeline(*stages, StageProfiler(), scheduler=scheduler)

    def list_poses(self, frame):
        tiles = (figure.draw_tile(round(frame.time * FPS)) for figure in self.figures)
        return [
            PoseResult(
                mask=Mask.from_array(mask, tile),
                keypoints=np.tile(np.float32([*boxes.get_centre(tile), 0]), (JOINT_COUNT, 1)),
                window=boxes.create_square_box(tile, 1),
                presence=1.0,
            )
            for mask, tile in tiles
        ]

    def detect_people(self, frames):
        return [np.array([[*pose.mask.box, 1] for pose in self.list_poses(frame)]) for frame in frames]

    def estimate_in_boxes(self, regions):
        return [self.submit_window(frame, box)() for frame, box in regions]

    def submit_window(self, frame, window):
        self.inference_count += 1
        centre, poses = boxes.get_centre(window), self.list_poses(frame)
        return lambda: min(poses, key=lambda pose: np.abs(boxes.get_centre(pose.window) - centre).sum())

    def push_frames(self, indices):
        tracks = []
        for index in indices:
            image = np.full((HEIGHT, WIDTH, 3), 200, np.uint8)
            for figure in self.figures:
                mask, tile = figure.draw_tile(index)
                left, top, right, bottom = tile.astype(int)
                level = 20 if index < figure.change_index else 50
                image[top:bottom, left:right][cv2.resize(mask, TILE_SIZE) > 127] = level
            tracks += self.pipeline.push(ArrayFrame.from_array(image, index / FPS))
        return tracks

    def extract_tracks(self, frame_count):
        return self.push_frames(range(frame_count)) + self.pipeline.finish()


def list_walk_spans(track):
    return [(start, start + walk.seconds) for start, walk in zip(track.walk_starts, track.walks, strict=True)]


@settings(max_examples=4)
@given(st.integers(32, 300))
def test_both_ends_of_a_pass_are_segmented_and_no_gap_is_long(frame_count):
    scene = Scene(Figure())
    (track,) = scene.extract_tracks(frame_count)
    spans = np.array(list_walk_spans(track))
    assert (track.start, track.end) == pytest.approx((0, frame_count / FPS))
    assert (spans[0, 0], spans[-1, 1]) == pytest.approx((track.start, track.end))
    assert (spans[1:, 0] - spans[:-1, 1] < 5.1).all()
    assert round(track.walking_seconds * FPS) + sum(track.dropped.values()) == frame_count


def test_long_pass_needs_under_half_of_the_inferences():
    scene = Scene(Figure())
    (track,) = scene.extract_tracks(300)
    assert len(track.walks) == 3 and scene.inference_count < 150
    assert set(track.dropped) == {DropReason.NOT_NEEDED}


def test_change_of_appearance_is_segmented_on_both_sides():
    tracks = Scene(Figure(change_index=90)).extract_tracks(170)
    assert all(any(track.is_walking_at(index / FPS) for track in tracks) for index in range(65, 115))


def test_walking_before_and_after_an_overlap_is_segmented():
    tracks = Scene(Figure(), Figure(x=300, y=8, speed=-1.3)).extract_tracks(220)
    spans = [span for track in tracks for span in list_walk_spans(track)]
    crossing_time = 290 / 2.6 / FPS
    assert sum(crossing_time - 0.8 < end < crossing_time for _, end in spans) == 2
    assert sum(crossing_time < start < crossing_time + 0.8 for start, _ in spans) == 2


def test_walking_before_and_after_a_stop_is_segmented():
    (track,) = Scene(Figure(pause=range(110, 160))).extract_tracks(250)
    assert [track.is_walking_at(index / FPS) for index in (50, 85, 100, 140, 180)] == [0, 1, 1, 0, 1]


def test_overlapped_people_are_not_segmented():
    scene = Scene(Figure(), Figure(x=16, y=12))
    tracks = scene.extract_tracks(100)
    assert {track.reason for track in tracks} == {DropReason.OCCLUDED} and scene.inference_count < 60


def test_slow_motion_is_segmented_without_a_pause():
    (track,) = Scene(Figure(speed=0.5, steps_per_second=0.5)).extract_tracks(150)
    assert track.reason is DropReason.SLOW_MOTION and DropReason.NOT_NEEDED not in track.dropped


def test_undecided_track_is_segmented_without_a_pause():
    scene = Scene(Figure(), Figure(y=120))
    scene.push_frames(range(30))
    undecided, _ = sorted(scene.pipeline.snapshot(5), key=lambda track: track.path[0][2])
    scene.pipeline.set_demand([undecided], False)
    scene.push_frames(range(30, 90))
    seconds = sorted(track.walking_seconds for track in scene.pipeline.snapshot(5))
    assert seconds[0] < 1.4 and seconds[1] > 3.2


def test_under_load_people_are_served_in_turn_with_whole_cycles():
    scene = Scene(*(Figure(y=y) for y in (0, 80, 160)))
    scene.pipeline.set_demand([], True)
    served_counts = []
    for start in range(0, 70, 10):
        scene.push_frames(range(start, start + 10))
        served_counts.append(sum(bool(track.walks) for track in scene.pipeline.snapshot(5)))
    assert served_counts[-1] == 3 and np.diff(served_counts).max() == 1
