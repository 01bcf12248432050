"""Converts an input into tracks, walks and embeddings. It does not use a gallery."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.api.model_context import ModelContext
from gaitcli.api.sources import Source, get_source_label, reject_url
from gaitcli.cache import compute_digest
from gaitcli.cores import limit_blas_threads
from gaitcli.errors import InputError, UsageError
from gaitcli.perception.results import PerceptionResult, Track
from gaitcli.recognition.identity_switch import SWITCH_VERSION, SwitchDetector
from gaitcli.recognition.shape_perturbation import create_perturbed_walks
from gaitcli.recognition.window_cache import WindowCache
from gaitcli.walk import FPS, USER_MASK_TYPE

logger = logging.getLogger(__name__)

# Called with the completed amount, the total if it is known, and a label.
Progress = Callable[[float, float | None, str], None]


def ignore_progress(completed: float, total: float | None, label: str) -> None:
    """Discard a progress report."""


@dataclass(frozen=True)
class FeatureExtractor:
    """Extracts features with the models of `context`, and reports to `progress` while it processes frames."""

    context: ModelContext
    progress: Progress = ignore_progress
    rotate: int = 0  # degrees clockwise, applied to every frame
    on_demand: bool = False  # segments only the gait cycles that a search needs

    @limit_blas_threads()
    def extract_features(
        self,
        source: Source,
        silhouettes: bool = False,
        fps: float | None = None,
        *,
        use_cache: bool = True,
        perturb: bool = False,
    ) -> EmbeddedInput:
        """Find the tracks in an input, split those whose walker changes, and embed their walks.

        Args:
            source: A path, or an iterable of frames.
            silhouettes: Whether `source` is a directory of mask images.
            fps: The frame rate, which overrides the input's own timestamps.
            use_cache: Whether the cache may be read and written for this input.
            perturb: Whether to compute the perturbed embeddings of every usable track too.

        Raises:
            InputError: The input is unreadable.
            UsageError: `silhouettes` is set for frames, or `fps` is invalid.
        """
        perception = self._extract_walks(source, silhouettes, fps, use_cache)
        embedded = EmbeddedInput(
            video=get_source_label(source),
            segmenter_type=USER_MASK_TYPE if silhouettes else self.context.walk_extractor.segmenter_type,
            perception=perception,
            fps=fps,
            rotate=self.rotate,
            on_demand=self.on_demand,
            use_cache=use_cache,
        )
        logger.debug("found %d tracks, %d usable", len(perception.tracks), len(embedded.usable))
        return self.split_and_embed(embedded, perturb)

    def load_search_tracks(self, source: Source, silhouettes: bool, fps: float | None) -> list[Track]:
        """Return the tracks that a search reported for `source`, if only that search is in the cache."""
        if silhouettes or not isinstance(source, str) or not self.context.cache or not Path(source).is_file():
            return []
        is_searched, is_complete = (
            self.context.walk_extractor.open_video(Path(source), fps, True, self.rotate, mode).cached_result
            for mode in (True, False)
        )
        if not is_searched or is_complete:
            return []
        return replace(self, on_demand=True).extract_features(source, fps=fps).perception.tracks

    def split_and_embed(self, embedded: EmbeddedInput, perturb: bool) -> EmbeddedInput:
        """Split the tracks of `embedded` whose walker changes, and call `add_embeddings`."""
        window_cache = WindowCache(self.context.model.embed_walks)
        embedded = embedded.split_tracks(self._find_switches(embedded, window_cache))
        return self.add_embeddings(embedded, perturb, window_cache)

    def add_embeddings(
        self, embedded: EmbeddedInput, perturb: bool, window_cache: WindowCache | None = None
    ) -> EmbeddedInput:
        """Return a copy of `embedded` with embeddings and, if `perturb` is true, perturbed embeddings.

        The windows in `window_cache` are not embedded again.
        """
        return replace(
            embedded,
            embeddings=self.embed_tracks(embedded, embedded.usable, False, window_cache),
            perturbed_embeddings=self.embed_tracks(embedded, embedded.usable, True) if perturb else {},
        )

    def embed_tracks(
        self,
        embedded: EmbeddedInput,
        tracks: Sequence[Track],
        perturb: bool,
        window_cache: WindowCache | None = None,
    ) -> dict[int, np.ndarray]:
        """Embed usable `tracks` of the input `embedded`, or load the result from the cache.

        Returns:
            By track number, float32 [walks, dimensions]. If `perturb` is true, the embeddings of the track's
            two perturbed walks instead.
        """
        perception, model = embedded.perception, self.context.model
        cache = self.context.cache if tracks and embedded.use_cache and perception.cache_key else None
        key = compute_digest("copies" if perturb else "vectors", perception.cache_key, model.hash)
        arrays = (cache and cache.load(perception.content_hash, key)) or {}
        if missing := [track for track in tracks if str(track.number) not in arrays]:
            groups = [create_perturbed_walks(track.walks) if perturb else track.walks for track in missing]
            if window_cache:
                results = [window_cache.embed_walks(group) for group in groups]
            else:
                results = model.embed_groups(groups)
            arrays |= {str(track.number): result for track, result in zip(missing, results, strict=True)}
            if cache:
                cache.store(perception.content_hash, key, arrays)
        return {track.number: arrays[str(track.number)] for track in tracks}

    def _find_switches(self, embedded: EmbeddedInput, window_cache: WindowCache) -> dict[int, list[float]]:
        """Return the times at which each track's walker changes, by track number. It needs a calibration."""
        perception, model, tracks = embedded.perception, self.context.model, embedded.usable
        cache = self.context.cache if tracks and embedded.use_cache and perception.cache_key else None
        if not tracks or not (calibration := model.get_calibration(embedded.segmenter_type)):
            return {}
        key = compute_digest("switches", SWITCH_VERSION, perception.cache_key, model.hash)
        if not (arrays := cache and cache.load(perception.content_hash, key)):
            window_cache.embed_walks([walk for track in tracks for walk in track.walks])  # in large batches
            has_user_masks = embedded.segmenter_type == USER_MASK_TYPE
            detector = SwitchDetector(window_cache.embed_windows, calibration, has_user_masks)
            arrays = {str(track.number): np.array(detector.find_switches(track)) for track in tracks}
            if cache:
                cache.store(perception.content_hash, key, arrays)
        return {int(number): times.tolist() for number, times in arrays.items() if len(times)}

    def _extract_walks(
        self, source: Source, silhouettes: bool, fps: float | None, use_cache: bool
    ) -> PerceptionResult:
        """Run perception. If frames must be processed, the gait model loads in the background meanwhile."""
        extractor, model, label = self.context.walk_extractor, self.context.model, get_source_label(source)
        if not label:  # `Path("")` would be the working directory.
            raise InputError("the input path is empty")
        reject_url(label)

        def report_progress(completed: float, total: float | None) -> None:
            self.progress(completed, total, Path(label).name)

        report_progress(0, None)
        if not isinstance(source, str):
            if silhouettes:
                raise UsageError("silhouettes=True requires a directory of masks, got frames")
            model.preload()
            frame_rate = FPS if fps is None else fps
            result = extractor.extract_from_frames(
                source, frame_rate, report_progress, self.rotate, self.on_demand
            )
            if fps is None:
                result.notes.append(f"the frame rate was assumed to be {FPS}; set fps to change it")
            return result
        if silhouettes and self.rotate:
            raise UsageError("rotate applies to videos, not to masks", parameters=("rotate", "silhouettes"))
        if silhouettes:
            return extractor.extract_from_masks(Path(source), fps, use_cache=use_cache)
        video = extractor.open_video(Path(source), fps, use_cache, self.rotate, self.on_demand)
        if video.cached_result is None:
            model.preload()
        return extractor.process_video(video, report_progress)
