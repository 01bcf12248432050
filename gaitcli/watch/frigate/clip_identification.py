"""Identifies the person of one Frigate event in its clip, in steps that the watch loop runs."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.event_writer import EventWriter, TrackReport
from gaitcli.api.gait import Gait
from gaitcli.api.recognizer import Recognizer
from gaitcli.api.thumbnail_selection import Thumbnail
from gaitcli.cores import limit_blas_threads
from gaitcli.perception.results import PerceptionResult, Track, number_tracks
from gaitcli.perception.zones import Zones
from gaitcli.video.files import VideoFile
from gaitcli.video.frame import Frame
from gaitcli.watch.frigate.path_matching import PathMatch, select_track


class IncompleteClipError(Exception):
    """The clip may lack the end of its event, because Frigate has not stored the last segment yet."""


@dataclass(frozen=True, kw_only=True, eq=False)
class EventClip:
    """A downloaded clip, and how to find and store its person.

    Attributes:
        video: The clip.
        ref: The reference of the event to store.
        source: The camera's name.
        start_time: The Unix time at which the time of `path` is 0.
        path: See `select_track`, also for `max_offset` and `expected_offset`.
        required_seconds: The time of `path` that the clip must reach, or None if it can no longer grow.
        zones: Where people are tracked.
        false_name_rate: The camera's own rate, if it has one.
        stores_thumbnail: Whether the event gets an image.
    """

    video: VideoFile
    ref: str
    source: str
    start_time: float
    path: np.ndarray
    max_offset: float
    expected_offset: float
    required_seconds: float | None
    zones: Zones
    false_name_rate: float | None
    stores_thumbnail: bool

    def identify_person(self, gait: Gait) -> Generator[None, None, PathMatch | None]:
        """Store the event of the track that follows `path`, unless `ref` is already stored.

        Returns:
            The track's match, or None if there is no such track.

        Raises:
            IncompleteClipError: The clip is not known to reach `required_seconds`. Nothing was stored.
            InputError: The clip is unreadable, or has too many people in view.
        """
        recognizer = gait.create_recognizer(self.false_name_rate, self.source)
        writer = EventWriter(recognizer, gait.events, self.source, gait.context.cache is not None)
        erasure_count = writer.get_erasure_count()
        tracks, last_frame = yield from self._extract_tracks(gait)
        embedded = EmbeddedInput(
            video=self.source,
            segmenter_type=gait.context.walk_extractor.segmenter_type,
            perception=PerceptionResult(
                content_hash="", cache_key=None, seconds=last_frame.time, tracks=tracks
            ),
        )
        with limit_blas_threads():
            embedded = recognizer.extractor.split_and_embed(embedded, perturb=False)
        parts, size = embedded.perception.tracks, last_frame.source_size
        match = select_track(parts, size, self.path, self.max_offset, self.expected_offset)
        # An early key frame can give a short clip the expected duration, so only the offset shows its end.
        if self.required_seconds and (not match or last_frame.time < match.offset + self.required_seconds):
            raise IncompleteClipError
        if not match:
            return None
        thumbnail = yield from self._create_thumbnail(match.track, last_frame)
        report = TrackReport(
            track=match.track,
            epoch=self.start_time - match.offset,
            ref=self.ref,
            erasure_count=erasure_count,
            thumbnail=thumbnail,
            zones=self.zones.list_entered(match.track.path, size),
        )
        writer.add_event(_add_decision(report, embedded, recognizer) if match.track.walks else report)
        # Where a track was split, Frigate may have followed two people too, and seen the other one's face.
        return replace(match, is_certain=match.is_certain and len(parts) == len(tracks))

    def _extract_tracks(self, gait: Gait) -> Generator[None, None, tuple[list[Track], Frame]]:
        """Return the clip's tracks and its last frame."""
        stages, tracks = gait.context.walk_extractor.stages, []
        pipeline = stages.create_pipeline(zones=self.zones, on_demand=not gait.all_frames)
        with closing(iter(self.video)) as frames:
            for frame in frames:
                with limit_blas_threads():
                    tracks += pipeline.push(frame)
                yield
        return number_tracks(tracks + pipeline.finish()), frame

    def _create_thumbnail(self, track: Track, sample_frame: Frame) -> Generator[None, None, Thumbnail]:
        """Decode the clip again, up to the best view of `track`. `sample_frame` provides the frame size."""
        views = (Thumbnail.from_frame(replace(sample_frame, time=row[0]), track, False) for row in track.path)
        best_view = max(views, key=lambda view: view.quality)
        if self.stores_thumbnail:
            with closing(iter(self.video)) as frames:
                for index, frame in enumerate(frames):
                    if frame.time >= best_view.time - 0.002:  # track times are in milliseconds
                        return Thumbnail.from_frame(frame, track)
                    if index % 8 == 0:
                        yield
        return best_view


@limit_blas_threads()
def _add_decision(report: TrackReport, embedded: EmbeddedInput, recognizer: Recognizer) -> TrackReport:
    """Search with the track of `report` and with those in view beside it, which compete for its name."""
    track, embed_perturbed = report.track, recognizer.context.model.embed_perturbed_walks
    others = [other for other in embedded.usable if other is not track and other.overlaps(track)]
    # A stored track always has perturbed embeddings, so that scoring it again needs no network.
    probe = replace(embedded.create_probe(track), perturbed_embeddings=embed_perturbed(track.walks))
    rankings = [recognizer.rank_gallery(probe)] + [
        recognizer.rank_candidates(embedded.create_probe(other), partial(embed_perturbed, other.walks))
        for other in others
    ]
    decision = recognizer.decide_matches(rankings, [track, *others])[0]
    return replace(
        report, ranking=rankings[0], decision=decision, embeddings=embedded.embeddings[track.number]
    )
