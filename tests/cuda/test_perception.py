"""Perception on a GPU matches float32 with the CPU's preprocessing and decoding. Nothing is downloaded."""

import copy
from functools import partial

import cv2
import numpy as np
import pytest
import torch

from gaitcli.perception.backends.crops import crop_batch
from gaitcli.perception.backends.detr import Detr
from gaitcli.perception.backends.detr_network import DetrNetwork
from gaitcli.perception.backends.hrnet import HRNet
from gaitcli.perception.backends.hrnet_network import HRNetNetwork
from gaitcli.perception.backends.yolo import Yolo
from gaitcli.perception.backends.yolo_network import YoloNetwork, load_yolo
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.runtime import compile_module, resolve_device
from gaitcli.runtime.gpu import CALLS_BEFORE_GRAPH
from gaitcli.telemetry import disable_ultralytics_telemetry
from tests.clips import get_clip_path

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
BOXES = np.array([[100, 50, 180, 300], [-20, 200, 60, 470], [400, 10, 600, 470]], np.float32)


def create_images(count, width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, height // 16, width // 16, 3), np.uint8)
    return np.stack([cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC) for image in coarse])


def calibrate_batch_norms(network, images):
    """Fit the batch norm statistics to `images`, so that activations stay within the float16 range."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.constant_(module.weight, 0.3)
            torch.nn.init.constant_(module.bias, 0.4)  # Near-linear ReLUs limit error amplification.
    with torch.no_grad():
        network.train()(images)
    return network.eval()


def compile_for_gpu(network, device, **options):
    """Half precision is very slow on a CPU, so a rehearsal uses float32."""
    options |= {"force_float32": device.startswith("cpu"), "gpu_batch_sizes": (2,)}
    return compile_module("unused", lambda: (copy.deepcopy(network), ()), device, **options)


def run_eagerly(network, device, images):
    with torch.no_grad():
        outputs = network(torch.from_numpy(images).to(device))
    return [output.cpu().numpy() for output in ([outputs] if torch.is_tensor(outputs) else outputs)]


def assert_matches_cpu(runner, network, images):
    for actual, expected in zip(runner(images), run_eagerly(network, "cpu", images), strict=True):
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def assert_graphs_match_eager_calls(network, device, sizes, caplog):
    """Alternate between `sizes`, so that each graph is replayed after another shape has run."""
    graph_runner, eager_runner = (compile_for_gpu(network, device, use_cuda_graphs=x) for x in (True, False))
    for seed in range(CALLS_BEFORE_GRAPH + 2):
        for images in (create_images(2, *size, seed) for size in sizes):
            for actual, expected in zip(graph_runner(images), eager_runner(images), strict=True):
                assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected[0] - expected[1])
    assert not caplog.text


@requires_cuda
def test_cuda_is_the_default_device():
    assert resolve_device(None) == "cuda"


@pytest.mark.parametrize("smooth", [True, False])
def test_gpu_crops_match_cpu_crops(device, smooth):
    regions = [(image, box) for image in create_images(2, 640, 480) for box in BOXES]
    actual = crop_batch(regions, (96, 128), device, smooth)
    assert actual.device.type == torch.device(device).type
    assert np.abs(actual.cpu().numpy().astype(int) - crop_batch(regions, (96, 128), "cpu", smooth)).mean() < 2


def test_hrnet_matches_the_cpu_before_and_after_graph_capture(device, caplog):
    torch.manual_seed(0)
    images = create_images(2, 192, 256)
    network = calibrate_batch_norms(HRNetNetwork(), torch.from_numpy(images))
    assert_matches_cpu(compile_for_gpu(network, device, use_cuda_graphs=True), network, images)
    assert_graphs_match_eager_calls(network, device, [(192, 256)], caplog)

    hrnet = HRNet(compile_for_gpu(network, device, keep_on_device=True), device)
    bodies = hrnet.estimate_bodies([(images[0], box) for box in BOXES])
    assert np.isfinite([body.keypoints for body in bodies]).all() and len(bodies) == len(BOXES)


def test_detr_matches_the_cpu(device):
    torch.manual_seed(0)
    images = create_images(2, 256, 192)
    network = calibrate_batch_norms(DetrNetwork(), torch.from_numpy(images))
    runner = compile_for_gpu(network, device)
    assert_matches_cpu(runner, network, images)
    assert [people.shape[1] for people in Detr(runner, device).detect_people(list(images))] == [5, 5]


def test_yolo_matches_the_cpu_before_and_after_graph_capture(device, caplog):
    disable_ultralytics_telemetry()
    from ultralytics.nn.tasks import SegmentationModel

    torch.manual_seed(0)
    images = create_images(3, 320, 256)
    model = SegmentationModel("yolo11n-seg.yaml", verbose=False)
    network = YoloNetwork(calibrate_batch_norms(model, torch.from_numpy(images).permute(0, 3, 1, 2) / 255))
    assert_matches_cpu(compile_for_gpu(network, device, use_cuda_graphs=True), network, images)
    assert_graphs_match_eager_calls(network, device, [(320, 256), (128, 192)], caplog)


def test_walks_match_those_of_the_cpu_code(device, shared_directory, monkeypatch, caplog):
    segmenter = str(shared_directory / "models" / "yolo11n-seg-rebuilt.pt")
    pose = str(shared_directory / "models" / "yolov8n-pose-rebuilt.pt")
    settings = PerceptionSettings(
        profile="full", detector=segmenter, segmenter=segmenter, pose=pose, device="cpu"
    )

    def extract_walks(create_backend):
        extractor = WalkExtractor(settings, cache=None)
        backends = {}
        for stage, task in {"detector": "detect", "segmenter": "segment", "pose": "pose"}.items():
            network = load_yolo(shared_directory / getattr(settings, stage), task)
            backends[stage] = create_backend(network, task)
        monkeypatch.setattr(extractor.networks, "load_network", lambda spec: backends[spec.stage])
        tracks = extractor.extract_from_video(get_clip_path("ada", 1)).tracks
        return [walk for track in tracks for walk in track.walks]

    compile_network = partial(compile_for_gpu, device=device, use_cuda_graphs=True, keep_on_device=True)
    (actual,) = extract_walks(lambda network, task: Yolo(compile_network(network), task, device))
    (expected,) = extract_walks(
        lambda network, task: Yolo(partial(run_eagerly, network.to(device), device), task, "cpu")
    )
    assert len(actual) == len(expected) and not caplog.text
    bodies = np.array([actual.silhouettes, expected.silhouettes]) > 127
    assert bodies.all(axis=0).sum() > 0.95 * bodies.any(axis=0).sum()
    assert np.median(np.abs(actual.keypoints - expected.keypoints)[..., :2]) < 0.5


class SynchronizingModule(torch.nn.Module):
    def forward(self, values):
        return values * values.max().item()


@requires_cuda
def test_module_that_cannot_be_captured_runs_without_a_graph(caplog):
    runner = compile_for_gpu(SynchronizingModule(), "cuda", use_cuda_graphs=True)
    for value in range(CALLS_BEFORE_GRAPH + 2):
        assert runner(np.full(2, value, np.float32))[0].tolist() == [value**2] * 2
    assert caplog.text.count("capture failed") == 1
