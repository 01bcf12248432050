"""The backends load weights safely and match the reference implementations of their networks."""

import os
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from gaitcli.errors import GaitError, UsageError
from gaitcli.perception import boxes
from gaitcli.perception.backends.crops import crop_batch, normalize_imagenet
from gaitcli.perception.backends.detr_network import load_detr
from gaitcli.perception.backends.hrnet import HRNet
from gaitcli.perception.backends.hrnet_network import HRNetNetwork, load_hrnet
from gaitcli.perception.backends.mmpose import import_mmpose_apis, read_checkpoint
from gaitcli.perception.backends.registry import resolve_network
from gaitcli.perception.backends.yolo_network import load_yolo
from gaitcli.runtime.gpu import GpuRunner
from gaitcli.telemetry import disable_ultralytics_telemetry
from gaitcli.zoo import downloads
from tests.footage import CLIP_DIRECTORY, read_frames

BOXES = np.array([[200.5, 50.2, 290, 240], [-10, 100, 150, 180], [300, 0, 640, 288]], np.float32)


@pytest.fixture(scope="module")
def image():
    return read_frames(CLIP_DIRECTORY / "ada-1.mp4")[40]


@pytest.fixture
def isolated_home(tmp_path, monkeypatch):
    """Keep networks compiled from random weights out of the shared download directory."""
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))


def run_eagerly(network, images):
    with torch.no_grad():
        return [network(torch.from_numpy(images)).numpy()]


def randomize_weights(network, example):
    """Initialize `network` so that its output varies. With default weights it is nearly constant."""
    torch.manual_seed(0)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.constant_(module.weight, 0.3)
            torch.nn.init.constant_(module.bias, 0.4)  # Near-linear ReLUs limit error amplification.
    with torch.no_grad():
        network.train()(example)
    return network.eval()


def test_hrnet_matches_mmpose_on_the_same_weights(tmp_path, isolated_home):
    pytest.importorskip("mmengine", reason="requires the optional mmpose")
    apis = import_mmpose_apis()
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8), (480, 480))
    import mmpose

    config = tmp_path / "no-flip.py"
    reference_config = next(Path(mmpose.__file__).parent.rglob("td-hm_hrnet-w32_8xb64-210e_coco-256x192.py"))
    config.write_text(f"_base_ = {str(reference_config)!r}\nmodel = dict(test_cfg=dict(flip_test=False))\n")
    reference = apis.init_model(str(config), None, device="cpu")
    example = normalize_imagenet(
        torch.from_numpy(crop_batch([(image, box) for box in BOXES], (192, 256), "cpu"))
    )
    randomize_weights(torch.nn.Sequential(reference.backbone, reference.head), example)
    # mmpose returns no position for a negative peak.
    reference.head.final_layer.bias.data -= (
        reference.head(reference.backbone(example)).amin(dim=(0, 2, 3)).detach()
    )
    checkpoint = tmp_path / "w32.pth"
    checkpoint_content = {
        "state_dict": reference.state_dict(),
        "meta": {"dataset_meta": reference.dataset_meta},
    }
    torch.save(checkpoint_content, checkpoint, _use_new_zipfile_serialization=False)

    regions = [(image, box) for box in BOXES]
    expected = np.array(
        [
            body.keypoints
            for body in resolve_network("pose", f"{config},{checkpoint}").load("cpu").estimate_bodies(regions)
        ]
    )
    actual = np.array(
        [
            body.keypoints
            for body in HRNet(partial(run_eagerly, load_hrnet(checkpoint)), "cpu").estimate_bodies(regions)
        ]
    )
    assert expected[..., :2].std(axis=1).min() > 10
    # Random heatmaps have near-ties that depend on the least significant bit of a resampled pixel.
    assert (np.abs(actual - expected)[..., :2].max(axis=-1) < 0.01).mean() > 0.9
    np.testing.assert_allclose(actual[..., 2], expected[..., 2], rtol=0.01)


