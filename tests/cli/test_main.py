"""Start-up cost, help, completion, logging, error hints and output escaping."""

import ast
import json
import logging
import os
import shlex
import subprocess
import sys

import pytest

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.cli import COMMANDS, build_root_command, console
from gaitcli.errors import GaitError
from tests.clips import REPOSITORY, get_clip_path

INFERENCE_LIBRARIES = {"av", "cv2", "faiss", "openvino", "torch", "ultralytics"}


def list_imported_modules(*arguments):
    script = "import atexit, sys, gaitcli.cli as c; atexit.register(lambda: print(*sys.modules)); c.main()"
    command = [sys.executable, "-c", script, *arguments]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(output.splitlines()[-1].split())


@pytest.fixture(scope="module")
def commands():
    """The command object for each key of `COMMANDS`."""
    found = {"": build_root_command()}
    for name in COMMANDS:
        group_name, _, last_word = name.rpartition(" ")
        found[name] = found[group_name].commands[last_word]
    return found


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["cache"]])
def test_lightweight_command_imports_no_numerical_library(enrolled_gallery, arguments):
    assert not list_imported_modules(*arguments) & {"numpy", *INFERENCE_LIBRARIES}


def test_cached_identify_imports_no_inference_library(enrolled_gallery):
    modules = list_imported_modules("identify", get_clip_path("ada", 2), "--device", "cpu")
    assert not modules & INFERENCE_LIBRARIES


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_valid_examples(run_gait, commands, name):
    result = run_gait(*name.split(), "--help")
    assert result.status == 0 and f"gait {name}" in result.stdout.partition("Examples:")[2]
    for example in COMMANDS[name][1:]:
        commands[name].make_context(name, shlex.split(example))  # raises for an unknown or missing option


@pytest.mark.parametrize(("line", "expected"), [("gait iden", "identify"), ("gait forget b", "ben")])
def test_shell_completes_commands_and_names(enrolled_gallery, line, expected):
    variables = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_GAIT_COMPLETE": "complete_bash"}
    command = [sys.executable, "-m", "gaitcli"]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.stdout.split() == [expected]


@pytest.fixture
def logging_command(monkeypatch):
    """Make `gait list` log one record at each level."""

    def log_records(self):
        logger = logging.getLogger("gaitcli.example")
        logger.debug("first")
        logger.info("second")
        logger.warning("third", extra={"operation": "doctor"})
        return []

    monkeypatch.setattr(GalleryManager, "people", log_records)


@pytest.mark.parametrize("arguments", [["-v", "list"], ["--verbose", "list"], ["list", "-v"]])
def test_verbose_logs_every_level_once(run_gait, logging_command, arguments):
    result = run_gait(*arguments, "--json")
    levels = [line.split()[2] for line in result.stderr.splitlines()]  # after the date and the time
    assert (result.stdout, levels) == ("", ["debug:", "info:", "warning:"])


def test_default_logs_only_warnings_even_after_a_verbose_run(run_gait, logging_command):
    run_gait("list", "--verbose")
    assert run_gait("list", "--json").stderr == "warning: third (hint: run `gait doctor`)\n"


@pytest.mark.parametrize("arguments", [["cache", "-v"], ["cache", "-v", "show"], ["cache", "show", "-v"]])
def test_verbose_is_accepted_at_every_level_of_a_group(run_gait, arguments):
    assert run_gait(*arguments).status == 0


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({}, ""),
        ({"parameters": ("false_name_rate", "name")}, " (hint: see --false-name-rate, --id)"),
        ({"operation": "enroll"}, " (hint: run `gait enroll VIDEO --id NAME`)"),
        ({"parameters": ("fps",), "operation": "list ada"}, " (hint: see --fps; run `gait list ada`)"),
    ],
)
def test_error_fields_are_rendered_as_options_and_commands(fields, hint):
    assert console.format_error(GaitError("failed", **fields)) == f"failed{hint}"


def find_string_literals(keyword):
    """Return the literal strings that gaitcli passes, alone or in a tuple, as the argument `keyword`."""
    trees = (ast.parse(path.read_bytes()) for path in (REPOSITORY / "gaitcli").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    values = (node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == keyword)
    items = (item for value in values for item in getattr(value, "elts", [value]))
    return {item.value for item in items if isinstance(item, ast.Constant) and item.value}


def test_every_hinted_parameter_is_an_option(commands):
    options = {flag for command in commands.values() for option in command.params for flag in option.opts}
    hinted = set(map(console.format_option, find_string_literals("parameters")))
    assert hinted and hinted - options == set()


def test_every_hinted_operation_is_a_command():
    hinted = {operation.split()[0] for operation in find_string_literals("operation")}
    assert hinted and hinted - set(COMMANDS) == set()


def test_text_output_replaces_control_characters_and_ignores_markup(capsys):
    console.print_result("\x1b[2J[/red]")
    assert capsys.readouterr().out == "\ufffd[2J[/red]\n"


def test_csv_output_escapes_spreadsheet_formulas(capsys):
    console.print_csv([["=1+1", " @x", "-a", -1.5, "a\rb"]])
    assert capsys.readouterr().out == "'=1+1,' @x,'-a,-1.5,a\ufffdb\n"


def test_json_output_preserves_control_characters(capsys):
    console.print_json("\x1b")
    assert json.loads(capsys.readouterr().out) == "\x1b"
