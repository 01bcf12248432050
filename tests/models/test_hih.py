from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from gaitcli.models.hih import HiH, HiHConfig, get_paper_config
from gaitcli.models.hih.decomposer import StripConv
from gaitcli.models.hih.folding import fold_batch_norm
from gaitcli.models.hih.guidance import SpatialEnhancement, TemporalAlignment, draw_heatmaps, warp_volume

TINY_CONFIG = HiHConfig(
    stem_stride=2, channels=(4, 4, 8, 8), strides=(1, 2, 1, 1), width=8, dse=True, dta=True
)


def make_inputs(frames, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keypoints = torch.rand(frames, 17, 3, generator=generator) * torch.tensor([43, 63, 1])
    return torch.rand(frames, 64, 44, generator=generator), keypoints


def build_tiny_network(**overrides):
    torch.manual_seed(0)
    return HiH(replace(TINY_CONFIG, **overrides))


@pytest.mark.parametrize(
    ("dataset", "count"), [("gait3d", 9_959_360), ("grew", 9.65e6), ("oumvlp", 10.73e6), ("casia-b", 5.66e6)]
)
def test_parameter_counts_match_the_reference_implementation(dataset, count):
    with torch.device("meta"):
        actual = sum(weight.numel() for weight in HiH(get_paper_config(dataset, pose=False)).parameters())
    assert actual == pytest.approx(count, abs=0 if dataset == "gait3d" else 5000)


def test_each_ablation_is_a_distinct_working_network():
    rows = [
        (False, False, False),
        (True, False, False),
        (True, True, False),
        (True, False, True),
        (True, True, True),
    ]
    networks = [build_tiny_network(width_hierarchy=width, dse=dse, dta=dta) for width, dse, dta in rows]
    assert len({sum(weight.numel() for weight in item.parameters()) for item in networks}) == len(rows)
    assert all(item(*make_inputs(12), [6, 6]).shape == (2, 16, 8) for item in networks)


@given(st.lists(st.integers(3, 11), min_size=2, max_size=4), st.booleans())
def test_embedding_is_independent_of_batch(lengths, equal):
    lengths = [lengths[0]] * len(lengths) if equal else lengths
    network = build_tiny_network().eval()
    network.dta.offsets.bias.data = torch.tensor([0.3, -0.4, 3.0, 1.0, 5.0])  # the maximum temporal offset
    silhouettes, keypoints = make_inputs(sum(lengths))
    with torch.no_grad():
        batched = network(silhouettes, keypoints, lengths)
        walks = zip(silhouettes.split(lengths), keypoints.split(lengths), strict=True)
        individual = torch.cat([network(item, joints, [len(item)]) for item, joints in walks])
    torch.testing.assert_close(batched, individual, atol=1e-6, rtol=1e-4)


@cache
def build_network_with_statistics(shared, refine):
    network = build_tiny_network(shared_strips=shared, refine=refine)
    for _ in range(3):  # moves batch norm's statistics away from 0 and 1
        network(*make_inputs(12), [6, 6])
    return network.eval()


@given(st.lists(st.integers(3, 11), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_batch_norm_folding_preserves_embeddings(lengths, shared, refine):
    network, inputs = build_network_with_statistics(shared, refine), (*make_inputs(sum(lengths)), lengths)
    expected = network(*inputs)
    with torch.no_grad():
        torch.testing.assert_close(fold_batch_norm(network)(*inputs), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(network(*inputs), expected)


@pytest.mark.parametrize("shared", [True, False])
def test_strips_are_convolved_independently(shared):
    conv, features = StripConv(2, 3, 2, strip_count=4, shared=shared).eval(), torch.randn(2, 2, 16, 6)
    changed = features.clone()
    changed[:, :, 4:8] += 1
    rows = (conv(features) - conv(changed)).abs().amax((0, 1, 3)) > 0
    assert rows.tolist() == [False, False, True, True, False, False, False, False]


@given(st.integers(0, 1000))
def test_warp_equals_trilinear_grid_sampling(seed):
    torch.manual_seed(seed)
    volume, (t, y, x) = torch.randn(2, 5, 6, 7, 3), 2 * torch.randn(3, 2, 5, 6, 7)
    positions = torch.meshgrid(*map(torch.arange, (5, 6, 7)), indexing="ij")
    grid = [
        (position + offset) / (size - 1) * 2 - 1
        for position, offset, size in zip(positions, (t, y, x), (5, 6, 7), strict=True)
    ]
    expected = functional.grid_sample(volume.movedim(4, 1), torch.stack(grid[::-1], -1), align_corners=True)
    torch.testing.assert_close(
        warp_volume(volume, {1: t, 2: y, 3: x}), expected.movedim(1, 4), atol=1e-4, rtol=1e-4
    )


def test_dse_shifts_features_by_its_offsets():
    features, heatmaps, dse = torch.randn(6, 2, 64, 44), torch.zeros(6, 64, 44), SpatialEnhancement()
    dse.offsets.bias.data = torch.tensor([20.0, 0, 3])  # tanh saturates at 1, giving three pixels in x
    torch.testing.assert_close(dse(features, heatmaps), functional.pad(features[..., 3:], (0, 3)))


def test_dta_shifts_features_by_its_offsets():
    features, heatmaps, dta = torch.randn(6, 2, 64, 44), torch.zeros(6, 64, 44), TemporalAlignment()
    dta.offsets.bias.data = torch.tensor([0, -20.0, 20, 2, 1])  # two rows up and one frame forward
    expected = functional.pad(features[1:, :, :-2], (0, 0, 2, 0, 0, 0, 0, 1))
    torch.testing.assert_close(dta(features, heatmaps, [6]), expected)


def test_gradients_reach_every_pose_channel_from_the_first_step():
    network = build_tiny_network()
    network(*make_inputs(12), [6, 6]).square().sum().backward()
    for module in network.dse, network.dta:
        assert (module.offsets.weight.grad.flatten(1).abs().amax(1) > 0).all()


def test_only_hih_m_depends_on_keypoints():
    (silhouettes, keypoints), (_, others) = make_inputs(6), make_inputs(6, seed=1)
    for pose in True, False:
        network = build_tiny_network(dse=pose, dta=pose).eval()
        assert torch.equal(network(silhouettes, keypoints, [6]), network(silhouettes, others, [6])) != pose


def test_heatmap_has_a_gaussian_of_sigma_two_per_detected_joint():
    heatmap = draw_heatmaps(torch.tensor([[[10, 30, 0.9], [35, 5, 0.0]]]), 64, 44)[0]
    assert heatmap[30, 10] == 1
    assert heatmap[32, 10] == heatmap[30, 8] == pytest.approx(torch.e**-0.5)
    assert heatmap[5, 35] < 1e-6
