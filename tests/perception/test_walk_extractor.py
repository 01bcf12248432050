import json
import os
import subprocess
import sys
from collections import Counter, defaultdict

import cv2
import numpy as np
import pytest

from gaitcli.cache import Cache
from gaitcli.errors import InputError
from gaitcli.perception import boxes
from gaitcli.perception.localization import base
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.video_processor import LOW_FRAME_RATE_NOTE
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.recognition.embed import GaitModel
from gaitcli.synthetic.footage import render_footage
from gaitcli.synthetic.population import sample_walkers
from tests.footage import CLIP_DIRECTORY, read_frames, write_video

SUBPROCESS_SCRIPT = """
import json, sys
calls = []
socket_events = "socket.connect", "socket.getaddr", "socket.gethostby", "socket.send"
sys.addaudithook(lambda event, _: event.startswith(socket_events) and calls.append(event))
from gaitcli.cache import Cache
from gaitcli.files import get_cache_directory
from gaitcli.perception.walk_extractor import PerceptionSettings, WalkExtractor
extractor = WalkExtractor(PerceptionSettings(device="cpu"), Cache(get_cache_directory()))
assert extractor.extract_from_video(sys.argv[1]).tracks[0].walks
print(json.dumps([sorted({"torch", "ultralytics", "openvino", "av", "cv2"} & set(sys.modules)), calls]))
"""


def create_extractor(cache=None, **settings):
    return WalkExtractor(PerceptionSettings(device="cpu", **settings), cache)


def extract_tracks(video, **settings):
    return create_extractor(**settings).extract_from_video(video).tracks


def get_executed_stages(extractor):
    return {stage for stage, count in extractor.networks.profiler.frame_counts.items() if count}


def find_yolo_export(shared_directory, task):
    return str(next((shared_directory / "models").glob(f"*-{task}_*")))


def extract_in_subprocess(video):
    """Return the heavy libraries that extraction imports in a new process, and its socket calls."""
    prefixes = "YOLO", "OPENVINO", "CI"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", SUBPROCESS_SCRIPT, video], env=environment)
    )


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    frames = read_frames(CLIP_DIRECTORY / "cleo-1.mp4")[:35]
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", frames)


@pytest.fixture(scope="module")
def frames():
    return read_frames(CLIP_DIRECTORY / "ada-1.mp4")


def test_on_demand_result_is_cached_apart_from_the_complete_one(tmp_path):
    extractor, path = create_extractor(Cache(tmp_path)), CLIP_DIRECTORY / "ada-1.mp4"
    video = extractor.open_video(path, on_demand=True)
    (track,) = extractor.process_video(video).tracks
    assert track.start < 0.1 and track.end > 3.9 and len(track.walks) == 2
    assert extractor.networks.profiler.frame_counts["segment"] < 80  # of 100 frames
    assert extractor.open_video(path).cached_result is None
    max(tmp_path.rglob("*.zip"), key=lambda entry: entry.stat().st_mtime_ns).unlink()  # the walks
    extractor = create_extractor(Cache(tmp_path))
    (rebuilt,) = extractor.process_video(extractor.open_video(path, on_demand=True)).tracks
    assert get_executed_stages(extractor) == {"align"}
    assert (rebuilt.path, rebuilt.dropped) == (track.path, track.dropped)
    assert [walk.packed for walk in rebuilt.walks] == [walk.packed for walk in track.walks]


def test_extraction_imports_only_what_it_needs_and_opens_no_socket(clip):
    extract_tracks(clip)  # fetches and compiles the networks
    assert extract_in_subprocess(clip) == [["av", "cv2", "openvino"], []]
    assert extract_in_subprocess(clip) == [[], []]  # from the cache


def test_two_people_give_two_walks_without_torch(frames, tmp_path):
    pairs = zip(frames[:35], read_frames(CLIP_DIRECTORY / "ben-1.mp4")[:35], strict=True)
    video = write_video(tmp_path / "two.mp4", [np.vstack(pair) for pair in pairs])
    assert [len(track.walks) for track in extract_tracks(video)] == [1, 1]
    assert extract_in_subprocess(video) == [["av", "cv2", "openvino"], []]


def test_open_video_has_a_cached_result_only_after_processing_with_the_cache(clip, tmp_path):
    extractor = create_extractor(Cache(tmp_path))
    extractor.process_video(extractor.open_video(clip, use_cache=False))
    video = extractor.open_video(clip)
    assert video.cached_result is None
    result = extractor.process_video(video)
    assert extractor.open_video(clip).cached_result.tracks[0].path == result.tracks[0].path
    assert extractor.open_video(clip, use_cache=False).cached_result is None


