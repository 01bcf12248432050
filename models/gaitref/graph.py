"""Skeleton graphs. Adjacency matrices are indexed [target joint, source joint].

The parameter `skeleton` is "coco" or "openpose".
"""

import torch
from torch import Tensor

NOSE, NECK = 0, 17
_FACE = [(0, 1), (0, 2), (1, 3), (2, 4)]
_LIMBS = [(5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12), (11, 13), (13, 15), (12, 14), (14, 16)]
# OpenPose has COCO's joints plus the neck. Joint order does not affect a graph network, so the neck is last.
BONES = {
    "coco": [*_FACE, *_LIMBS, (3, 5), (4, 6), (5, 6), (11, 12)],
    "openpose": [*_FACE, *_LIMBS, (NOSE, NECK), (NECK, 5), (NECK, 6)],
}
JOINT_COUNTS = {"coco": 17, "openpose": 18}
_CENTRE_JOINT = {"coco": NOSE, "openpose": NECK}


def build_adjacency(skeleton: str) -> Tensor:
    """Return the binary adjacency matrix of `skeleton`, with self-loops."""
    adjacency = torch.eye(JOINT_COUNTS[skeleton])
    for start, end in BONES[skeleton]:
        adjacency[start, end] = adjacency[end, start] = 1
    return adjacency


def compute_hop_distances(adjacency: Tensor) -> Tensor:
    """Return the shortest path length between each pair of nodes of `adjacency`."""
    reached, distance = torch.eye(len(adjacency)), torch.zeros_like(adjacency)
    for _ in range(len(adjacency)):
        distance += reached == 0
        reached = (reached @ adjacency).clamp(max=1)
    return distance


def build_spatial_partitions(skeleton: str) -> Tensor:
    """Return ST-GCN's normalized spatial partitions of `skeleton`, [3, joints, joints].

    They hold the neighbours at the same, a smaller and a larger distance from the centre joint.
    """
    adjacency = build_adjacency(skeleton)
    centre_distance = compute_hop_distances(adjacency)[_CENTRE_JOINT[skeleton]]
    sign = (centre_distance - centre_distance[:, None]).sign()
    return torch.stack([sign == 0, sign < 0, sign > 0]) * adjacency / adjacency.sum(1, keepdim=True)


def build_multiscale_adjacency(skeleton: str, scale_count: int, window: int = 1) -> Tensor:
    """Return MS-G3D's disentangled adjacency of `skeleton` over `window` frames, [scale_count, nodes, nodes].

    Scale k links each node to itself and to the nodes exactly k hops away.
    """
    distance = compute_hop_distances(build_adjacency(skeleton).repeat(window, window))
    at_scale = torch.stack([(distance == k) | (distance == 0) for k in range(scale_count)]).float()
    degree = at_scale.sum(2).rsqrt()
    return degree[:, :, None] * at_scale * degree[:, None]
