"""The authors' networks behind one interface, for `compare_reference_outputs.py`.

An adapter maps their tensors to gait's names, and removes the differences that docs/paper-choices.md lists.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import torch
import yaml
from reference_code import build_model, import_model_module
from torch import Tensor, nn
from torch.nn import functional

from gaitcli.models.gaitref.graph import build_spatial_partitions
from gaitcli.models.gaitref.skeletons import normalize_joints

KNOWN_DIFFERENCES = ("anchor", "floor", "steps", "partitions", "biases", "stride", "statistics")


@contextmanager
def use_float64() -> Iterator[None]:
    """Compute in float64, because training amplifies float32's rounding errors beyond a useful tolerance."""

    def convert_to_float(tensor: Tensor) -> Tensor:  # float32 absorbs the 1e-9 that they add to a count
        return tensor.to(torch.float64 if tensor.is_floating_point() else torch.float32)

    torch.set_default_dtype(torch.float64)
    with patch.object(torch.Tensor, "float", convert_to_float):
        yield
    torch.set_default_dtype(torch.float32)


class Case(NamedTuple):
    """A configuration file of the authors, with gait's data set and model for it."""

    config_path: str
    dataset: str
    model: str
    adapter: type[Adapter]
    rate_scale: float = 1.0  # factor of the learning rate; deeper networks amplify rounding errors faster


class Adapter:
    """The authors' model, losses and optimizer for `case`, built by their code from their configuration.

    Args:
        checkout: The authors' repository.
        case: Selects the configuration.
        network: gait's network. Only the shapes of its tensors are read.
        class_count: Replaces the configuration's number of training people.
        kept: The `KNOWN_DIFFERENCES` that are not removed.
    """

    RENAMINGS: tuple[tuple[str, str], ...]  # regular expressions, applied in order to their tensor names

    def __init__(self, checkout: Path, case: Case, network: nn.Module, class_count: int, kept: list[str]):
        self.case, self.network, self.kept = case, network, kept
        self.config = yaml.safe_load((checkout / case.config_path).read_bytes())
        model_config = self.config["model_cfg"]
        model_config.get("SeparateBNNecks", model_config)["class_num"] = class_count
        module = import_model_module(checkout, model_config["model"].lower())
        self.model = build_model(getattr(module, model_config["model"]), self.config)
        self.remove_differences(module)
        self.model.double()

        from modeling.loss_aggregator import LossAggregator
        from utils import NoOp

        self.losses = LossAggregator(self.config["loss_cfg"])
        # Their distance from a walk to itself is the square root of a rounding error, so it is set to 0.
        triplet = self.losses.losses["triplet"]
        compute_distances, floor = triplet.ComputeDistance, 0 if "floor" in kept else 1e-4
        triplet.ComputeDistance = lambda x, y: (
            compute_distances(x, y).clamp(min=floor) * (1 - torch.eye(len(x[0])))
        )
        self.model.msg_mgr, self.model.iteration = NoOp(), 0
        self.model.engine_cfg = {"enable_float16": False}
        self.model.optimizer = self.model.get_optimizer(self.config["optimizer_cfg"])
        self.model.scheduler = self.model.get_scheduler(self.config["scheduler_cfg"])

    def remove_differences(self, module: ModuleType) -> None:
        """Modify `self.model`, whose class is defined in `module`."""
        raise NotImplementedError

    def run_model(self, silhouettes: list[Tensor], keypoints: list[Tensor], labels: Tensor | None) -> dict:
        """Return the model's output for one tensor per walk."""
        raise NotImplementedError

    def embed_walk(self, silhouettes: Tensor, keypoints: Tensor) -> Tensor:
        """Return the embedding [1, parts, width]."""
        return self.run_model([silhouettes], [keypoints], None)["inference_feat"]["embeddings"]

    def compute_triplet_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of `embeddings` [walks, parts, width]."""
        return self.losses.losses["triplet"](embeddings=embeddings, labels=labels)[0].mean()

    def train_step(self, silhouettes: list[Tensor], keypoints: list[Tensor], labels: Tensor) -> Tensor:
        """Update the weights, and return the total, triplet and identity losses."""
        self.model.train()
        loss, terms = self.losses(self.run_model(silhouettes, keypoints, labels)["training_feat"])
        self.model.train_step(loss)
        return torch.stack([loss, *(terms[f"scalar/{name}/loss"].mean() for name in ("triplet", "softmax"))])

    def rename_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, tensor in self.model.state_dict().items():
            for pattern, replacement in self.RENAMINGS:
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
        return tensors

    def convert_state_dict(self) -> dict[str, Tensor]:
        """Return the model's current tensors as a state dict of gait's `Objective`."""
        shapes = {name: tensor.shape for name, tensor in self.network.state_dict().items()}
        return {
            name if name.startswith("identity.") else f"network.{name}": tensor.reshape(
                shapes.get(name, tensor.shape)
            )
            for name, tensor in self.rename_tensors().items()
        }


class HiHAdapter(Adapter):
    RENAMINGS = (
        (r"\.conv3d|\.conv(?=\.)", ""),
        (r"^conv0", "stem.0"),
        (r"^bn0", "stem.1"),
        (r"^layer(\d\.\d)(\.forward_block)?\.0", r"stage\1"),
        (r"conv1(_t)?\.(\d)", r"branches.\2\1"),
        (r"conv2", "refine"),
        (r"(branches\.\d|refine)\.0\.weight", r"\1.0.0.weight"),
        (r"(branches\.\d|refine)\.0", r"\1.space.convs"),
        (r"(branches\.\d|refine)\.1", r"\1.space.norm"),
        (r"(branches\.\d|refine)(\.4|_t\.bn)", r"\1.norm"),
        (r"(branches\.\d|refine)(\.3|_t)", r"\1.time"),
        (r"downsample", "shortcut"),
        (r"^FCs.fc_bin", "fc.weight"),
        (r"^BNNecks.fc_bin", "identity.classes.weight"),
        (r"^BNNecks.bn1d", "identity.neck"),
    )

    def remove_differences(self, module: ModuleType) -> None:
        if self.case.dataset == "grew" and "steps" not in self.kept:  # it ends before its first milestone
            self.config["trainer_cfg"]["total_iter"] = self.config["evaluator_cfg"]["restore_hint"]
        if self.case.dataset == "oumvlp":
            self._repair_oumvlp(module)

    def _repair_oumvlp(self, module: ModuleType) -> None:
        """Supply the pose arguments, remove a ReLU, correct two channel counts, add the paper's strides."""
        model = self.model
        module.rearrange = lambda poses, pattern: poses  # it only formats them for TensorBoard
        model.dta.register_forward_pre_hook(lambda _, inputs: (*inputs, None))
        for layer in model.layer1, model.layer2:
            layer[0].register_forward_pre_hook(lambda _, inputs: ([*inputs[0], None],))
        for layer in model.layer1, model.layer2, model.layer3, model.layer4:
            layer[0][0].conv2[5] = nn.Identity()  # backward fails on it, and their other networks lack it
        for layer in model.layer2, model.layer3:
            block = layer[0][0]
            channels = block.conv2[1].num_features
            block.conv2[0] = module.conv3x3_hgd_cb(channels, channels, halving=0)
            for conv in [block.downsample[0], *(conv for branch in block.conv1 for conv in branch[0].conv)]:
                conv.stride = (1, 2, 2)

    def run_model(self, silhouettes: list[Tensor], keypoints: list[Tensor], labels: Tensor | None) -> dict:
        frames, lengths = torch.cat(silhouettes)[None], torch.tensor([list(map(len, silhouettes))])
        if self.config["trainer_cfg"]["sampler"]["sample_type"].startswith("fixed"):
            frames, lengths = torch.stack(silhouettes), None
        if self.case.dataset != "oumvlp":  # the first channel is a heatmap, which HiH-S ignores
            frames = torch.stack([torch.zeros_like(frames), frames], 2)
        return self.model(([frames], labels, None, None, lengths))

    def embed_walk(self, silhouettes: Tensor, keypoints: Tensor) -> Tensor:
        return super().embed_walk(silhouettes, keypoints).mT

    def compute_triplet_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return super().compute_triplet_loss(embeddings.mT, labels)

    def rename_tensors(self) -> dict[str, Tensor]:
        tensors = super().rename_tensors()
        for name in "weight", "bias", "running_mean", "running_var":  # channel-major to part-major
            key = f"identity.neck.{name}"
            tensors[key] = tensors[key].view(-1, self.network.parts).T.flatten()
        return tensors


