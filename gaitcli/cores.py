"""CPU core count and BLAS thread limits."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_lock, _blas_limit, _reference_count = threading.Lock(), ExitStack(), 0


def count_usable_cores() -> int:
    """Return the number of cores in the affinity mask, which a container or `taskset` may reduce."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    After each small matrix product, BLAS threads busy-wait for 0.1 s on cores that inference needs.
    The limit is process-wide and reference-counted: it is removed when the last caller exits.
    """
    global _reference_count
    with _lock:
        if not _reference_count:
            _blas_limit.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _blas_limit.close()


@functools.cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
