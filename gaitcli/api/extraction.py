"""Writes the walks in a set of videos to files. A record of each finished video lets a later run skip it."""

import json
import os
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.feature_extractor import FeatureExtractor
from gaitcli.api.sources import get_error_reason, reject_url
from gaitcli.cache import compute_digest
from gaitcli.datasets.opengait_layout import KEYPOINTS_DIRECTORY, SETTINGS_FILE, STATE_DIRECTORY
from gaitcli.errors import InputError, UsageError
from gaitcli.files import write_atomically
from gaitcli.perception.boxes import interpolate_boxes
from gaitcli.perception.results import has_concurrent_tracks
from gaitcli.video.inputs import check_fps, list_videos
from gaitcli.video.loader import hash_input
from gaitcli.walk import FPS, JOINT_COUNT
from gaitcli.workers import get_default_job_count, map_in_workers, select_rank_shard, validate_job_count

FORMATS = ("npz", "opengait")


@dataclass(frozen=True, kw_only=True)
class Extraction:
    """The extraction result for one video.

    Attributes:
        video: The path of the video.
        files: One file for each walk, relative to the output directory.
        error: Why the video is unreadable. A later run retries it.
        notes: Warnings, such as why the video has no walk.
        skipped: Whether an earlier run already extracted the video.
    """

    video: str
    files: list[str] = field(default_factory=list)
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    skipped: bool = False


class VideoEntry(NamedTuple):
    """A video's `path`, and the `person` and `recording` names of its output directories."""

    path: str
    person: str
    recording: str

    def get_record_path(self, output_directory: Path) -> Path:
        """Return the file under `output_directory` that marks this video as completed."""
        return output_directory / STATE_DIRECTORY / f"{compute_digest(self.person, self.recording)}.json"

    def load_record(self, output_directory: Path) -> dict:
        """Return this video's record under `output_directory`, or an empty one if it is unreadable."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self.get_record_path(output_directory).read_bytes())
        return {"stamp": None, "files": [], "notes": []}

    def read_fingerprint(self) -> list[object]:
        """Return the file's name, size and modification time, or an empty list if it is inaccessible."""
        with suppress(OSError):
            status = Path(self.path).stat()
            return [Path(self.path).name, status.st_size, status.st_mtime_ns]
        return []

    @property
    def path_digest(self) -> str:
        """The digest of the absolute path. `Path.resolve` would merge symbolic links to one file."""
        return compute_digest(os.path.abspath(self.path))  # noqa: PTH100

    def append_path_digest(self) -> VideoEntry:
        """Return this entry with a `recording` name that no other video has."""
        return self._replace(recording=f"{self.recording}-{self.path_digest[:8]}")

    def avoid_earlier_output(self, output_directory: Path) -> VideoEntry:
        """Return this entry, renamed if an earlier run wrote another video under its name."""
        renamed, record = self.append_path_digest(), self.load_record(output_directory)
        if renamed.get_record_path(output_directory).exists():
            return renamed
        if (
            record["stamp"] in (None, self.read_fingerprint())
            or record.get("path_digest") == self.path_digest
        ):
            return self
        with suppress(InputError):  # A copy of the same video has another path and modification time.
            if record.get("content_hash") == hash_input(Path(self.path)):
                return self
        return renamed


def list_video_entries(inputs: Sequence[str]) -> list[VideoEntry]:
    """Expand `inputs`, which are files and directories, into videos with unique output names.

    A video's person is the top-level subdirectory of the input that contains it, or else its parent.

    Raises:
        UsageError: A directory contains no video.
    """
    entries: dict[str, VideoEntry] = {}
    for label in inputs:
        reject_url(label)
        root = Path(label)
        paths = list_videos(root, recursive=True) if label and root.is_dir() else [root]
        if not paths:
            raise UsageError(f"there is no video in {label}")
        for path in paths:
            absolute = Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would rename symbolic links.
            person, *subdirectories = path.relative_to(root).parts[:-1] or [absolute.parent.name]
            recording = "-".join([*subdirectories, path.stem.lstrip(".") or "video"])
            entry = VideoEntry(str(path), person.lstrip(".") or "videos", recording)
            entries.setdefault(str(absolute), entry)
    counts = Counter((entry.person.casefold(), entry.recording.casefold()) for entry in entries.values())
    for key, entry in entries.items():
        if counts[entry.person.casefold(), entry.recording.casefold()] > 1:
            entries[key] = entry.append_path_digest()
    return list(entries.values())


