"""Loading one sequence directory, of mask images or of OpenGait pickles, as a walk."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from gaitcli.datasets import poses
from gaitcli.datasets.binary_masks import read_binary_mask
from gaitcli.datasets.restricted_unpickler import read_pickled_array
from gaitcli.datasets.source import LoadedWalks
from gaitcli.datasets.store import UNREADABLE_MASKS_LABEL
from gaitcli.errors import InputError
from gaitcli.perception.silhouettes.alignment import align_silhouette
from gaitcli.perception.silhouettes.masks import MAX_LABEL_COUNT, read_mask
from gaitcli.video.inputs import SourceError, list_images, list_visible_files
from gaitcli.walk import CROP_MARGIN, JOINT_COUNT, SILHOUETTE_SIZE, Walk

IGNORED_MODALITIES = ("rgb", "ratio", "smpl", "heatmap")  # OpenGait stores these next to the silhouettes
FITTED_POSES_LABEL = (
    "sequences whose poses were placed on the silhouettes by body height, as no exact overlay is given"
)
_ASPECT_RATIOS = (1, 1 - 2 * CROP_MARGIN / SILHOUETTE_SIZE)  # width / height: square, or with margins cropped


def load_sequence(
    directory: Path,
    pose_directory: Path | None = None,
    video_poses: np.ndarray | None = None,
    aligned: bool = False,
) -> LoadedWalks:
    """Load a sequence as one walk, or as no walk if it has no usable frame.

    Args:
        directory: Contains the sequence's mask images or pickles, and possibly its poses.
        pose_directory: Contains the sequence's pose files or pose pickle, if they are stored separately.
        video_poses: Keypoints [any frame count, 17, 3] of the same walk at other instants. They are resampled
            and replace any other poses.
        aligned: Whether 64x64 images are already aligned. Their poses are not.

    Raises:
        InputError: `directory` is unreadable, or a pickle is malformed.
    """
    counts: Counter[str] = Counter()
    pose_pickles = list_pickles(pose_directory) if pose_directory else []
    if pickles := list_pickles(directory):
        silhouettes, keypoints = _load_pickles(pickles + pose_pickles, counts)
    else:
        silhouettes, keypoints = _load_images(directory, pose_directory or directory, aligned, counts)
    if not len(silhouettes):
        return LoadedWalks([], counts)
    if video_poses is not None:
        nearest = np.linspace(0, len(video_poses) - 1, len(silhouettes)).round().astype(int)
        keypoints = poses.fit_to_silhouettes(video_poses[nearest])
    if keypoints is not None:
        missing_count = int((keypoints[..., 2].max(1) == 0).sum())
        if (keypoints := poses.interpolate_missing_joints(keypoints)) is None:
            counts["sequences whose poses were left out, as under half the frames have one"] += 1
        else:
            counts["frames without a pose, given an interpolated one"] += missing_count
    return LoadedWalks([Walk(silhouettes, keypoints)], counts)


def list_pickles(directory: Path) -> list[Path]:
    """List the pickles in `directory`, except those of `IGNORED_MODALITIES`. A missing directory has none."""
    paths = list_visible_files(directory, frozenset({".pkl"})) if directory.is_dir() else []
    return [
        path
        for path in paths
        if not any(modality in path.name.replace(directory.name, "") for modality in IGNORED_MODALITIES)
    ]


def _load_pickles(paths: list[Path], counts: Counter[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the silhouettes and keypoints in `paths`, told apart by shape. Updates `counts`."""
    if any("aligned" in path.name for path in paths):  # CASIA-B* also has unaligned silhouettes
        paths = [path for path in paths if "aligned" in path.name or "sils" not in path.name]
    arrays = [read_pickled_array(path) for path in paths]
    pose_arrays = [array for array in arrays if array.shape[1:] in ((JOINT_COUNT, 3), (18, 3))]
    image_arrays = [array for array in arrays if array.ndim == 3 and array.shape[1] >= SILHOUETTE_SIZE]
    if len(image_arrays) > 1:  # Gait3D also has body-part label maps
        image_arrays = [array for array in image_arrays if not 1 < array.max(initial=0) <= MAX_LABEL_COUNT]
    if not any(array.size for array in arrays):
        return np.empty((0, SILHOUETTE_SIZE, SILHOUETTE_SIZE), np.uint8), None
    if len(image_arrays) != 1 or image_arrays[0].shape[2] / image_arrays[0].shape[1] not in _ASPECT_RATIOS:
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        raise SourceError(paths[0].parent, f"expected one array [frames, 64, 64 or 44], got {shapes}")
    silhouettes = _normalize_silhouettes(image_arrays[0])
    if not pose_arrays:
        return silhouettes, None
    if len(pose_arrays[0]) != len(silhouettes):
        counts["sequences whose pickled poses were left out, as their frame count differs"] += 1
        return silhouettes, None
    counts[FITTED_POSES_LABEL] += 1
    return silhouettes, poses.fit_to_silhouettes(poses.convert_to_coco(pose_arrays[0]))


