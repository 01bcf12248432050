"""The optimizations of BlazePose preserve its masks and the resulting embeddings."""

import os

import numpy as np
import pytest

from gaitcli import Gait
from gaitcli.perception import boxes
from gaitcli.perception.backends import blazepose
from gaitcli.perception.backends.base import SAMPLE_PERSON_BOX, load_sample_image
from gaitcli.perception.backends.registry import resolve_network
from gaitcli.video.frame import crop_window
from tests.clips import get_clip_path
from tests.footage import read_frames

IS_LONG_RUN = bool(os.environ.get("GAIT_LONG_TESTS"))


def load_blazepose():
    return resolve_network("segmenter", "blazepose").load("cpu")


def read_regions(path, step):
    """Return the people in every `step`-th frame of a video that has MOTChallenge ground truth."""
    rows = np.loadtxt(path.with_suffix(".gt.txt"), delimiter=",", usecols=range(6))
    images = dict(list(enumerate(read_frames(path), 1))[::step])
    return [(images[row[0]], np.r_[row[2:4], row[2:4] + row[4:]]) for row in rows if row[0] in images]


def compare_results(expected, actual):
    """Return the masks' IoU and area ratio, and the mean keypoint distance in body heights."""
    masks = []
    for mask in expected.mask, actual.mask:
        pixels, origin = np.pad(mask.to_array(), 1), np.tile(mask.box[:2], 2)
        window = (expected.window - origin) * mask.shape[0] / boxes.get_height(mask.box) + 1
        masks.append(crop_window(np.dstack([pixels] * 3), window, (256, 256), smooth=False) > 127)
    distances = np.linalg.norm(expected.keypoints[:, :2] - actual.keypoints[:, :2], axis=1)
    return (
        np.logical_and(*masks).sum() / np.logical_or(*masks).sum(),
        masks[1].sum() / masks[0].sum(),
        distances.mean() / boxes.get_height(expected.mask.box),
    )


@pytest.mark.parametrize(("video", "step"), [(None, 0), ("tud-campus.mp4", 4), ("pets09-s2l1.avi", 25)])
def test_optimizations_preserve_masks_and_keypoints(video, step, request, monkeypatch):
    """The noise level is the published network's response to moving the window by 1% of its side."""
    if video and not IS_LONG_RUN:
        pytest.skip("requires GAIT_LONG_TESTS=1")
    if video:
        regions = read_regions(request.getfixturevalue("shared_directory") / "data/tracking" / video, step)
    else:
        regions = [(load_sample_image(), SAMPLE_PERSON_BOX + shift) for shift in range(-3, 4)]
    optimized = load_blazepose()
    monkeypatch.setattr(blazepose, "OPTIMIZE_PUBLISHED_WEIGHTS", False)
    published = load_blazepose()
    windows = [
        (image, result.window)
        for (image, _), result in zip(regions, published.estimate_in_boxes(regions), strict=True)
        if result
    ]

    def estimate_bodies(network, shift):
        shifted = ((image, window + shift * boxes.get_height(window)) for image, window in windows)
        return [network.submit_window(*region).result() for region in shifted]

    expected, medians = estimate_bodies(published, 0), {}
    for name, network, shift in ("noise", published, 0.01), ("optimized", optimized, 0):
        pairs = [pair for pair in zip(expected, estimate_bodies(network, shift), strict=True) if all(pair)]
        medians[name] = np.median([compare_results(*pair) for pair in pairs], axis=0)
        print(
            f"{video}, {name}: {len(pairs)} of {len(windows)}; IoU, area, distance {medians[name].round(3)}"
        )
        assert len(pairs) >= 0.9 * len(windows)
    iou, area_ratio, distance = medians["optimized"]
    assert medians["noise"][0] - 0.02 < iou < 1
    assert area_ratio == pytest.approx(1, abs=0.02) and distance < 0.02


@pytest.mark.parametrize(
    ("presences", "is_detected"), [([0.9], True), ([0.4, 0.9], True), ([0.4, 0.4], False), ([0.1], False)]
)
def test_borderline_presence_in_a_detector_box_is_retried_once(presences, is_detected):
    network, remaining_presences = load_blazepose(), list(presences)
    image, runner = load_sample_image(), network._runner
    window = network.estimate_in_boxes([(image, SAMPLE_PERSON_BOX)])[0].window

    def override_presence(crop):
        landmarks, _, logits = runner(crop)
        return landmarks, np.float32(remaining_presences.pop(0)), logits

    network._runner = override_presence
    box = boxes.create_box(boxes.get_centre(window), boxes.get_size(window) * (0.3, 1) / blazepose.BOX_SCALE)
    assert bool(network.estimate_in_boxes([(image, box)])[0]) == is_detected
    assert not remaining_presences


def write_weights_copy(directory, padding):
    path = directory / "custom.tflite"
    path.write_bytes(resolve_network("segmenter", "blazepose").fetch_weights().read_bytes() + padding)
    return str(path)


@pytest.mark.parametrize(("padding", "expected"), [(b"", True), (bytes(8), False)], ids=["same", "modified"])
def test_optimizations_are_used_only_with_the_published_weights(padding, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(blazepose, "BlazePose", lambda *_, is_published: is_published)
    assert resolve_network("segmenter", write_weights_copy(tmp_path, padding)).load("cpu") is expected


def test_custom_weights_produce_an_embedding(tmp_path):
    assert Gait(segmenter=write_weights_copy(tmp_path, bytes(8)), device="cpu").embed(
        get_clip_path("cleo", 1)
    )


def test_optimizations_preserve_the_embeddings_of_the_published_network(shared_directory, monkeypatch):
    videos = sorted((shared_directory / "data" / "kth").glob("*/*.mp4"))[:: 4 if IS_LONG_RUN else 45]

    def embed_videos(**overrides):
        with monkeypatch.context() as patch:
            for name, value in overrides.items():
                patch.setattr(blazepose, name, value)
            gait = Gait(device="cpu", cache=False)
            return np.array(
                [max(gait.embed(video), key=lambda t: t.end - t.start).vector for video in videos]
            )

    expected, variants = embed_videos(OPTIMIZE_PUBLISHED_WEIGHTS=False), {"optimized": {}}
    if IS_LONG_RUN:
        variants["noise"] = {
            "OPTIMIZE_PUBLISHED_WEIGHTS": False,
            "WINDOW_SCALE": blazepose.WINDOW_SCALE * 1.001,
        }
    for name, overrides in variants.items():
        cosines = (expected * embed_videos(**overrides)).sum(axis=1)
        print(f"{name}: median cosine {np.median(cosines):.3f}, minimum {cosines.min():.3f}")
        assert np.median(cosines) > 0.95