def extract_videos(
    extractor: FeatureExtractor,
    inputs: Sequence[str],
    output_directory: Path,
    output_format: str,
    fps: float | None,
    jobs: int | None,
) -> Iterator[Extraction]:
    """Validate the arguments and return an iterator that extracts with `extractor`. See `Gait.extract`."""
    context = extractor.context
    if output_format not in FORMATS:
        raise UsageError(f"format must be {' or '.join(FORMATS)}, got {output_format!r}")
    check_fps(fps)
    validate_job_count(job_count := get_default_job_count(context.device) if jobs is None else jobs)
    entries = select_rank_shard(list_video_entries(inputs))
    worker_extractor = FeatureExtractor(context.copy_for_workers(), rotate=extractor.rotate)
    settings = {
        "format": output_format,
        "fps": fps,
        "rotate": extractor.rotate or None,  # a missing key reads as None
        "family": context.walk_extractor.segmenter_type,
        "segmenter": context.walk_extractor.networks.segmenter.key,
        "pose": context.walk_extractor.networks.pose.key,
        "model": context.model.hash if output_format == "npz" else None,
    }
    _prepare_output_directory(output_directory, settings)

    def iter_results() -> Iterator[Extraction]:
        videos = [entry.avoid_earlier_output(output_directory) for entry in entries]
        completed = [_load_completed_result(video, output_directory) for video in videos]
        pending = [video for video, result in zip(videos, completed, strict=True) if not result]
        task = partial(_extract_video, worker_extractor, output_directory, output_format, fps)
        worker_count = min(job_count, len(pending)) or 1
        with closing(map_in_workers(task, pending, worker_count, context.device)) as results:
            for index, video in enumerate(videos):
                extractor.progress(index, len(videos), Path(video.path).name)
                result = completed[index] or next(results)
                if isinstance(result, InputError):
                    result = Extraction(video=video.path, error=get_error_reason(result, video.path))
                yield result

    return iter_results()


def _prepare_output_directory(directory: Path, settings: dict[str, str | float | None]) -> None:
    """Create `directory`, or verify that an earlier run wrote it with the same `settings`."""
    is_occupied = any(directory.iterdir()) if directory.is_dir() else directory.exists()
    if is_occupied and not (directory / STATE_DIRECTORY).exists():
        raise UsageError(f"{directory} holds other files: use an empty output directory", parameters=("out",))
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not (directory / SETTINGS_FILE).exists():
        with write_atomically(directory / SETTINGS_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(settings), encoding="utf-8")
    stored_settings = json.loads((directory / SETTINGS_FILE).read_bytes())
    for name, value in settings.items():
        if name != "family" and stored_settings.get(name) != value:  # "family" follows from "segmenter".
            message = f"{directory} was written with another {name}: use the same {name} or another directory"
            raise UsageError(message, parameters=(name, "out"))


def _load_completed_result(video: VideoEntry, directory: Path) -> Extraction | None:
    record = video.load_record(directory)
    files_exist = all((directory / name).is_file() for name in record["files"])
    if record["stamp"] != video.read_fingerprint() or not files_exist:
        return None
    return Extraction(video=video.path, files=record["files"], notes=record["notes"], skipped=True)


def _extract_video(
    extractor: FeatureExtractor, directory: Path, output_format: str, fps: float | None, video: VideoEntry
) -> Extraction:
    fingerprint, embedded = video.read_fingerprint(), extractor.extract_features(video.path, fps=fps)
    for name in video.load_record(directory)["files"]:
        for stale_path in directory / name, directory / KEYPOINTS_DIRECTORY / name:
            if stale_path.resolve().is_relative_to(directory.resolve()):
                stale_path.unlink(missing_ok=True)
                with suppress(OSError):
                    stale_path.parent.rmdir()
    files = [path.as_posix() for path in _write_walks(embedded, video, directory, output_format)]
    notes = [*embedded.perception.notes, *filter(None, [embedded.error])]
    with write_atomically(video.get_record_path(directory)) as temporary_path:
        origin = {"path_digest": video.path_digest, "content_hash": embedded.perception.content_hash}
        record = {"stamp": fingerprint, "files": files, "notes": notes, **origin}
        temporary_path.write_text(json.dumps(record), encoding="utf-8")
    return Extraction(video=video.path, files=files, notes=notes)


def _write_walks(
    embedded: EmbeddedInput, video: VideoEntry, directory: Path, output_format: str
) -> Iterator[Path]:
    """Write each walk of `embedded`, and yield its path relative to `directory`."""
    # OpenGait uses the directory name as the label, which people who walk at the same time cannot share.
    needs_track_labels = output_format == "opengait" and has_concurrent_tracks(embedded.usable)
    for track in embedded.usable:
        person = f"{video.person}~{video.recording}~{track.number}" if needs_track_labels else video.person
        for index, walk in enumerate(track.walks):
            stem = f"track{track.number:03}-walk{index + 1:02}"
            if output_format == "opengait":
                path = Path(person, video.recording, stem, f"{stem}.pkl")
                for root, array in (
                    (directory / KEYPOINTS_DIRECTORY, walk.keypoints),
                    (directory, walk.silhouettes),
                ):
                    if array is not None:
                        with write_atomically(root / path) as temporary_path:
                            temporary_path.write_bytes(pickle.dumps(array, protocol=4))
            else:
                path = Path(person, video.recording, f"{stem}.npz")
                times = track.walk_starts[index] + np.arange(len(walk)) / FPS
                no_keypoints = np.zeros((len(walk), JOINT_COUNT, 3), np.float32)
                with write_atomically(directory / path) as temporary_path:
                    np.savez_compressed(
                        temporary_path,
                        silhouettes=walk.silhouettes,
                        keypoints=no_keypoints if walk.keypoints is None else walk.keypoints,
                        boxes=interpolate_boxes(track.path, times).astype(np.float32),
                        times=times,
                        vector=embedded.embeddings[track.number][index],
                    )
            yield path
