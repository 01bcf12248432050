"""The interface between the data set readers and the store writer."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from gaitcli.errors import InputError
from gaitcli.walk import Walk
from gaitcli.workers import map_in_workers

MIN_SOURCES_PER_PROCESS = 100  # fewer mask sequences do not amortize the start of a process

ProgressCallback = Callable[[int, int], None]  # (completed, total)


@dataclass(frozen=True)
class LoadedWalks:
    """The `walks` of one recording, and `counts` of the problems found in it.

    A key of `counts`, such as "blank frames, dropped", is stored in the journal and becomes a store note.
    """

    walks: list[Walk]
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True, kw_only=True)
class RecordingSource:
    """A recording on disk that has not been loaded yet.

    Attributes:
        person: The subject's label.
        condition: The walking condition, camera or recording name.
        view: The viewing angle or sequence name.
        load_walks: Loads the recording. It is sent to worker processes, so it must be picklable.
        fingerprint: Changes whenever the recording's files change.
        split: "train" or "test".
        probe: Whether the partition file lists the recording as a probe.
    """

    person: str
    condition: str
    view: str
    load_walks: Callable[[], LoadedWalks]
    fingerprint: str
    split: str = "train"
    probe: bool = False

    @property
    def name(self) -> str:
        """The recording's unique name in its data set."""
        return f"{self.person}/{self.condition}/{self.view}"


@dataclass(frozen=True)
class WorkerPool:
    """The processes that load recordings.

    Attributes:
        max_workers: The maximum number of processes.
        device: The device on which they run networks.
        decodes_video: Whether the recordings include videos. Each video then justifies a process, which
            also isolates decoder crashes.
    """

    max_workers: int
    device: str = "cpu"
    decodes_video: bool = False

    def map[T](
        self, function: Callable[[RecordingSource], T], sources: Sequence[RecordingSource]
    ) -> Generator[T | InputError]:
        """Yield the result of `function` for each of `sources` in order, or the `InputError` it raised."""
        sources_per_process = 1 if self.decodes_video else MIN_SOURCES_PER_PROCESS
        worker_count = min(self.max_workers, len(sources) // sources_per_process)
        if worker_count > 1 or (self.decodes_video and len(sources) > 1):
            yield from map_in_workers(function, sources, worker_count, self.device)
            return
        for source in sources:
            try:
                yield function(source)
            except InputError as error:
                yield error


def format_examples(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, and append the number of names omitted."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
