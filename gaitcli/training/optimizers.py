"""The optimizers and learning rate schedules that a recipe can select."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from gaitcli.training.recipe import Recipe

WARM_UP_FRACTION = 0.02  # of the run's steps
_MUON_MIN_SIDE = 16  # smaller matrices, such as the offset convolutions, do not benefit from Muon


class Muon(Optimizer):
    """Momentum SGD with orthogonalized updates (Jordan et al., 2024), scaled to AdamW's update size.

    `torch.optim.Muon` rejects convolution weights, and launches its kernels for one matrix at a time.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            gradients, velocities = [w.grad for w in weights], [self.state[w]["velocity"] for w in weights]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            directions = torch._foreach_lerp(gradients, velocities, group["momentum"])
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])

            by_row_count = defaultdict(list)
            for weight, direction in zip(weights, directions, strict=True):
                by_row_count[len(weight)].append((weight, direction.flatten(1).T))
            for row_count, members in by_row_count.items():
                # Zero columns do not affect the result, so matrices with equal row counts are batched.
                matrices = nn.utils.rnn.pad_sequence([matrix for _, matrix in members], batch_first=True).mT
                for (weight, matrix), step in zip(members, _orthogonalize_matrices(matrices), strict=True):
                    scale = 0.2 * max(row_count, len(matrix)) ** 0.5
                    weight.sub_(step[:, : len(matrix)].reshape_as(weight), alpha=group["lr"] * scale)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring all singular values of `matrices` close to 1, with five Newton-Schulz iterations."""
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def create_optimizers(recipe: Recipe, model: nn.Module) -> list[Optimizer]:
    """Return the optimizers that `recipe` selects, for the trainable parameters of `model`.

    "muon" gives AdamW and Muon, which updates the convolution weights.
    """
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    rate, decay, fused = recipe.rate, recipe.weight_decay, parameters[0].is_cuda
    if recipe.optimizer == "sgd":
        return [SGD(parameters, rate, momentum=0.9, weight_decay=decay, fused=fused)]
    if recipe.optimizer == "adam":
        return [Adam(parameters, rate, weight_decay=decay, fused=fused)]

    def uses_muon(weight: Tensor) -> bool:
        is_large_convolution = weight.ndim >= 4 and min(len(weight), weight[0].numel()) >= _MUON_MIN_SIDE
        return recipe.optimizer == "muon" and is_large_convolution

    adamw_weights = [weight for weight in parameters if not uses_muon(weight)]
    groups = [
        {"params": [weight for weight in adamw_weights if weight.ndim > 1], "weight_decay": decay},
        {"params": [weight for weight in adamw_weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizers: list[Optimizer] = [AdamW(groups, rate, betas=(0.9, 0.99), fused=fused)]
    if convolutions := [weight for weight in parameters if uses_muon(weight)]:
        optimizers.append(Muon(convolutions, rate, decay))
    return optimizers


def step_optimizers(optimizers: list[Optimizer], scaler: torch.GradScaler, loss: Tensor, rate: float) -> None:
    """Backpropagate `loss` through `scaler`, and step `optimizers` with the learning rate `rate`."""
    scaler.scale(loss).backward()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()


def compute_learning_rate(recipe: Recipe, progress: float) -> float:
    """Return the learning rate of `recipe` at `progress`, the completed fraction of the run."""
    if recipe.schedule == "steps":
        return recipe.rate * 0.1 ** sum(progress >= milestone for milestone in recipe.milestones)
    return recipe.rate * min(0.1 + progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION), 1)
