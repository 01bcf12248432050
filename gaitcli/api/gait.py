"""`Gait`, the entry point of the Python API."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import gaitcli
from gaitcli.api import comparison, enrolment
from gaitcli.api.camera_reference import CameraReference
from gaitcli.api.comparison import Comparison, Embedding
from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.enrolment import Enrolment, EnrolmentOptions, TrackSelection
from gaitcli.api.event_review import EventReviewer
from gaitcli.api.feature_extractor import FeatureExtractor, Progress
from gaitcli.api.gallery_manager import GalleryManager, StrPath, normalize_name, validate_path, validate_refs
from gaitcli.api.model_context import ModelContext
from gaitcli.api.recognizer import Identification, Recognizer
from gaitcli.api.segment_joining import identify_inputs
from gaitcli.api.sources import (
    Input,
    Source,
    get_source_label,
    list_sources,
    validate_source,
)
from gaitcli.api.survey import Survey, survey_camera
from gaitcli.api.track_selection import resolve_track
from gaitcli.errors import InputError, UsageError
from gaitcli.gallery.walks import get_perception_settings
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.recognition.embed import GaitModel
from gaitcli.video.inputs import list_videos
from gaitcli.video.rotation import validate_rotation
from gaitcli.walk import FPS, SILHOUETTE_SIZE, USER_MASK_TYPE, Walk
from gaitcli.workers import map_in_workers, validate_job_count


class Gait(GalleryManager):
    """A gallery, and the networks that enrol people into it and search it.

    Networks load on first use and stay loaded. Nothing needs closing. Use each object in one thread only; any
    number of objects and processes can share a gallery.

    An input is a path, or an iterable of RGB uint8 frames [height, width, 3]. Methods that take inputs also
    take `fps`, the frame rate, which overrides a video's timestamps and is 25 by default for frames. Most
    take `silhouettes`, which declares each input to be a directory of mask images. Their `rotate` overrides
    the constructor's.

    Args:
        gallery: The path of the gallery file. None selects the default gallery.
        model: The name or path of the gait model.
        device: "cpu", "cuda" or "cuda:N". None selects a GPU if one is usable.
        profile: The name of a set of default perception networks.
        detector: The name or path of the person detector.
        segmenter: The name or path of the segmenter.
        pose: The name or path of the pose model.
        false_name_rate: The target false positive identification rate (FPIR): the fraction of searches by
            people who are not enrolled that return a name.
        rotate: The degrees by which each frame is turned clockwise: 0, 90, 180 or 270.
        all_frames: Whether searches and streams segment every frame, as enrolment does. By default they
            segment only the gait cycles that they need.
        cache: Whether to cache intermediate results and the walks of stream events.
        progress: Called with the completed amount, the total or None, and a label. It can be reassigned.

    Raises:
        UsageError: An argument has the wrong type or is out of range.
    """

    def __init__(
        self,
        gallery: StrPath | None = None,
        *,
        model: StrPath | None = None,
        device: str | None = None,
        profile: str | None = None,
        detector: StrPath | None = None,
        segmenter: StrPath | None = None,
        pose: StrPath | None = None,
        false_name_rate: float = 0.01,
        rotate: int = 0,
        all_frames: bool = False,
        cache: bool = True,
        progress: Progress | None = None,
    ) -> None:
        self.false_name_rate = _validate_rate(false_name_rate)
        if progress is not None and not callable(progress):
            raise UsageError(f"progress must be a callable (completed, total, label), got {progress!r}")
        super().__init__(gallery)
        self.progress, self.all_frames = progress, all_frames
        self.rotate = validate_rotation(rotate)
        self._model_name = validate_path("model", model)
        self._result_cache = self.cache if cache else None
        self._cameras: dict[str, CameraReference] = {}
        self._settings = PerceptionSettings(
            profile=validate_path("profile", profile),
            detector=validate_path("detector", detector),
            segmenter=validate_path("segmenter", segmenter),
            pose=validate_path("pose", pose),
            device=validate_path("device", device),
        )

    @cached_property
    def context(self) -> ModelContext:
        """The models. A gallery that has enrolled walks determines the segmenter and the pose model."""
        with self.gallery.read_transaction() as db:
            pinned_networks = get_perception_settings(db)
        return ModelContext(self._model_name, self._settings, self._result_cache, pinned_networks)

    @property
    def model_name(self) -> str:
        """The name or path of the gait model in use."""
        return self.context.model.name

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.context, self._report_progress)

    @cached_property
    def _recognizer(self) -> Recognizer:
        return Recognizer(self.gallery, self._extractor, self.cache, self.false_name_rate)

    @property
    def _reviewer(self) -> EventReviewer:
        return EventReviewer(self._recognizer, self.events, self._editor)

    def enroll(
        self,
        videos: Input | Iterable[Input],
        name: str,
        *,
        tracks: Iterable[int | str] = (),
        all_tracks: bool = False,
        consent: str | None = None,
        expires: date | None = None,
        force: bool = False,
        silhouettes: bool = False,
        fps: float | None = None,
        rotate: int | None = None,
    ) -> Enrolment:
        """Add the walks in one input or several to a new or existing person.

        Args:
            videos: The inputs. A directory stands for the videos in it.
            name: The person's name.
            tracks: The tracks to enrol, each a number or, with several inputs, a string "VIDEO:N".
            all_tracks: Whether to accept consecutive tracks without checking that they show one person.
            consent: A note that records the person's consent.
            expires: The last day on which the person can match. `date.max` removes an expiry.
            force: Whether to store a walk that matches a different enrolled person.
            silhouettes: Whether each input is a directory of mask images.
            fps: The frame rate of the inputs.
            rotate: The degrees by which each frame is turned clockwise.

        Returns:
            What was stored, with warnings and the inputs that failed.

        Raises:
            WhichTrack: An input may show several people.
            SomebodyElse: A walk matches a different enrolled person, and `force` is false.
            InputError: No input contains a usable walk.
        """
        if not isinstance(tracks, Iterable) or isinstance(tracks, str | Mapping):
            raise UsageError(f"tracks must be a list of numbers, got {tracks!r}; see also enroll_tracks")
        name, sources = normalize_name(name), _list_unique_sources(videos, silhouettes)
        selection = _resolve_selection([(track, name) for track in tracks], sources)
        options = EnrolmentOptions(consent, expires, force)
        return self._execute_enrolment(
            sources, name, selection, options, all_tracks, silhouettes, fps, rotate
        )[0]

    def enroll_tracks(
        self,
        video: Input,
        names: Mapping[int, str],
        *,
        consent: str | None = None,
        expires: date | None = None,
        force: bool = False,
        fps: float | None = None,
        rotate: int | None = None,
    ) -> list[Enrolment]:
        """Enrol several people from `video`, all or none, and return one result for each person.

        `names` maps track numbers to names. The other arguments and the exceptions are those of `enroll`.
        """
        if not isinstance(names, Mapping):
            raise UsageError(f"names must be a mapping from track numbers to names, got {names!r}")
        sources, options = [validate_source(video)], EnrolmentOptions(consent, expires, force)
        selection = _resolve_selection(names.items(), sources)
        return self._execute_enrolment(sources, None, selection, options, False, False, fps, rotate)

    def enroll_selected(
        self,
        videos: Input | Iterable[Input],
        name: str | None,
        selection: TrackSelection,
        *,
        all_tracks: bool = False,
        consent: str | None = None,
        expires: date | None = None,
        force: bool = False,
        silhouettes: bool = False,
        fps: float | None = None,
        rotate: int | None = None,
    ) -> list[Enrolment]:
        """Enrol several people from several `videos`, all or none, and return one result for each person.

        `selection` maps an input's path, as `list_sources` returns it, to names by track number. Inputs that
        are not in it are enrolled under `name`. The other arguments and the exceptions are those of `enroll`.
        """
        sources, options = (
            _list_unique_sources(videos, silhouettes),
            EnrolmentOptions(consent, expires, force),
        )
        return self._execute_enrolment(
            sources, name, selection, options, all_tracks, silhouettes, fps, rotate
        )

    def confirm(
        self,
        ref: str | Iterable[str],
        name: str,
        *,
        consent: str | None = None,
        expires: date | None = None,
        force: bool = False,
    ) -> Enrolment:
        """Enrol the walks of one stored event or several under `name`. See `enroll` for the other arguments.

        An event that was confirmed for somebody else is moved to `name`. Similar pending events are then
        scored again, and those that now match `name` are relabelled but not enrolled.

        Raises:
            GaitError: An event is unknown, has expired, or has no retained walks.
            SomebodyElse: The walks match a different enrolled person, and `force` is false.
        """
        options = EnrolmentOptions(consent, expires, force)
        return self._reviewer.confirm_events(validate_refs(ref), normalize_name(name), options)

    def undo(self, ref: str | Iterable[str]) -> int:
        """Revert `confirm`, `relabel` or `dismiss` for one event or several, and return their number.

        Confirmed walks leave the gallery, as does a person who has no others.

        Raises:
            GaitError: An event is unknown or unreviewed, or was dismissed and its walks are deleted.
        """
        self._reviewer.undo_reviews(refs := validate_refs(ref))
        return len(refs)

    def identify(
        self,
        video: Input,
        *,
        silhouettes: bool = False,
        fps: float | None = None,
        rotate: int | None = None,
        source: str | None = None,
    ) -> Identification:
        """Search the gallery with each track in the input `video`, and return an answer for each.

        `source` names the camera that recorded it, if `survey` or a stream has measured that camera.

        Raises:
            InputError: The input is unreadable.
            GaitError: The gallery is empty.
        """
        self.check_not_empty()
        recognizer = self.create_recognizer(source=source)
        embedded = self._extract_input(video, silhouettes, fps, rotate, on_demand=not self.all_frames)
        return recognizer.identify_tracks(embedded)

    def identify_all(
        self,
        videos: Input | Iterable[Input],
        *,
        recursive: bool = False,
        silhouettes: bool = False,
        fps: float | None = None,
        rotate: int | None = None,
        jobs: int = 1,
        source: str | None = None,
    ) -> Iterator[Identification]:
        """Identify the people in several inputs.

        Args:
            videos: The inputs. A directory stands for the videos in it.
            recursive: Whether to include the videos in subdirectories.
            silhouettes: Whether each input is a directory of mask images.
            fps: The frame rate of the inputs.
            rotate: The degrees by which each frame is turned clockwise.
            jobs: The number of worker processes. Above 1, every input must be a path.
            source: The camera that recorded the inputs, as in `identify`.

        Yields:
            One result for each input, in order. An unreadable input has `error` set. A track that crosses a
            recorder's consecutive segments is in the result of the segment in which it starts.

        Raises:
            GaitError: The gallery is empty.
        """
        validate_job_count(jobs)
        sources = list_sources(videos, silhouettes, recursive)
        self.check_not_empty()
        extract_inputs = partial(self._extract_inputs, silhouettes=silhouettes, fps=fps, rotate=rotate)
        recognizer = self.create_recognizer(source=source)
        yield from identify_inputs(
            recognizer, sources, lambda subset: extract_inputs(subset, jobs=min(jobs, len(subset)))
        )

    def survey(
        self,
        videos: Input | Iterable[Input],
        source: str,
        *,
        silhouettes: bool = False,
        fps: float | None = None,
    ) -> Survey:
        """Measure the camera named `source` from the unidentified people in its recordings `videos`.

        Directories are searched recursively. Raises GaitError if the gallery is empty.
        """
        erasure_count = self.events.get_erasure_count()
        results = self.identify_all(videos, recursive=not silhouettes, silhouettes=silhouettes, fps=fps)
        segmenter_type = USER_MASK_TYPE if silhouettes else self.context.walk_extractor.segmenter_type
        return survey_camera(self._get_camera(source), results, segmenter_type, erasure_count)

    def extract(
        self,
        videos: StrPath | Iterable[StrPath],
        out: StrPath,
        *,
        format: str = "npz",
        fps: float | None = None,
        rotate: int | None = None,
        jobs: int | None = None,
    ) -> Iterator[gaitcli.Extraction]:
        """Write the walks in a set of videos to files, skipping videos that an earlier run completed.

        Args:
            videos: Video files, and directories to search recursively.
            out: An empty directory, or the output of an earlier run with the same settings.
            format: "npz" or "opengait".
            fps: The frame rate of the videos.
            rotate: The degrees by which each frame is turned clockwise.
            jobs: The number of worker processes. None selects a default for the device.

        Returns:
            An iterator with one result for each video. The work proceeds as it is consumed.

        Raises:
            UsageError: An argument is invalid, or `out` contains other files.
        """
        from gaitcli.api.extraction import extract_videos

        inputs = videos if isinstance(videos, Iterable) and not isinstance(videos, str) else [videos]
        paths = [validate_path("each input", path) or "" for path in inputs]
        output_directory = Path(validate_path("out", out) or "")
        return extract_videos(self._get_extractor(rotate), paths, output_directory, format, fps, jobs)

    def embed(
        self, video: Input, *, silhouettes: bool = False, fps: float | None = None, rotate: int | None = None
    ) -> list[Embedding]:
        """Return an embedding for each usable track in `video`. Raises InputError if it is unreadable."""
        return comparison.list_embeddings(self._extract_input(video, silhouettes, fps, rotate))

    def compare(
        self,
        first: Input,
        second: Input,
        *,
        silhouettes: bool = False,
        fps: float | None = None,
        rotate: int | None = None,
    ) -> Comparison:
        """Return whether the inputs `first` and `second` show the same person. Nothing is stored or cached.

        Raises:
            InputError: An input is unreadable, has no usable walk, or may show several people.
        """
        first_input, second_input = (
            self._extract_input(video, silhouettes, fps, rotate, use_cache=False, perturb=True)
            for video in (first, second)
        )
        get_calibration = self.context.model.get_calibration
        return comparison.compare_inputs(first_input, second_input, get_calibration, self.false_name_rate)

    def stream(
        self,
        source: str = "stream",
        *,
        zones: Mapping[str, Sequence[Sequence[float]]] | None = None,
        rotate: int | None = None,
        false_name_rate: float | None = None,
        thumbnails: bool = True,
        sinks: Sequence[str] | None = None,
    ) -> gaitcli.Stream:
        """Return a stream for frames from the caller's own loop.

        Its events are stored in `events`. With `cache=False` they have no walks or thumbnail, and are stored
        only if there are sinks.

        Args:
            source: The stream's name in its events.
            zones: Polygons by name, of [x, y] points from 0 to 1 in the rotated frame. People whose feet are
                outside all of them are ignored.
            rotate: The degrees by which each frame is turned clockwise.
            false_name_rate: Replaces this object's rate for the stream.
            thumbnails: Whether an image of the person is stored with each event.
            sinks: The outbox keys under which each event awaits delivery. None selects `events.sinks`.

        Raises:
            UsageError: An argument has the wrong type or is out of range.
        """
        from gaitcli.api.event_writer import EventWriter
        from gaitcli.api.stream import Stream
        from gaitcli.perception.zones import Zones

        recognizer, retains_walks = (
            self.create_recognizer(false_name_rate, str(source)),
            self._result_cache is not None,
        )
        store = self.events if retains_walks or (self.events.sinks if sinks is None else sinks) else None
        writer = EventWriter(recognizer, store, str(source), retains_walks, sinks)
        degrees = self._get_extractor(rotate).rotate
        return Stream(recognizer, writer, Zones(zones), degrees, thumbnails, on_demand=not self.all_frames)

    def create_recognizer(
        self, false_name_rate: float | None = None, source: str | None = None
    ) -> Recognizer:
        """Return a recognizer for the camera `source`, with this object's models, index and default rate."""
        rate = self.false_name_rate if false_name_rate is None else _validate_rate(false_name_rate)
        recognizer = self._recognizer.copy_with_rate(rate)
        recognizer.camera = self._get_camera(source) if source else None
        return recognizer

    def warm_up(self) -> None:
        """Load every network and embed the gallery, so that the first frames of a stream are not delayed."""
        import trackers  # noqa: F401  # Otherwise imported when a second person appears.

        self.context.walk_extractor.networks.load_networks()
        self._recognizer.embed_gallery()
        blank_walk = Walk(np.zeros((FPS, SILHOUETTE_SIZE, SILHOUETTE_SIZE), np.uint8))
        self.context.model.embed_perturbed_walks([blank_walk])

    def read_overlay(
        self, video: StrPath, fps: float | None = None, rotate: int | None = None
    ) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """Yield each frame of `video` (RGB uint8, 25 per second) with each person's `PersonOverlay`.

        The tracks are those of `identify`. Without `all_frames`, a frame that it skipped has only boxes.
        """
        extractor = self._get_extractor(rotate, on_demand=not self.all_frames)
        return self.context.walk_extractor.iter_overlays(
            Path(video), fps, extractor.rotate, extractor.on_demand
        )

    def _get_camera(self, source: str) -> CameraReference:
        return self._cameras.setdefault(source, CameraReference(self.events, source, self.context.model))

    def _get_extractor(self, rotate: int | None, on_demand: bool = False) -> FeatureExtractor:
        degrees = validate_rotation(self.rotate if rotate is None else rotate)
        return replace(self._extractor, rotate=degrees, on_demand=on_demand)

    def _load_model(self) -> GaitModel:
        return self.context.model

    def _report_progress(self, completed: float, total: float | None, label: str) -> None:
        if self.progress:
            self.progress(completed, total, label)

    def _execute_enrolment(
        self,
        sources: list[Source],
        name: str | None,
        selection: TrackSelection,
        options: EnrolmentOptions,
        all_tracks: bool,
        silhouettes: bool,
        fps: float | None,
        rotate: int | None,
    ) -> list[Enrolment]:
        recognizer = copy(self._recognizer)
        recognizer.extractor = self._get_extractor(rotate)
        pending_enrolments, failed = enrolment.select_tracks(
            recognizer, sources, name, selection, all_tracks, silhouettes, fps
        )
        return enrolment.commit_enrolments(self._recognizer, pending_enrolments, options, failed)

    def _extract_inputs(
        self, sources: list[Source], silhouettes: bool, fps: float | None, rotate: int | None, jobs: int
    ) -> Generator[EmbeddedInput | InputError]:
        on_demand = not self.all_frames
        if jobs > 1:
            if not all(isinstance(source, str) for source in sources):
                raise UsageError(f"jobs={jobs} requires every input to be a path, got frames")
            context = self.context.copy_for_workers(needs_networks=not silhouettes)
            extractor = FeatureExtractor(
                context, rotate=self._get_extractor(rotate).rotate, on_demand=on_demand
            )
            # The workers perturb every track, because doing it on demand would serialize it in this process.
            task = partial(extractor.extract_features, silhouettes=silhouettes, fps=fps, perturb=True)
            yield from map_in_workers(task, sources, jobs, self.context.device)
            return
        for source in sources:
            try:
                yield self._extract_input(source, silhouettes, fps, rotate, on_demand=on_demand)
            except InputError as error:
                yield error

    def _extract_input(
        self,
        video: Input,
        silhouettes: bool,
        fps: float | None,
        rotate: int | None,
        use_cache: bool = True,
        perturb: bool = False,
        on_demand: bool = False,
    ) -> EmbeddedInput:
        source = validate_source(video)
        is_directory = isinstance(source, str) and source and Path(source).is_dir()
        if is_directory and not silhouettes and list_videos(Path(str(source))):
            raise UsageError(f"expected one input, got the directory of videos {source}; use identify_all")
        return self._get_extractor(rotate, on_demand).extract_features(
            source, silhouettes, fps, use_cache=use_cache, perturb=perturb
        )


def _validate_rate(false_name_rate: object) -> float:
    if not isinstance(false_name_rate, float | int) or not 1e-9 <= false_name_rate < 1:
        message = f"false_name_rate must be at least 1e-9 and less than 1, got {false_name_rate!r}"
        raise UsageError(message, parameters=("false_name_rate",))
    return float(false_name_rate)


def _list_unique_sources(videos: Input | Iterable[Input], silhouettes: bool) -> list[Source]:
    sources = list_sources(videos, silhouettes)
    return list({source if isinstance(source, str) else id(source): source for source in sources}.values())


def _resolve_selection(
    named_tracks: Iterable[tuple[int | str, str]], sources: list[Source]
) -> TrackSelection:
    selection: dict[str, dict[int, str]] = {}
    for reference, name in named_tracks:
        label, number = resolve_track(reference, [get_source_label(source) for source in sources])
        selection.setdefault(label, {})[number] = normalize_name(name)
    return selection
