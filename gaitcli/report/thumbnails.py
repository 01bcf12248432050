"""Track thumbnails, which let the user see who each track shows. Images are RGB uint8."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from rich.color import Color
from rich.columns import Columns
from rich.style import Style
from rich.text import Text

from gaitcli.api.embedded_input import FRAMES_LABEL, EmbeddedInput
from gaitcli.api.thumbnail_selection import crop_person
from gaitcli.files import write_atomically
from gaitcli.perception.results import Track
from gaitcli.report.drawing import OUTCOME_COLOURS, paste_patch, render_label
from gaitcli.video.frame import rotate_recording
from gaitcli.video.loader import open_recording
from gaitcli.walk import FPS, USER_MASK_TYPE

WIDTH, HEIGHT = 160, 256  # of a thumbnail, in pixels
SHEET_COLUMNS = 8
TERMINAL_SIZE = (20, 32)  # width and height in pixels; a character cell shows two stacked pixels


def extract_thumbnails(embedded_input: EmbeddedInput) -> dict[int, np.ndarray]:
    """Crop each track from the frame where its box is tallest, preferring frames inside a walk.

    Returns:
        Images [HEIGHT, WIDTH, 3] by track number. It is empty if `embedded_input` is not a video on disk.
    """
    tracks = embedded_input.perception.tracks
    if embedded_input.segmenter_type == USER_MASK_TYPE or embedded_input.video == FRAMES_LABEL or not tracks:
        return {}
    # A trajectory point is (time, left, top, right, bottom).
    last_time = embedded_input.perception.seconds - 1 / FPS + 0.001  # a track may outlast its segment
    points = {
        track.number: max(
            track.path,
            key=lambda point: (point[0] <= last_time, track.is_walking_at(point[0]), point[4] - point[2]),
        )
        for track in tracks
    }
    pending, thumbnails = sorted(points, key=lambda number: -points[number][0]), {}
    recording = open_recording(Path(embedded_input.video), embedded_input.fps)
    with closing(iter(rotate_recording(recording, embedded_input.rotate))) as frames:
        for frame in frames:
            while pending and points[pending[-1]][0] <= frame.time + 0.001:
                number = pending.pop()
                thumbnails[number] = crop_person(frame, np.array(points[number][1:]), (WIDTH, HEIGHT))
            if not pending:
                break
    return dict(sorted(thumbnails.items()))


def save_contact_sheet(thumbnails: Mapping[int, np.ndarray], tracks: Sequence[Track], target: Path) -> None:
    """Write a PNG grid of `thumbnails` to `target`, labelled with the numbers and times of `tracks`."""
    tracks = [track for track in tracks if track.number in thumbnails]
    row_count, column_count = math.ceil(len(tracks) / SHEET_COLUMNS), min(len(tracks), SHEET_COLUMNS)
    sheet = np.full((row_count * (HEIGHT + 4), column_count * (WIDTH + 4), 3), 255, np.uint8)
    for index, track in enumerate(tracks):
        thumbnail = thumbnails[track.number].copy()
        colour = OUTCOME_COLOURS["match" if track.walks else "unusable"]
        paste_patch(thumbnail, render_label(f"track {track.number}", 26, colour), 0, 0)
        caption = f"{track.start:.1f}-{track.end:.1f} s" if track.walks else "unusable"
        paste_patch(thumbnail, render_label(caption, 18, colour), WIDTH, HEIGHT)
        row, column = divmod(index, SHEET_COLUMNS)
        paste_patch(sheet, thumbnail, column * (WIDTH + 4) + 2, row * (HEIGHT + 4) + 2)
    with write_atomically(target) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", sheet[..., ::-1])[1].tobytes())


def render_for_terminal(thumbnails: Mapping[int, np.ndarray]) -> Columns:
    """Render `thumbnails`, keyed by track number, as columns of coloured block characters."""
    return Columns(
        [Text(f"track {number}\n") + _render_half_blocks(image) for number, image in thumbnails.items()]
    )


def _render_half_blocks(image: np.ndarray) -> Text:
    pixels = cv2.resize(image, TERMINAL_SIZE, interpolation=cv2.INTER_AREA).tolist()
    text = Text(no_wrap=True)
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            style = Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
            text.append("\N{UPPER HALF BLOCK}", style)
        text.append("\n")
    return text