def test_corrupt_cache_entry_is_rebuilt(clip, tmp_path):
    cache = Cache(tmp_path / "cache")
    (expected,) = extract_tracks(clip, cache=cache)[0].walks
    *stage_entries, result_entry = sorted(cache.directory.rglob("*.zip"), key=lambda p: p.stat().st_mtime_ns)
    assert len(stage_entries) == 3  # boxes, masks and keypoints
    for corrupt_entries in ([], [result_entry], *([entry, result_entry] for entry in stage_entries)):
        for entry in corrupt_entries:
            entry.write_bytes(entry.read_bytes()[:-9])
        extractor = create_extractor(cache)
        (walk,) = extractor.extract_from_video(clip).tracks[0].walks
        assert np.array_equal(walk.silhouettes, expected.silhouettes)
        assert np.array_equal(walk.keypoints, expected.keypoints)
        if len(corrupt_entries) < 2:
            assert get_executed_stages(extractor) == ({"align"} if corrupt_entries else set())


def test_another_segmenter_reuses_cached_boxes_and_keypoints(clip, tmp_path, shared_directory):
    cache = Cache(tmp_path / "cache")
    first = create_extractor(cache).extract_from_video(clip)
    extractor = create_extractor(cache, segmenter=find_yolo_export(shared_directory, "seg"))
    second = extractor.extract_from_video(clip)
    assert get_executed_stages(extractor) == {"decode", "segment", "align"}
    assert extractor.segmenter_type == "yolo"
    assert second.cache_key != first.cache_key and len(second.tracks[0].walks[0]) == 35


def test_full_and_light_profiles_give_similar_walks(clip, shared_directory):
    segmenter, pose = (find_yolo_export(shared_directory, task) for task in ("seg", "pose"))
    (full,) = extract_tracks(clip, profile="full", detector=segmenter, segmenter=segmenter, pose=pose)[
        0
    ].walks
    (light,) = extract_tracks(clip)[0].walks
    assert len(full) >= len(light) - 1
    assert np.abs(full.silhouettes.mean(axis=0) - light.silhouettes.mean(axis=0)).mean() < 12
    assert np.abs(np.median(full.keypoints - light.keypoints[-len(full) :], axis=0)[:, 1]).max() < 4


@pytest.mark.parametrize("profile", ["light", "full"])
def test_static_scene_runs_no_network(profile, frames, tmp_path):
    noise = np.random.default_rng(0).normal(0, 3, (50, *frames[0].shape))
    video = write_video(tmp_path / "static.mp4", (frames[0] + noise).clip(0, 255).astype(np.uint8))
    extractor = create_extractor(profile=profile, detector="detr", segmenter="blazepose", pose="blazepose")
    assert extractor.extract_from_video(video).tracks == []
    assert get_executed_stages(extractor) == {"decode"}


