"""A watched directory tree, to which a recorder writes the videos of one or more cameras."""

import logging
import secrets
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched, count
from pathlib import Path

from gaitcli.cache import compute_digest
from gaitcli.errors import InputError
from gaitcli.events.recordings import ContentProgress, DirectoryProgress
from gaitcli.video.directory_scanner import DirectoryScanner, FileStatus, get_file_status
from gaitcli.video.file_sources import estimate_start_time
from gaitcli.video.live import SourceItem, SourceNotice, StreamSelection
from gaitcli.video.segment_names import SegmentName, parse_segment_name
from gaitcli.video.segments import ContentFingerprint, SegmentFile
from gaitcli.watch.segment_sequence import Segment, SegmentSequence

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
# The next two are measured from the last change of a file.
READ_DELAY_SECONDS = 1.5  # the file is then read
ERROR_DELAY_SECONDS = 30  # an unreadable file is then reported; until then its index may still be written
MAX_CLOCK_DRIFT_SECONDS = 2.0  # between a segment's own start time and the sum of the preceding durations
MAX_OPEN_SEQUENCES = 16  # per source name; each can hold seconds of decoded frames
ARCHIVE_FINGERPRINT_BYTES = 200 * 10**6  # of the newest files that precede the first start
SCAN_BATCH_SIZE = 20_000  # files per transaction


@dataclass
class _PendingFile:
    status: FileStatus
    name: SegmentName
    changed_at: float = field(default_factory=time.monotonic)
    error: Exception | None = None


