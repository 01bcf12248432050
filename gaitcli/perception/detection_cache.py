"""Serialization of a video's boxes, masks and keypoints, each of which is a separate cache entry."""

from itertools import pairwise

import numpy as np

from gaitcli.perception.detection import Detection, FrameDetections, LocalizedFrame, Mask
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.zones import Zones
from gaitcli.video.frame import Frame
from gaitcli.walk import JOINT_COUNT

Arrays = dict[str, np.ndarray]


class ReplayLocalizer:
    """A `PersonLocalizer` that pairs each frame with its cached detections from `records`."""

    def __init__(self, records: list[FrameDetections]) -> None:
        self._records_by_time = {record.time: record for record in records}
        self.zones = Zones()  # ignored: only whole frames are cached

    def push(self, frame: Frame, provided_boxes: np.ndarray | None = None) -> list[LocalizedFrame]:
        return [(frame, self._records_by_time.get(frame.time) or FrameDetections.from_frame(frame))]

    def peek_buffered_frames(self) -> list[LocalizedFrame]:
        return []

    def finish(self) -> list[LocalizedFrame]:
        return []


def list_detections(records: list[FrameDetections]) -> list[Detection]:
    """Return the detections of all `records` in order, which is also their order in a cache entry."""
    return [detection for record in records for detection in record.detections]


def pack_boxes(records: list[FrameDetections]) -> Arrays:
    """Return `records`, without masks and keypoints, as named arrays."""
    detections = list_detections(records)
    counts = [(len(record.detections), *record.size, *record.source_size) for record in records]
    return {
        "times": np.array([record.time for record in records]),
        "counts": np.array(counts, np.int32),
        "backdrops": np.array([record.background for record in records], np.float32),
        "boxes": np.array([detection.box for detection in detections], np.float32),
        "scores": np.array([detection.score for detection in detections]),
        "colours": np.array([detection.colours for detection in detections], np.float32),
        "skip_reasons": np.array([detection.skip_reason or "" for detection in detections], str),
    }


def unpack_boxes(arrays: Arrays) -> list[FrameDetections]:
    """Restore the records that `pack_boxes` turned into `arrays`."""
    reasons = [DropReason(reason) if reason else None for reason in arrays["skip_reasons"].tolist()]
    columns = zip(arrays["boxes"], arrays["scores"].tolist(), arrays["colours"], reasons, strict=True)
    detections = (
        Detection(box=box, score=score, colours=colours, skip_reason=reason)
        for box, score, colours, reason in columns
    )
    rows = zip(arrays["times"].tolist(), arrays["counts"].tolist(), arrays["backdrops"], strict=True)
    return [
        FrameDetections(
            time=time,
            size=(width, height),
            source_size=(source_width, source_height),
            detections=[next(detections) for _ in range(count)],
            background=background,
        )
        for time, (count, width, height, source_width, source_height), background in rows
    ]


def _pack_masks(detections: list[Detection]) -> Arrays:
    masks = [detection.mask or Mask(np.zeros(4, np.float32), (0, 0), b"") for detection in detections]
    return {
        "boxes": np.array([mask.box for mask in masks], np.float32),
        "shapes": np.array([mask.shape for mask in masks], np.int32),
        "ends": np.cumsum([len(mask.packed) for mask in masks], dtype=np.int64),
        "packed": np.frombuffer(b"".join(mask.packed for mask in masks), np.uint8),
        "faults": np.array([detection.image_fault or "" for detection in detections], str),
    }


def _unpack_masks(arrays: Arrays, detections: list[Detection]) -> None:
    packed, spans = arrays["packed"].tobytes(), pairwise([0, *arrays["ends"].tolist()])
    rows = zip(detections, arrays["boxes"], arrays["shapes"].tolist(), spans, strict=True)
    for detection, box, (height, width), (start, end) in rows:
        detection.mask = Mask(box, (height, width), packed[start:end]) if end > start else None
    for detection, fault in zip(detections, arrays["faults"].tolist(), strict=True):
        detection.image_fault = DropReason(fault) if fault else None


def _pack_keypoints(detections: list[Detection]) -> Arrays:
    missing = np.full((JOINT_COUNT, 3), np.nan)
    keypoints = [missing if detection.keypoints is None else detection.keypoints for detection in detections]
    return {"keypoints": np.array(keypoints, np.float32)}


def _unpack_keypoints(arrays: Arrays, detections: list[Detection]) -> None:
    for detection, keypoints in zip(detections, arrays["keypoints"], strict=True):
        detection.keypoints = None if np.isnan(keypoints[0, 0]) else keypoints


# By stage name. An unpacker sets the stage's field on the detections in place.
PACKERS = {"segment": _pack_masks, "pose": _pack_keypoints}
UNPACKERS = {"segment": _unpack_masks, "pose": _unpack_keypoints}