class TwoPassEncoder(nn.Module):
    """Alternates between `encoder` and a copy that shares its parameters but not its running statistics."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.raw = encoder
        self.refined = copy.deepcopy(encoder, {id(weight): weight for weight in encoder.parameters()})
        self._encoders = cycle([self.raw, self.refined])

    def forward(self, joints: Tensor) -> Tensor:
        return next(self._encoders)(joints)


class CorrectionInput(nn.Module):
    """The layer that precedes gait's decoder, applied to the tiled concatenation that the authors build."""

    def __init__(self, joint_channels: int, parts: int, width: int) -> None:
        super().__init__()
        self.sizes, self.parts = [joint_channels, parts * width, 2], parts
        self.from_joints = nn.Linear(2 + joint_channels, width)
        self.from_pooled = nn.Linear(joint_channels, width, bias=False)
        self.from_silhouettes = nn.Linear(parts * width, width, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        per_joint, silhouettes, joints = inputs.split(self.sizes, 1)
        # Their view of [parts, walks, width] as [walks, -1] mixes the walks of a batch.
        silhouettes = silhouettes[:, :, 0, 0].reshape(self.parts, len(inputs), -1).transpose(0, 1).flatten(1)
        per_walk = self.from_silhouettes(functional.layer_norm(silhouettes, silhouettes.shape[1:]))
        per_walk = per_walk + self.from_pooled(per_joint.mean((2, 3)))
        features = self.from_joints(torch.cat([joints, per_joint], 1).movedim(1, 3)).movedim(3, 1)
        return features + per_walk[:, :, None, None]


class GaitRefAdapter(Adapter):
    RENAMINGS = (
        (r"^conv3d.0.conv3d", "silhouette_encoder.stem"),
        (r"^LTA.0.conv3d", "silhouette_encoder.aggregate"),
        (r"^GLConv[AB](\d)", r"silhouette_encoder.blocks.\1"),
        (r"global_conv3d.conv3d", "whole"),
        (r"local_conv3d.conv3d", "local"),
        (r"^HPP.p", "silhouette_encoder.exponent"),
        (r"^Bn", "norm"),
        (r"^Head1.fc_bin", "identity.classes.weight"),
        (r"^network\.refined(.*)\.(running_\w+|num_batches_tracked)", r"network\1.statistics.1.\2"),
        (r"^((de)?network.*)(?<!statistics\.1)\.(running_\w+|num_batches_tracked)", r"\1.statistics.0.\3"),
        (r"^network(\.raw|\.refined)?", "skeleton_encoder"),
        (r"^denetwork\.\d", "correction"),
        (r"data_bn", "norm"),
        (r"edge_importance\.(\d)", r"blocks.\1.body.space.importance"),
        (r"st_gcn_networks", "blocks"),
        (r"gcn.conv", "body.space.maps"),
        (r"tcn.0", "body.norm"),
        (r"tcn.2", "body.time"),
        (r"tcn.3", "norm"),
        (r"residual.0", "shortcut.linear"),
        (r"residual.1", "shortcut.norm"),
        (r"^correction.blocks.3.body", "correction.offsets"),
    )

    def remove_differences(self, module: ModuleType) -> None:
        model, is_refining = self.model, self.case.model == "gaitref"
        graph_networks = [model.network, model.denetwork] if is_refining else [model.network]
        if is_refining:
            self._replace_correction_ends(module)
        for graph_network in graph_networks:
            if "partitions" not in self.kept:
                partitions = build_spatial_partitions("coco").mT.to(torch.float32)
                torch.testing.assert_close(partitions.sum(0), graph_network.A.sum(0))  # the same graph
                graph_network.A = partitions.contiguous()
            for conv in graph_network.modules():
                if isinstance(conv, nn.Conv2d) and "biases" not in self.kept:
                    conv.bias = None
        if "stride" not in self.kept:
            block = model.network.st_gcn_networks[3]
            block.tcn[2].stride = block.residual[0].stride = (1, 1)
        if is_refining and "statistics" not in self.kept:
            model.network = TwoPassEncoder(model.network)

    def _replace_correction_ends(self, module: ModuleType) -> None:
        """Give the decoder gait's first and last layers. The authors' have other shapes."""
        decoder, kernel_size = self.model.denetwork, (9, 3)
        blocks = decoder.st_gcn_networks
        blocks[0], blocks[3] = (
            module.st_gcn(128, 128, kernel_size),
            module.st_gcn(64, 64, kernel_size, 1, 0, False),
        )
        blocks[3].tcn[2] = nn.Conv2d(64, 2, (9, 1), padding=(4, 0))
        blocks[3].tcn[3] = blocks[3].relu = nn.Identity()
        self.model.denetwork = nn.Sequential(CorrectionInput(128, 64, 128), decoder)

    def run_model(self, silhouettes: list[Tensor], keypoints: list[Tensor], labels: Tensor | None) -> dict:
        joints = torch.stack([normalize_joints(walk, "coco") for walk in keypoints]).permute(0, 3, 1, 2)
        return self.model(([torch.stack(silhouettes)], joints[:, None], labels, None, None, None))

    def rename_tensors(self) -> dict[str, Tensor]:
        tensors = super().rename_tensors()
        tensors["silhouette_fc.weight"], tensors["skeleton_fc.weight"] = tensors.pop("Head0.fc_bin").split(64)
        for name, tensor in list(tensors.items()):
            if name.endswith((".A", "maps.bias", "time.bias", "linear.bias")):
                del tensors[name]
            elif name.endswith("importance"):  # [partition, source, target]
                tensors[name] = tensor.permute(2, 1, 0)
            elif name.endswith("aggregate.weight"):  # [output, input, time, 1, 1]
                tensors[name] = tensor.transpose(1, 2)
            elif self.case.model == "gaitref" and re.match(r"skeleton_encoder.*statistics\.0", name):
                tensors.setdefault(name.replace("statistics.0", "statistics.1"), tensor)
        return tensors


CASES = (
    Case("configs/hih/hih_Gait3D.yaml", "gait3d", "hih-s", HiHAdapter, 3e-6),
    Case("configs/hih/hih_GREW.yaml", "grew", "hih-s", HiHAdapter, 3e-6),
    Case("configs/hih/hih_OUMVLP.yaml", "oumvlp", "hih-s", HiHAdapter, 1e-3),
    Case("configs/hih/hih_CASIAB.yaml", "casia-b", "hih-s", HiHAdapter, 1e-3),
    Case("config/gaitglmix.yaml", "casia-b", "gaitmix", GaitRefAdapter),
    Case("config/gaitglref.yaml", "casia-b", "gaitref", GaitRefAdapter),
)
