"""A single training step: forward pass, losses and optimizer update."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from gaitcli.errors import UsageError
from gaitcli.models.gaitref import SkeletonBranch
from gaitcli.models.losses import IdentityLoss, compute_distillation_loss, compute_triplet_loss
from gaitcli.models.network import GaitNetwork
from gaitcli.models.winograd import accelerate_convolutions
from gaitcli.training.optimizers import create_optimizers, step_optimizers
from gaitcli.training.process_group import ProcessGroup, all_reduce_sum, synchronize_batch_norm
from gaitcli.training.recipe import Recipe
from gaitcli.zoo import modelfile
from gaitcli.zoo.plugins import import_class

logger = logging.getLogger(__name__)


def select_precision(device: torch.device) -> torch.dtype:
    """Return the mixed-precision dtype for `device`: float32 if it has no faster one."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


def can_compile(device: torch.device) -> bool:
    """Return whether `torch.compile` works on `device`. It needs a C compiler, and Triton for a GPU."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # torch raises a different exception type for each missing tool
        logger.warning("training is not compiled and will be slower: %s", str(error).splitlines()[0])
        return False
    return True


class Objective(nn.Module):
    """Embeds this process's shard of a batch and computes the losses over the whole batch.

    See `Learner` for the arguments.
    """

    def __init__(
        self, network: GaitNetwork, recipe: Recipe, class_count: int, lengths: list[int], group: ProcessGroup
    ) -> None:
        super().__init__()
        self.network, self.recipe, self.group = network, recipe, group
        self.precision = select_precision(group.device) if recipe.precision == "mixed" else torch.float32
        self.identity = IdentityLoss(
            network.parts,
            network.width,
            class_count,
            bn_neck=recipe.bn_neck,
            scale=recipe.logit_scale,
            smoothing=recipe.smoothing,
        )
        self.custom_losses = nn.ModuleList(
            import_class(reference, nn.Module, ("recipe",))(network.parts, network.width, class_count)
            for reference in sorted(recipe.losses)  # a checkpoint identifies each loss by its index
        )
        self._custom_weights = [weight for _, weight in sorted(recipe.losses.items())]
        self.lengths = lengths[group.rank :: group.size]
        indices = [(walk, frame) for walk, length in enumerate(self.lengths) for frame in range(length)]
        # Not a buffer: it differs between processes, and buffers are broadcast from rank 0.
        self.frame_indices = torch.tensor(indices, device=group.device).T
        # A plain list excludes the teachers from `parameters()` and `state_dict()`.
        self.teachers = [
            modelfile.load_network(modelfile.locate_model(name)).requires_grad_(False).to(group.device)
            for name in recipe.teachers
        ]

    def forward(
        self,
        silhouettes: Tensor,
        keypoints: Tensor,
        labels: Tensor,
        order: Tensor,
        target_joints: Tensor | None,
    ) -> Tensor:
        """Return the metrics in `Learner.METRIC_NAMES`. See `Learner.train_step` for the arguments."""
        shard = order[self.group.rank :: self.group.size]
        frames = shard[self.frame_indices[0]], self.frame_indices[1]

        def gather_embeddings(embedded: Tensor) -> Tensor:
            gathered = embedded.new_zeros(len(order), *embedded.shape[1:]).index_copy(0, shard, embedded)
            return all_reduce_sum(gathered) if self.group.size > 1 else gathered

        inputs, joint_error = (silhouettes[frames], keypoints[frames], self.lengths), None
        with torch.autocast(order.device.type, self.precision, enabled=self.precision != torch.float32):
            if isinstance(self.network, SkeletonBranch) and target_joints is not None:
                embeddings, joints = self.network.embed_and_refine(*inputs[1:])
                joint_error = (joints - target_joints[frames]).norm(dim=2).mean()
            else:
                embeddings = self.network(*inputs)
            teacher_embeddings = [teacher(*inputs).float() for teacher in self.teachers]

        embeddings = gather_embeddings(embeddings.float())
        triplet, active_fraction = compute_triplet_loss(
            embeddings, self.recipe.walks, self.recipe.margin, self.recipe.anchor_as_positive
        )
        identity = self.identity(embeddings, labels)
        loss = self.recipe.identity_weight * identity
        if not self.recipe.disable_triplet:
            loss = triplet + loss
        for custom_loss, weight in zip(self.custom_losses, self._custom_weights, strict=True):
            loss = loss + weight * custom_loss(embeddings, labels)
        if self.recipe.joint_weight and joint_error is not None:
            loss = loss + self.recipe.joint_weight * joint_error
        if self.teachers:
            teacher_embeddings = list(map(gather_embeddings, teacher_embeddings))
            distillation = compute_distillation_loss(embeddings, teacher_embeddings)
            loss = loss + self.recipe.teaching_weight * distillation
        return torch.stack([loss, triplet, identity, active_fraction])


def _get_submodule(network: nn.Module, name: str) -> nn.Module:
    try:
        return network.get_submodule(name)
    except AttributeError:
        available = ", ".join(name for name, _ in network.named_children())
        raise UsageError(f"frozen: the network has no module '{name}'; it has {available}") from None


class Learner:
    """Holds a network with its losses and optimizers.

    Args:
        network: The network to train. It is moved to the device of `group`.
        recipe: Loss, optimizer and precision settings.
        class_count: Number of training identities.
        lengths: Frame count of each clip of a batch.
        group: The processes that share each batch.
        compiled: Whether to use `torch.compile`, if it is available and there is one process.

    Raises:
        UsageError: `recipe.frozen` names a module that `network` does not have.
    """

    METRIC_NAMES = ("loss", "triplet", "identity", "active_triplets")

    def __init__(
        self,
        network: GaitNetwork,
        recipe: Recipe,
        class_count: int,
        lengths: Sequence[int],
        group: ProcessGroup,
        *,
        compiled: bool = False,
    ) -> None:
        self.device = group.device
        if group.size > 1:
            synchronize_batch_norm(network, group.device)
        self.objective = Objective(network, recipe, class_count, list(lengths), group).to(group.device)
        for weight in self.objective.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        self._frozen_modules = [_get_submodule(network, name).requires_grad_(False) for name in recipe.frozen]
        self.optimizers = create_optimizers(recipe, self.objective)
        self.scaler = torch.GradScaler(group.device.type, enabled=self.objective.precision == torch.float16)

        # Muon's recipes trained the shipped weights, so their rounding is kept.
        self._convolution_mode = (
            nullcontext() if recipe.optimizer == "muon" else accelerate_convolutions(group.device)
        )
        self._forward: Callable[..., Tensor] = self.objective
        if group.size > 1:
            self._forward = nn.parallel.DistributedDataParallel(self.objective)
        elif compiled and can_compile(group.device):
            self._forward = torch.compile(self.objective, mode="reduce-overhead", dynamic=False)

    def train_step(
        self,
        silhouettes: Tensor,
        keypoints: Tensor,
        labels: Tensor,
        order: Tensor,
        rate: float,
        target_joints: Tensor | None = None,
    ) -> Tensor:
        """Update the weights on one batch.

        Args:
            silhouettes: [walks, frames, 64, 44].
            keypoints: [walks, frames, 17, 3].
            labels: Class of each walk.
            order: Permutation of the walks. Walk `order[i]` is truncated to `lengths[i]` frames.
            rate: Learning rate.
            target_joints: Exact joints [walks, frames, 17, 2] in pixels, for the recipe's `joint_weight`.

        Returns:
            The metrics in `METRIC_NAMES`. They stay on the device, to avoid a synchronization.
        """
        self.objective.train()
        for module in self._frozen_modules:
            module.eval()  # freezes the batch norm statistics too
        labels, order = (tensor.to(self.device, non_blocking=True) for tensor in (labels, order))
        # cuDNN autotuning is enabled only here: training shapes are constant, whereas validation's vary.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            with self._convolution_mode:
                metrics = self._forward(silhouettes, keypoints, labels, order, target_joints)
            step_optimizers(self.optimizers, self.scaler, metrics[0], rate)
        return metrics.detach().clone()