def test_dim_person_is_segmented_in_every_frame(frames, tmp_path):
    (walk,) = extract_tracks(write_video(tmp_path / "dim.mp4", [frame // 7 for frame in frames[:35]]))[
        0
    ].walks
    assert len(walk) == 35 and np.diff(walk.silhouettes, axis=0).any(axis=(1, 2)).all()


def test_frontal_view_gives_a_walk(tmp_path):
    rng = np.random.default_rng(0)
    footage = render_footage(sample_walkers([7], rng), rng, seconds=1.4, heading=-np.pi / 2, size=(128, 176))
    assert extract_tracks(write_video(tmp_path / "front.mp4", [frame for frame, _ in footage]))[0].walks


def test_too_many_people_are_rejected(clip, monkeypatch):
    monkeypatch.setattr(base, "MAX_PEOPLE", 0)
    with pytest.raises(InputError, match="people are in view"):
        extract_tracks(clip)


def test_overlay_resamples_a_low_rate_video_without_repeating_inference(frames, tmp_path):
    video = write_video(tmp_path / "slow.mp4", frames[:40:2], times=np.arange(20) * 0.08)
    extractor = create_extractor()
    extractor.extract_from_video(video)
    frame_counts = dict(extractor.networks.profiler.frame_counts)
    overlays = list(extractor.iter_overlays(video))
    assert len(overlays) in (39, 40) and extractor.networks.profiler.frame_counts == frame_counts
    for _, (person,) in overlays:
        left, top, right, bottom = person.box
        assert person.is_in_walk and person.mask.shape == (bottom - top, right - left)
        assert left < person.keypoints[11, 0] < right


def test_four_passes_give_four_walks(shared_directory):
    tracks = extract_tracks(next((shared_directory / "data" / "kth-long").glob("*.avi")))
    assert [len(track.walks) for track in tracks] == [1, 1, 1, 1]


def test_balancing_is_not_walking(shared_directory):
    tracks = extract_tracks(shared_directory / "data" / "not-walking" / "balancing.mp4")
    assert not any(track.walks for track in tracks)
    assert DropReason.NOT_WALKING in {track.reason for track in tracks}


def test_shaking_panning_camera_preserves_identity(shared_directory, tmp_path):
    extractor, kth = create_extractor(), shared_directory / "data" / "kth"
    videos = [kth / f"person0{number}" / "d1-1.mp4" for number in (1, 2, 3)]
    gallery_walks = [extractor.extract_from_video(video).tracks[0].walks[0] for video in videos]
    rng, shake, images = np.random.default_rng(0), np.zeros(3), []
    for image, people in extractor.iter_overlays(kth / "person02" / "d1-3.mp4"):
        if people and people[0].is_in_walk:
            shake = 0.7 * shake + rng.normal(0, (2, 1.5, 0.7))
            x, y = people[0].keypoints[11:13, :2].mean(axis=0).tolist()
            transform = cv2.getRotationMatrix2D((x, y), shake[2], 1)
            transform[:, 2] += shake[:2] + np.array([60 - x, 70 - y])
            images.append(cv2.warpAffine(image, transform, (120, 140), borderMode=cv2.BORDER_REPLICATE))
    (track,) = extractor.extract_from_video(write_video(tmp_path / "shaking.mp4", images)).tracks
    (walk,) = track.walks
    embeddings = GaitModel().embed_walks([*gallery_walks, walk])
    assert len(walk) >= len(images) - 2 and (embeddings[:3] @ embeddings[3]).argmax() == 1


def test_shot_boundary_between_two_people_gives_two_tracks(shared_directory, tmp_path):
    kth = shared_directory / "data" / "kth"
    images = read_frames(kth / "person03" / "d1-3.mp4")[:62] + read_frames(kth / "person10" / "d1-1.mp4")[48:]
    tracks = extract_tracks(write_video(tmp_path / "joined.mp4", images))
    assert [track.start < 2.44 < track.end for track in tracks] == [True, False]
    assert tracks[1].start == pytest.approx(2.48, abs=0.1) and not tracks[0].overlaps(tracks[1])


def reencode_kth_walk(shared_directory, tmp_path, **options):
    images = read_frames(shared_directory / "data" / "kth" / "person03" / "d1-3.mp4")
    return write_video(tmp_path / "distorted.mp4", images, **options)


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"fps": 6}, DropReason.SLOW_MOTION),
        ({"size": (320, 120)}, DropReason.STRETCHED),
        ({"fps": 45}, DropReason.RUNNING),
    ],
)
def test_distorted_video_is_dropped_with_its_reason(shared_directory, tmp_path, options, expected_reason):
    video = reencode_kth_walk(shared_directory, tmp_path, **options)
    assert [track.reason for track in extract_tracks(video)] == [expected_reason]


@pytest.mark.parametrize("encoded_fps", [6, 45])
def test_fps_corrects_a_wrong_frame_rate(shared_directory, tmp_path, encoded_fps):
    video = reencode_kth_walk(shared_directory, tmp_path, fps=encoded_fps)
    assert create_extractor().extract_from_video(video, fps=25).tracks[0].walks


def test_trajectory_is_in_upright_source_pixels(frames, tmp_path):
    height, width = frames[0].shape[:2]
    (reference,) = extract_tracks(write_video(tmp_path / "reference.mp4", frames[30:65]))
    rotated = [np.rot90(frame, -1) for frame in frames[30:65]]
    video = write_video(tmp_path / "large.mp4", rotated, size=(4 * height, 4 * width), rotation=90)
    (track,) = extract_tracks(video)
    assert np.diff(np.array(reference.path)[:-1, 0]) == pytest.approx(0.2)
    assert (boxes.compute_iou(np.array(track.path)[:, 1:] / 4, np.array(reference.path)[:, 1:]) > 0.75).all()


