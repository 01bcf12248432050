"""`DirectorySource` with real files and a real event store. A stand-in for the streams records the frames."""

import os
import shutil
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from gaitcli.events import recordings
from gaitcli.events.recordings import DirectoryProgress
from gaitcli.video.directory_scanner import DirectoryScanner
from gaitcli.video.live import Checkpoint, ReceivedFrame, SourceNotice, StreamDiscontinuity, StreamSelection
from gaitcli.watch import directory_source, segment_sequence
from gaitcli.watch.directory_source import DirectorySource
from tests.footage import write_video
from tests.processes import wait_until
from tests.recorder import format_frigate_path, format_timed_name, write_file

START_TIME = 1_900_000_800 - 2  # two seconds before an hour, in every time zone with whole hours


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(directory_source, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(directory_source, "READ_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(segment_sequence, "GROWTH_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(segment_sequence, "SEGMENT_TIMEOUT_SECONDS", 3600)


@pytest.fixture
def encode_frames(tmp_path):
    """A function that encodes the frames `start` to `end` of a scene in which a bar moves from 0 to 99."""

    def encode(start, end, suffix=".mp4", brightness=255):
        frames = np.zeros((end - start, 32, 128, 3), np.uint8)
        for frame, index in zip(frames, range(start, end), strict=True):
            frame[:, min(index, 99) :][:, :20] = brightness
        return write_video(tmp_path / f"encoded{suffix}", frames, options={"bf": "0"}).read_bytes()

    return encode


class Watcher:
    """Reads `directory`, as if each stream had a track open since `open_seconds` before its last frame.

    Attributes:
        streams: The Unix times of the frames of each stream, by `StreamSelection`.
        closed: The selection of each stream that was closed.
    """

    def __init__(self, directory, gallery_path):
        self.directory, self._gallery_path = directory, gallery_path
        self.streams, self.closed, self.notices, self.open_seconds = {}, [], [], 0.5

    @property
    def frame_counts(self):
        return [len(times) for times in self.streams.values()]

    @contextmanager
    def run(self, name=None):
        self.streams, self.closed, stop = {}, [], threading.Event()
        source = DirectorySource(name, self.directory, None, self._gallery_path)
        thread = threading.Thread(target=self._consume_items, args=(source, stop))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def wait_until_read(self):
        progress = DirectoryProgress(self._gallery_path, self.directory)
        wait_until(lambda: not progress.select_unread(list(DirectoryScanner(self.directory).scan_tree())))

    def wait_for_checkpoint(self, frame_count):
        wait_until(lambda: self._checkpoint_frame_count >= frame_count)

    _checkpoint_frame_count = 0

    def _consume_items(self, source, stop):
        self._checkpoint_frame_count = 0
        for item in source.read_frames(stop):
            match item:
                case StreamSelection():
                    selection, times = item, self.streams.setdefault(item, [])
                case ReceivedFrame(frame, epoch):
                    times.append(epoch + frame.time)
                case Checkpoint(commit):
                    commit(times[-1] - self.open_seconds if times else None, False)
                    self._checkpoint_frame_count = sum(self.frame_counts)
                case StreamDiscontinuity():
                    self.closed.append(selection)
                case SourceNotice():
                    self.notices.append(item)


@pytest.fixture
def watcher(tmp_path, gait_home):
    (tmp_path / "in").mkdir()
    return Watcher(tmp_path / "in", gait_home / "gallery.sqlite")


def test_first_start_skips_the_archive_and_a_restart_reads_what_is_new(watcher, encode_frames, gait_home):
    old_path = write_file(watcher.directory / "old" / "alice.mp4", encode_frames(0, 10))
    with watcher.run():
        old_path = old_path.parent.rename(watcher.directory / "saved") / old_path.name
        os.utime(old_path, (time.time() + 86_400,) * 2)
        watcher.wait_until_read()
    assert not watcher.streams
    os.utime(write_file(watcher.directory / "alice.mp4", encode_frames(0, 20)), (time.time() + 86_400,) * 2)
    for expected_counts in [20], []:
        with watcher.run():
            watcher.wait_until_read()
        assert watcher.frame_counts == expected_counts
        assert all(times[-1] < time.time() for times in watcher.streams.values())
    assert b"alice" not in (gait_home / "events.sqlite").read_bytes()


def test_renamed_archive_is_skipped_without_fingerprints(watcher, encode_frames, monkeypatch):
    monkeypatch.setattr(directory_source, "ARCHIVE_FINGERPRINT_BYTES", 0)
    path = write_file(watcher.directory / "old.mp4", encode_frames(0, 10))
    with watcher.run():
        path.rename(path.with_stem("renamed"))
        write_file(watcher.directory / "new.mp4", encode_frames(0, 20))
        watcher.wait_until_read()
    assert watcher.frame_counts == [20]


def test_overwritten_and_preallocated_clips_are_read_once_and_copies_never(watcher, encode_frames):
    path, last_clip = watcher.directory / "latest.mp4", encode_frames(0, 30)
    with watcher.run():
        for content in encode_frames(0, 10), encode_frames(0, 20):
            path.write_bytes(content)
            watcher.wait_until_read()
        path.write_bytes(bytes(len(last_clip)))
        time.sleep(0.1)  # the result must be the same whether or not the empty file is seen
        with path.open("r+b") as file:
            file.write(last_clip)
        watcher.wait_until_read()
        shutil.copy(path, path.with_stem("copy"))
        watcher.wait_until_read()
    assert watcher.frame_counts == [10, 20, 30] and not watcher.notices


def test_paused_file_continues_its_stream_even_when_renamed(watcher, encode_frames):
    content = encode_frames(0, 120, ".ts")
    with watcher.run():
        path = write_file(watcher.directory / "clip.ts", content[: len(content) // 2])
        watcher.wait_for_checkpoint(10)
        with path.rename(path.with_stem("renamed")).open("ab") as file:
            file.write(content[len(content) // 2 :])
        watcher.wait_until_read()
    assert watcher.frame_counts == [120] and len(watcher.closed) == 1


def test_file_that_grows_after_the_timeout_is_read_from_before_its_open_track(
    watcher, encode_frames, monkeypatch
):
    monkeypatch.setattr(segment_sequence, "GROWTH_TIMEOUT_SECONDS", 0)
    content = encode_frames(0, 120, ".ts")
    with watcher.run():
        path = write_file(watcher.directory / "clip.ts", content[: len(content) // 2])
        watcher.wait_until_read()
        path.write_bytes(content)
        watcher.wait_until_read()
    (times,) = watcher.streams.values()  # one recording ID, by which the store recognizes the replay
    assert len(times) == 120 + 13 and len(set(times)) == 120


def test_frigate_cameras_are_separate_continuous_sources(watcher, encode_frames):
    with watcher.run("nvr"):
        for index, frames in enumerate([(0, 50), (50, 120)]):
            for camera in "door", "door@sub", "yard":  # with equal content
                path = watcher.directory / format_frigate_path(camera, START_TIME + 2 * index)
                write_file(path, encode_frames(*frames))
            watcher.wait_for_checkpoint(100)
        watcher.wait_until_read()
    assert sorted(selection.source for selection in watcher.closed) == ["nvr/door", "nvr/yard"]
    for times in watcher.streams.values():
        assert np.array(times) - START_TIME == pytest.approx(np.arange(120) / 25, abs=1e-3)


@pytest.mark.parametrize(
    ("camera", "start_seconds", "frames", "brightness", "expected_counts"),
    [
        ("door", 2, (50, 120), 255, [120]),
        ("yard", 2, (50, 120), 255, [50, 70]),
        ("door", 5, (50, 120), 255, [50, 70]),
        ("door", 3, (75, 120), 255, [50, 45]),
        ("door", 2, (50, 120), 120, [50, 70]),
    ],
    ids=["next segment", "other camera", "gap in the names", "gap in the image", "other scene"],
)
def test_only_the_next_segment_continues_a_stream(
    watcher, encode_frames, camera, start_seconds, frames, brightness, expected_counts
):
    with watcher.run():
        write_file(watcher.directory / format_timed_name("door", START_TIME), encode_frames(0, 50))
        watcher.wait_for_checkpoint(50)
        path = watcher.directory / format_timed_name(camera, START_TIME + start_seconds)
        write_file(path, encode_frames(*frames, brightness=brightness))
        wait_until(lambda: sum(watcher.frame_counts) == sum(expected_counts))
    assert watcher.frame_counts == expected_counts
    assert len({selection.stream_index for selection in watcher.streams}) == 1 + (camera == "yard")


def test_restart_resumes_in_the_segment_where_the_open_track_began(watcher, encode_frames):
    watcher.open_seconds = 1.48
    paths = [watcher.directory / format_timed_name("door", START_TIME + seconds) for seconds in (0, 2, 3)]
    with watcher.run():
        write_file(paths[0], encode_frames(0, 50))
        write_file(paths[1], encode_frames(50, 75))
        watcher.wait_for_checkpoint(75)
    (selection,) = watcher.streams
    assert not watcher.closed
    write_file(paths[2], encode_frames(75, 120))
    with watcher.run():
        watcher.wait_until_read()
    assert np.array(watcher.streams[selection]) - START_TIME == pytest.approx(
        np.arange(37, 120) / 25, abs=1e-3
    )


def test_unreadable_file_and_lost_directory_are_reported_once(watcher, monkeypatch, tmp_path):
    monkeypatch.setattr(directory_source, "ERROR_DELAY_SECONDS", 0)
    with watcher.run():
        write_file(tmp_path / "junk.mp4", b"junk").rename(watcher.directory / "junk.mp4")
        watcher.wait_until_read()
        watcher.directory.rename(tmp_path / "unmounted")
        wait_until(lambda: len(watcher.notices) == 2)
        (tmp_path / "unmounted").rename(watcher.directory)
        wait_until(lambda: len(watcher.notices) == 3)
    assert [notice.reason.split()[0] for notice in watcher.notices] == ["skipped", "lost:", "came"]


def test_keys_expire_only_for_files_that_are_no_longer_seen(watcher, gait_home, monkeypatch):
    for name in "kept.mp4", "deleted.mp4":
        write_file(watcher.directory / name, name.encode())
    deleted, kept = files = sorted(DirectoryScanner(watcher.directory).scan_tree())
    progress = DirectoryProgress(gait_home / "gallery.sqlite", watcher.directory)
    progress.save_progress(read_files=files)
    monkeypatch.setattr(recordings, "_get_day", lambda: int(time.time() / 86_400) + 100)
    assert not progress.select_unread([kept])
    progress.prune_if_due()
    assert progress.select_unread(files) == [deleted]
