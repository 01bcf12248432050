"""Parallel, resumable writing of a store.

Each worker loads a recording, reserves a range of frames in the two data files and writes it directly, so no
frames pass between processes. A journal lists the recordings whose frames have been synced to disk.
"""

import json
import logging
import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from gaitcli.datasets import store
from gaitcli.datasets.contact_sheet import write_contact_sheet
from gaitcli.datasets.source import ProgressCallback, RecordingSource, WorkerPool, format_examples
from gaitcli.datasets.store import BYTES_PER_FRAME, KEYPOINTS_FILE, SILHOUETTES_FILE, Store, StoredSequence
from gaitcli.errors import GaitError, InputError, UsageError
from gaitcli.files import write_atomically
from gaitcli.walk import JOINT_COUNT
from gaitcli.workers import WorkerDiedError

logger = logging.getLogger(__name__)

JOURNAL_FILE = "journal.jsonl"
LOCK_FILE = "store.lock"
JOURNAL_INTERVAL_SECONDS = 20  # the most work that a kill can lose; each append syncs both data files


class JournalEntry(NamedTuple):
    """The outcome of writing one `RecordingSource`. It is stored as a JSON array, so field order is fixed."""

    name: str
    fingerprint: str
    walks: list[tuple[int, int, bool]]  # (first_frame, length, has_keypoints)
    counts: dict[str, int]  # as in `LoadedWalks`
    error: str | None = None


def write_store(
    directory: Path,
    dataset: str,
    sources: Sequence[RecordingSource],
    *,
    notes: Sequence[str] = (),
    poses_aligned: bool = True,
    segmenter: str | None = None,
    pool: WorkerPool | None = None,
    progress: ProgressCallback | None = None,
) -> Store:
    """Create or update a store, loading only the recordings that it lacks.

    Args:
        directory: An existing store, or an empty or missing directory.
        dataset: The data set's name.
        sources: All recordings that the store must contain.
        notes: Notes to store before those generated while loading.
        poses_aligned: Stored as `Store.poses_aligned`.
        segmenter: Stored as `Store.segmenter`.
        pool: The processes that load the recordings. By default, there is one.
        progress: Called with (completed, total) after each recording is loaded.

    Raises:
        GaitError: Two of `sources` have the same name, or none contains a usable walk.
        UsageError: `directory` contains files and is not a store.
    """
    sources = sorted(sources, key=lambda source: source.name)
    name_counts = Counter(source.name for source in sources)
    if duplicates := [name for name, count in name_counts.items() if count > 1]:
        raise GaitError(f"two recordings have the same name: {format_examples(duplicates)}")
    initialize_directory(directory)
    with FileLock(directory / LOCK_FILE):  # all processes of a torchrun job may call this concurrently
        entries = _write_missing_recordings(directory, sources, pool or WorkerPool(1), progress)
        sequences = []
        for source in sources:
            walks = entries[source.name].walks
            for number, walk in enumerate(walks, 1):
                view = source.view if len(walks) == 1 else f"{source.view}#{number}"
                labels = (source.person, source.condition, view, source.split)
                sequences.append(StoredSequence(*labels, *walk, source.probe))
        all_notes = [*notes, *_summarize_entries([entries[source.name] for source in sources])]
        if not sequences:
            raise GaitError("no usable sequence was found; " + "; ".join(all_notes))
        if no_pose_count := sum(not sequence.has_keypoints for sequence in sequences):
            all_notes.append(
                f"sequences without poses: {no_pose_count:,} of {len(sequences):,}; networks that read "
                "keypoints get model-labelled ones, estimated from the silhouettes"
            )
        index = {
            "format": store.FORMAT_VERSION,
            "dataset": dataset,
            "poses_aligned": poses_aligned,
            "segmenter": segmenter,
            "notes": all_notes,
            "sequences": sequences,
        }
        with write_atomically(directory / store.INDEX_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(index), "utf-8")
        write_contact_sheet(prepared := Store(directory))
        return prepared


def initialize_directory(directory: Path) -> None:
    """Create `directory` and its journal if necessary, or raise `UsageError` if it has unrelated files."""
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    if (names := {path.name for path in directory.iterdir()}) and not names & {LOCK_FILE, JOURNAL_FILE}:
        message = f"{directory} contains other files; a store needs an empty directory"
        raise UsageError(message, parameters=("store_directory",))
    (directory / JOURNAL_FILE).touch(mode=0o600)


