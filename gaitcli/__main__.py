"""Process entry point of the `gait` command and of `python -m gaitcli`."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from gaitcli.cli import main


def run() -> None:
    """Configure the process for fast start-up and exit, then run the command."""
    # Idle worker threads would busy-wait on the inference cores: OpenBLAS's after it loads, and OpenCV's
    # after each small crop.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    gc.set_threshold(50_000)  # imports allocate many objects but no garbage, so collections are wasted
    exit_status = None

    @atexit.register  # registered first, so it runs after the handlers of all other libraries
    def exit_without_teardown() -> None:
        """Skip interpreter teardown, which takes a fifth of the run time for a short clip."""
        with suppress(Exception):  # after a broken pipe, for example, fall back to the normal exit
            if isinstance(exit_status, int):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(exit_status)

    try:
        main()
    except SystemExit as exit_request:
        exit_status = exit_request.code
        raise


if __name__ == "__main__":
    run()
