"""Multi-machine preparation: each rank saves its shard as part files, and the last rank merges them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gaitcli.cache import compute_digest
from gaitcli.datasets.source import LoadedWalks, ProgressCallback, RecordingSource, WorkerPool
from gaitcli.datasets.writer import initialize_directory, load_valid_journal
from gaitcli.errors import InputError
from gaitcli.files import write_atomically
from gaitcli.walk import Walk
from gaitcli.workers import select_rank_shard

PARTS_DIRECTORY = "parts"


def write_shard(
    directory: Path, sources: Sequence[RecordingSource], pool: WorkerPool, progress: ProgressCallback | None
) -> bool:
    """Load this rank's shard of the recordings, and save one part file for each.

    Args:
        directory: The store's directory, on a disk that all ranks share.
        sources: The recordings of all ranks. Those already stored or saved as parts are skipped.
        pool: The processes that load the recordings.
        progress: Called with (completed, total) after each recording of this shard.

    Returns:
        Whether the shards of all ranks are now complete.
    """
    initialize_directory(directory)
    journal = load_valid_journal(directory, sources)

    def is_complete(source: RecordingSource) -> bool:
        return source.name in journal or _get_part_path(directory, source).exists()

    pending = [source for source in select_rank_shard(sources) if not is_complete(source)]
    errors = pool.map(partial(_convert_to_part, directory), pending)
    for completed, (source, error) in enumerate(zip(pending, errors, strict=True), 1):
        if error:
            _save_part(_get_part_path(directory, source), LoadedWalks([]), f"{source.name}: {error}")
        if progress:
            progress(completed, len(pending))
    return all(map(is_complete, sources))


def redirect_to_parts(directory: Path, sources: Sequence[RecordingSource]) -> list[RecordingSource]:
    """Return `sources`, changed to load from their part files in the store `directory` where those exist."""
    if not (directory / PARTS_DIRECTORY).is_dir():
        return list(sources)
    return [replace(source, load_walks=partial(_load_part, directory, source)) for source in sources]


def _get_part_path(directory: Path, source: RecordingSource) -> Path:
    return directory / PARTS_DIRECTORY / f"{compute_digest(source.name, source.fingerprint)}.npz"


def _convert_to_part(directory: Path, source: RecordingSource) -> None:
    _save_part(_get_part_path(directory, source), source.load_walks())


def _save_part(path: Path, loaded: LoadedWalks, error: str | None = None) -> None:
    arrays = {"facts": np.array(json.dumps([len(loaded.walks), loaded.counts, error]))}
    for index, walk in enumerate(loaded.walks):
        arrays[f"silhouettes{index}"] = walk.silhouettes
        if walk.keypoints is not None:
            arrays[f"keypoints{index}"] = walk.keypoints
    with write_atomically(path) as temporary_path:
        np.savez_compressed(temporary_path, allow_pickle=False, **arrays)


def _load_part(directory: Path, source: RecordingSource) -> LoadedWalks:
    """Load the part file of `source`, or the recording itself if it has none."""
    try:
        arrays = np.load(_get_part_path(directory, source))
    except FileNotFoundError:
        return source.load_walks()
    with arrays:
        walk_count, counts, error = json.loads(str(arrays["facts"]))
        if error:
            raise InputError(error)
        walks = [Walk(arrays[f"silhouettes{i}"], arrays.get(f"keypoints{i}")) for i in range(walk_count)]
        return LoadedWalks(walks, Counter(counts))
