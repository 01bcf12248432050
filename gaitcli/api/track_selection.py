"""Selects the tracks of an input that show the person to enrol."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.errors import InputError, UsageError
from gaitcli.perception.boxes import MIN_SAME_PATH_IOU, compute_path_iou
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import Track, has_concurrent_tracks
from gaitcli.recognition.calibration import Calibration
from gaitcli.recognition.decision import Hit

# A shorter track is a spurious detection or a person at the edge of the frame, and cannot be the subject.
MIN_SUBJECT_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class TrackAmbiguity:
    """An input (`reading`) whose usable tracks may not all show the subject, and the reason (`why`)."""

    reading: EmbeddedInput
    why: str


class WhichTrack(UsageError):
    """An input may show more than one person, so nothing was stored.

    Attributes:
        doubts: One entry for each ambiguous input.
        sequential: Whether each has several usable tracks that never overlap, so that `all_tracks` applies.
    """

    def __init__(self, doubts: list[TrackAmbiguity]) -> None:
        self.doubts = doubts
        self.sequential = all(
            len(doubt.reading.usable) > 1 and not has_concurrent_tracks(doubt.reading.usable)
            for doubt in doubts
        )
        causes = "; ".join(f"{doubt.reading.video}: {doubt.why}" for doubt in doubts)
        alternative = ", or all tracks if they show one person" if self.sequential else ""
        super().__init__(
            f"{causes}. Nothing was stored: select the tracks to enrol{alternative}",
            parameters=("tracks", "all_tracks") if self.sequential else ("tracks",),
        )


def resolve_input(label: str | None, inputs: Sequence[str]) -> str:
    """Return the one of `inputs` that has the path, or else the file name, `label`.

    If `label` is None, `inputs` must have one element.

    Raises:
        UsageError: No input matches, or several do.
    """
    matches = list(inputs)
    if label:
        matches = [path for path in inputs if Path(path).resolve() == Path(label).resolve()]
        matches = matches or [path for path in inputs if Path(path).name == label]
    if not matches:
        raise UsageError(f"the track selection names none of the inputs: {label!r}", parameters=("tracks",))
    if len(matches) > 1:
        message = f"the track selection fits several inputs; specify one, as in {matches[0]}:1"
        raise UsageError(message, parameters=("tracks",))
    return matches[0]


def resolve_track(reference: int | str, inputs: Sequence[str]) -> tuple[str, int]:
    """Return the one of `inputs` and the track number that `reference`, N or "VIDEO:N", denotes.

    Raises:
        UsageError: `reference` is malformed, or does not denote exactly one input.
    """
    if not (match := re.fullmatch(r"(?:(.+):)?([0-9]{1,9})", str(reference), re.DOTALL)):
        raise UsageError(
            f"a track must be a number N or 'VIDEO:N', got {reference!r}", parameters=("tracks",)
        )
    return resolve_input(match[1], inputs), int(match[2])


def get_usable_track(embedded: EmbeddedInput, number: int) -> Track:
    """Return track `number` of `embedded`.

    Raises:
        UsageError: There is no such track.
        InputError: The track contains no usable walk.
    """
    track = next((track for track in embedded.perception.tracks if track.number == number), None)
    if track is None:
        usable_numbers = ", ".join(str(track.number) for track in embedded.usable)
        raise UsageError(f"{embedded.video} has no track {number}; its usable tracks are {usable_numbers}")
    if not track.walks:
        raise InputError(f"track {number} has no usable walk: {track.reason}")
    return track


def find_renumbered_track(
    embedded: EmbeddedInput, search_tracks: Sequence[Track], numbers: Collection[int]
) -> str | None:
    """Return why one of the track `numbers` is ambiguous, or None if none is.

    A search segments fewer frames, so in a crowd its `search_tracks` can be numbered differently.
    """
    tracks = {track.number: track for track in embedded.perception.tracks}
    for searched in (track for track in search_tracks if track.number in numbers):
        track = tracks.get(searched.number)
        overlap = compute_path_iou(track.path, searched.path) if track and track.overlaps(searched) else 0
        if overlap < MIN_SAME_PATH_IOU:
            return f"track {searched.number} of the earlier search is numbered differently for enrolment"
    return None


def find_track_ambiguity(embedded: EmbeddedInput, calibration: Calibration | None) -> str | None:
    """Return why the usable tracks of `embedded` may not all show the subject, or None if they do.

    Consecutive tracks are compared with each other, which requires a `calibration`.
    """
    tracks = embedded.usable
    if has_concurrent_tracks(tracks):
        return "several people walk at once"
    for other in embedded.perception.tracks:
        if not other.walks and any(_may_be_subject(other, track) for track in tracks):
            return f"track {other.number} may be the person meant, but is {other.reason}"
    # Each track is compared with all earlier ones pooled, because pairwise tests would multiply false alarms.
    for index in range(1, len(tracks)):
        if calibration is None:
            return "an uncalibrated model cannot determine whether the tracks show one person"
        probe = embedded.create_probe(tracks[index])
        hit = Hit.from_probe(probe, embedded.create_enrolled_person(tracks[:index]), calibration)
        if calibration.indicates_different_people(hit.z, probe):
            return f"tracks {tracks[index - 1].number} and {tracks[index].number} look like different people"
    return None


def _may_be_subject(unusable: Track, usable: Track) -> bool:
    """Return whether `unusable` may be the poorly filmed subject, and `usable` only a passer-by."""
    seconds, height_ratio = unusable.end - unusable.start, unusable.median_height / usable.median_height
    if unusable.reason == DropReason.TOO_SMALL or seconds < MIN_SUBJECT_SECONDS:
        return False
    if unusable.reason == DropReason.NOT_WALKING:  # A bystander, unless large in the frame and moving.
        displacement = max(abs(point[1] - unusable.path[0][1]) for point in unusable.path)
        return height_ratio > 1.3 and displacement > unusable.median_height
    overlap_seconds = min(usable.end, unusable.end) - max(usable.start, unusable.start)
    is_comparable = height_ratio > 0.9 and seconds >= min(usable.end - usable.start, 2)
    return overlap_seconds >= MIN_SUBJECT_SECONDS or is_comparable
