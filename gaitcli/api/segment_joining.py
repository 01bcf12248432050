"""Identifies people in many inputs, treating a recorder's consecutive segments as one video.

Each file is first processed alone, which is parallel and stays cached when the recorder adds files. Only the
segments with a person near their common boundary are then processed again as one.
"""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import cast

import numpy as np

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.recognizer import Identification, Recognizer
from gaitcli.api.sources import Source, get_error_reason, get_source_label, redact_source
from gaitcli.cache import UNATTRIBUTED_TAG, compute_digest
from gaitcli.cores import limit_blas_threads
from gaitcli.errors import InputError
from gaitcli.perception.results import Track
from gaitcli.video.segment_names import SegmentName, parse_segment_name

BOUNDARY_MARGIN_SECONDS = 2.5  # a track this near a boundary may cross it undetected, entering or leaving
CONTINUITY_VERSION = 1  # increment it when `is_continuous` changes
FRIGATE_SEGMENT_SECONDS = 10
SUBSTREAM_NOTE = "skipped: the camera's main stream has the same footage"


def identify_inputs(
    recognizer: Recognizer,
    sources: Sequence[Source],
    extract_inputs: Callable[[list[Source]], Generator[EmbeddedInput | InputError]],
) -> Iterator[Identification]:
    """Yield one result for each of `sources`, in order.

    Args:
        recognizer: Searches the gallery. Its extractor processes joined segments.
        sources: The inputs.
        extract_inputs: Yields the features or the error of each input in a list, processed alone.
    """
    labels = [get_source_label(source) for source in sources]
    skipped = _find_duplicate_substreams([parse_segment_name(Path(label)) for label in labels])
    indices = [index for index in range(len(sources)) if index not in skipped]
    with closing(extract_inputs([sources[index] for index in indices])) as features:
        results = _SegmentJoiner(recognizer, [labels[index] for index in indices], features).identify_inputs()
        for index, label in enumerate(labels):
            yield Identification(video=label, notes=[SUBSTREAM_NOTE]) if index in skipped else next(results)


def _find_duplicate_substreams(names: Sequence[SegmentName]) -> set[int]:
    """Return the indices of the `names` that are Frigate's sub-stream copies of other `names`."""
    main_segments = {(name.series, name.position) for name in names if name.camera and not name.is_substream}
    shifts = range(1 - FRIGATE_SEGMENT_SECONDS, FRIGATE_SEGMENT_SECONDS)
    return {
        index
        for index, name in enumerate(names)
        if name.is_substream
        and any((name.series, name.position + shift) in main_segments for shift in shifts)
    }


