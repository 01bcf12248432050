"""A `torchrun` job: run a `gait` command, then save the weights after one float64 training step.

The arguments are the directory for the weights of a single-process and a distributed step, and the command.
In float32, rounding would change near-ties in max pooling.
"""

import sys

import torch
from safetensors.torch import save_file

from gaitcli.cli import main
from gaitcli.training.learner import Learner
from gaitcli.training.process_group import ProcessGroup, join_process_group
from gaitcli.training.run_config import create_run_config


def compute_weights(group):
    weights = {}
    for model in "hih-m", "gaitref":
        config = create_run_config(
            "gait3d", model, "compact", people=2, walks=2, optimizer="sgd", precision="float32"
        )
        learner = Learner(config.network, config.recipe, 2, [3, 4, 5, 6], group)
        clips = torch.rand(4, 6, 64, 44).round(), 40 * torch.rand(4, 6, 17, 3)
        learner.train_step(*clips, torch.tensor([0, 0, 1, 1]), torch.tensor([2, 0, 3, 1]), rate=0.1)
        state = learner.objective.state_dict(prefix=f"{model}.")
        weights |= {name: value.contiguous() for name, value in state.items() if value.is_floating_point()}
    return weights


with join_process_group("cpu") as group:
    assert group.size == 2
    try:
        main(sys.argv[2:])
    except SystemExit as error:
        assert error.code == 0
    torch.set_default_dtype(torch.float64)
    torch.Tensor.float = torch.Tensor.double
    distributed_weights = compute_weights(group)
if group.is_primary:
    save_file(compute_weights(ProcessGroup(0, 1, group.device)), f"{sys.argv[1]}/single.safetensors")
    save_file(distributed_weights, f"{sys.argv[1]}/distributed.safetensors")
