"""`gait watch`."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.cli import console, options
from gaitcli.cli.shared_options import inject_gait
from gaitcli.config.document import select_config_path
from gaitcli.errors import UsageError
from gaitcli.outputs import sanitize_line

if TYPE_CHECKING:
    from gaitcli import Event, Gait
    from gaitcli.watch.context import WatchContext
    from gaitcli.watch.event_sinks import EventSink


@inject_gait()
def watch_sources(
    gait: Gait,
    invocation: typer.Context,
    specifications: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[NAME=]SOURCE]...",
            help="A stream URL, a camera's number or device path, a video file, a directory that receives "
            "recordings, - for standard input, or the name of a configured source. The default is every "
            "source in the configuration file.",
        ),
    ] = None,
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="PATH", help="Use this file instead of GAIT_HOME/gait.toml."),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option("--exec", metavar="PROGRAM", help="Run PROGRAM for each event, with its JSON as input."),
    ] = None,
    mqtt: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Publish events to this MQTT broker, with Home Assistant discovery."
        ),
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Also trust the TLS certificates in this PEM file.")
    ] = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Play the bundled clips into a temporary gallery and review page.")
    ] = False,
    all_frames: options.AllFramesOption = False,
    fps: options.FpsOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Identify people in live video and report each as an event.

    This command enrols nobody. To enrol an event's walks, pass its ref to `gait confirm`. Options override
    the configuration file. With --verbose, connections, dropped frames and event deliveries are logged to
    standard error.
    """
    from gaitcli.config.schema import load_config
    from gaitcli.watch.context import WatchContext
    from gaitcli.watch.event_loop import EventLoop
    from gaitcli.watch.event_sinks import CommandSink
    from gaitcli.watch.integrations import start_integrations
    from gaitcli.watch.sources import create_sources

    gait.all_frames = all_frames
    with ExitStack() as stack:
        if config_path:
            stack.enter_context(select_config_path(config_path))
        if demo:
            from gaitcli.watch.demo import prepare_demo

            if specifications or config_path or command or mqtt:
                raise UsageError("--demo takes no SOURCE, --config, --exec or --mqtt")
            with console.show_progress("Enrolling the demo's walkers") as gait.progress:
                config, sources = stack.enter_context(prepare_demo(gait))
            gait.progress = None
        else:
            values = {
                "mqtt": mqtt,
                "exec": command,
                "ca_file": ca_file and str(ca_file.absolute()),
                "fps": fps,
            }
            for name in ("false_name_rate", "rotate"):
                if getattr(invocation.get_parameter_source(name), "name", "DEFAULT") != "DEFAULT":
                    values[name] = getattr(gait, name)
            config = load_config(overrides={key: value for key, value in values.items() if value is not None})
            gait.false_name_rate = config.false_name_rate
            sources = create_sources(specifications or [], config, gait.gallery.path)

        context = WatchContext(config, gait, [source.name for source in sources])
        received_signals = stack.enter_context(_stop_on_signal(context))
        sinks: list[EventSink] = [_StdoutSink(as_json, context.stop_requested)]
        if config.exec is not None:
            sinks.append(CommandSink(config.exec))
        sinks += stack.enter_context(start_integrations(context))
        review_url = None
        if config.review:
            from gaitcli.review.server import serve_in_background

            review_url = stack.enter_context(
                serve_in_background(config.review, context.create_gait(), context)
            )
            console.print_status(f"The review page is at {review_url}")
        if not gait.people():
            console.print_status(
                "The gallery is empty. `gait confirm REF --id NAME` enrols an event's walks."
            )
        with console.show_progress("Loading the networks") as gait.progress:
            event_loop = stack.enter_context(EventLoop(gait, sources, sinks, context, review_url))
        gait.progress = None
        if not as_json and sys.stdout.isatty():
            stack.enter_context(_show_source_status(context))
        failures = event_loop.run()
    for failure in failures:
        console.print_error(console.format_error(failure))
    raise typer.Exit(130 if signal.SIGINT in received_signals else int(bool(failures)))


class _StdoutSink:
    """Prints each event, as JSON if `as_json` is set. Sets `stop_requested` when the reader has exited."""

    name = "stdout"

    def __init__(self, as_json: bool, stop_requested: threading.Event) -> None:
        self._as_json, self._stop_requested = as_json, stop_requested

    def deliver(self, event: Event) -> None:
        from gaitcli.watch.event_sinks import serialize_event

        try:
            print(serialize_event(event) if self._as_json else _format_event(event), flush=True)
        except BrokenPipeError:  # as after `head -1`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self._stop_requested.set()


@contextmanager
def _stop_on_signal(context: WatchContext) -> Iterator[list[int]]:
    """Request a stop on SIGTERM or SIGINT, and yield the signals received.

    SIGINT raises KeyboardInterrupt as usual while the networks load, and if it is repeated.
    """
    received_signals: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        context.stop_requested.set()
        if number == signal.SIGINT and (number in received_signals or not context.cameras):
            raise KeyboardInterrupt
        received_signals.append(number)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield received_signals


def _format_event(event: Event) -> str:
    prefix = f"{event.time[11:19]}  {event.source}"
    if event.event == "source":
        return sanitize_line(f"{prefix}: {event.reason}")
    details = [
        event.reason,
        event.candidate and f"possibly {event.candidate}",
        event.ref and f"ref {event.ref}",
    ]
    if event.score is not None and event.threshold is not None:
        score, threshold = console.format_score_and_threshold(event.score, event.threshold)
        details.insert(0, f"score {score}, needs {threshold}")
    outcome = f"{event.id or event.event} ({'; '.join(filter(None, details))})"
    return sanitize_line(f"{prefix}  track {event.track}: {outcome}")


@contextmanager
def _show_source_status(context: WatchContext) -> Iterator[None]:
    """Show a continuously updated table of the sources below the events."""
    from rich.live import Live
    from rich.table import Table

    def build_table() -> Table:
        table = Table("source", "state", "in view", "frames", "dropped", "behind", box=None)
        for camera in context.cameras.values():
            labels = camera.name, camera.state, ", ".join(camera.visible_labels)
            counts = f"{camera.frame_count:,}", f"{camera.dropped_count:,}"
            table.add_row(*map(sanitize_line, labels), *counts, f"{camera.lag_seconds:.1f} s")
        return table

    stdout = console.get_stdout_console()
    with Live(get_renderable=build_table, console=stdout, refresh_per_second=2, transient=True):
        yield
