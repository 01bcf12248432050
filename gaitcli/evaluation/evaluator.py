"""Embeds a store's test sequences, runs the data set's protocol and exports per-probe scores."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from gaitcli.datasets.layouts import GREW_PROBE
from gaitcli.datasets.store import Store
from gaitcli.errors import GaitError
from gaitcli.evaluation.protocols import PROTOCOLS, EmbeddedTestSet, ProtocolResult
from gaitcli.files import write_atomically
from gaitcli.outputs import write_csv
from gaitcli.walk import CROP_MARGIN, Walk

logger = logging.getLogger(__name__)

EmbedFunction = Callable[[list[Walk]], np.ndarray]  # Returns [walks, parts, width].
ProgressCallback = Callable[[int, int], None]  # Receives the completed and total counts.

BATCH_FRAMES = 32_768  # 130 MB of silhouettes.
MAX_BYTES_IN_MEMORY = 2**29  # Larger embedding arrays are memory-mapped from a temporary file.
MAX_MATRIX_SEQUENCES = 30_000  # The distance matrix of this many sequences takes 3.6 GB.
SCORE_FILES = ("probes.csv", "sequences.csv", "distances.npy")
_PROBE_COLUMNS = "person condition view gallery nearest rank ap mate_distance other_distance"


def evaluate_store(
    store: Store,
    embed: EmbedFunction,
    *,
    device: str = "cpu",
    distance: str = "euclidean",
    max_people: int | None = None,
    progress: ProgressCallback | None = None,
    scores_directory: Path | None = None,
    protocol: Callable[[EmbeddedTestSet], ProtocolResult] | None = None,
) -> ProtocolResult:
    """Run the closed-set protocol of a data set. Sets without their own protocol use leave-one-out.

    Args:
        store: The prepared data set.
        embed: Maps a batch of walks to embeddings [walks, parts, width].
        device: The torch device that computes the distances.
        distance: "euclidean" or "cosine".
        max_people: Test only the first `max_people` people, in order of name.
        progress: Called with the embedded and total sequence counts.
        scores_directory: If provided, `SCORE_FILES` are written there.
        protocol: Replaces the data set's protocol.

    Returns:
        The protocol's metrics and notes.

    Raises:
        GaitError: The store has too few test sequences, or an embedding is not finite.
    """
    indices, notes = select_test_sequences(store, max_people)
    sequences = [store.sequences[index] for index in indices]
    logger.info("evaluating %d sequences of %s on %s", len(sequences), store.dataset, device)
    with tempfile.TemporaryFile() as spill_file:
        embeddings = _embed_sequences(store, indices, embed, spill_file, progress)
        test_set = EmbeddedTestSet(sequences, embeddings, distance, device)
        result = (protocol or PROTOCOLS.get(store.dataset, PROTOCOLS["folder"]))(test_set)
        if scores_directory:
            notes += _write_scores(scores_directory, test_set)
    result.notes += notes
    unlabelled = {GREW_PROBE} if store.dataset == "grew" else set()
    result.person_count = len({sequence.person for sequence in sequences} - unlabelled)
    return result


def select_test_sequences(store: Store, max_people: int | None = None) -> tuple[list[int], list[str]]:
    """Return the sequence indices of the first `max_people` test people, and notes on that selection.

    Raises:
        GaitError: `store` is a published data set and has no test sequence.
    """
    indices = [index for index, sequence in enumerate(store.sequences) if sequence.split == "test"]
    notes = []
    if not indices and store.dataset != "folder":
        raise GaitError(f"nothing to evaluate: this copy of {store.dataset} has none of the test people")
    if not indices:
        indices = list(range(len(store.sequences)))
    names = sorted({store.sequences[index].person for index in indices})
    if max_people is not None and max_people < len(names):
        selected_names = set(names[:max_people])
        indices = [index for index in indices if store.sequences[index].person in selected_names]
        notes.append(f"only {max_people:,} test people, so figures are not comparable with published ones")
    return indices, notes


def compute_mean_silhouettes(walks: list[Walk]) -> np.ndarray:
    """Return the untrained baseline's embeddings: each walk's mean silhouette, as [walks, 1, pixels]."""
    cropped = (walk.silhouettes[:, :, CROP_MARGIN:-CROP_MARGIN] for walk in walks)
    means = [silhouettes.mean(0, dtype=np.float32) / 255 for silhouettes in cropped]
    return np.stack(means).reshape(len(walks), 1, -1)


def _write_csv_file(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, rows)


def _iter_batches(store: Store, indices: list[int]) -> Iterator[list[Walk]]:
    walks, frame_count = [], 0
    for index in indices:
        walks.append(store.load_walk(index))
        frame_count += len(walks[-1])
        if frame_count >= BATCH_FRAMES or index == indices[-1]:
            yield walks
            walks, frame_count = [], 0


def _embed_sequences(
    store: Store,
    indices: list[int],
    embed: EmbedFunction,
    spill_file: IO[bytes],
    progress: ProgressCallback | None,
) -> np.ndarray:
    embeddings, completed = np.empty(0, np.float32), 0
    for walks in _iter_batches(store, indices):
        batch = embed(walks)
        if not np.isfinite(batch).all():
            raise GaitError("the model's embeddings are not finite: its training diverged")
        if not completed:
            shape = (len(indices), *batch.shape[1:])
            if 4 * np.prod(shape) <= MAX_BYTES_IN_MEMORY:
                embeddings = np.empty(shape, np.float32)
            else:
                embeddings = np.memmap(spill_file, np.float32, "w+", shape=shape)
        embeddings[completed : completed + len(walks)] = batch
        completed += len(walks)
        if progress:
            progress(completed, len(indices))
    return embeddings


def _write_scores(directory: Path, test_set: EmbeddedTestSet) -> list[str]:
    """Write `SCORE_FILES`, and return a note if the all-pairs distance matrix is too large to write."""
    probes_path, sequences_path, matrix_path = (directory / name for name in SCORE_FILES)
    sequence_rows = [(*sequence[:3], sequence.length) for sequence in test_set.sequences]
    _write_csv_file(probes_path, _iter_probe_rows(test_set))
    _write_csv_file(sequences_path, [("person", "condition", "view", "frames"), *sequence_rows])
    if (count := len(test_set.sequences)) > MAX_MATRIX_SEQUENCES:
        matrix_path.unlink(missing_ok=True)
        return [f"the distance matrix was not written: its limit is {MAX_MATRIX_SEQUENCES:,} sequences"]
    with write_atomically(matrix_path) as temporary:
        matrix = np.lib.format.open_memmap(temporary, "w+", np.float32, (count, count))
        for block, distances in test_set.create_gallery().iter_distances(test_set.embeddings):
            matrix[block] = distances.cpu().numpy()
        del matrix  # Unmap the file before it is renamed.
    return []


def _iter_probe_rows(test_set: EmbeddedTestSet) -> Iterator[Sequence[object]]:
    yield _PROBE_COLUMNS.split()
    for gallery_name, indices, results in test_set.search_log:
        columns = [results.rank, results.average_precision, results.mate_distance, results.non_mate_distance]
        nearest_names = test_set.names[results.nearest_label].tolist()
        for index, nearest, row in zip(indices, nearest_names, np.transpose(columns).tolist(), strict=True):
            rank, *scores = (round(value, 6) if np.isfinite(value) else None for value in row)
            yield [*test_set.sequences[index][:3], gallery_name, nearest, rank and int(rank), *scores]
