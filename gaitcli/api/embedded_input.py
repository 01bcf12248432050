"""The features of one input, ready for enrolment or search."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gaitcli.cache import compute_digest
from gaitcli.perception.reasons import REMEDIES, DropReason
from gaitcli.perception.results import PerceptionResult, Track, number_tracks
from gaitcli.recognition.decision import EnrolledPerson
from gaitcli.recognition.identity_switch import split_track
from gaitcli.recognition.score import Probe
from gaitcli.walk import FPS

FRAMES_LABEL = "<frames>"  # Replaces the path of an input that is an iterable of frames.


@dataclass(frozen=True, kw_only=True)
class EmbeddedInput:
    """The tracks of one input and their embeddings.

    Attributes:
        video: The input path as provided, or `FRAMES_LABEL`.
        segmenter_type: The type of segmenter that produced the silhouettes.
        perception: The tracks and their walks.
        embeddings: float32 [walks, dimensions] for each usable track, by track number.
        perturbed_embeddings: `Probe.perturbed_embeddings` by track number. Empty unless requested.
        fps: The frame rate that the caller provided.
        rotate: The degrees by which each frame was turned clockwise.
        on_demand: Whether only the gait cycles that a search needs were requested.
        use_cache: Whether results derived from this input may be cached.
        parent_numbers: After `split_tracks`, the number that perception gave each track, by its new number.
    """

    video: str
    segmenter_type: str
    perception: PerceptionResult
    embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    perturbed_embeddings: dict[int, np.ndarray] = field(default_factory=dict)
    fps: float | None = None
    rotate: int = 0
    on_demand: bool = False
    use_cache: bool = False
    parent_numbers: dict[int, int] = field(default_factory=dict)

    @property
    def usable(self) -> list[Track]:
        """The tracks that contain a walk."""
        return [track for track in self.perception.tracks if track.walks]

    def split_tracks(self, switches: Mapping[int, list[float]]) -> EmbeddedInput:
        """Split the tracks at the times in `switches`, by track number, and number all of them again."""
        if not switches:
            return self
        perception = self.perception
        parts = [
            part for track in perception.tracks for part in split_track(track, switches.get(track.number, []))
        ]
        parts.sort(key=lambda part: part.path[0])  # the order of `number_tracks`
        cache_key = perception.cache_key and compute_digest(perception.cache_key, sorted(switches.items()))
        return replace(
            self,
            perception=replace(perception, tracks=number_tracks(parts), cache_key=cache_key),
            parent_numbers={number: part.number for number, part in enumerate(parts, 1)},
        )

    def find_track(self, parent_number: int, time: float) -> Track:
        """After a split, return the part at `time` of the track that perception numbered `parent_number`."""
        tracks = self.perception.tracks
        parts = [
            tracks[number - 1] for number, parent in self.parent_numbers.items() if parent == parent_number
        ]
        started_parts = [part for part in parts if part.start <= time + 0.5 / FPS]
        return started_parts[-1] if started_parts else parts[0]

    def create_probe(self, *tracks: Track) -> Probe:
        """Pool usable `tracks` of one person into a probe."""
        walks = [walk for track in tracks for walk in track.walks]
        embeddings = np.concatenate([self.embeddings[track.number] for track in tracks])
        longest_track = max(tracks, key=lambda track: track.walking_seconds)
        perturbed_embeddings = self.perturbed_embeddings.get(longest_track.number)
        return Probe.from_walks(walks, embeddings, self.segmenter_type, perturbed_embeddings)

    def create_enrolled_person(self, tracks: Sequence[Track]) -> EnrolledPerson:
        """Represent usable `tracks` of one person as a gallery would."""
        return EnrolledPerson(
            name=self.video,
            embeddings=np.concatenate([self.embeddings[track.number] for track in tracks]),
            seconds=np.array([walk.seconds for track in tracks for walk in track.walks]),
            segmenter_types=frozenset([self.segmenter_type]),
        )

    @property
    def error(self) -> str | None:
        """Why the input has no usable walk, with any remedies. None if it has one."""
        if self.usable:
            return None
        if not self.perception.tracks:
            return "nobody was found in it"
        reasons = Counter(track.reason for track in self.perception.tracks if track.reason)
        remedies = "".join(f"; {REMEDIES[reason]}" for reason in reasons if reason in REMEDIES)
        if len(reasons) == 1:
            return f"no usable walk: {next(iter(reasons))}{remedies}"
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        return f"no usable walk in its {reasons.total()} tracks: {counts}{remedies}"

    @property
    def error_parameters(self) -> tuple[str, ...]:
        """The parameters that the remedies in `error` refer to."""
        is_slow_motion = any(track.reason == DropReason.SLOW_MOTION for track in self.perception.tracks)
        return ("fps",) if is_slow_motion else ()
