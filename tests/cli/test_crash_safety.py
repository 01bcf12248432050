"""Gallery changes are atomic. Each command runs in a child process that is killed or runs out of disk."""

import io
import itertools
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
from functools import partial

import pytest

from gaitcli.cli import main
from gaitcli.gallery import search
from gaitcli.gallery.database import Gallery
from tests.clips import FIXTURES, PEOPLE, get_clip_path
from tests.gallery.factories import embed_walks, execute_sql, read_contents

resource = pytest.importorskip("resource", reason="requires fork and resource limits")

UNHANDLED_ERROR_STATUS = 99  # the command raised, or its error did not mention the full disk
# Imported once by the fork server, instead of by each of several hundred child processes.
PRELOADED_MODULES = [
    __name__,
    "gaitcli.api.gait",
    "gaitcli.cli.enroll",
    "gaitcli.cli.gallery",
    "gaitcli.gallery.editing",
    "gaitcli.gallery.transfer",
    "rich.console",
]


def run_steps(environment, steps):
    os.environ.update(environment)
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()  # exempt from the file size limit
    try:
        for step in steps:
            step()
    except SystemExit as exit_request:
        if exit_request.code and limit_file_size in [getattr(step, "func", None) for step in steps]:
            os._exit(exit_request.code if "disk" in sys.stderr.getvalue() else UNHANDLED_ERROR_STATUS)
        raise
    except BaseException:
        os._exit(UNHANDLED_ERROR_STATUS)


