"""Distributes work over processes, each with its own cores and GPU, and over threads and `torchrun` ranks."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from gaitcli.cores import count_usable_cores
from gaitcli.errors import InputError, UsageError
from gaitcli.runtime import count_gpus

MAX_JOBS = 1024
MAX_THREADS = 8  # more would be limited by memory bandwidth
MAX_PENDING_PER_WORKER = 8  # results that may be buffered behind a slow item


class WorkerDiedError(InputError):
    """A worker process terminated while processing an item."""


class WorkerAffinity(NamedTuple):
    """A worker's CPU core indices and its `CUDA_VISIBLE_DEVICES` value. None leaves either unrestricted."""

    cores: list[int] | None
    gpu: str | None


def select_rank_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return the shard of `items` for this process's `torchrun` rank, or all of them outside `torchrun`.

    Ranks do not communicate, so the failure of one cannot block another.
    """
    return items[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]


def is_distributed() -> bool:
    """Return whether this process is one of several `torchrun` ranks."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def get_default_job_count(device: str) -> int:
    """Return this rank's worker count for videos on `device`: one per GPU, or one per two CPU cores."""
    node_job_count = count_usable_cores() // 2 if device == "cpu" else count_gpus() if device == "cuda" else 1
    return max(node_job_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def validate_job_count(jobs: object) -> None:
    """Raise `UsageError` unless `jobs` is an integer from 1 to `MAX_JOBS`."""
    if not isinstance(jobs, int) or not 1 <= jobs <= MAX_JOBS:
        raise UsageError(f"jobs must be an integer from 1 to {MAX_JOBS}, got {jobs!r}", parameters=("jobs",))


def assign_affinities(jobs: int, device: str) -> list[WorkerAffinity]:
    """Return an affinity for each of this rank's `jobs` workers, dividing the node evenly among all ranks.

    GPUs are assigned only if `device` is "cuda", which denotes all of them.
    """
    first_slot = int(os.environ.get("LOCAL_RANK", 0)) * jobs
    slot_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * jobs
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus: list[str] = []
    if device == "cuda":
        visible_gpus, gpu_count = os.environ.get("CUDA_VISIBLE_DEVICES"), count_gpus()
        gpus = visible_gpus.split(",")[:gpu_count] if visible_gpus else list(map(str, range(gpu_count)))
    affinities = []
    for slot in range(first_slot, first_slot + jobs):
        start, end = len(cores) * slot // slot_count, len(cores) * (slot + 1) // slot_count
        gpu = gpus[slot % len(gpus)] if gpus else None
        affinities.append(WorkerAffinity(cores[start : max(end, start + 1)] or None, gpu))
    return affinities


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Start `function`, which should release the GIL, on all `items`, and yield the results in order."""
    return _get_thread_pool().map(function, items)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(count_usable_cores(), MAX_THREADS))


def map_in_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], jobs: int, device: str = "cpu"
) -> Generator[Result | InputError]:
    """Apply `function` to each of `items` in worker processes. Closing the generator kills the workers.

    Args:
        function: A picklable callable. It is sent to each worker once, so it can keep loaded models as state.
        items: Picklable arguments.
        jobs: The number of worker processes.
        device: "cuda" distributes the GPUs among the workers.

    Yields:
        For each item, in order: its result, the `InputError` that it raised, or a `WorkerDiedError`.
        Other exceptions propagate.
    """
    workers = [_Worker(function, affinity) for affinity in assign_affinities(jobs, device)]
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def dispatch_item(item: Item) -> Any:
        worker = idle_workers.get()
        try:
            return worker.process_item(item)
        finally:
            idle_workers.put(worker)

    dispatcher, pending = ThreadPoolExecutor(jobs), deque[Future]()
    try:
        for item in items:
            pending.append(dispatcher.submit(dispatch_item, item))
            if len(pending) > MAX_PENDING_PER_WORKER * jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        dispatcher.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()


class _Worker:
    """A restartable single-process pool. In a shared pool, one process's death would break them all."""

    def __init__(self, function: Callable, affinity: WorkerAffinity) -> None:
        self._arguments, self._stopped = (function, affinity), False
        self._pool: ProcessPoolExecutor | None = None
        self._pid = 0

    def process_item(self, item: object) -> Any:
        try:
            if self._pool is None and not self._stopped:
                context = multiprocessing.get_context("spawn")  # Forking a multithreaded process is unsafe.
                self._pool = ProcessPoolExecutor(1, context, _initialize_worker, self._arguments)
                self._pid = self._pool.submit(os.getpid).result()
            return self._pool.submit(_run_item, item).result() if self._pool and not self._stopped else None
        except InputError as error:
            return error
        except BrokenProcessPool:
            self._pool, self._pid = None, 0
            return WorkerDiedError("the worker process died, possibly from insufficient memory")

    def stop(self) -> None:
        """Kill the process without waiting, because the current item may take hours."""
        self._stopped = True
        for process in multiprocessing.active_children():
            if process.pid == self._pid:
                process.kill()
        if self._pool:
            self._pool.shutdown()


_worker_function: Callable  # set in worker processes only


def _initialize_worker(function: Callable, affinity: WorkerAffinity) -> None:
    global _worker_function
    _worker_function = function
    if affinity.cores:
        os.sched_setaffinity(0, affinity.cores)
    if affinity.gpu:
        os.environ.update(CUDA_VISIBLE_DEVICES=affinity.gpu, LOCAL_RANK="0")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles interrupts.
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process does. An orphaned worker would overwrite the next run's output."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_item(item: object) -> Any:
    return _worker_function(item)
