import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from gaitcli.errors import UsageError
from gaitcli.exchange.onnx import create_example_walk, export_onnx
from gaitcli.models import gaitref, hih
from gaitcli.models.resnet import GaitResNet, ResNetConfig
from gaitcli.zoo import modelfile
from tests.command import run_command

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")

# Export time grows with the number of layers, so each network has every kind of layer but few repetitions.
COMPACT_CONFIG = replace(
    gaitref.get_compact_config(refine=True), encoder_channels=(12, 12), decoder_channels=(6,)
)
NARROW_OPTIONS = {"channels": (8, 8, 16, 16), "width": 8}
SHALLOW_HIH_CONFIG = replace(hih.get_compact_config(pose=False), levels=(1, 1, 1, 1), refine=False)
NETWORK_FACTORIES = {
    "hih-s": lambda: hih.HiH(hih.HiHConfig(blocks=(1, 2, 1, 1), levels=(1, 1, 2, 1), **NARROW_OPTIONS)),
    "hih-s with separate strips": lambda: hih.HiH(
        replace(hih.get_paper_config("casia-b", pose=False), levels=(1, 1, 2, 1), **NARROW_OPTIONS)
    ),
    "hih-m": lambda: hih.HiH(replace(SHALLOW_HIH_CONFIG, dse=True, dta=True)),
    "gaitref": lambda: gaitref.GaitRef(replace(COMPACT_CONFIG, hih=asdict(SHALLOW_HIH_CONFIG))),
    "gaitref on gaitgl": lambda: gaitref.GaitRef(
        replace(COMPACT_CONFIG, encoder="gaitgl", hih=None, skeleton="openpose", encoder_channels=(12,))
    ),
    "gaitmix with ablations": lambda: gaitref.GaitRef(
        replace(
            COMPACT_CONFIG,
            refine=False,
            encoder="baseline",
            hih=None,
            skeleton_encoder="ms-g3d",
            encoder_channels=(12,),
            smoothing="gaussian",
            fusion="padding",
        )
    ),
    "gaitbase": lambda: GaitResNet(ResNetConfig(**NARROW_OPTIONS)),
    "deepgaitv2": lambda: GaitResNet(ResNetConfig(mode="p3d", **NARROW_OPTIONS)),
    "deepgaitv2 in 3d": lambda: GaitResNet(ResNetConfig(mode="3d", **NARROW_OPTIONS)),
}


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
@torch.no_grad()
def test_export_matches_torch_at_any_length(name, tmp_path):
    torch.manual_seed(0)
    network = NETWORK_FACTORIES[name]().eval()
    modelfile.save_network(tmp_path / "model.safetensors", network, {})
    inputs = export_onnx(tmp_path / "model.safetensors", tmp_path / "model.onnx")
    assert ("keypoints" in inputs) == network.uses_keypoints
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for frame_count in (3, 14):
        walk = create_example_walk(frame_count)
        (actual,) = session.run(
            ["embedding"], {key: tensor.numpy() for key, tensor in zip(inputs, walk, strict=False)}
        )
        expected = network(*walk, [frame_count])[0].numpy()
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_command_overwrites_only_a_previous_export(tmp_path, capsys):
    model, target = tmp_path / "model.safetensors", tmp_path / "model.onnx"
    modelfile.save_network(model, NETWORK_FACTORIES["gaitbase"](), {"terms": "Research only."})
    for _ in range(2):
        assert run_command("models", "export", target, "--model", model, "--json") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["terms"] == "Research only."
    metadata = onnxruntime.InferenceSession(target).get_modelmeta().custom_metadata_map["card"]
    assert json.loads(metadata)["terms"] == "Research only."
    assert b"resnet.py" not in target.read_bytes()
    with pytest.raises(UsageError, match="exists and is not"):
        export_onnx(model, model)
