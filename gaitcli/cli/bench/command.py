"""The options of `gait bench`, which select a speed, closed-set or open-set measurement."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gaitcli.cli import console
from gaitcli.cli.bench.accuracy import print_closed_set_report, print_comparison_report, print_open_set_report
from gaitcli.cli.bench.households import print_household_report
from gaitcli.cli.bench.speed import print_speed_report
from gaitcli.cli.options import DeviceOption, JsonOption, ProfileOption
from gaitcli.cli.prepare import (
    DATASET_OPTION,
    ROOT_OPTION,
    PartitionOption,
    PosesOption,
    StoreOption,
    prepare_with_progress,
)
from gaitcli.errors import UsageError


def run_benchmark(
    videos: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[VIDEO]...", help="The videos to time, instead of the bundled clips."),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="The sections to run: stages, commands, networks, training, search, evaluation.",
        ),
    ] = None,
    walks: Annotated[
        int | None,
        typer.Option(
            min=100, max=10**6, metavar="N", help="The largest gallery to search; 10,000 by default."
        ),
    ] = None,
    profile: ProfileOption = None,
    baseline: Annotated[
        bool,
        typer.Option(
            "--baseline", help="Also time an unoptimized pipeline; with --dataset, score the mean silhouette."
        ),
    ] = False,
    dataset: Annotated[str | None, DATASET_OPTION] = None,
    root: Annotated[Path | None, ROOT_OPTION] = None,
    enrol: Annotated[
        str | None,
        typer.Option(
            "--enrol",
            "--enroll",
            metavar="A,B",
            help="Measure open-set accuracy, enrolling the recordings whose names match these glob patterns.",
        ),
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="A,B", help="With --enrol, use only these recordings as probes.")
    ] = None,
    corruptions: Annotated[
        bool,
        typer.Option("--oddities", help="With --enrol, also corrupt enrolment and probes in the same way."),
    ] = False,
    live: Annotated[
        bool, typer.Option("--live", help="With --enrol, also query impostors repeatedly, as `watch` does.")
    ] = False,
    households: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="With --enrol, replay N households of four through live streams, confirming early misses.",
        ),
    ] = None,
    protocol: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Take the gallery, probes, views and conditions from this file."),
    ] = None,
    distance: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="euclidean (the default, as in the papers), cosine or template."),
    ] = None,
    people: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Test only the first N people of the data set.")
    ] = None,
    false_name_rate: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, metavar="RATE", help="The fraction of impostors that may match; 0.01 by default."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the data set's results there, with CMC and DET plots."),
    ] = None,
    scores: Annotated[
        bool, typer.Option("--scores", help="With --out, also write each probe's result and every distance.")
    ] = False,
    store: StoreOption = None,
    partition: PartitionOption = None,
    poses: PosesOption = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", metavar="NAME|PATH", help="Use this gait model. Repeat it to compare models."
        ),
    ] = None,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Measure speed on this machine or, with --dataset and --root, accuracy on a data set.

    With --dataset, `--model mean-silhouette` selects the baseline that needs no training, and
    `--distance template` compares the embeddings that `gait identify` uses.
    """
    speed_options = {"VIDEO": videos, "--only": only, "--walks": walks, "--profile": profile}
    accuracy_options = {
        "--root": root,
        "--protocol": protocol,
        "--distance": distance,
        "--people": people,
        "--out": out,
        "--store": store,
        "--false-name-rate": false_name_rate,
        "--partition": partition,
        "--poses": poses,
        "--enrol": enrol,
    }
    if (search or corruptions or live) and not enrol:
        raise UsageError("--search, --oddities and --live need --enrol")
    if households and (dataset != "folder" or not enrol or search or corruptions or live):
        raise UsageError(
            "--households needs --dataset folder and --enrol, without --search, --oddities or --live"
        )
    model, *other_models = dict.fromkeys(models) if models else [None]
    if other_models and (not dataset or enrol or scores):
        raise UsageError("several --model options need --dataset, without --enrol or --scores")
    if scores and not out:
        raise UsageError("--scores needs --dataset and --out")
    if enrol and (distance or out or baseline or protocol):
        raise UsageError("--enrol cannot be used with --protocol, --distance, --out or --baseline")
    for option, value in (speed_options if dataset else accuracy_options).items():
        if value not in (None, []):
            raise UsageError(f"{option} {'cannot be used with' if dataset else 'needs'} --dataset")
    if dataset and not root:
        raise UsageError("--dataset needs --root, the data set's directory")
    if false_name_rate is not None and not 0 <= false_name_rate <= 1:  # typer's range check accepts NaN
        raise UsageError(f"--false-name-rate must be from 0 to 1, got {false_name_rate}")
    if out and out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file, not a directory")
    false_name_rate = 0.01 if false_name_rate is None else false_name_rate

    if households and root and enrol:
        from gaitcli.bench.households import evaluate_households

        with console.show_progress("Starting") as progress:
            record = evaluate_households(
                root,
                _split_list(enrol),
                households,
                model=model,
                device=device,
                false_name_rate=false_name_rate,
                max_people=people,
                progress=progress,
            )
        print_report = print_household_report
    elif dataset and root and enrol:
        from gaitcli.api.evaluation import evaluate_open_set, open_gait_model

        gait_model = open_gait_model(model, device)
        prepared = prepare_with_progress(dataset, root, store, partition, poses, gait_model.device)
        with console.show_progress(f"Embedding with {gait_model.name}") as progress:
            record = evaluate_open_set(
                prepared,
                gait_model,
                _split_list(enrol),
                _split_list(search or "*"),
                false_name_rate=false_name_rate,
                max_people=people,
                corruptions=corruptions,
                live=live,
                progress=progress,
            )
        print_report = print_open_set_report
    elif dataset and root:
        from gaitcli.api.evaluation import (
            compare_models,
            evaluate_closed_set,
            open_closed_set_model,
            open_protocol,
        )

        protocol_file = open_protocol(protocol) if protocol else None
        distance = "euclidean" if distance is None else distance
        evaluated = [open_closed_set_model(name, device, distance) for name in (model, *other_models)]
        prepared = prepare_with_progress(dataset, root, store, partition, poses, evaluated[0].device)
        with console.show_progress(f"Embedding with {evaluated[0].name}") as progress:
            options: dict[str, Any] = {
                "protocol": protocol_file,
                "max_people": people,
                "false_name_rate": false_name_rate,
                "output_directory": out,
                "progress": progress,
            }
            if other_models:
                record = compare_models(prepared, evaluated, **options)
            else:
                record = evaluate_closed_set(
                    prepared, evaluated[0], baseline=baseline, write_scores=scores, **options
                )
        print_report = print_comparison_report if other_models else print_closed_set_report
    else:
        from gaitcli.bench.runner import run_benchmarks

        with console.show_progress("Starting") as progress:
            record = run_benchmarks(
                videos or [],
                None if only is None else _split_list(only),
                model=model,
                profile=profile,
                device=device,
                baseline=baseline,
                max_gallery_walks=walks or 10_000,
                progress=progress,
            )
        print_report = print_speed_report
    (console.print_json if json else print_report)(record)


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]