class _SegmentJoiner:
    """Converts the features of separately processed inputs into their identifications.

    Args:
        recognizer: Searches the gallery.
        labels: The label of each input.
        results: The features or the error of each input, in order. It is consumed only as far as needed.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        labels: Sequence[str],
        results: Iterator[EmbeddedInput | InputError],
    ) -> None:
        self._recognizer, self._extractor, self._labels = recognizer, recognizer.extractor, labels
        self._results = enumerate(results)
        self._unidentified: dict[int, EmbeddedInput | InputError] = {}
        self._names = names = [parse_segment_name(Path(label)) for label in labels]
        order = sorted(
            range(len(names)), key=lambda i: (names[i].series, names[i].is_substream, names[i].position)
        )
        # The boundaries that have not been examined.
        self._next_indices = {i: j for i, j in pairwise(order) if names[i].series == names[j].series}
        self._previous_indices = {j: i for i, j in self._next_indices.items()}

    def identify_inputs(self) -> Iterator[Identification]:
        """Yield one result for each input, in order."""
        identifications: dict[int, Identification] = {}
        for index, label in enumerate(self._labels):
            if index not in identifications:
                group = self._find_group(index)
                if isinstance(error := self._get_result(index), InputError):
                    yield Identification(video=redact_source(label), error=get_error_reason(error, label))
                    continue
                segments = [cast(EmbeddedInput, self._unidentified.pop(member)) for member in group]
                identifications.update(zip(group, self._identify_segments(segments), strict=True))
            yield identifications.pop(index)

    def _get_result(self, index: int) -> EmbeddedInput | InputError:
        while index not in self._unidentified:
            self._unidentified.update([next(self._results)])
        return self._unidentified[index]

    def _find_group(self, index: int) -> list[int]:
        """Return `index` and the inputs that a person connects to it, in time order."""
        group = [index]
        while group[0] in self._previous_indices and self._examine_boundary(self._previous_indices[group[0]]):
            group.insert(0, self._previous_indices[group[0]])
        while (next_index := self._next_indices.get(group[-1])) is not None and self._examine_boundary(
            group[-1]
        ):
            group.append(next_index)
        return group

    def _examine_boundary(self, index: int) -> bool:
        """Return whether a person may cross from input `index` into the next. A second call returns False."""
        if (next_index := self._next_indices.pop(index, None)) is None:
            return False
        name, first = self._names[index], self._get_result(index)
        if isinstance(first, InputError):
            return False
        if not name.is_followed_by(self._names[next_index], first.perception.seconds):
            return False
        if isinstance(second := self._get_result(next_index), InputError):
            return False
        distances = [first.perception.seconds - track.end for track in first.perception.tracks]
        distances += [track.start for track in second.perception.tracks]
        is_occupied = any(distance < BOUNDARY_MARGIN_SECONDS for distance in distances)
        return is_occupied and self._check_continuity(name, first, second)

    def _check_continuity(self, name: SegmentName, first: EmbeddedInput, second: EmbeddedInput) -> bool:
        """Return the result of `is_continuous`, which is cached so that a repeated search decodes nothing."""
        cache, content_hash = self._extractor.context.cache, first.perception.content_hash
        parts = second.perception.content_hash, first.fps, name.start_time is None
        key = compute_digest("continuity", CONTINUITY_VERSION, *parts)
        if cache and (entry := cache.load(content_hash, key)):
            return bool(entry["is_continuous"])
        from gaitcli.video.segments import SegmentFile, is_continuous

        try:
            last_frames = SegmentFile(Path(first.video), first.fps).read_last_frames()
            first_frames = SegmentFile(Path(second.video), first.fps).read_first_frames()
        except InputError:  # a directory of images, or a file that the recorder has deleted since
            return False
        result = is_continuous(name, last_frames, first_frames)
        if cache:
            cache.store(content_hash, key, {"is_continuous": np.array(result)})
        return result

    def _identify_segments(self, segments: list[EmbeddedInput]) -> list[Identification]:
        if len(segments) > 1:
            try:
                joined = self._extract_joined_features(segments)
            except InputError as error:
                note = f"a walk may be cut: the adjacent segments could not be joined ({error})"
                results = map(self._recognizer.identify_tracks, segments)
                return [replace(result, notes=[*result.notes, note]) for result in results]
            for segment in segments:  # their own entries hold parts of tracks that are not searched
                self._recognizer.tag_input(segment, UNATTRIBUTED_TAG)
            return _split_identification(self._recognizer.identify_tracks(joined), joined, segments)
        return [self._recognizer.identify_tracks(segments[0])]

    @limit_blas_threads()
    def _extract_joined_features(self, segments: list[EmbeddedInput]) -> EmbeddedInput:
        extractor, first = self._extractor, segments[0]
        walk_extractor = extractor.context.walk_extractor
        paths = [Path(segment.video) for segment in segments]
        content_hash = compute_digest("joined", *(segment.perception.content_hash for segment in segments))
        video = walk_extractor.open_segments(paths, content_hash, first.fps, first.rotate, first.on_demand)
        label = f"{paths[0].name} to {paths[-1].name}"
        perception = walk_extractor.process_video(
            video, lambda completed, total: extractor.progress(completed, total, label)
        )
        return extractor.split_and_embed(replace(first, perception=perception), perturb=False)


def _split_identification(
    result: Identification, joined: EmbeddedInput, segments: list[EmbeddedInput]
) -> list[Identification]:
    """Return the part of `result` for each of `segments`: the tracks that start in it, with its own times."""
    offsets = [0.0, *accumulate(segment.perception.seconds for segment in segments[:-1])]
    tracks = joined.perception.tracks

    def find_segment(seconds: float) -> int:
        return max(bisect_right(offsets, seconds + 0.001) - 1, 0)

    spans = [(find_segment(track.start), find_segment(track.last_frame_time)) for track in tracks]
    parts = []
    for index, (segment, offset) in enumerate(zip(segments, offsets, strict=True)):
        own_tracks, answers, continued_tracks, notes = [], [], [], []
        for track, answer, (first, last) in zip(tracks, result.tracks, spans, strict=True):
            if first == index:
                own_tracks.append(shifted := _shift_track(track, -offset))
                start, end = round(shifted.start, 2), round(shifted.end, 2)
                answers.append(replace(answer, start=start, end=end, path=shifted.path))
            elif first < index <= last:
                continued_tracks.append(track)
                notes.append(
                    f"track {track.number} continues from {segments[first].video}, and is reported there"
                )
        # A file in which nobody was tracked has notes on why, which joining may have made false.
        if segment.perception.tracks or not (own_tracks or continued_tracks):
            notes = segment.perception.notes + notes
        perception = replace(segment.perception, tracks=own_tracks, notes=notes, cache_key=None)
        embedded = replace(joined, video=segment.video, perception=perception)
        is_explained = any(track.walks or not own_tracks for track in continued_tracks)
        numbers = {track.number for track in own_tracks}
        parts.append(
            Identification(
                video=segment.video,
                error=None if is_explained else embedded.error,
                tracks=answers,
                notes=notes,
                recorded=perception.recorded,
                embedded_input=embedded,
                rankings={
                    number: ranking for number, ranking in result.rankings.items() if number in numbers
                },
            )
        )
    return parts


def _shift_track(track: Track, seconds: float) -> Track:
    return replace(
        track,
        start=max(track.start + seconds, 0.0),
        end=track.end + seconds,
        walk_starts=[start + seconds for start in track.walk_starts],
        path=[[round(max(time + seconds, 0.0), 3), *box] for time, *box in track.path],
    )
