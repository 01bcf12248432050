"""Inference through OpenVINO: on the CPU, or on an Intel GPU if `GAIT_OPENVINO_DEVICE` names one.

Importing torch takes longer than processing most clips, so each module is converted once and cached on disk.
"""

import functools
import io
import logging
import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gaitcli import models
from gaitcli.cache import compute_digest
from gaitcli.cores import count_usable_cores
from gaitcli.errors import UsageError
from gaitcli.files import get_models_directory, write_atomically
from gaitcli.runtime.preloading import NotCompiledError, is_preloading
from gaitcli.telemetry import disable_openvino_telemetry

logger = logging.getLogger(__name__)

MAX_UNUSED_DAYS, MAX_CACHE_BYTES = 30, 1.5e9  # limits of the compiled-model cache
MAX_STREAMS = 8

Runner = Callable[..., list[np.ndarray]]

_CONVERTER_MODULE = "openvino.tools.ovc"
_core_lock = threading.Lock()


@functools.cache
def _get_initial_pid() -> int:
    return os.getpid()


def _check_not_forked() -> None:
    """Raise `UsageError` in a forked child, which would deadlock waiting for its parent's threads."""
    if os.getpid() != _get_initial_pid():
        raise UsageError("this process was forked after a network had run: use the `spawn` start method")


def get_openvino_core() -> Any:
    """Return the process's `openvino.Core`. Raises `UsageError` if the process forked after using it."""
    _check_not_forked()
    with _core_lock:  # The preloading thread may call this concurrently.
        return _create_core()


@functools.cache
def _create_core() -> Any:
    disable_openvino_telemetry()
    if "openvino" not in sys.modules:
        # The package imports its converter if it can, which doubles the import time. Load it on first use.
        sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
        try:
            import_module("openvino").convert_model = _convert_model  # type: ignore[attr-defined]
        finally:
            del sys.modules[_CONVERTER_MODULE]
    return import_module("openvino").Core()


def _convert_model(*arguments: Any, **options: Any) -> Any:
    return import_module(_CONVERTER_MODULE).convert_model(*arguments, **options)


def get_openvino_device() -> str:
    """Return the OpenVINO device that the user requests, such as "GPU" or "GPU.1". The default is "CPU"."""
    return os.environ.get("GAIT_OPENVINO_DEVICE", "").strip().upper() or "CPU"


def get_stream_count() -> int:
    """Return the number of concurrent inferences. Small networks parallelize poorly across cores."""
    return min(count_usable_cores(), MAX_STREAMS)


def get_stream_executor() -> ThreadPoolExecutor:
    """Return the shared thread pool for calling multi-stream runners."""
    _check_not_forked()
    return _create_stream_executor()


@functools.cache
def _create_stream_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_stream_count() + 1)  # The extra thread preprocesses the next input.


def compile_for_cpu(
    key: str, read_model: Callable[[], Any], *, force_float32: bool = False, multi_stream: bool = False
) -> Runner:
    """Return a thread-safe runner for an OpenVINO model.

    Args:
        key: The cache key. It must change whenever the weights do.
        read_model: Returns the `openvino.Model`. It is called only on a cache miss.
        force_float32: Whether to disable bfloat16.
        multi_stream: Whether to optimize for concurrent calls from `get_stream_executor` instead of running
            one call on all cores.
    """
    config = {"INFERENCE_PRECISION_HINT": "f32"} if force_float32 else {}
    if multi_stream:
        config["NUM_STREAMS"] = str(get_stream_count())
    return load_or_compile_model(key, read_model, config)


def parallelize_rows(runner: Runner) -> Runner:
    """Wrap `runner`, which requires a batch size of 1, to run the rows of any batch in parallel."""

    def run_rows(*inputs: np.ndarray) -> list[np.ndarray]:
        rows = get_stream_executor().map(runner, *(batch[:, None] for batch in inputs))
        return [np.concatenate(output) for output in zip(*rows, strict=True)]

    return run_rows