@pytest.mark.skipif(not os.environ.get("GAIT_LONG_TESTS"), reason="slow: set GAIT_LONG_TESTS=1")
def test_compiled_hrnet_matches_torch(image, tmp_path, isolated_home):
    crops = crop_batch([(image, box) for box in BOXES], (192, 256), "cpu")
    network = randomize_weights(HRNetNetwork(), torch.from_numpy(crops))
    torch.save({"state_dict": network.state_dict(), "meta": {"sigmas": np.ones(17)}}, tmp_path / "w32.pth")
    regions = [(image, box) for box in BOXES]
    actual = [
        body.keypoints
        for body in resolve_network("pose", str(tmp_path / "w32.pth")).load("cpu").estimate_bodies(regions)
    ]
    expected = [
        body.keypoints for body in HRNet(partial(run_eagerly, network), "cpu").estimate_bodies(regions)
    ]
    # Compare peak values only, because bfloat16 changes the peak positions of random heatmaps.
    assert np.corrcoef(np.ravel(np.array(actual)[..., 2]), np.ravel(np.array(expected)[..., 2]))[0, 1] > 0.8


@pytest.mark.parametrize(("stage", "name"), [("pose", "weights.pth"), ("detector", "weights.pt")])
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoint_cannot_execute_code(stage, name, zipped, tmp_path, isolated_home):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / name, _use_new_zipfile_serialization=zipped)
    with pytest.raises(GaitError, match=name):
        resolve_network(stage, str(tmp_path / name)).load("cpu")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stage", "name"), [("detector", "x.safetensors"), ("pose", "x.tflite"), ("pose", "x.pth")]
)
def test_error_for_damaged_weights_names_the_file(stage, name, tmp_path, isolated_home):
    (tmp_path / name).write_bytes(b"nonsense" * 100)
    with pytest.raises(GaitError, match=name):
        resolve_network(stage, str(tmp_path / name)).load("cpu")


@pytest.mark.parametrize("zipped", [True, False])
def test_mmpose_checkpoint_is_read_in_zip_and_legacy_formats(zipped, tmp_path):
    log = pytest.importorskip("mmengine.logging", reason="requires the optional mmpose").HistoryBuffer(
        [0.5], [1]
    )
    weights = torch.nn.BatchNorm2d(3).state_dict()
    meta = {
        "sigmas": np.ones(17, np.float32),
        "colours": np.ones((17, 3), np.uint8),
        "score": np.float64(0.7),
        "message_hub": {"log_scalars": {"loss": log}, "milestones": Counter([170, 200]), "tags": {1, 2}},
    }
    torch.save(
        {"state_dict": weights, "meta": meta}, tmp_path / "x.pth", _use_new_zipfile_serialization=zipped
    )
    torch.testing.assert_close(read_checkpoint(tmp_path / "x.pth"), dict(weights))


def test_unknown_backend_name_is_a_usage_error():
    with pytest.raises(UsageError, match="segmenter must be yolo, blazepose or an existing path"):
        resolve_network("segmenter", "sam")


def test_detr_matches_transformers(image):
    transformers = pytest.importorskip(
        "transformers", reason="requires transformers, which gait does not use"
    )
    reference = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    images = torch.from_numpy(image[None])
    with torch.no_grad():
        expected, (scores, actual) = (
            reference(normalize_imagenet(images)),
            load_detr(downloads.fetch_weights("detr"))(images),
        )
    assert scores.max() > 0.9
    np.testing.assert_allclose(scores, expected.logits.softmax(-1)[..., 1], atol=1e-3)
    np.testing.assert_allclose(actual, expected.pred_boxes, atol=1e-3)


