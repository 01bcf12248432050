"""Lazy and background loading. Loading a compiled network takes one core about 0.1 s, so loads overlap."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar

# True in the preloading thread. Downloading and compiling are slow and can fail, so they are deferred.
is_preloading = ContextVar("is_preloading", default=False)
_executor = ThreadPoolExecutor(1, initializer=is_preloading.set, initargs=(True,))


class NotCompiledError(Exception):
    """The preloading thread requested a network that is not in the compiled-model cache."""


class LazyLoader[Value]:
    """A callable that returns the result of `load` and caches it."""

    def __init__(self, load: Callable[[], Value]) -> None:
        self._load = load
        self._future: Future[Value] | None = None
        self._value: Value | None = None

    def preload(self) -> None:
        """Start loading in the background. If that fails, the first call loads it again."""
        if self._future is None and self._value is None:
            self._future = _executor.submit(self._load)

    def __call__(self) -> Value:
        if self._value is None:
            future = self._future
            self._value = future.result() if future and not future.exception() else self._load()
        return self._value
