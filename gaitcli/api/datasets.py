"""Preparation of a data set as the store that training and evaluation read."""

import hashlib
import os
import shutil
from pathlib import Path

from gaitcli.cores import count_usable_cores
from gaitcli.datasets import sharding
from gaitcli.datasets.discovery import find_sources
from gaitcli.datasets.layouts import LAYOUTS
from gaitcli.datasets.partition import find_partition_file, read_partition
from gaitcli.datasets.source import ProgressCallback, WorkerPool
from gaitcli.datasets.store import CONTACT_SHEET_FILE, INDEX_FILE, Store
from gaitcli.datasets.writer import write_store
from gaitcli.errors import UsageError
from gaitcli.files import get_data_directory
from gaitcli.workers import get_default_job_count, is_distributed

__all__ = ["CONTACT_SHEET_FILE", "DATASETS", "ShardsPending", "Store", "prepare_dataset"]

DATASETS = (*LAYOUTS, "folder")


class ShardsPending(Exception):
    """This process has finished its shard, but others have not. The last one completes the store."""


def prepare_dataset(
    dataset: str,
    root: Path,
    *,
    store_directory: Path | None = None,
    partition: Path | None = None,
    poses: Path | None = None,
    device: str | None = None,
    segmenter: str | None = None,
    detector: str | None = None,
    workers: int | None = None,
    progress: ProgressCallback | None = None,
    sharded: bool = False,
) -> Store:
    """Create or update the store of a data set. An interrupted run resumes where it stopped.

    Args:
        dataset: One of `DATASETS`.
        root: The data set's directory, which is never modified, or an existing store, which is just opened.
        store_directory: Where to write the store. The default is under `stores/` in the data directory.
        partition: A partition file that overrides the data set's split.
        poses: A directory tree of pose files or pickles, or GaitGraph's CSV file for CASIA-B.
        device: The device that processes the videos of the "folder" data set.
        segmenter: The segmenter for those videos.
        detector: The person detector for those videos.
        workers: The number of worker processes. The default depends on the cores and GPUs.
        progress: Called with (completed, total) after each recording is loaded.
        sharded: Whether the processes of a `torchrun` job divide the recordings among themselves.

    Returns:
        The opened store. Its `notes` report missing and dropped data.

    Raises:
        UsageError: The arguments conflict, or `root` does not contain the data set.
        GaitError: `partition` or `poses` is malformed, or no recording is usable.
        ShardsPending: `sharded` is set and another process has yet to finish.
    """
    if dataset not in DATASETS:
        raise UsageError(f"there is no data set '{dataset}': choose from {', '.join(DATASETS)}")
    root = Path(root).expanduser().resolve()
    if segmenter and dataset != "folder":
        raise UsageError("segmenter applies only to the data set 'folder'", parameters=("segmenter",))
    if (root / INDEX_FILE).is_file():
        if store_directory or partition or poses:
            message = f"{root} is a prepared store, so its location, partition and poses cannot be set"
            raise UsageError(message, parameters=("store_directory", "partition", "poses"))
        if (store := Store(root)).dataset != dataset:
            raise UsageError(f"{root} is a store of {store.dataset}, not of {dataset}")
        return store
    if poses and not poses.exists():
        raise UsageError(f"the poses path {poses} does not exist", parameters=("poses",))
    if poses and dataset == "folder":
        raise UsageError("the data set 'folder' takes its poses from its videos", parameters=("poses",))

    segmenter_type, pool = None, WorkerPool(workers or count_usable_cores())
    if dataset == "folder":
        # Imported here, so that the published data sets need no video or detector package.
        from gaitcli.datasets.recordings import find_recordings
        from gaitcli.perception.network_selection import PerceptionSettings

        settings = PerceptionSettings(device=device, segmenter=segmenter, detector=detector)
        sources, notes, segmenter_type, video_device = find_recordings(root, settings)
        if video_device:
            worker_count = workers or get_default_job_count(video_device)
            pool = WorkerPool(worker_count, video_device, decodes_video=True)
    else:
        sources, notes = find_sources(dataset, root, poses)
    if partition_file := partition or find_partition_file(dataset, root):
        sources, partition_notes = read_partition(partition_file).assign_splits(sources)
        notes += partition_notes
    poses_aligned = not (poses and dataset == "casia-b")
    if not poses_aligned:
        notes.append("these poses are of CASIA-B's videos, whose frames are not those of the silhouettes")

    # Network names are encoded as paths, so that each choice of networks has its own default store.
    networks = [Path("/", stage, name) for stage, name in (("", segmenter), ("detector", detector)) if name]
    directory = store_directory or _get_default_directory(dataset, root, poses, partition, *networks)
    if sharded and is_distributed() and not sharding.write_shard(directory, sources, pool, progress):
        raise ShardsPending
    store = write_store(
        directory,
        dataset,
        sharding.redirect_to_parts(directory, sources),
        notes=notes,
        poses_aligned=poses_aligned,
        segmenter=segmenter_type,
        pool=pool,
        progress=progress,
    )
    shutil.rmtree(directory / sharding.PARTS_DIRECTORY, ignore_errors=True)
    return store


def _get_default_directory(dataset: str, *inputs: Path | None) -> Path:
    """Return a directory unique to `inputs`. It is not in the cache, because cache entries expire."""
    key = b"\0".join(os.fsencode(path.resolve()) if path else b"" for path in inputs)
    return get_data_directory() / "stores" / f"{dataset}-{hashlib.sha256(key).hexdigest()[:12]}"
