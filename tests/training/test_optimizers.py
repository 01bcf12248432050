import pytest
import torch
from torch import nn

from gaitcli.training.optimizers import Muon, compute_learning_rate
from gaitcli.training.recipe import get_paper_recipe


def make_parameter(in_channels):
    """Return a zero convolution weight with a seeded, ill-conditioned gradient."""
    torch.manual_seed(0)
    parameter = nn.Parameter(torch.zeros(16, in_channels, 3, 3))
    parameter.grad = torch.randn_like(parameter) * torch.logspace(0, -1, 16).view(-1, 1, 1, 1)
    return parameter


def test_gait3d_learning_rate_decays_at_the_paper_milestones():
    recipe = get_paper_recipe("hih-m", "gait3d")
    steps = 0, 19_999, 20_000, 40_000, 69_999
    rates = [compute_learning_rate(recipe, step / recipe.steps) for step in steps]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.001, 0.0001])


def test_muon_update_is_independent_of_batching_with_a_larger_weight():
    single, batched = make_parameter(4), make_parameter(4)
    Muon([single], 1, 0).step()
    Muon([batched, make_parameter(9)], 1, 0).step()
    torch.testing.assert_close(single, batched, atol=1e-4, rtol=1e-3)


def test_muon_update_is_nearly_orthogonal():
    parameter = make_parameter(4)
    Muon([parameter], 1, 0).step()
    singular_values = torch.linalg.svdvals(parameter.detach().flatten(1))
    assert singular_values.max() / singular_values.min() < 2
