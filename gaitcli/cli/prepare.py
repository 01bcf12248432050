"""`gait prepare`, and the data set options that it shares with `train`, `bench` and `models calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.cli import console
from gaitcli.cli.options import DeviceOption, JsonOption, SegmenterOption

if TYPE_CHECKING:
    from gaitcli.api.datasets import Store

DATASET_OPTION = typer.Option(
    "--dataset",
    metavar="NAME",
    help="gait3d, grew, oumvlp, casia-b, casia-b-star, casia-c, tum-iitkgp, or folder (PERSON/*.mp4).",
)
ROOT_OPTION = typer.Option("--root", metavar="DIR", help="The data set's directory, or a prepared store.")
StoreOption = Annotated[
    Path | None,
    typer.Option("--store", metavar="DIR", help="The store's directory. Default: next to the gallery."),
]
PartitionOption = Annotated[
    Path | None,
    typer.Option("--partition", metavar="JSON", help="A file that lists the training and test people."),
]
PosesOption = Annotated[
    Path | None,
    typer.Option("--poses", metavar="PATH", help="A directory of poses, or GaitGraph's CSV for CASIA-B."),
]
WorkersOption = Annotated[
    int | None,
    typer.Option("--jobs", "--workers", "-j", min=1, max=1024, metavar="N", help="Worker process count."),
]


def prepare_with_progress(
    dataset: str,
    root: Path,
    store: Path | None = None,
    partition: Path | None = None,
    poses: Path | None = None,
    device: str | None = None,
    *,
    workers: int | None = None,
    segmenter: str | None = None,
    sharded: bool = False,
) -> Store:
    """Call `prepare_dataset` with a progress bar, print the store's notes, and return the store.

    `store` is passed as `store_directory`. The other parameters and the exceptions are the same.
    """
    from gaitcli.api.datasets import prepare_dataset

    with console.show_progress(f"Preparing {dataset}") as progress:
        prepared = prepare_dataset(
            dataset,
            root,
            store_directory=store,
            partition=partition,
            poses=poses,
            device=device,
            segmenter=segmenter,
            workers=workers,
            progress=progress,
            sharded=sharded,
        )
    for note in prepared.notes:
        console.print_status(note)
    return prepared


def prepare_store(
    dataset: Annotated[str, DATASET_OPTION],
    root: Annotated[Path, ROOT_OPTION],
    store: StoreOption = None,
    partition: PartitionOption = None,
    poses: PosesOption = None,
    workers: WorkersOption = None,
    segmenter: SegmenterOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a data set to the store that training and evaluation read.

    An interrupted run resumes where it stopped. `train` and `bench` prepare the store themselves when needed.
    To use several machines, run `torchrun -m gaitcli prepare` with --store on a shared disk.
    """
    from gaitcli.api.datasets import CONTACT_SHEET_FILE, ShardsPending

    try:
        prepared = prepare_with_progress(
            dataset, root, store, partition, poses, device, workers=workers, segmenter=segmenter, sharded=True
        )
    except ShardsPending:
        console.print_status(
            "This shard is complete. The last process to finish merges all shards; "
            "if one was interrupted, run the command again."
        )
        return
    counts = prepared.count_by_split()
    if as_json:
        paths = {"store": str(prepared.directory), "sheet": str(prepared.directory / CONTACT_SHEET_FILE)}
        console.print_json({"dataset": dataset, **paths, **counts, "notes": prepared.notes})
        return
    rows = [[split, *(f"{count:,}" for count in row.values())] for split, row in counts.items()]
    console.print_table(["split", "people", "sequences", "frames", "sequences with poses"], rows)
    console.print_result(f"The store is in {prepared.directory}. Its {CONTACT_SHEET_FILE} shows a sample.")
