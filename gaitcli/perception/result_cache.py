"""Cache keys, and the serialization of a `PerceptionResult`. Reading a result needs only NumPy."""

import json

import numpy as np

from gaitcli.cache import compute_digest
from gaitcli.perception.network_selection import STAGE_FIELDS, NetworkSelection
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.results import PerceptionResult, Track
from gaitcli.walk import JOINT_COUNT, PackedWalk

# Increment a stage's version whenever its results change. That also invalidates the stages after it.
STAGE_VERSIONS = {"decode": 3, "detect": 10, "segment": 8, "pose": 3, "align": 6}
_TRACK_FIELDS = ("number", "start", "end", "walk_starts", "reason", "dropped", "path")


class CacheKeys:
    """The cache keys of one input. Each covers its stage's version and weights and the preceding key.

    Attributes:
        content_hash: The hash of the input.
        on_demand: Whether only some gait cycles are segmented. Such entries share no key with complete ones.
        detect: The key of the boxes.
        estimates: The key of the masks and of the keypoints, by the stage names in `STAGE_FIELDS`.
        walks: The key of the `PerceptionResult`.
    """

    def __init__(
        self,
        content_hash: str,
        networks: NetworkSelection,
        fps: float | None,
        rotate: int = 0,
        on_demand: bool = False,
    ) -> None:
        self.content_hash, self.on_demand = content_hash, on_demand and networks.supports_on_demand
        specs, versions = networks.by_stage, STAGE_VERSIONS
        localizer_keys = [specs[stage].key for stage in ("detect", "follow") if stage in specs]
        is_cpu = networks.device == "cpu"  # the detector's input resolution is lower on a CPU
        self.detect = compute_digest(
            "detect",
            versions["detect"],
            localizer_keys,
            is_cpu,
            versions["decode"],
            fps,
            rotate,
            self.on_demand,
            content_hash,
        )
        self.estimates = {
            stage: compute_digest(stage, versions[stage], specs[stage].key, self.detect)
            for stage in STAGE_FIELDS
        }
        self.walks = compute_digest("align", versions["align"], self.estimates)


def pack_result(result: PerceptionResult) -> dict[str, np.ndarray]:
    """Return `result` as named arrays for `Cache.store`."""
    walks = [PackedWalk.from_walk(walk) for track in result.tracks for walk in track.walks]
    metadata = {
        "seconds": result.seconds,
        "notes": result.notes,
        "recorded": result.recorded,
        "tracks": [{name: getattr(track, name) for name in _TRACK_FIELDS} for track in result.tracks],
        "walks": [[len(walk), len(walk.packed), walk.keypoints is not None] for walk in walks],
    }
    keypoints = [walk.keypoints for walk in walks if walk.keypoints is not None]
    return {
        "facts": np.array(json.dumps(metadata)),
        "silhouettes": np.frombuffer(b"".join(walk.packed for walk in walks), np.uint8),
        "keypoints": np.concatenate([np.empty((0, JOINT_COUNT, 3), np.float32), *keypoints]),
    }


def unpack_result(arrays: dict[str, np.ndarray], content_hash: str, cache_key: str) -> PerceptionResult:
    """Restore the result that `pack_result` turned into `arrays`, with its `content_hash` and `cache_key`."""
    metadata = json.loads(str(arrays["facts"]))
    silhouettes, keypoints, walks = arrays["silhouettes"], arrays["keypoints"], []
    for frame_count, byte_count, has_keypoints in metadata.pop("walks"):
        walk_keypoints = keypoints[:frame_count] if has_keypoints else None
        walks.append(PackedWalk(silhouettes[:byte_count].tobytes(), frame_count, walk_keypoints))
        silhouettes, keypoints = silhouettes[byte_count:], keypoints[frame_count * has_keypoints :]
    remaining_walks, tracks = iter(walks), []
    for fields in metadata.pop("tracks"):
        fields["reason"] = fields["reason"] and DropReason(fields["reason"])
        fields["dropped"] = {DropReason(reason): count for reason, count in fields["dropped"].items()}
        tracks.append(Track(**fields, walks=[next(remaining_walks) for _ in fields["walk_starts"]]))
    return PerceptionResult(content_hash=content_hash, cache_key=cache_key, tracks=tracks, **metadata)
