import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from gaitcli.models.winograd import WinogradConvolution, WinogradMode


@given(st.integers(1, 70), st.integers(1, 11), st.integers(1, 11))
def test_output_and_gradients_match_direct_convolution(image_count, height, width):
    torch.manual_seed(0)
    inputs = (
        torch.randn(image_count, 3, height, width).requires_grad_(),
        torch.randn(5, 3, 3, 3).requires_grad_(),
    )
    gradient = torch.randn(image_count, 5, height, width)
    outputs = WinogradConvolution.apply(*inputs), functional.conv2d(*inputs, padding=1)
    results = [(output, *torch.autograd.grad(output, inputs, gradient)) for output in outputs]
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [({}, True), ({"bias": False}, True), ({"stride": 2}, False), ({"padding_mode": "reflect"}, False)],
)
def test_mode_replaces_only_eligible_convolutions(options, is_replaced):
    torch.manual_seed(0)
    conv, images = nn.Conv2d(64, 64, 3, padding=1, **options), torch.randn(12, 64, 16, 11)
    with WinogradMode():
        actual = conv(images)
    torch.testing.assert_close(actual, conv(images), rtol=0, atol=1e-4)
    assert torch.equal(actual, conv(images)) != is_replaced
