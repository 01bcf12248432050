"""`gait status`."""

from dataclasses import asdict

import typer

from gaitcli.cli import console, options


def show_status(as_json: options.JsonOption = False) -> None:
    """Show the state of each source in a running `gait watch`.

    The exit status is 1 if `gait watch` is not running or not responding, or if a source is down.
    """
    from gaitcli.api.status import read_status

    status = read_status()
    if as_json:
        console.print_json({"healthy": status.healthy} | asdict(status))
    elif not status.running:
        console.print_error("gait watch is not running")
    else:
        rows = [
            (
                source.name,
                source.state,
                f"{source.fps:.1f}",
                f"{source.lag_seconds:.1f} s",
                f"{source.dropped_count:,}",
                source.last_event and source.last_event[:19].replace("T", " "),
            )
            for source in status.sources
        ]
        console.print_table(["source", "state", "fps", "lag", "dropped", "last event"], rows)
        if status.review_url:
            console.print_result(f"The review page is at {status.review_url}")
        for sink, count in status.undelivered.items():
            if count:
                console.print_warning(f"{sink}: {console.format_count(count, 'undelivered event')}")
        for source in status.sources:
            if source.is_down:
                console.print_error(f"{source.name}: {source.reason or 'no frame has arrived yet'}")
        if not status.responsive:
            console.print_error("gait watch is not responding")
    raise typer.Exit(0 if status.healthy else 1)
