"""The example clips, and test inputs derived from them."""

from pathlib import Path

import av
import cv2
import numpy as np

REPOSITORY = Path(__file__).resolve().parents[1]
PEOPLE = ("ada", "ben", "cleo")
FIXTURES = REPOSITORY / "tests" / "fixtures"


def get_clip_path(name, number):
    """Return the path of example clip `number` (1 or 2) of the person `name`."""
    return REPOSITORY / "examples" / "clips" / f"{name}-{number}.mp4"


def read_frames(video):
    """Decode the file `video` to a list of RGB frames."""
    with av.open(video) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def read_middle_frames(video):
    """Return the middle 50 frames (2 s) of `video`, which are enough for one walk."""
    frames = read_frames(video)
    return frames[len(frames) // 2 - 25 :][:50]


def write_video(path, frames):
    """Encode the RGB `frames` to `path` as H.264 at 25 fps, and return `path`."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"preset": "ultrafast", "crf": "16"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_side_by_side(path, left, right):
    """Write the middle frames of the videos `left` and `right` next to each other, and return `path`."""
    pairs = zip(read_middle_frames(left), read_middle_frames(right), strict=True)
    return write_video(path, [np.hstack(pair) for pair in pairs])


def write_masks(directory: Path, walk):
    """Write the silhouettes of `walk` to the new `directory` as PNG masks, and return `directory`."""
    directory.mkdir()
    for index, silhouette in enumerate(walk.silhouettes):
        cv2.imwrite(str(directory / f"{index}.png"), np.pad(cv2.resize(silhouette, (128, 128)), 16))
    return directory