class DirectorySource:
    """A `LiveSource` that reads each video in a directory tree once, across restarts.

    The videos that exist at the first start are skipped unless they change.

    Args:
        name: The source's name in events, and the prefix of the names of Frigate's cameras. None selects
            the directory's path, and no prefix.
        directory: The root of the tree.
        fps: A frame rate that overrides the videos' timestamps, or None.
        gallery_path: The gallery whose event store records the progress.

    Raises:
        GaitError: The event store cannot be used.
    """

    def __init__(self, name: str | None, directory: Path, fps: float | None, gallery_path: Path) -> None:
        self.name, self._is_named = name or str(directory), name is not None
        self._directory, self._fps = directory.resolve(), fps
        self._scanner = DirectoryScanner(self._directory)
        self._progress = DirectoryProgress(gallery_path, self._directory)
        self._pending: dict[str, _PendingFile] = {}  # by path
        self._inaccessible: set[FileStatus] = set()  # reported, and tried again after a restart
        self._sequences: list[SegmentSequence] = []
        self._scan = batched(self._scanner.scan_tree(), SCAN_BATCH_SIZE, strict=False)
        if not self._progress.is_registered():
            self._register_archive()

    def read_frames(self, stop: threading.Event) -> Iterator[SourceItem]:
        """Yield the frames of unread videos, oldest first, until `stop` is set."""
        for files in self._scan:
            self._add_pending_files(self._progress.select_unread(files))
        exists = True
        while not stop.wait(POLL_SECONDS):
            if exists != (exists := self._directory.is_dir()):
                yield SourceNotice(
                    "came back" if exists else "lost: the directory is gone", is_lost=not exists
                )
            self._poll_directory()
            yield from self._close_expired_sequences()
            yield from self._process_pending_files(stop)

    def _register_archive(self) -> None:
        """Save the existing files as read. The newest are fingerprinted, so their copies are skipped too."""
        for files in self._scan:
            self._progress.save_progress(read_files=files)
        contents, remaining_bytes = [], ARCHIVE_FINGERPRINT_BYTES
        for file in filter(None, map(get_file_status, self._scanner.recent_files)):
            if (remaining_bytes := remaining_bytes - file.size) < 0:
                break
            with suppress(InputError, OSError):
                video = SegmentFile(Path(file.path), self._fps)
                content = _create_content(video, video.compute_fingerprint(), parse_segment_name(video.path))
                # A file that was written to since the scan has been completed after the start.
                content.is_complete = not self._progress.select_unread([get_file_status(file.path) or file])
                contents.append(content)
        self._progress.save_progress(contents)
        self._progress.register_directory()

    def _poll_directory(self) -> None:
        statuses = {path: get_file_status(path) for path in self._pending}
        self._pending = {path: file for path, file in self._pending.items() if statuses[path] == file.status}
        files = [*self._scanner.poll_tree(), *filter(None, statuses.values())]
        if files:  # an unmounted disk leaves an empty directory, whose files will return
            self._add_pending_files(self._progress.select_unread(files))
            self._progress.prune_if_due()

    def _add_pending_files(self, unread_files: list[FileStatus]) -> None:
        segments = (segment for sequence in self._sequences for segment in sequence.segments)
        open_files = {file for segment in segments for file in segment.files}
        for file in unread_files:
            if not (file.path in self._pending or file in open_files or file in self._inaccessible):
                self._pending[file.path] = _PendingFile(file, parse_segment_name(Path(file.path)))

    def _close_expired_sequences(self) -> Iterator[SourceItem]:
        """Close each sequence that is past its deadline, unless a file of its series is being written."""
        pending_series = {file.name.series for file in self._pending.values()}
        for sequence in list(self._sequences):
            is_expired = time.monotonic() > sequence.deadline
            if is_expired and sequence.last_segment.name.series not in pending_series:
                yield from self._close_sequence(sequence)

    def _close_sequence(self, sequence: SegmentSequence) -> Iterator[SourceItem]:
        self._sequences.remove(sequence)
        yield from sequence.close()

    def _process_pending_files(self, stop: threading.Event) -> Iterator[SourceItem]:
        """Read the files that have stopped changing. A file that has not also delays its later segments."""
        now, blocked_series, substreams = time.monotonic(), set(), []
        for pending in _sort_by_time(list(self._pending.values())):
            file, idle_seconds = pending.status, now - pending.changed_at
            if stop.is_set():
                return
            if pending.error:
                if idle_seconds >= ERROR_DELAY_SECONDS:
                    yield SourceNotice(f"skipped {pending.error}")
                    self._discard_unreadable_file(pending)
            elif pending.name.is_substream:
                substreams.append(self._pending.pop(file.path).status)
            elif idle_seconds < READ_DELAY_SECONDS or get_file_status(file.path) != file:
                blocked_series.add(pending.name.series)
            elif pending.name.series not in blocked_series:
                self._scanner.mark_recent(file.path)
                try:
                    yield from self._read_file(file, pending.name, stop)
                    del self._pending[file.path]
                except (InputError, OSError) as error:
                    pending.error = error
        if substreams:
            self._progress.save_progress(read_files=substreams)

    def _discard_unreadable_file(self, pending: _PendingFile) -> None:
        del self._pending[pending.status.path]
        if isinstance(pending.error and (pending.error.__cause__ or pending.error), OSError):
            self._inaccessible.add(pending.status)
        else:
            self._progress.save_progress(read_files=[pending.status])

    def _read_file(self, file: FileStatus, name: SegmentName, stop: threading.Event) -> Iterator[SourceItem]:
        """Yield the frames of `file` that have not been read, under this path or another."""
        video = SegmentFile(Path(file.path), self._fps)
        fingerprint = video.compute_fingerprint()
        content = self._progress.find_content(fingerprint.head, fingerprint.checksums, _get_label(name))
        if get_file_status(file.path) != file:
            return
        growth = len(fingerprint.checksums) - len(content.checksums) if content else 0
        if content and (growth < 0 or (content.is_complete and not growth)):
            logger.debug("%s: skipping a file whose content has been read", self.name)
            self._progress.save_progress(read_files=[file])
            return

        sequence, segment = self._find_open_segment(content)
        if sequence and segment:
            if not Path(segment.files[-1].path).exists():  # it was renamed, not copied
                segment.name = name
            if segment is not sequence.last_segment or (segment.is_exhausted and not growth):
                segment.files.append(file)
                return
            segment.files = [other for other in segment.files if other.path != file.path]
        else:
            content = content or _create_content(video, fingerprint, name)
            segment = Segment(name=name, content=content, is_final=fingerprint.is_final)
            sequence = yield from self._add_segment(segment, video, stop)
        segment.files.append(file)
        segment.content.checksums, segment.is_final = fingerprint.checksums, fingerprint.is_final
        yield from sequence.read_last_segment(video, file)
        if not sequence.expects_more_frames:
            yield from self._close_sequence(sequence)

    def _find_open_segment(
        self, content: ContentProgress | None
    ) -> tuple[SegmentSequence, Segment] | tuple[None, None]:
        for sequence in self._sequences:
            for segment in sequence.segments:
                if content and segment.content.row_id == content.row_id:
                    return sequence, segment
        return None, None

    def _add_segment(
        self, segment: Segment, video: SegmentFile, stop: threading.Event
    ) -> Generator[SourceItem, None, SegmentSequence]:
        """Append `segment` to the sequence that it continues, or start a sequence. Return that sequence."""
        name, content, first_frames = segment.name, segment.content, video.read_first_frames()
        for sequence in [other for other in self._sequences if other.last_segment.name.series == name.series]:
            if not sequence.is_continued_by(name, first_frames):
                yield from self._close_sequence(sequence)
                continue
            if content.row_id is None:
                previous = sequence.last_segment
                content.recording_id = sequence.selection.recording_id
                end_time = previous.content.start_time + previous.seconds
                if name.start_time is None or abs(end_time - content.start_time) <= MAX_CLOCK_DRIFT_SECONDS:
                    content.start_time = end_time
            sequence.append_segment(segment)
            return sequence

        source = self._get_source_name(name)
        siblings = [sequence for sequence in self._sequences if sequence.selection.source == source]
        if len(siblings) >= MAX_OPEN_SEQUENCES:
            yield from self._close_sequence(oldest := min(siblings, key=lambda sequence: sequence.deadline))
            siblings.remove(oldest)
        used_indices = {sequence.selection.stream_index for sequence in siblings}
        stream_index = next(index for index in count() if index not in used_indices)
        selection = StreamSelection(source, stream_index, content.recording_id)
        self._sequences.append(SegmentSequence(selection, segment, self._progress, stop))
        return self._sequences[-1]

    def _get_source_name(self, name: SegmentName) -> str:
        if name.camera is None:
            return self.name
        return f"{self.name}/{name.camera}" if self._is_named else name.camera


def _get_label(name: SegmentName) -> str | None:
    return None if name.start_time is None else compute_digest(name.camera, name.start_time)


def _create_content(
    video: SegmentFile, fingerprint: ContentFingerprint, name: SegmentName
) -> ContentProgress:
    return ContentProgress(
        head=fingerprint.head,
        checksums=fingerprint.checksums,
        label=_get_label(name),
        recording_id=secrets.token_hex(8),
        start_time=estimate_start_time(video),
    )


def _sort_by_time(files: list[_PendingFile]) -> list[_PendingFile]:
    """Sort by the time in the name, or else by the series' earliest mtime and then by counter."""
    earliest_mtimes: dict[str, float] = {}
    for file in sorted(files, key=lambda file: file.status.mtime_ns):
        earliest_mtimes.setdefault(file.name.series, file.status.mtime_ns / 1e9)
    return sorted(
        files,
        key=lambda file: (file.name.start_time or earliest_mtimes[file.name.series], file.name.position),
    )