def test_compiled_yolo_matches_ultralytics(image, tmp_path, isolated_home):
    disable_ultralytics_telemetry()
    from ultralytics.nn.tasks import SegmentationModel

    images = np.stack([image, image[::-1]])
    scaled = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    model = randomize_weights(SegmentationModel("yolo11n-seg.yaml", verbose=False), scaled)
    model.names[0] = "person"
    torch.save({"model": model.half(), "train_args": {}}, tmp_path / "seg.pt")
    with torch.no_grad():
        (candidates, prototypes), _ = model.float()(scaled)
    actual = resolve_network("segmenter", str(tmp_path / "seg.pt")).load("cpu")._runner(images)
    for output, expected in zip(actual, (candidates[:, np.r_[:5, 84:116]], prototypes), strict=True):
        assert np.linalg.norm(output - expected.numpy()) < 0.1 * np.linalg.norm(expected)
    gpu_runner = GpuRunner(load_yolo(tmp_path / "seg.pt", "segment"), "cpu", [2], force_float32=True)
    np.testing.assert_allclose(gpu_runner(images)[1], prototypes, atol=1e-2)


def test_yolo_checkpoint_for_another_task_is_rejected(tmp_path, isolated_home):
    disable_ultralytics_telemetry()
    from ultralytics.nn.tasks import SegmentationModel

    model = SegmentationModel("yolo11n-seg.yaml", verbose=False)
    torch.save({"model": model, "train_args": {}}, tmp_path / "seg.pt")
    with pytest.raises(GaitError, match="task must be 'pose', got 'segment'"):
        resolve_network("pose", str(tmp_path / "seg.pt")).load("cpu")


def test_yolo_exports_match_the_ultralytics_predictor(image, shared_directory):
    disable_ultralytics_telemetry()
    from ultralytics import YOLO

    segmenter, pose_estimator = (
        str(next((shared_directory / "models").glob(f"*-{task}_*"))) for task in ("seg", "pose")
    )
    bgr = np.ascontiguousarray(image[..., ::-1])
    prediction = YOLO(segmenter, task="segment").predict(bgr, classes=[0], retina_masks=True, device="cpu")[0]
    joints = YOLO(pose_estimator, task="pose").predict(bgr, device="cpu")[0].keypoints.xy[0].numpy()

    ((*box, _),) = resolve_network("detector", segmenter).load("cpu").detect_people([image])[0]
    box = np.array(box)
    assert boxes.compute_iou(box, prediction.boxes.xyxy[0].numpy()) > 0.9
    mask = resolve_network("segmenter", segmenter).load("cpu").estimate_bodies([(image, box)])[0].mask
    left, top, right, bottom = mask.box.round().astype(int)
    actual = cv2.resize(mask.to_array(), (right - left, bottom - top)) > 127
    reference = prediction.masks.data[0].numpy() > 0
    assert (actual & reference[top:bottom, left:right]).sum() > 0.8 * max(actual.sum(), reference.sum())
    keypoints = (
        resolve_network("pose", pose_estimator).load("cpu").estimate_bodies([(image, box)])[0].keypoints
    )
    assert np.median(np.linalg.norm(keypoints[:, :2] - joints, axis=1)) < 0.05 * boxes.get_height(box)


def test_torchscript_archive_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.pth", "w") as archive:
        archive.writestr("archive/constants.pkl", b"")
    with pytest.raises(GaitError, match="not a checkpoint") as error_info:
        read_checkpoint(tmp_path / "x.pth")
    assert str(error_info.value.__cause__) == "TorchScript"


def test_non_maximum_suppression_keeps_the_highest_score():
    candidates = np.array([[0, 0, 10, 20], [1, 0, 11, 20], [30, 0, 40, 20], [60, 0, 70, 20]], np.float32)
    assert boxes.suppress_non_maxima(candidates, np.array([0.5, 0.9, 0.6, 0.1]), 0.25)[:, 0].tolist() == [
        1,
        30,
    ]
    assert boxes.suppress_non_maxima(candidates, np.zeros(4), 0.25).shape == (0, 5)