def load_or_compile_model(key: str, read_model: Callable[[], Any], config: dict[str, str]) -> Runner:
    """Load the compiled model for `key` and the OpenVINO properties `config`, or compile `read_model()`.

    If the requested device is absent or rejects the model, a warning is logged and the CPU is used.

    Raises:
        NotCompiledError: The model is not cached and the caller is the preloading thread.
    """
    if (device := get_openvino_device()) != "CPU":
        try:
            return _load_on_device(key, read_model, config, device)
        except RuntimeError as error:
            _log_fallback(device, str(error).strip().splitlines()[-1])
    # Pinned threads would compete with the decoder's threads and with other processes.
    return _load_on_device(key, read_model, {"ENABLE_CPU_PINNING": "NO", **config}, "CPU")


@functools.cache  # Each cause is logged once, and not for every network.
def _log_fallback(device: str, cause: str) -> None:
    logger.warning("GAIT_OPENVINO_DEVICE=%s is unusable (%s); falling back to the CPU", device, cause)


def _load_on_device(key: str, read_model: Callable[[], Any], config: dict[str, str], device: str) -> Runner:
    core = get_openvino_core()
    import openvino

    processor = [
        core.get_property(device, name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    ]
    label = re.sub(r"\W+", "-", key)[:24]
    shared_config = config | {"NUM_STREAMS": ""}  # It is applied on import, so all workers share one file.
    digest = compute_digest(key, shared_config, processor, openvino.__version__, _hash_source_code())
    path = get_models_directory() / "compiled" / f"{label}-{digest}.blob"
    if runner := _import_blob(core, path, device, config):
        return runner
    if is_preloading.get():
        raise NotCompiledError(key)

    from filelock import FileLock

    # Write failures are ignored: on a full or read-only disk, the next run compiles the model again.
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            stack.enter_context(FileLock(path.with_name("lock")))  # A conversion uses 1 GB of memory.
        if runner := _import_blob(core, path, device, config):
            return runner
        logger.info("compiling %s for this %s", label, device)
        model = core.compile_model(read_model(), device, config)
        blob = io.BytesIO()
        model.export_model(blob)
        with suppress(OSError):
            _prune_blobs(path.parent)
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                file.write(blob.getbuffer())
                file.write(zlib.crc32(blob.getbuffer()).to_bytes(4))
    return _CpuRunner(model)


@functools.cache
def _hash_source_code() -> str:
    """Return a digest of the source files that determine what a compiled model computes."""
    runtime_directory = Path(__file__).parent
    backends_directory = runtime_directory.parent / "perception" / "backends"
    directories = [Path(models.__file__).parent, runtime_directory, backends_directory]
    paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return compute_digest([zlib.crc32(path.read_bytes()) for path in paths])


def _import_blob(core: Any, path: Path, device: str, config: dict[str, str]) -> Runner | None:
    """Return a runner for the blob at `path`, or None if it is missing or corrupt.

    The last four bytes are a CRC-32 of the rest, because OpenVINO does not detect corrupt weights.
    """
    import openvino

    with suppress(OSError, ValueError, RuntimeError):
        mapping = np.memmap(path, np.uint8, "c")
        blob, checksum = mapping[:-4], mapping[-4:].tobytes()
        if zlib.crc32(blob.data).to_bytes(4) == checksum:
            with suppress(OSError):
                os.utime(path)  # `_prune_blobs` treats the modification time as the time of last use.
            model = core.import_model(openvino.Tensor(blob, shared_memory=True), device, config)
            return _CpuRunner(model, mapping)
    return None


def _prune_blobs(directory: Path) -> None:
    """Evict the least recently used blobs in `directory`. Each upgrade leaves obsolete ones."""
    total_bytes = 0
    stats = {path: path.stat() for path in directory.glob("*.blob")}
    for path, stat in sorted(stats.items(), key=lambda item: -item[1].st_mtime):
        total_bytes += stat.st_size
        if total_bytes > MAX_CACHE_BYTES or time.time() - stat.st_mtime > MAX_UNUSED_DAYS * 86_400:
            path.unlink()


class _CpuRunner:
    """Runs a compiled `model` with one inference request per thread."""

    def __init__(self, model: Any, mapping: np.ndarray | None = None) -> None:
        self._model, self._mapping = model, mapping  # OpenVINO reads the weights from the memory-mapped file.
        self._thread_state = threading.local()

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        _check_not_forked()
        if not hasattr(self._thread_state, "request"):
            self._thread_state.request = self._model.create_infer_request()
        return list(self._thread_state.request.infer(inputs).to_tuple())
