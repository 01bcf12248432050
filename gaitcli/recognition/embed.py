"""Computes the unit-length embeddings that a gallery compares."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gaitcli.cache import compute_digest
from gaitcli.errors import GaitError, UsageError
from gaitcli.recognition import windows
from gaitcli.recognition.calibration import Calibration
from gaitcli.recognition.score import pool_embeddings
from gaitcli.recognition.shape_perturbation import create_perturbed_walks
from gaitcli.runtime import QuantizationConfig, Runner, compile_module
from gaitcli.runtime.preloading import LazyLoader
from gaitcli.walk import SILHOUETTE_SIZE, Walk
from gaitcli.zoo import modelfile

if TYPE_CHECKING:
    from torch import Tensor, nn

    from gaitcli.models.network import GaitNetwork
    from gaitcli.models.template import Template

logger = logging.getLogger(__name__)

# Increment when the same weights would produce different embeddings, so that galleries are embedded again.
EMBEDDING_VERSION = 2
WINDOW_BATCH_SIZE = 256
GPU_BATCH_SIZES = (2 * 8, 2 * WINDOW_BATCH_SIZE)  # with mirror images: for a short clip, and for bulk work
QUANTIZATION_WALK_COUNT = 12
QUANTIZATION_TOLERANCE = 0.15  # For 8-bit convolutions: a cosine of about 0.99 to the float32 embedding.
_MIRROR_FLAGS = np.array([False, True]).reshape(2, 1, 1, 1)


class GaitModel:
    """A gait model file. Its network is loaded when the first walk is embedded.

    Args:
        name_or_path: The name of a shipped or imported model, or a path. None selects the default model.
        device: The resolved device, such as "cpu" or "cuda:0".

    Raises:
        GaitError: The file is missing, corrupt or not a gait model.
    """

    def __init__(self, name_or_path: str | Path | None = None, device: str = "cpu") -> None:
        self.name = str(name_or_path or modelfile.DEFAULT_MODEL)
        self.device = device
        self.path = modelfile.locate_model(name_or_path)
        self.metadata = modelfile.read_metadata(self.path)
        if self.metadata["architecture"] == modelfile.POSE_ESTIMATOR:
            raise UsageError(f"{self.path} is a pose estimator, not a gait model", parameters=("model",))
        self.hash = compute_digest(EMBEDDING_VERSION, modelfile.hash_model(self.path))
        self._calibrations: dict[str, Calibration | None] = {}
        self._encoder, self._estimator = LazyLoader(self._load_encoder), LazyLoader(self._load_estimator)

    def preload(self) -> None:
        """Start loading the networks in a background thread. Does nothing on a GPU."""
        if self.device == "cpu":
            self._encoder.preload()
            if self.metadata["uses_keypoints"]:
                self._estimator.preload()

    def get_calibration(self, segmenter_type: str) -> Calibration | None:
        """Return the calibration for `segmenter_type`, or None if the model has none."""
        if segmenter_type not in self._calibrations:
            entry = self.metadata.get("calibration", {}).get(segmenter_type)
            self._calibrations[segmenter_type] = Calibration.from_metadata(entry) if entry else None
        return self._calibrations[segmenter_type]

    def embed_walks(self, walks: Sequence[Walk]) -> np.ndarray:
        """Embed each of `walks` as the mean over its windows and their mirror images.

        Returns:
            float32 [walks, dimensions], of unit length.

        Raises:
            GaitError: The network's output is not finite.
        """
        all_windows = (window for walk in walks for window in windows.split_into_windows(walk))
        batches = iter(lambda: list(islice(all_windows, WINDOW_BATCH_SIZE)), [])
        embeddings = np.concatenate([self._embed_windows(batch) for batch in batches])
        if not np.isfinite(embeddings).all():
            raise GaitError(f"the embeddings of model {self.name} are not finite: its file is damaged")
        ends = np.cumsum([len(windows.compute_window_starts(len(walk))) for walk in walks])
        groups = np.split(embeddings, ends[:-1])
        return np.stack([pool_embeddings(group, np.ones(len(group))) for group in groups])

    def embed_groups(self, groups: Sequence[Sequence[Walk]]) -> list[np.ndarray]:
        """Return `embed_walks` of each of `groups`. They are batched together to use more cores."""
        embeddings = self.embed_walks([walk for group in groups for walk in group])
        return np.split(embeddings, np.cumsum([len(group) for group in groups])[:-1])

    def embed_perturbed_walks(self, walks: Sequence[Walk]) -> np.ndarray:
        """Return `Probe.perturbed_embeddings`, float32 [2, dimensions], for a probe of `walks`."""
        return self.embed_walks(create_perturbed_walks(walks))

    def _embed_windows(self, batch: list[Walk]) -> np.ndarray:
        silhouettes, keypoints = windows.stack_windows(batch)
        missing = [window.keypoints is None for window in batch]
        if self.metadata["uses_keypoints"] and any(missing):
            keypoints[missing] = self._estimator()(silhouettes[missing])[0]
        return self._encoder()(silhouettes, keypoints)[0]

    def _load_encoder(self) -> Runner:
        logger.info("loading gait model %s on %s", self.name, self.device)
        return compile_window_encoder(
            f"gait-{self.hash}",
            lambda: (modelfile.load_network(self.path), modelfile.load_template(self.path)),
            self.device,
        )

    def _load_estimator(self) -> Runner:
        path = modelfile.get_shipped_path(modelfile.POSE_ESTIMATOR)

        def build_module() -> tuple[nn.Module, tuple[Tensor, ...]]:
            from gaitcli.models.encoder import WindowPoseEstimator

            return WindowPoseEstimator(modelfile.load_network(path)), _create_example_input()[:1]

        key = f"pose-{compute_digest(EMBEDDING_VERSION, modelfile.hash_model(path))}"
        return compile_module(key, build_module, self.device, dynamic_axes=(), force_float32=True)


def compile_window_encoder(
    key: str,
    load: Callable[[], tuple[GaitNetwork, Template]],
    device: str,
    tolerance: float = QUANTIZATION_TOLERANCE,
) -> Runner:
    """Compile a network and its template for inference.

    Args:
        key: Identifies the weights among the stored compiled networks.
        load: Returns the network and its template. Not called if a compiled network is stored.
        device: The resolved device.
        tolerance: The largest relative error that 8-bit quantization may introduce on a CPU.

    Returns:
        A runner that maps the arrays of `stack_windows` to embeddings [windows, dimensions]. Each is the
        mean over a window and its mirror image, which are separate rows so that one window uses two cores.
    """

    def build_module() -> tuple[nn.Module, tuple[Tensor, ...]]:
        import torch

        from gaitcli.models.encoder import WindowEncoder
        from gaitcli.models.hih.folding import fold_batch_norm

        network, template = load()
        if device != "cpu":  # On a CPU, OpenVINO folds batch normalization itself.
            network = fold_batch_norm(network, torch.float16)
        return WindowEncoder(network, template), (
            *_create_example_input(),
            torch.from_numpy(_MIRROR_FLAGS[:1]),
        )

    # bfloat16 would also round the template, so a CPU uses float32 around its 8-bit convolutions.
    runner = compile_module(
        key,
        build_module,
        device,
        dynamic_axes=(),
        force_float32=device == "cpu",
        gpu_batch_sizes=GPU_BATCH_SIZES,
        quantization=QuantizationConfig(_create_quantization_samples, tolerance),
    )

    def embed_both_orientations(silhouettes: np.ndarray, keypoints: np.ndarray) -> list[np.ndarray]:
        inputs = (np.concatenate([array, array]) for array in (silhouettes, keypoints))
        (embeddings,) = runner(*inputs, _MIRROR_FLAGS.repeat(len(silhouettes), axis=0))
        return [embeddings.reshape(2, len(silhouettes), -1).mean(axis=0)]

    return embed_both_orientations


def _create_example_input() -> tuple[Tensor, ...]:
    import torch

    window = Walk(np.zeros((windows.WINDOW_FRAMES, SILHOUETTE_SIZE, SILHOUETTE_SIZE), np.uint8))
    return tuple(map(torch.from_numpy, windows.stack_windows([window])))


def _create_quantization_samples() -> list[tuple[np.ndarray, ...]]:
    """Use synthetic walkers, so that the stored compiled network does not derive from anyone's footage."""
    from gaitcli.synthetic.silhouettes import generate_synthetic_walks

    walks = generate_synthetic_walks(range(QUANTIZATION_WALK_COUNT), windows.WINDOW_FRAMES)
    return [(*windows.stack_windows([walk]), flag[None]) for flag in _MIRROR_FLAGS for walk in walks]
