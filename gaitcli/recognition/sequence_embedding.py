"""Runs a network in torch on whole sequences, as the data sets' evaluation protocols require."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from gaitcli.models.hih import HiH
from gaitcli.models.hih.folding import fold_batch_norm
from gaitcli.models.network import GaitNetwork
from gaitcli.recognition.windows import crop_walk
from gaitcli.runtime.gpu import GpuMemoryError, to_device
from gaitcli.walk import MIN_NETWORK_FRAMES, Walk
from gaitcli.zoo.modelfile import POSE_ESTIMATOR, get_shipped_path, load_network

MAX_FRAMES = 720  # Longer walks are truncated, as in OpenGait.
GPU_BATCH_FRAMES = 3072
MAX_PADDING_FRAMES = 4  # HiH inserts up to this many frames after each packed walk.


@cache
def load_pose_estimator(device: str) -> nn.Module:
    """Load the shipped network that estimates keypoints from silhouettes, once for each `device`."""
    return load_network(get_shipped_path(POSE_ESTIMATOR)).requires_grad_(False).to(device)


def create_network_input(
    walks: Sequence[Walk], device: str, estimate_keypoints: bool
) -> tuple[Tensor, Tensor, list[int]]:
    """Pack walks into the arguments of `GaitNetwork.forward`.

    Args:
        walks: The walks. Short ones wrap around to `MIN_NETWORK_FRAMES`; long ones end at `MAX_FRAMES`.
        device: The device of the returned tensors.
        estimate_keypoints: Whether to estimate missing keypoints. Otherwise they are zero.

    Returns:
        Silhouettes, float32 [frames, 64, 44] from 0 to 1; keypoints, float32 [frames, 17, 3]; and the frame
        count of each walk.
    """
    lengths = [_count_input_frames(walk) for walk in walks]
    resized_walks = (
        walk.select_frames(slice(length) if length <= len(walk) else np.arange(length) % len(walk))
        for walk, length in zip(walks, lengths, strict=True)
    )
    silhouette_arrays, keypoint_arrays = zip(*map(crop_walk, resized_walks), strict=True)
    silhouettes = _concatenate_on_device(silhouette_arrays, torch.uint8, device) / 255
    keypoints = _concatenate_on_device(keypoint_arrays, torch.float32, device)
    missing = np.repeat([walk.keypoints is None for walk in walks], lengths)
    if estimate_keypoints and missing.any():
        estimated = load_pose_estimator(device)(silhouettes, lengths)
        keypoints = torch.where(to_device(missing, device)[:, None, None], estimated, keypoints)
    return silhouettes, keypoints, lengths


def _count_input_frames(walk: Walk) -> int:
    return min(max(len(walk), MIN_NETWORK_FRAMES), MAX_FRAMES)


def _count_padded_frames(walk: Walk) -> int:
    return _count_input_frames(walk) + MAX_PADDING_FRAMES


def _concatenate_on_device(arrays: Sequence[np.ndarray], dtype: torch.dtype, device: str) -> Tensor:
    """Concatenate directly into pinned memory, so that the transfer overlaps GPU computation."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    tensor = torch.empty(shape, dtype=dtype, pin_memory=device != "cpu")
    np.concatenate(arrays, out=tensor.numpy())
    return tensor.to(device, non_blocking=True)


def _split_into_batches(walks: Sequence[Walk], max_frames: int) -> Iterator[Sequence[Walk]]:
    start = frame_count = 0
    for index, walk in enumerate(walks):
        if frame_count and frame_count + _count_padded_frames(walk) > max_frames:
            yield walks[start:index]
            start, frame_count = index, 0
        frame_count += _count_padded_frames(walk)
    yield walks[start:]


class SequenceEmbedder:
    """An inference copy of the current weights of `network` on `device`. It uses float16 on a GPU."""

    def __init__(self, network: GaitNetwork, device: str) -> None:
        self._device, self._on_gpu = device, device != "cpu"
        self._network = fold_batch_norm(network, torch.float16 if self._on_gpu else torch.float32).to(device)

    @torch.no_grad()
    def __call__(self, walks: Sequence[Walk]) -> np.ndarray:
        """Return the part features of `walks`, float32 [walks, parts, width].

        Raises:
            GpuMemoryError: A single walk does not fit in GPU memory.
        """
        batches = _split_into_batches(walks, GPU_BATCH_FRAMES if self._on_gpu else 0)  # One walk fills a CPU.
        return torch.cat([output for batch in batches for output in self._embed_batch(batch)]).cpu().numpy()

    def _embed_batch(self, batch: Sequence[Walk]) -> list[Tensor]:
        # HiH pads every full batch to the same shape, so the cost of cuDNN autotuning is amortized.
        is_full = sum(map(_count_padded_frames, batch)) > 0.9 * GPU_BATCH_FRAMES
        try:
            inputs = create_network_input(batch, self._device, self._network.uses_keypoints)
            with (
                torch.autocast(inputs[0].device.type, torch.float16, enabled=self._on_gpu),
                torch.backends.cudnn.flags(
                    enabled=True, benchmark=is_full and isinstance(self._network, HiH)
                ),
            ):
                return [self._network(*inputs).float()]
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise GpuMemoryError from None
        return self._embed_batch(batch[: len(batch) // 2]) + self._embed_batch(batch[len(batch) // 2 :])
