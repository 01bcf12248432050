"""OpenGait import. The test checkpoints are torchvision blocks and 3D layers with OpenGait's tensor names."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from gaitcli.recognition.embed import GaitModel
from gaitcli.walk import Walk
from gaitcli.zoo import modelfile
from tests.command import run_command
from tests.miniatures import align_masks, create_miniature_dataset, render_walker

STAGES = [(4, 4, 1), (4, 8, 2), (8, 12, 2), (12, 16, 1)]  # input channels, output channels, stride


def randomize_batch_norms(module):
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d):
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 1.5)
    return module.eval()


def create_checkpoint(p3d):
    """Return a GaitBase state dict (DeepGaitV2 if `p3d`) and a reference embedding function."""
    torch.manual_seed(0)
    stem = randomize_batch_norms(
        nn.Sequential(nn.Conv2d(1, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
    )
    fc, prefix = torch.randn(16, 16, 6), "" if p3d else "Backbone.forward_block."
    names = ("layer0.forward_block.0.", "layer0.forward_block.1.") if p3d else ("conv1.conv.", "bn1.")
    tensors = stem[0].state_dict(prefix=prefix + names[0]) | stem[1].state_dict(prefix=prefix + names[1])
    tensors |= {"FCs.fc_bin": fc, "BNNecks.fc_bin": torch.randn(16, 6, 74)}
    blocks = []
    for stage, (in_channels, out_channels, stride) in enumerate(STAGES, 1):
        shortcut = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        )
        block = randomize_batch_norms(
            BasicBlock(in_channels, out_channels, stride, shortcut if stage > 1 else None)
        )
        temporal = nn.Sequential(
            nn.Conv3d(out_channels, out_channels, (3, 1, 1), 1, (1, 0, 0), bias=False),
            nn.BatchNorm3d(out_channels),
        )
        blocks.append((block, randomize_batch_norms(temporal) if p3d and stage > 1 else None))
        block_tensors = block.state_dict()
        if p3d and stage > 1:
            block_tensors = temporal[0].state_dict(prefix="shortcut3d.") | temporal[1].state_dict(
                prefix="sbn."
            )
            for index, layers in enumerate([(block.conv1, block.bn1), (block.conv2, block.bn2)], 1):
                block_tensors |= nn.Sequential(*layers).state_dict(prefix=f"conv{index}.forward_block.")
            block_tensors |= shortcut.state_dict(prefix="downsample.") | {
                "downsample.0.weight": shortcut[0].weight[:, :, None]
            }
        block_prefix = "layer1.forward_block.0." if p3d and stage == 1 else f"{prefix}layer{stage}.0."
        tensors |= {block_prefix + name: tensor for name, tensor in block_tensors.items()}

    def embed_frames(frames):
        features = stem(frames[:, None])
        for block, temporal in blocks:
            if temporal is None:
                features = block(features)
                continue
            hidden = block.bn1(block.conv1(features)).relu()
            hidden = (hidden + temporal(hidden.transpose(0, 1)[None])[0].transpose(0, 1)).relu()
            features = (block.bn2(block.conv2(hidden)) + block.downsample(features)).relu()
        rows = features.amax(0)
        return torch.einsum("cp,pcw->pw", rows.mean(2) + rows.amax(2), fc)

    return tensors, embed_frames


@pytest.mark.parametrize(("p3d", "architecture"), [(False, "gaitbase"), (True, "deepgaitv2")])
@torch.no_grad()
def test_imported_model_matches_the_checkpoint_and_is_uncalibrated(
    p3d, architecture, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))
    tensors, embed_frames = create_checkpoint(p3d)
    torch.save({"model": tensors, "iteration": 60000}, tmp_path / "Their model-60000.pt")
    assert run_command("models", "import", tmp_path / "Their model-60000.pt", "--json") == 0
    record = json.loads(capsys.readouterr().out)
    assert record["architecture"] == architecture and "academic use only" in record["terms"]

    model, frames = GaitModel("Their-model-60000"), torch.rand(5, 64, 44)
    actual = modelfile.load_network(model.path)(frames, torch.zeros(5, 17, 3), [5])[0]
    torch.testing.assert_close(actual, embed_frames(frames))
    assert model.get_calibration("blazepose") is None
    assert np.isfinite(model.embed_walks([Walk(align_masks(render_walker(0)[0]))])).all()


def test_import_does_not_overwrite_an_existing_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))
    torch.save({"model": create_checkpoint(p3d=False)[0]}, tmp_path / "checkpoint.pt")
    assert [run_command("models", "import", tmp_path / "checkpoint.pt") for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty", "damaged or not a PyTorch checkpoint"),
        ("truncated", "damaged or not a PyTorch checkpoint"),
        ("objects", "contains objects other than tensors"),
        ("other network", "not GaitBase or DeepGaitV2"),
        ("heatmap input", "not GaitBase or DeepGaitV2"),
        ("not finite", "not finite"),
    ],
)
def test_invalid_checkpoint_gives_one_error_line_and_no_file(fault, message, tmp_path, capsys):
    tensors, path = create_checkpoint(p3d=True)[0], tmp_path / "checkpoint.pt"
    contents = {
        "objects": tensors | {"note": Fraction(1, 2)},
        "other network": nn.Linear(2, 2).state_dict(),
        "heatmap input": tensors | {"layer0.forward_block.0.weight": torch.ones(4, 2, 3, 3)},
        "not finite": tensors | {"FCs.fc_bin": tensors["FCs.fc_bin"] * torch.nan},
    }
    torch.save({"model": contents.get(fault, tensors)}, path)
    path.write_bytes(path.read_bytes()[: {"empty": 0, "truncated": 20_000}.get(fault)])
    assert run_command("models", "import", path, "--out", tmp_path / "model.safetensors") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and list(tmp_path.iterdir()) == [path]


def test_imported_model_keeps_its_terms_after_fine_tuning(tmp_path):
    torch.save({"model": create_checkpoint(p3d=True)[0]}, tmp_path / "checkpoint.pt")
    initial_path, root = (
        tmp_path / "initial_path.safetensors",
        create_miniature_dataset("gait3d", tmp_path / "set", pickled=True),
    )
    assert run_command("models", "import", tmp_path / "checkpoint.pt", "--out", initial_path) == 0
    options = ["--init", initial_path, "--steps", 2, "--batch", "2x2", "--out", tmp_path / "run"]
    assert run_command("train", "--dataset", "gait3d", "--root", root, *options) == 0
    tuned = GaitModel(tmp_path / "run")
    assert tuned.hash != GaitModel(initial_path).hash and "academic use only" in tuned.metadata["terms"]
