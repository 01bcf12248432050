import json
from dataclasses import asdict, replace

import pytest
import torch

from gaitcli.models.gaitref import GaitRef, GaitRefConfig, get_compact_config, get_paper_config, graph
from gaitcli.models.gaitref.silhouettes import compute_generalized_mean
from gaitcli.models.gaitref.skeletons import smooth_joints

COMPACT = get_compact_config(refine=True)
VARIANTS = {
    "casia-b": get_paper_config("casia-b", refine=True),
    "gait3d": get_paper_config("gait3d", refine=True),
    "oumvlp": get_paper_config("oumvlp", refine=True),
    "compact": COMPACT,
    "gaitmix": get_compact_config(refine=False),
    "padding": replace(COMPACT, fusion="padding", raw_part=True),
    "no fusion": replace(COMPACT, refine=False, fusion="none", encoder="gaitgl", hih=None),
    "ms-g3d encoder": replace(COMPACT, skeleton_encoder="ms-g3d"),
    "ms-g3d decoder": replace(COMPACT, skeleton_decoder="ms-g3d"),
    "average": replace(COMPACT, refine=False, smoothing="average"),
    "gaussian": replace(COMPACT, refine=False, smoothing="gaussian"),
    "without F_J": replace(COMPACT, correct_with_joints=False),
    "without F_J^P": replace(COMPACT, correct_with_pooled=False),
    "with F_S": replace(COMPACT, correct_with_silhouettes=True),
}


def make_inputs(lengths, seed=0):
    torch.manual_seed(seed)
    return (
        torch.rand(sum(lengths), 64, 44),
        torch.rand(sum(lengths), 17, 3) * torch.tensor([44, 64, 1]),
        lengths,
    )


def build_network(config):
    """Return a network in eval mode, with offsets large enough to expose a bug in the correction."""
    torch.manual_seed(0)
    network = GaitRef(config).eval()
    if config.refine:
        torch.nn.init.normal_(network.correction.offsets.time.weight, std=1)
    return network


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_embedding_is_independent_of_batch(name):
    network = build_network(VARIANTS[name])
    for lengths in ([4, 7], [3, 3]):
        silhouettes, keypoints, _ = make_inputs(lengths)
        batched = network(silhouettes, keypoints, lengths)
        pairs = zip(silhouettes.split(lengths), keypoints.split(lengths), strict=True)
        individual = torch.cat([network(s, k, [len(s)]) for s, k in pairs])
        assert batched.shape == (2, network.parts, network.width)
        torch.testing.assert_close(batched, individual, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "oumvlp"])
def test_every_parameter_has_a_gradient_at_the_first_step(name):
    network = GaitRef(VARIANTS[name])
    embeddings = network(*make_inputs([3, 4]))
    (embeddings * torch.randn_like(embeddings)).sum().backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize(
    ("dataset", "refine", "shape"),
    [
        ("casia-b", False, (65, 128)),
        ("casia-b", True, (66, 128)),
        ("grew", True, (66, 256)),
        ("gait3d", True, (33, 256)),
    ],
)
def test_paper_config_round_trips_through_json(dataset, refine, shape):
    network = GaitRef(GaitRefConfig(**json.loads(json.dumps(asdict(get_paper_config(dataset, refine))))))
    assert (network.parts, network.width) == shape


def test_config_rejects_unknown_fusion():
    with pytest.raises(ValueError, match="fusion must be one of"):
        GaitRefConfig(fusion="sum")


@torch.no_grad()
def test_compact_embedding_contains_the_hih_embedding():
    network, (silhouettes, keypoints, lengths) = GaitRef(COMPACT).eval(), make_inputs([6])
    embedding = network(silhouettes, keypoints, lengths)
    assert torch.equal(embedding[:, :-1], network.silhouette_encoder(silhouettes, keypoints, lengths))


@torch.no_grad()
def test_initial_corrections_are_small_and_signed():
    network, (silhouettes, keypoints, lengths) = GaitRef(COMPACT).eval(), make_inputs([6])
    offsets = network.refine_keypoints(silhouettes, keypoints, lengths) - keypoints[..., :2]
    assert -0.5 < offsets.min() < 0 < offsets.max() < 0.5


@pytest.mark.parametrize("uses_silhouettes", [True, False])
@torch.no_grad()
def test_correction_depends_on_silhouettes_unless_ablated(uses_silhouettes):
    network = build_network(replace(COMPACT, correct_with_silhouettes=uses_silhouettes))
    silhouettes, keypoints, lengths = make_inputs([6])
    first, second = (
        network.refine_keypoints(s, keypoints, lengths) for s in (silhouettes, silhouettes.round())
    )
    assert torch.equal(first, second) != uses_silhouettes


@torch.no_grad()
def test_each_encoder_pass_has_its_own_batch_norm_statistics():
    encoder = GaitRef(COMPACT).skeleton_encoder
    raw = torch.randn(400, 17, 2)
    for _ in range(80):
        encoder(raw, [400], 0)
        training_output = encoder(3 * raw + 5, [400], 1)[1]
    torch.testing.assert_close(
        encoder.eval()(3 * raw + 5, [400], 1)[1], training_output, atol=0.02, rtol=0.02
    )


def test_partitions_split_a_knee_into_itself_its_hip_and_its_ankle():
    for skeleton in ("coco", "openpose"):
        partitions = graph.build_spatial_partitions(skeleton)
        assert [row.nonzero().flatten().tolist() for row in partitions[:, 13]] == [[13], [11], [15]]
        torch.testing.assert_close(partitions.sum((0, 2)), torch.ones(graph.JOINT_COUNTS[skeleton]))


def test_scale_k_links_joints_at_k_hops():
    assert graph.build_multiscale_adjacency("coco", 3)[2, 15].nonzero().flatten().tolist() == [11, 15]


def test_smoothing_averages_within_each_walk():
    joints = torch.tensor([0.0, 3, 9, 100, 200])[:, None, None].expand(5, 17, 2)
    assert smooth_joints(joints, [3, 2], "average")[:, 0, 0].tolist() == [1.5, 4, 6, 150, 150]


def test_generalized_mean_matches_its_definition():
    result = compute_generalized_mean(torch.tensor([[3.0, 4.0]]), torch.tensor([2.0]))
    assert result.item() == pytest.approx(12.5**0.5)


def test_generalized_mean_has_finite_gradients_on_a_non_positive_row():
    rows = torch.tensor([[3.0, 4.0], [0.0, -1.0]], requires_grad=True)
    exponent = torch.tensor([9.0], requires_grad=True)
    compute_generalized_mean(rows, exponent).sum().backward()
    assert rows.grad.isfinite().all() and exponent.grad.isfinite().all()
