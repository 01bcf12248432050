"""The `folder` data set: a user's `PERSON/*.mp4` videos, mask directories and extracted walks."""

import hashlib
from collections import Counter
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from gaitcli.cache import Cache
from gaitcli.datasets import opengait_layout
from gaitcli.datasets.layouts import list_subdirectories
from gaitcli.datasets.source import LoadedWalks, RecordingSource, format_examples
from gaitcli.datasets.store import CONCURRENT_WALKERS_LABEL
from gaitcli.errors import UsageError
from gaitcli.files import get_cache_directory
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.result_cache import STAGE_VERSIONS
from gaitcli.perception.results import has_concurrent_tracks
from gaitcli.perception.walk_extractor import WalkExtractor
from gaitcli.video.inputs import list_images, list_videos


class DiscoveredRecordings(NamedTuple):
    """The result of `find_recordings`."""

    sources: list[RecordingSource]
    notes: list[str]
    segmenter_type: str | None  # None if there are only mask directories
    video_device: str | None  # the device that will process the videos; None if there are none


def find_recordings(root: Path, settings: PerceptionSettings) -> DiscoveredRecordings:
    """Find the recordings in each person's subdirectory of `root`. `settings` selects their networks.

    Raises:
        UsageError: `root` contains no recordings.
    """
    sources, empty_names = [], []
    segmenter_type, device = opengait_layout.read_segmenter_type(root), None
    for person_directory in list_subdirectories(root):
        if not (recordings := _list_recording_files(person_directory)):
            empty_names.append(person_directory.name)
        for path, files in recordings.items():
            if not path.is_dir() and not device:
                networks = _get_extractor(settings, get_cache_directory()).networks
                settings = networks.resolve_settings()
                segmenter_type, device = networks.segmenter.backend, networks.device
            file_states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            network_names = None if path.is_dir() else (settings.segmenter, settings.pose)
            state = ascii((file_states, network_names, STAGE_VERSIONS))
            load_walks = partial(_extract_walks, settings, path)
            if files[0].suffix == ".pkl":
                load_walks = partial(opengait_layout.load_extracted_walks, root, files)
            source = RecordingSource(
                person=person_directory.name,
                condition="." if path == person_directory else path.name,
                view="walk",
                load_walks=load_walks,
                fingerprint=hashlib.sha256(state.encode()).hexdigest(),
            )
            sources.append(source)
    if not sources:
        problem = "contains no recordings" if root.is_dir() else "is not a directory"
        raise UsageError(
            f"{root} {problem}. Expected PERSON/clip.mp4, masks as PERSON/RECORDING/0001.png, or "
            "PERSON/RECORDING/WALK/WALK.pkl"
        )
    note = f"people with no recording: {len(empty_names):,} ({format_examples(empty_names)})"
    return DiscoveredRecordings(sources, [note] if empty_names else [], segmenter_type, device)


def _list_recording_files(person_directory: Path) -> dict[Path, list[Path]]:
    """Return the files of each recording, keyed by its video file or its directory."""
    recordings = {video: [video] for video in list_videos(person_directory)}
    for directory in [person_directory, *list_subdirectories(person_directory)]:
        # Images next to videos are thumbnails, not masks.
        if (masks := list_images(directory)) and not list_videos(directory):
            recordings[directory] = masks
        elif directory != person_directory and (pickles := opengait_layout.list_recording_pickles(directory)):
            recordings[directory] = pickles
    return recordings


@lru_cache(1)
def _get_extractor(settings: PerceptionSettings, cache_directory: Path) -> WalkExtractor:
    """Return this process's extractor, so that its networks load only once."""
    return WalkExtractor(settings, Cache(cache_directory))


def _extract_walks(settings: PerceptionSettings, path: Path) -> LoadedWalks:
    extractor = _get_extractor(settings, get_cache_directory())
    result = extractor.extract_from_masks(path) if path.is_dir() else extractor.extract_from_video(path)
    walking_tracks = [track for track in result.tracks if track.walks]
    if has_concurrent_tracks(walking_tracks):
        return LoadedWalks([], Counter({CONCURRENT_WALKERS_LABEL: 1}))
    counts: Counter[str] = Counter()
    for track in result.tracks:
        counts.update({f"frames dropped ({reason})": count for reason, count in track.dropped.items()})
    return LoadedWalks([walk for track in walking_tracks for walk in track.walks], counts)
