"""`gait watch` as a process that is cheap to restart: it is forked from a server that has done the imports.

The command line, the networks, the event store and the sinks are real. Timeouts differ, and the networks'
outputs can be memoized across restarts.
"""

import hashlib
import logging
import multiprocessing
import os
import pickle
import threading
from functools import cache, partial

import numpy as np

from gaitcli.cli import main
from gaitcli.runtime import cpu
from gaitcli.telemetry import disable_openvino_telemetry
from gaitcli.watch import directory_source, home_assistant, segment_sequence

disable_openvino_telemetry()  # the fork server imports this module before OpenVINO
PRELOADED_MODULES = [
    __name__,
    "gaitcli.cli.watch",
    "gaitcli.perception.backends.blazepose",
    "gaitcli.perception.backends.detr",
    "gaitcli.perception.localization.roi_tracker",
    "gaitcli.perception.pipeline",
    "gaitcli.watch.event_loop",
    "gaitcli.watch.integrations",
    "openvino",
    "threadpoolctl",
    "trackers",
]


class _NotifyingHandler(logging.Handler):
    def __init__(self, connection):
        super().__init__()
        self._connection = connection

    def emit(self, record):
        self._connection.send(None)


def _load_memoized_model(load_model, directory, key, *arguments):
    """Return a runner that loads and runs the network only for inputs whose outputs `directory` lacks."""
    get_runner, lock = cache(partial(load_model, key, *arguments)), threading.Lock()

    def run_network(*inputs):
        digest = hashlib.sha256(repr((key, [array.shape for array in inputs])).encode())
        for array in inputs:
            digest.update(np.ascontiguousarray(array))
        if (path := directory / digest.hexdigest()).exists():
            return pickle.loads(path.read_bytes())
        with lock:
            runner = get_runner()
        outputs, temporary_path = runner(*inputs), directory / f"{threading.get_ident()}.tmp"
        temporary_path.write_bytes(pickle.dumps(outputs))
        temporary_path.replace(path)
        return outputs

    return run_network


def start_watch(arguments, log_path, memo_directory):
    """Start `gait watch` with `arguments`, appending its output to `log_path`.

    The networks' outputs are memoized in `memo_directory`, unless it is None.

    Returns:
        The process, and a connection that receives a message whenever it starts to read a file.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(
        target=_run_watch, args=(arguments, dict(os.environ), log_path, memo_directory, sender)
    )
    process.start()
    sender.close()
    return process, receiver


def _run_watch(arguments, environment, log_path, memo_directory, connection):
    os.environ.update(environment)
    if memo_directory:
        cpu.load_or_compile_model = partial(_load_memoized_model, cpu.load_or_compile_model, memo_directory)
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for descriptor in 1, 2:
        os.dup2(log_descriptor, descriptor)
    # The model's recorder does not write in real time, so a pause of any length must not end a recording.
    segment_sequence.GROWTH_TIMEOUT_SECONDS = segment_sequence.SEGMENT_TIMEOUT_SECONDS = 3600
    segment_sequence.CHECKPOINT_INTERVAL_SECONDS = 0.1
    directory_source.POLL_SECONDS, directory_source.READ_DELAY_SECONDS = 0.1, 0.2
    home_assistant.BIRTH_TIMEOUT_SECONDS = home_assistant.DISCOVERY_DELAY_SECONDS = 0.1
    segment_sequence.logger.setLevel(logging.DEBUG)
    segment_sequence.logger.addHandler(_NotifyingHandler(connection))
    main(["watch", *map(str, arguments)])
