"""Allocator tuning. CPU training reallocates every feature map in each step, which causes page faults."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # as in glibc's malloc.h


def disable_heap_trimming() -> None:
    """Make glibc's allocator keep freed memory for reuse, for the rest of the process's lifetime."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)  # disables trimming
