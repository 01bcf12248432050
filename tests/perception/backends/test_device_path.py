"""The torch code that a GPU runs gives the results of the NumPy code. A CPU runs both here."""

import cv2
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gaitcli.bench.baseline import create_random_yolo
from gaitcli.perception.backends import device_crops
from gaitcli.perception.backends.base import load_sample_image
from gaitcli.perception.backends.crops import crop_batch
from gaitcli.perception.backends.hrnet import HRNet
from gaitcli.perception.backends.yolo import Yolo
from gaitcli.video.images import ArrayFrame

TORCH_DEVICE = "cpu:0"  # Every device other than "cpu" selects the torch code.
BOXES = np.array([[102, 44, 158, 221], [-20, 100, 60, 300], [200, 10, 240, 90]], np.float32)


def create_frames(sizes):
    return [ArrayFrame.from_array(cv2.resize(load_sample_image(), size), 0) for size in sizes]


def run_on_both_paths(create_backend, outputs):
    """Return the estimates of `BOXES` from a network with fixed `outputs`, as arrays and then as tensors."""
    regions = [(load_sample_image(), box) for box in BOXES]
    paths = [("cpu", outputs), (TORCH_DEVICE, list(map(torch.from_numpy, outputs)))]
    return [create_backend(lambda _, y=y: y, device).estimate_bodies(regions) for device, y in paths]


@pytest.mark.parametrize("smooth", [True, False])
def test_torch_crops_match_opencv_crops(smooth, monkeypatch):
    monkeypatch.setattr(device_crops, "MAX_FLOAT_PIXELS", 2 * 256 * 256)
    frames = create_frames([(256, 256)] * 3 + [(320, 200)])
    images = [*frames, frames[0].pixels[::-1]]
    regions = [(image, box + index) for index, image in enumerate(images) for box in BOXES]
    actual, expected = (crop_batch(regions, (48, 64), device, smooth) for device in (TORCH_DEVICE, "cpu"))
    assert np.abs(actual.numpy().astype(int) - expected).mean(axis=(1, 2, 3)).max() < 1.5


def test_recent_frames_are_uploaded_once(monkeypatch):
    uploaded, frames = [], create_frames([(8, 8)] * 3)
    monkeypatch.setattr(device_crops, "to_rgb", lambda frame: uploaded.append(frame) or frame.pixels)
    monkeypatch.setattr(device_crops, "MAX_CACHED_FRAMES", 2)
    for index in (0, 1, 0, 2, 1, 0):
        crop_batch([(frames[index], BOXES[0])], (4, 4), TORCH_DEVICE)
    assert uploaded == [*frames, frames[0]]


@pytest.mark.parametrize("size", [(1000, 500), (200, 130)])
def test_detector_input_matches(size):
    inputs = []

    def run_network(images):
        inputs.append(np.asarray(images, int))
        return [np.zeros((len(images), 5, 1), np.float32)]

    for device in ("cpu", TORCH_DEVICE):
        Yolo(run_network, "detect", device).detect_people(create_frames([size] * 2))
    assert np.abs(inputs[0] - inputs[1])[:, 1:, 1:].mean() < 0.5


def test_yolo_masks_match():
    rng = np.random.default_rng(0)
    candidates = rng.normal(size=(3, 37, 500)).astype(np.float32)
    candidates[:, :4] = rng.normal([[128], [128], [140], [140]], [[10], [10], [50], [50]], (3, 4, 500))
    prototypes = rng.normal(size=(3, 32, 8, 8)).astype(np.float32).repeat(8, 2).repeat(8, 3)
    results = run_on_both_paths(lambda run, device: Yolo(run, "segment", device), [candidates, prototypes])
    expected, actual = ([(body.mask.packed, *body.mask.box) for body in bodies] for bodies in results)
    assert actual == expected and len(set(expected)) == 3


def test_hrnet_keypoints_match():
    heatmaps = np.random.default_rng(0).normal(size=(3, 17, 64, 48)).astype(np.float32)
    results = run_on_both_paths(HRNet, [heatmaps])
    np.testing.assert_array_equal(*([body.keypoints for body in bodies] for bodies in results))


class HostTensorRecorder(TorchDispatchMode):
    """Records the operators that read or write a tensor on the host, which a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in tree_leaves((args, output))):
            self.operators.add(operator)
        return output


def test_yolo_can_be_captured_in_a_cuda_graph():
    # A meta tensor has no data, so any operation that would wait for a GPU raises an error.
    network = create_random_yolo().to("meta")
    with HostTensorRecorder() as recorder:
        network(torch.zeros(1, 64, 64, 3, dtype=torch.uint8, device="meta"))
    assert not recorder.operators
