"""Opening a path as a recording, and computing the content hash that keys its cached results.

Decoders are imported lazily, so a cache hit loads neither PyAV nor OpenCV.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from gaitcli.cache import compute_digest, hash_file
from gaitcli.video.inputs import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, SourceError, check_file, list_images

if TYPE_CHECKING:
    from gaitcli.video.frame import Recording

HEADER_CHECK_BYTES = 200 * 10**6  # a larger file is slow to hash, so its header is validated first


def open_recording(path: Path, fps: float | None) -> Recording:
    """Open a video file or a directory of photographs.

    Args:
        path: The file, or a directory that contains at least one image.
        fps: A frame rate that overrides the input's timing, or None.

    Raises:
        SourceError: The input is unreadable, or the directory contains masks.
    """
    if not path.is_dir():
        from gaitcli.video.files import VideoFile

        return VideoFile(path, fps)
    from gaitcli.video.images import ImageSequence, is_photograph

    image_paths = list_images(path)
    if not is_photograph(image_paths[len(image_paths) // 2]):
        reason = "the directory contains no videos; set silhouettes to read mask images"
        raise SourceError(path, reason, parameters=("silhouettes",))
    return ImageSequence(image_paths, fps)


def hash_input(path: Path) -> str:
    """Return the content hash of the video file or image directory at `path`.

    Raises:
        SourceError: The input is unreadable, empty or over a size limit.
    """
    if path.is_dir():
        if not (image_paths := list_images(path)):
            raise SourceError(path, "the directory contains no videos and no images")
        return hash_images(image_paths)
    if check_file(path, MAX_VIDEO_BYTES) > HEADER_CHECK_BYTES:
        open_recording(path, None)
    return _hash_input_file(path)


def hash_images(paths: list[Path]) -> str:
    """Return a hash of the content and order of the images in `paths`, independent of their names."""
    for path in paths:
        check_file(path, MAX_IMAGE_BYTES)
    return compute_digest(*map(_hash_input_file, paths))


def _hash_input_file(path: Path) -> str:
    try:
        return hash_file(path)
    except OSError as error:
        raise SourceError(path, str(error.strerror)) from error