def load_valid_journal(directory: Path, sources: Sequence[RecordingSource]) -> dict[str, JournalEntry]:
    """Return the journal entries in `directory` by name, if all of them still match `sources`.

    If a data file is truncated, or a recording has changed or been removed, the result is empty. The store
    is then rebuilt, so that no frames of a removed person remain on disk.
    """
    entries = {}
    with suppress(FileNotFoundError):
        for line in (directory / JOURNAL_FILE).read_bytes().splitlines():
            with suppress(TypeError, ValueError):  # a kill may truncate the last line
                entry = JournalEntry(*json.loads(line))
                entries[entry.name] = entry
    frame_count = _count_frames(entries)
    for name, frame_bytes in BYTES_PER_FRAME.items():
        if not (directory / name).exists() or (directory / name).stat().st_size < frame_count * frame_bytes:
            return {}
    fingerprints = {source.name: source.fingerprint for source in sources}
    return entries if all(fingerprints.get(name) == entries[name].fingerprint for name in entries) else {}


def _count_frames(entries: dict[str, JournalEntry]) -> int:
    return max((first + length for entry in entries.values() for first, length, _ in entry.walks), default=0)


def _reset_store(directory: Path) -> None:
    for name in (store.INDEX_FILE, store.CONTACT_SHEET_FILE, JOURNAL_FILE, *BYTES_PER_FRAME):
        (directory / name).unlink(missing_ok=True)  # unlike truncation, this keeps existing memory maps valid
    for name in (JOURNAL_FILE, *BYTES_PER_FRAME):
        (directory / name).touch(mode=0o600)


def _write_missing_recordings(
    directory: Path, sources: Sequence[RecordingSource], pool: WorkerPool, progress: ProgressCallback | None
) -> dict[str, JournalEntry]:
    """Write the `sources` that the journal lacks, and return the entries of all `sources` by name."""
    if not (entries := load_valid_journal(directory, sources)):
        _reset_store(directory)
    pending = [source for source in sources if source.name not in entries]
    logger.info("%s: %d recordings to load, %d already stored", directory, len(pending), len(entries))
    next_frame = multiprocessing.get_context("spawn").Value("q", _count_frames(entries))
    unsynced: list[JournalEntry] = []
    synced_at = time.monotonic()
    try:
        with closing(pool.map(partial(_write_recording, directory, next_frame), pending)) as results:
            for source, result in zip(pending, results, strict=True):
                entry = _create_error_entry(source, result) if isinstance(result, InputError) else result
                entries[entry.name] = entry
                unsynced.append(entry)
                if progress:
                    progress(len(entries), len(sources))
                if time.monotonic() - synced_at > JOURNAL_INTERVAL_SECONDS:
                    _append_to_journal(directory, unsynced)
                    unsynced, synced_at = [], time.monotonic()
    finally:
        _append_to_journal(directory, unsynced)
    return entries


def _write_recording(directory: Path, next_frame: Synchronized[int], source: RecordingSource) -> JournalEntry:
    """Load `source` and write its walks at frames reserved from `next_frame`. Runs in a worker process."""
    loaded = source.load_walks()
    walks = []
    for walk in loaded.walks:
        with next_frame.get_lock():
            first_frame = next_frame.value
            next_frame.value += len(walk)
        keypoints = np.zeros((len(walk), JOINT_COUNT, 3)) if walk.keypoints is None else walk.keypoints
        arrays = {SILHOUETTES_FILE: walk.silhouettes, KEYPOINTS_FILE: keypoints.astype(np.float32)}
        for name, array in arrays.items():
            with (directory / name).open("rb+") as file:
                file.seek(first_frame * BYTES_PER_FRAME[name])
                file.write(np.ascontiguousarray(array).data)
        walks.append((first_frame, len(walk), walk.keypoints is not None))
    return JournalEntry(source.name, source.fingerprint, walks, dict(loaded.counts))


def _create_error_entry(source: RecordingSource, error: InputError) -> JournalEntry:
    # Every other error already names its file.
    message = f"{source.name}: {error}" if isinstance(error, WorkerDiedError) else str(error)
    return JournalEntry(source.name, source.fingerprint, [], {}, message)


def _append_to_journal(directory: Path, entries: list[JournalEntry]) -> None:
    """Sync the data files, then journal `entries`. Failed ones are omitted, so the next run retries them."""
    lines = [json.dumps(entry) for entry in entries if entry.error is None]
    if not lines:
        return
    for name in BYTES_PER_FRAME:
        with (directory / name).open("rb+") as file:
            os.fsync(file.fileno())
    with (directory / JOURNAL_FILE).open("a", encoding="utf-8") as journal:
        journal.write("\n" + "\n".join(lines))


def _summarize_entries(entries: list[JournalEntry]) -> list[str]:
    counts: Counter[str] = Counter()
    for entry in entries:
        counts.update(entry.counts)
    notes = [f"{label}: {count:,}" for label, count in sorted(counts.items()) if count]
    if empty_names := [entry.name for entry in entries if not entry.walks and not entry.error]:
        notes.append(f"{store.NO_WALKS_LABEL}: {len(empty_names):,} ({format_examples(empty_names)})")
    if errors := [entry.error for entry in entries if entry.error]:
        notes.append(f"{store.UNREADABLE_RECORDINGS_LABEL}: {len(errors):,} ({format_examples(errors, 3)})")
    return notes