def _normalize_silhouettes(images: np.ndarray) -> np.ndarray:
    """Convert aligned `images` of any height and value range to uint8 [frames, 64, 64]."""
    if images.max() <= MAX_LABEL_COUNT:
        images = images.clip(max=1) * np.float32(255)
    images = images.astype(np.uint8, copy=False)
    width = SILHOUETTE_SIZE * images.shape[2] // images.shape[1]
    if images.shape[1] != SILHOUETTE_SIZE:
        size = (width, SILHOUETTE_SIZE)
        images = np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images])
    return np.pad(images, ((0, 0), (0, 0), ((SILHOUETTE_SIZE - width) // 2,) * 2))


def _index_pose_files(directory: Path) -> dict[int | None, Path]:
    """Return the 2D pose files in `directory` by frame number."""
    paths = list_visible_files(directory, frozenset({".txt", ".json"})) if directory.is_dir() else []
    return {poses.parse_frame_number(path): path for path in paths if not path.stem.endswith("_3d_pose")}


def _load_pose(path: Path, mask: np.ndarray, is_aligned: bool) -> np.ndarray | None:
    """Return the keypoints [17, 3] at `path` in the pixels of `mask`, or None if the file has no person."""
    if path.suffix == ".json":
        candidates = poses.read_openpose(path)
        return poses.select_pose_on_mask(candidates, mask) if len(candidates) else None
    dimensions, keypoints = poses.read_pose_text(path)
    if is_aligned:
        return poses.fit_to_silhouettes(keypoints[None])[0]
    return poses.rescale_to_mask(keypoints, dimensions, mask)


def _load_images(
    directory: Path, pose_directory: Path, aligned: bool, counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return aligned silhouettes and keypoints, paired by frame number. Updates `counts`."""
    unpaired_poses = _index_pose_files(pose_directory)
    has_poses = bool(unpaired_poses)
    silhouettes, keypoints = [], []
    for path in list_images(directory):
        if path.stem.endswith("_gei"):  # GREW's gait energy image
            continue
        pose_path = unpaired_poses.pop(poses.parse_frame_number(path), None) if has_poses else None
        pose = None
        try:
            mask = read_mask(path, keep_aligned=True) if aligned else read_binary_mask(path)
        except InputError:
            counts[UNREADABLE_MASKS_LABEL] += 1
            continue
        is_aligned = aligned and mask.shape == (SILHOUETTE_SIZE, SILHOUETTE_SIZE)
        try:
            pose = _load_pose(pose_path, mask, is_aligned) if pose_path else None
        except InputError:
            counts["pose files that are neither 53 numbers separated by commas nor OpenPose's JSON"] += 1
        frame = (mask, pose) if is_aligned and mask.any() else align_silhouette(mask, pose)
        if frame is None:
            counts["blank frames, dropped"] += 1
            continue
        silhouettes.append(frame[0])
        keypoints.append(np.zeros((JOINT_COUNT, 3)) if frame[1] is None else frame[1])
    counts["poses without a silhouette, dropped"] += len(unpaired_poses)
    counts[FITTED_POSES_LABEL] += aligned and has_poses
    return np.array(silhouettes, np.uint8), np.array(keypoints, np.float32) if has_poses else None