def start_process(*steps):
    """Call `steps` in a child of the fork server. A fork of this process could deadlock on its threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=run_steps, args=(dict(os.environ), steps), daemon=True)
    process.start()
    return process


def wait_for_exit(process):
    process.join(120)
    assert process.exitcode not in (None, UNHANDLED_ERROR_STATUS)
    return process.exitcode


def bind_command(*arguments):
    return partial(main, [*map(str, arguments)])


COMMANDS = {
    "enroll": bind_command(
        "enroll", get_clip_path("ada", 2), get_clip_path("ben", 2), "--id", "dora", "--device", "cpu"
    ),
    "forget": bind_command("forget", "ben", "--yes"),
    "rename": bind_command("rename", "ben", "benjamin"),
    "move": bind_command("move", "ben", "--walk", "1", "--to", "ada"),
    "import": bind_command("import", FIXTURES / "export-format-1.zip", "--merge"),  # loads no network
}


class FaultInjector:
    """Runs `command` under faults. `size_limits` spans the file sizes that it writes, in bytes."""

    def __init__(self, command, gallery_path):
        self._command, self._path = command, gallery_path
        self._original = gallery_path.read_bytes()
        self._before = read_contents(Gallery(gallery_path))
        assert wait_for_exit(start_process(command)) == 0
        self._after = read_contents(Gallery(gallery_path))
        assert self._after != self._before
        self.size_limits = range(2048, max(len(self._original), gallery_path.stat().st_size) * 2, 28 * 1024)

    def run_with_fault(self, fault, *arguments):
        """Run the command on the original gallery, assert that it was atomic, and return its exit status."""
        for path in self._path.parent.glob("gallery*"):
            path.unlink()
        self._path.write_bytes(self._original)
        status = wait_for_exit(start_process(partial(fault, *arguments), self._command))
        contents = read_contents(Gallery(self._path))
        assert contents == self._after or (contents == self._before and status != 0)
        return status


@pytest.fixture(params=COMMANDS)
def injector(request, enrolled_gallery):
    return FaultInjector(COMMANDS[request.param], enrolled_gallery)


def kill_before_write(statement_index):
    """SIGKILL this process just before its non-read SQL statement with index `statement_index`."""
    counter, connect = itertools.count(), sqlite3.connect

    def trace_statement(statement):
        is_read = statement.lstrip().startswith(("SELECT", "PRAGMA", "--")) or statement == "BEGIN"
        if not is_read and next(counter) == statement_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_with_trace(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(trace_statement)
        return db

    sqlite3.connect = connect_with_trace


def limit_file_size(byte_count, signal_handler):
    signal.signal(signal.SIGXFSZ, signal_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, byte_count))


def test_change_is_atomic_when_killed_before_any_statement(injector):
    for statement_index in itertools.count():
        status = injector.run_with_fault(kill_before_write, statement_index)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and statement_index > 2


def test_change_is_atomic_when_killed_during_a_write(injector):
    """The kernel kills the process at the write that exceeds the limit, in the journal or the commit."""
    statuses = {injector.run_with_fault(limit_file_size, n, signal.SIG_DFL) for n in injector.size_limits}
    assert statuses == {-signal.SIGXFSZ, 0}


def test_change_is_atomic_when_the_disk_is_full(injector):
    statuses = {injector.run_with_fault(limit_file_size, n, signal.SIG_IGN) for n in injector.size_limits}
    assert statuses == {1, 0}


def embed_with_another_model():
    search.EMBEDDING_BATCH_SIZE = 2
    search.GallerySearcher(Gallery(), "another model").embed_missing_walks(embed_walks)


def test_killed_re_embedding_resumes_from_the_last_batch(enrolled_gallery):
    expected = read_contents(Gallery(enrolled_gallery))
    counts = []
    for statement_index in itertools.count():
        process = start_process(partial(kill_before_write, statement_index), embed_with_another_model)
        status = wait_for_exit(process)
        assert read_contents(Gallery(enrolled_gallery)) == expected
        counts += execute_sql(
            enrolled_gallery, "SELECT count(*) FROM embeddings WHERE model = 'another model'"
        )[0]
        if status == 0:
            break
    assert sorted(set(counts)) == [0, 2, 3] and counts == sorted(counts)


def exit_before_erasure():
    def exit_if_deleted(gallery):
        if "ben" not in [row[0] for row in read_contents(gallery)[1]]:
            os._exit(9)
        return False

    Gallery.finish_erasure = exit_if_deleted


def test_repeated_forget_finishes_an_interrupted_erasure(run_gait, enrolled_gallery):
    assert wait_for_exit(start_process(exit_before_erasure, COMMANDS["forget"])) == 9
    assert execute_sql(enrolled_gallery, "PRAGMA freelist_count") != [(0,)]
    result = run_gait("forget", "ben")
    assert result.status == 0 and "Finished the earlier" in result.stdout
    assert execute_sql(enrolled_gallery, "PRAGMA freelist_count") == [(0,)]


def test_eight_concurrent_processes_create_and_edit_one_gallery(run_gait, warm_cache):
    videos = {f"{name} {number}": get_clip_path(name, number) for name in PEOPLE for number in (1, 2)}
    videos |= {"duplicate a": get_clip_path("ada", 1), "duplicate b": get_clip_path("ada", 1)}
    writers = {name: start_process(bind_command("enroll", v, "--id", name)) for name, v in videos.items()}
    names = sorted(name for name, writer in writers.items() if wait_for_exit(writer) == 0)
    assert len(names) == 6 and len({"ada 1", "duplicate a", "duplicate b"}.intersection(names)) == 1
    walk_counts = {person["id"]: person["walks"] for person in run_gait("list", "--json").records}
    assert walk_counts == dict.fromkeys(names, 1)

    commands = [bind_command("forget", name, "--yes") for name in names[:3]]
    commands += [bind_command("rename", name, name.upper()) for name in names[3:]]
    commands += [bind_command("identify", videos[names[-1]]), bind_command("list")]
    processes = [start_process(command) for command in commands]
    assert [wait_for_exit(process) for process in processes] == [0] * 8
    remaining = [person["id"] for person in run_gait("list", "--json").records]
    assert remaining == [name.upper() for name in names[3:]]


def test_sigint_exits_promptly_without_a_traceback(enrolled_gallery):
    arguments = ["identify", "--no-cache", "--json", *[str(get_clip_path("ada", 2))] * 200]
    with subprocess.Popen(
        [sys.executable, "-m", "gaitcli", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (130, b"")
    assert len(stdout.splitlines()) < 3
