"""The regions of the ground in which people are tracked."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from gaitcli.errors import UsageError
from gaitcli.perception import boxes
from gaitcli.video.frame import Size

Polygons = Mapping[str, Sequence[Sequence[float]]]


class Zones:
    """Named `polygons` of [x, y] points from 0 to 1, tested at a person's feet: the box's bottom centre.

    Without polygons the object is false, and it contains every position.

    Raises:
        UsageError: A polygon has fewer than three points, a point outside 0 to 1, or no area.
    """

    def __init__(self, polygons: Polygons | None = None) -> None:
        if not isinstance(polygons, Mapping | None):
            raise UsageError(f"zones must map names to polygons, got {polygons!r}", parameters=("zones",))
        self._points = {
            str(name): _validate_polygon(name, points) for name, points in (polygons or {}).items()
        }

    def __bool__(self) -> bool:
        return bool(self._points)

    @property
    def polygons(self) -> dict[str, list[tuple[float, float]]]:
        """The points of each zone, by name."""
        return {name: [(x, y) for x, y in points.tolist()] for name, points in self._points.items()}

    def contains_feet(self, box: np.ndarray, frame_size: Size, margin: float = 0) -> bool:
        """Return whether the person in `box` is in a zone, or within `margin` body heights of one."""
        return not self or any(
            _contains_feet(points, box, frame_size, margin) for points in self._points.values()
        )

    def list_entered(self, path: Sequence[Sequence[float]], source_size: Size) -> list[str]:
        """Return the names of the zones that `path` (as `Track.path`) entered in a frame of `source_size`."""
        return [
            name
            for name, points in self._points.items()
            if any(_contains_feet(points, np.array(row[1:]), source_size, 0) for row in path)
        ]

    def draw_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return uint8 `shape` (rows, columns), which is 1 in the zones and 0 elsewhere."""
        mask = np.zeros(shape, np.uint8)
        for points in self._points.values():
            cv2.fillPoly(mask, [np.round(points * shape[::-1]).astype(np.int32)], 1)
        return mask


def _contains_feet(points: np.ndarray, box: np.ndarray, frame_size: Size, margin: float) -> bool:
    feet = np.clip([(box[0] + box[2]) / 2, box[3]], 0, frame_size)
    signed_distance = cv2.pointPolygonTest((points * frame_size).astype(np.float32), feet.tolist(), True)
    return signed_distance >= -margin * boxes.get_height(box)


def _validate_polygon(name: str, points: object) -> np.ndarray:
    try:
        array = np.array(points, float)
    except TypeError, ValueError:
        array = np.empty(0)
    if array.shape[1:] != (2,) or len(array) < 3 or not ((array >= 0) & (array <= 1)).all():
        message = f"zone {name!r} must be three or more [x, y] points from 0 to 1, got {points!r}"
        raise UsageError(message, parameters=("zones",))
    if np.linalg.matrix_rank(array - array[0], tol=1e-9) < 2:
        raise UsageError(f"zone {name!r} has no area: its points are collinear", parameters=("zones",))
    return array
