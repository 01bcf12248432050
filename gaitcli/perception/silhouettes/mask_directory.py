"""Conversion of one person's mask images to a track. They enter the pipeline at the alignment stage."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import Track
from gaitcli.perception.silhouettes.alignment import align_silhouette
from gaitcli.perception.silhouettes.masks import is_mask, read_mask
from gaitcli.perception.silhouettes.quality import SilhouetteSample, is_truncated
from gaitcli.perception.silhouettes.walk_builder import WalkBuilder
from gaitcli.video.images import is_photograph, read_image
from gaitcli.video.inputs import SourceError

CROP_CHECK_MASK_COUNT = 25  # masks read to distinguish full frames from tight crops


def read_mask_track(files: list[Path], fps: float) -> Track:
    """Return the track of the mask images `files`, which are consecutive frames at `fps`.

    Raises:
        SourceError: An image is unreadable, or the images are not masks.
    """
    if is_photograph(files[len(files) // 2]):
        reason = "these are photographs, not masks; do not set silhouettes"
        raise SourceError(files[0].parent, reason, parameters=("silhouettes",))
    if not any(is_mask(read_image(file)) for file in files[:: max(len(files) // 3, 1)]):
        raise SourceError(
            files[0].parent, "these have shades or colours, as optical flow does, and are not masks"
        )
    masks = map(read_mask, files[:: max(len(files) // CROP_CHECK_MASK_COUNT, 1)])
    height_fractions = [cv2.boundingRect(mask)[3] / len(mask) for mask in masks if mask.any()]
    cropped = bool(height_fractions and np.median(height_fractions) > 0.95)
    return build_track(iter_mask_samples(map(read_mask, files), fps, cropped))


def build_track(samples: Iterable[SilhouetteSample]) -> Track:
    """Return track number 1, built from `samples` in time order. There must be at least one."""
    builder = WalkBuilder()
    for sample in samples:
        builder.add_sample(sample)
    return replace(builder.finish(), number=1)


def iter_mask_samples(masks: Iterable[np.ndarray], fps: float, cropped: bool) -> Iterator[SilhouetteSample]:
    """Yield an aligned or dropped sample for each mask.

    Args:
        masks: Consecutive frames, each uint8 [height, width] with the body at 255.
        fps: Their frame rate.
        cropped: Whether they are tight crops, in which the body touches the edges without being truncated.
    """
    for index, mask in enumerate(masks):
        time, aligned = index / fps, align_silhouette(mask)
        left, top, width, height = cv2.boundingRect(mask)
        body = mask[top : top + height, left : left + width]
        box = np.array([left, top, left + width, top + height], np.float32)
        if aligned is None:
            yield SilhouetteSample(time=time, box=box, drop_reason=DropReason.BAD_MASK)
        elif not cropped and is_truncated(body, box, (mask.shape[1], mask.shape[0])):
            yield SilhouetteSample(time=time, box=box, drop_reason=DropReason.TRUNCATED)
        else:
            yield SilhouetteSample(time=time, box=box, silhouette=aligned[0], has_position=not cropped)
