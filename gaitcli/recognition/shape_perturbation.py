"""Warps a walk into two different body shapes, to test whether the network can discriminate on this footage.

If the two embeddings are nearly equal, some corruption of the footage hides the features that identify
people. The test does not depend on the type of corruption.
"""

from collections.abc import Sequence

import numpy as np

from gaitcli.recognition.windows import WINDOW_FRAMES
from gaitcli.walk import SILHOUETTE_SIZE, PackedWalk, Walk

# Amplitudes of a half and a whole sinusoid period along the body, in units of half the body height.
HEIGHT_AMPLITUDES, SHEAR_AMPLITUDES = (0.07, 0.04), (0.04, -0.024)
LOG_WIDTH_AMPLITUDES = (0.1, -0.1, 0.08)  # The first is a constant term.


def create_perturbed_walks(walks: Sequence[Walk]) -> list[Walk]:
    """Return two opposite warps of the central window of the longest of `walks`, without keypoints."""
    import cv2  # Imported here because a cached search must not load OpenCV.

    walk = max(walks, key=len)
    frames = walk.silhouettes[max(len(walk) - WINDOW_FRAMES, 0) // 2 :][:WINDOW_FRAMES]
    coordinates = (np.arange(SILHOUETTE_SIZE) + 0.5) * 2 / SILHOUETTE_SIZE - 1
    phases = np.outer((coordinates + 1) * np.pi / 2, [0, 1, 2])
    perturbed_walks: list[Walk] = []
    for sign in 1, -1:
        y = coordinates + sign * np.sin(phases[:, 1:]) @ HEIGHT_AMPLITUDES
        shear = sign * (np.cos(phases[:, 1:]) @ SHEAR_AMPLITUDES)
        x = np.outer(np.exp(sign * np.cos(phases) @ LOG_WIDTH_AMPLITUDES), coordinates) + shear[:, None]
        grid = np.stack(np.broadcast_arrays(x, y[:, None]))
        map_x, map_y = ((grid + 1) * SILHOUETTE_SIZE / 2 - 0.5).astype(np.float32)
        warped = np.stack([cv2.remap(frame, map_x, map_y, cv2.INTER_LINEAR) for frame in frames])
        perturbed_walks.append(PackedWalk.from_walk(Walk(warped)))
    return perturbed_walks