def test_low_frame_rate_with_jitter_gives_a_walk(frames, tmp_path):
    times = np.arange(20) / 5 + np.random.default_rng(0).choice([0, 0.04, 0.08], 20)
    video = write_video(tmp_path / "jitter.mkv", [frames[round(time * 25)] for time in times], times=times)
    result = create_extractor().extract_from_video(video)
    assert sum(track.walking_seconds for track in result.tracks) > 3 and result.notes == []


def test_repeated_frames_give_a_note_and_no_walk(frames, tmp_path):
    video = write_video(tmp_path / "repeated.mp4", [frames[index // 12 * 12] for index in range(100)])
    result = create_extractor().extract_from_video(video)
    assert LOW_FRAME_RATE_NOTE in result.notes and not any(track.walks for track in result.tracks)


@pytest.fixture
def photograph_directory(frames, tmp_path):
    for index, frame in enumerate(frames[30:65]):
        cv2.imwrite(str(tmp_path / f"IMG_{index}.jpg"), frame[..., ::-1])
    return tmp_path


def test_photographs_are_read_as_a_video(photograph_directory):
    result = create_extractor().extract_from_video(photograph_directory)
    assert len(result.tracks[0].walks[0]) == 35 and "set fps" in result.notes[0]


def test_photographs_are_rejected_as_masks(photograph_directory):
    with pytest.raises(InputError, match="photographs, not masks") as error:
        create_extractor().extract_from_masks(photograph_directory)
    assert error.value.parameters == ("silhouettes",)


def count_identities(video, labels_path, fps, first_frame=0, on_demand=False, **settings):
    """Return, for each usable track, the number of walk frames per labelled identity (0 for none)."""
    labels = np.loadtxt(labels_path, delimiter=",")
    labels[:, 4:6] += labels[:, 2:4]
    counts_by_track = defaultdict(Counter)
    for index, (_, people) in enumerate(
        create_extractor(**settings).iter_overlays(video, on_demand=on_demand)
    ):
        frame_number = min(first_frame + int((index + 0.5) / 25 * fps) + 1, labels[:, 0].max())
        frame_labels = labels[labels[:, 0] == frame_number]
        for person in (person for person in people if person.is_in_walk):
            ious = boxes.compute_iou(np.array(person.box), frame_labels[:, 2:6])
            counts_by_track[person.track_number][frame_labels[ious.argmax(), 1] * (ious.max() > 0.3)] += 1
    return list(counts_by_track.values())


def compute_purity(tracks):
    majority_count = sum(max(counts[identity] * bool(identity) for identity in counts) for counts in tracks)
    return majority_count / sum(counts.total() for counts in tracks)


def test_tracks_keep_their_identity_through_a_crossing(shared_directory, tmp_path):
    directory = shared_directory / "data" / "tracking"
    video = write_video(tmp_path / "part.mp4", read_frames(directory / "pets09-s2l1.avi")[265:335], fps=10)
    tracks = count_identities(video, directory / "pets09-s2l1.gt.txt", 10, first_frame=265, on_demand=True)
    assert len(tracks) >= 3 and compute_purity(tracks) >= 0.95


@pytest.mark.skipif(not os.environ.get("GAIT_LONG_TESTS"), reason="takes a minute: set GAIT_LONG_TESTS=1")
@pytest.mark.parametrize("backend", ["detr", "yolo"])
@pytest.mark.parametrize("on_demand", [False, True], ids=["all_frames", "on_demand"])
def test_tracks_keep_their_identity_in_both_tracking_videos(shared_directory, backend, on_demand):
    directory = shared_directory / "data" / "tracking"
    detector = find_yolo_export(shared_directory, "seg") if backend == "yolo" else backend
    options = {"detector": detector, "on_demand": on_demand}
    pets = count_identities(directory / "pets09-s2l1.avi", directory / "pets09-s2l1.gt.txt", 10, **options)
    tud = count_identities(directory / "tud-campus.mp4", directory / "tud-campus.gt.txt", 25, **options)
    identities = {counts.most_common(1)[0][0] for counts in pets} - {0}
    pets_purity, tud_purity, purity = map(compute_purity, (pets, tud, pets + tud))
    print(f"PETS09 {pets_purity:.1%}, {len(identities)} ids; TUD {tud_purity:.1%}; all {purity:.1%}")
    assert purity >= 0.95 and len(identities) >= 12
