import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from gaitcli.models.temporal_ops import TemporalConv, VolumeConv, reduce_max


def test_temporal_conv_equals_conv3d():
    conv, features = TemporalConv(3, 5), torch.randn(14, 3, 4, 2)
    volume = features.view(2, 7, 3, 4, 2).transpose(1, 2)
    expected = functional.conv3d(volume, conv.weight[..., None], padding=(1, 0, 0))
    torch.testing.assert_close(conv(features, [7, 7]), expected.transpose(1, 2).flatten(0, 1))


@given(st.lists(st.integers(1, 5), min_size=2, max_size=5))
def test_packed_training_outputs_and_gradients_equal_per_walk_ones(lengths):
    torch.manual_seed(0)
    conv = TemporalConv(3, 5).double()
    features = torch.randn(sum(lengths), 3, 4, 2, dtype=torch.float64, requires_grad=True)
    per_walk = torch.cat([conv(walk, [len(walk)]) for walk in features.split(lengths)])
    actual, expected = (
        (output, *torch.autograd.grad(output.sin().sum(), [features, conv.weight]))
        for output in (conv(features, lengths), per_walk)
    )
    torch.testing.assert_close(actual, expected)


def test_max_gradient_survives_rounding_of_the_saved_input():
    values = torch.rand(4, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved + 1e-3 if saved.shape == values.shape else saved, lambda saved: saved
    ):
        reduce_max(values, 1).sum().backward()
    assert values.grad.sum(1).tolist() == [1] * 4


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from([1, 2, 4]))
@torch.no_grad()
def test_volume_conv_equals_conv3d_of_each_strip_of_each_walk(lengths, strip_count):
    conv, features = VolumeConv(2, 3, strip_count=strip_count), torch.randn(sum(lengths), 2, 8, 5)
    expected = []
    for walk in features.split(lengths):
        strips = walk.transpose(0, 1).chunk(strip_count, 2)
        expected.append(torch.cat([functional.conv3d(strip, conv.weight, padding=1) for strip in strips], 2))
    torch.testing.assert_close(conv(features, lengths), torch.cat(expected, 1).transpose(0, 1))
