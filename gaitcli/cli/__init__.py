"""The `gait` command: its subcommand table, global options and top-level error handling."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from gaitcli.cli import console
from gaitcli.errors import GaitError

# For each command: "module:function" relative to this package, then the arguments of each help example.
COMMANDS = {
    "enroll": (
        "enroll:enroll_people",
        "left.mp4 right.mp4 --id alice",
        "hall.mp4 --track 1=bob --track 2=cleo",
    ),
    "identify": (
        "identify:identify_people",
        "clip.mp4",
        "clip.mp4 --report why.html --annotate named.mp4",
        "recordings/ --recursive --who alice",
    ),
    "watch": (
        "watch:watch_sources",
        "door=rtsp://camera.local/stream",
        "0 recordings/ --json --mqtt mqtt://hub.local --verbose",
        "--config gait.toml",
    ),
    "status": ("status:show_status", "", "--json"),
    "events": ("events:list_events", "--since today", "--pending", "--who alice --csv alice.csv"),
    "confirm": ("events:confirm_events", "k3f9x2m7qd --id alice"),
    "dismiss": ("events:dismiss_events", "k3f9x2m7qd w8h2c5t4ze"),
    "undo": ("events:undo_reviews", "k3f9x2m7qd"),
    "review": ("review:serve_review_page", "", "--host 0.0.0.0 --port 8080"),
    "survey": ("survey:survey_camera", "recordings/ --source door"),
    "compare": ("compare:compare_videos", "a.mp4 b.mp4"),
    "list": ("gallery:list_people", "", "alice"),
    "rename": ("gallery:rename_person", 'alice "Alice Ng"'),
    "move": ("gallery:move_walk", "alice --walk 3 --to bob"),
    "forget": ("gallery:forget_person", "alice", "alice --walk 2 --yes"),
    "export": ("gallery:export_gallery", "everyone.zip", "alice.zip --id alice"),
    "import": ("gallery:import_gallery", "everyone.zip"),
    "extract": (
        "extract:extract_walks",
        "clip.mp4 --out walks",
        "people/ --out pickles --format opengait --jobs 4",
    ),
    "prepare": ("prepare:prepare_store", "--dataset gait3d --root Gait3D"),
    "train": ("train:run_training", "--dataset gait3d --root Gait3D --model hih-m --out runs/hih-m"),
    "bench": ("bench.command:run_benchmark", "", "--dataset casia-b --root CASIA-B"),
    "reproduce": ("reproduce:reproduce_table", "", "hih-6 --root Gait3D"),
    "doctor": ("doctor:check_installation", ""),
    "models": ("models:run_models_group", "", "fetch"),
    "models list": ("models:list_models", "--json"),
    "models fetch": ("models:fetch_models", "", "--profile full"),
    "models import": ("models:import_model", "GaitBase-60000.pt"),
    "models export": ("models:export_model", "hih-s.onnx --model hih-s"),
    "models calibrate": ("calibrate:calibrate_model", "--model runs/hih-m --dataset folder --root walkers"),
    "cache": ("cache:run_cache_group", "", "clear"),
    "cache show": ("cache:show_cache", "--json"),
    "cache clear": ("cache:clear_cache", ""),
}
COMMAND_GROUPS = ("models", "cache")
HELP_FLAGS = ("-h", "--help")
VERBOSE_FLAGS = ("--verbose", "-v")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"gait {version('gaitcli')}")
        raise typer.Exit


def _enable_verbose_logging(requested: bool) -> None:
    if requested:
        console.configure_logging(verbose=True)


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option(
            *VERBOSE_FLAGS,
            callback=_enable_verbose_logging,
            expose_value=False,
            help="Also write info and debug messages to standard error.",
        ),
    ] = False,
) -> None:
    """Recognise enrolled people by how they walk.

    This tool is for people who agreed to be enrolled, and for research. A match is not proof of identity.
    """


def _format_examples(command: str, examples: list[str]) -> str:
    lines = (f"  gait {command} {arguments}".rstrip() for arguments in examples)
    return "\b\nExamples:\n" + "\n".join(lines)  # \b disables line wrapping


def _add_option_to_subcommands(group: Any, option: Any) -> None:
    for command in getattr(group, "commands", {}).values():
        command.params.append(option)
        _add_option_to_subcommands(command, option)


def build_root_command(selected: str | None = None) -> Any:
    """Build the command tree.

    Args:
        selected: The subcommand that will run. If it is a key of `COMMANDS`, only its modules are imported.

    Returns:
        The root command, which is called with the argument list.
    """
    app = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        context_settings={"help_option_names": list(HELP_FLAGS), "max_content_width": 110},
        epilog="\b\nExample:\n  gait enroll video.mp4 --id alice\n  gait identify clip.mp4",
    )
    app.callback()(_declare_global_options)
    groups = {"": app}
    for command, (entry_point, *examples) in COMMANDS.items():
        if selected in COMMANDS and command.split()[0] != selected:
            continue
        module_name, function_name = entry_point.split(":")
        function = getattr(import_module(f"{__name__}.{module_name}"), function_name)
        group_name, _, name = command.rpartition(" ")
        epilog = _format_examples(command, examples)
        if command in COMMAND_GROUPS:
            groups[name] = typer.Typer(callback=function, invoke_without_command=True, epilog=epilog)
            app.add_typer(groups[name], name=name)
        else:
            groups[group_name].command(name, epilog=epilog)(function)
    root = typer.main.get_command(app)
    _add_option_to_subcommands(root, next(option for option in root.params if option.name == "verbose"))
    return root


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, which defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: Always. The status is 0 for success, 1 for failure, 2 for a usage error and 130 for
            an interrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a Windows pipe's code page cannot encode every name
    console.configure_logging(verbose=False)
    tokens = sys.argv[1:] if arguments is None else arguments
    selected = next((token for token in tokens if token not in VERBOSE_FLAGS), None)
    try:
        if selected in COMMANDS and not set(HELP_FLAGS).intersection(tokens):
            from gaitcli.api.events import enforce_retention

            enforce_retention()
        build_root_command(selected)(arguments, prog_name="gait")
    except GaitError as error:
        console.print_error(console.format_error(error))
        sys.exit(error.exit_status)
    except OSError as error:
        console.print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(1)
    except ImportError as error:
        console.print_error(console.append_hints(f"a library failed to load: {error}", operation="doctor"))
        sys.exit(1)
    except MemoryError:
        console.print_error("there is not enough memory")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
