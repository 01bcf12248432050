"""Searches a gallery with the tracks of a file or a stream."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gaitcli.api.camera_reference import CameraReference
from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.feature_extractor import FeatureExtractor
from gaitcli.cache import UNATTRIBUTED_TAG, Cache
from gaitcli.cores import limit_blas_threads
from gaitcli.gallery.database import Gallery
from gaitcli.gallery.search import GallerySearcher
from gaitcli.perception.results import Track
from gaitcli.recognition.decision import Answer, MatchDecision, Ranking, RejectionReason, decide_matches
from gaitcli.recognition.plausibility import compute_plausibility_floor
from gaitcli.recognition.score import Probe


@dataclass(frozen=True, kw_only=True)
class Identification:
    """The identification result for one input.

    Attributes:
        video: The input path, as provided.
        error: Why the input has no usable walk, or None if it has one.
        tracks: One answer for each track.
        notes: Warnings about the input, such as that the file is truncated.
        recorded: The wall-clock time of the input's start in ISO 8601, if known.
        embedded_input: The extracted features, for reports. None if the input is unreadable.
        rankings: The ranking of each usable track by its number, for reports.
    """

    video: str
    error: str | None = None
    tracks: list[Answer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recorded: str | None = None
    embedded_input: EmbeddedInput | None = field(default=None, repr=False, compare=False)
    rankings: dict[int, Ranking] = field(default_factory=dict, repr=False, compare=False)

    @property
    def names(self) -> list[str]:
        """The names of the identified people, in order of appearance."""
        return list(dict.fromkeys(answer.id for answer in self.tracks if answer.id))

    def as_json(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable record."""
        record = {"video": self.video, "error": self.error, "recorded": self.recorded}
        return record | {"tracks": [asdict(answer) for answer in self.tracks], "notes": self.notes}


class Recognizer:
    """Ranks the people in a gallery for a probe, and decides matches.

    Args:
        gallery: The gallery to search.
        extractor: Provides the models and the progress callback.
        cache: The cache whose entries are tagged for erasure, even if `extractor` does not write to it.
        false_name_rate: The target false positive identification rate (FPIR).

    Attributes:
        camera: The camera from which every probe comes, if it is known.
    """

    def __init__(
        self, gallery: Gallery, extractor: FeatureExtractor, cache: Cache, false_name_rate: float
    ) -> None:
        self.gallery, self.extractor, self.context = gallery, extractor, extractor.context
        self._cache, self.false_name_rate = cache, false_name_rate
        self.camera: CameraReference | None = None

    @cached_property
    def searcher(self) -> GallerySearcher:
        """The index of the gallery's embeddings for the current model."""
        return GallerySearcher(self.gallery, self.context.model.hash, self.context.device)

    def copy_with_rate(self, false_name_rate: float) -> Recognizer:
        """Return a recognizer with another `false_name_rate` that shares the models and the index."""
        recognizer = copy(self)
        recognizer.searcher, recognizer.false_name_rate = self.searcher, false_name_rate
        return recognizer

    def embed_gallery(self) -> None:
        """Embed the enrolled walks that have no embedding for the current model."""
        model = self.context.model
        label = f"Embedding the gallery with {model.name}"
        self.searcher.embed_missing_walks(
            model.embed_walks, lambda completed, total: self.extractor.progress(completed, total, label)
        )

    @limit_blas_threads()
    def rank_gallery(self, probe: Probe) -> Ranking:
        """Return the enrolled people who are most similar to `probe`."""
        self.embed_gallery()
        probe = self.camera.attach_aggregate(probe) if self.camera else probe
        return self.searcher.rank_people(probe, self.context.model.get_calibration(probe.segmenter_type))

    def rank_candidates(self, probe: Probe, embed_perturbed: Callable[[], np.ndarray]) -> Ranking:
        """Rank the gallery for `probe`, and add its perturbed embeddings if they can change the decision.

        They cost as much as a short walk and can only raise the threshold, so `embed_perturbed` is called
        only if the top score reaches the threshold without them.
        """
        ranking = self.rank_gallery(replace(probe, perturbed_embeddings=None))
        if self.decide_matches([ranking])[0].passes_threshold:
            return replace(ranking, probe=replace(ranking.probe, perturbed_embeddings=embed_perturbed()))
        return ranking

    def decide_matches(
        self,
        rankings: Sequence[Ranking],
        tracks: Sequence[Track] = (),
        published: Iterable[tuple[Track, str]] = (),
    ) -> list[MatchDecision]:
        """Call `recognition.decision.decide_matches` with this model's calibration and the target FPIR."""
        lookup = self.context.model.get_calibration
        return decide_matches(rankings, lookup, self.false_name_rate, tracks=tracks, published=published)

    def select_candidate(self, ranking: Ranking, decision: MatchDecision) -> str | None:
        """Return whom to ask the user about for a rejected `ranking`, or None if nobody is plausible."""
        calibration = self.context.model.get_calibration(ranking.probe.segmenter_type)
        if decision.reason in (None, RejectionReason.CONCURRENT_TRACK) or not ranking.hits or not calibration:
            return None
        top = ranking.hits[0]
        return top.name if top.z >= compute_plausibility_floor(calibration) else None

    def tag_input(self, embedded: EmbeddedInput, token: str) -> None:
        """Tag the cache entries of `embedded`, so that forgetting the person with `token` erases them."""
        self._cache.add_tag(embedded.perception.content_hash, token)

    @limit_blas_threads()
    def identify_tracks(self, embedded: EmbeddedInput) -> Identification:
        """Search the gallery with each usable track of `embedded`, and return an answer for every track."""

        def embed_perturbed(track: Track) -> np.ndarray:
            by_track = embedded.perturbed_embeddings or self.extractor.embed_tracks(embedded, [track], True)
            return by_track[track.number]

        rankings = {
            track.number: self.rank_candidates(embedded.create_probe(track), partial(embed_perturbed, track))
            for track in embedded.usable
        }
        for ranking in rankings.values():
            if ranking.hits:  # A rejected top candidate may still be the person in the video.
                self.tag_input(embedded, ranking.hits[0].person.token)
        decisions = self.decide_matches(list(rankings.values()), embedded.usable)
        if any(decision.reason for decision in decisions):
            self.tag_input(embedded, UNATTRIBUTED_TAG)
        decision_by_track = dict(zip(rankings, decisions, strict=True))
        return Identification(
            video=embedded.video,
            error=embedded.error,
            tracks=[
                Answer.from_track(track, rankings.get(track.number), decision_by_track.get(track.number))
                for track in embedded.perception.tracks
            ],
            notes=embedded.perception.notes,
            recorded=embedded.perception.recorded,
            embedded_input=embedded,
            rankings=rankings,
        )
