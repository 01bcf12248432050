"""The HTML report: a single file with embedded images and no scripts."""

import base64
from dataclasses import dataclass
from pathlib import Path

import cv2
import jinja2
import numpy as np

from gaitcli import Answer, Gait, Identification
from gaitcli.gallery import people, walks
from gaitcli.outputs import write_output
from gaitcli.recognition.decision import Ranking
from gaitcli.report import REPORT
from gaitcli.report.thumbnails import extract_thumbnails
from gaitcli.walk import CROP_MARGIN, Walk

# A strip is a row of silhouettes from one walk.
STRIP_FRAME_COUNT = 10
STRIP_FRAME_STEP = 3  # so that a strip covers about one gait cycle
MAX_CANDIDATES = 3


@dataclass(frozen=True, kw_only=True)
class TrackView:
    """The template data for one track. Images are data URLs."""

    answer: Answer
    walks: list[tuple[float, float]]  # start and duration, in seconds
    thumbnail: str | None
    strip: str | None
    candidate_strips: list[str | None]


@dataclass(frozen=True, kw_only=True)
class InputView:
    """The template data for one input. `seconds` is the length of its timeline."""

    video: str
    error: str | None
    notes: list[str]
    seconds: float
    tracks: list[TrackView]


def _render_strip(walk: Walk) -> str:
    """Render the middle of `walk` as a PNG data URL, starting at the widest stance to align gait phases."""
    span = STRIP_FRAME_COUNT * STRIP_FRAME_STEP
    earliest = max((len(walk) - span) // 2 - span // 4, 0)
    latest = max(min(len(walk) - span, earliest + span // 2), earliest)
    stance_widths = (walk.silhouettes[earliest : latest + 1, -16:] > 127).any(axis=1).sum(axis=1)
    start = earliest + int(stance_widths.argmax())
    frames = walk.silhouettes[start : start + span : STRIP_FRAME_STEP, :, CROP_MARGIN:-CROP_MARGIN]
    return _encode_data_url(np.hstack(list(frames)), "png")


def _encode_data_url(image: np.ndarray, image_format: str) -> str:
    """Encode the greyscale or BGR `image` as a data URL in `image_format`."""
    encoded = cv2.imencode(f".{image_format}", image)[1].tobytes()
    return f"data:image/{image_format};base64,{base64.b64encode(encoded).decode()}"


class HtmlReport:
    """Accumulates the results of `gait` for a report. It keeps rendered images instead of whole walks."""

    def __init__(self, gait: Gait) -> None:
        self._gait = gait
        self._inputs: list[InputView] = []

    def add_result(self, result: Identification) -> None:
        """Append a section for `result`, which must contain all the tracks of its input."""
        perception = result.embedded_input and result.embedded_input.perception
        thumbnails = extract_thumbnails(result.embedded_input) if result.embedded_input else {}
        tracks = []
        for answer, track in zip(result.tracks, perception.tracks if perception else [], strict=True):
            thumbnail = thumbnails.get(track.number)
            view = TrackView(
                answer=answer,
                walks=[(start, w.seconds) for start, w in zip(track.walk_starts, track.walks, strict=True)],
                thumbnail=None if thumbnail is None else _encode_data_url(thumbnail[..., ::-1], "jpeg"),
                strip=_render_strip(max(track.walks, key=len)) if track.walks else None,
                candidate_strips=self._render_candidates(result.rankings[track.number])
                if track.walks
                else [],
            )
            tracks.append(view)
        seconds = max([perception.seconds if perception else 0, *(a.end for a in result.tracks), 0.01])
        self._inputs.append(
            InputView(
                video=result.video, error=result.error, notes=result.notes, seconds=seconds, tracks=tracks
            )
        )

    def _render_candidates(self, ranking: Ranking) -> list[str | None]:
        """Render a strip of each top candidate's most similar walk, or None if it has been deleted."""
        walk_ids = [
            hit.person.walk_ids[np.argmax(hit.person.embeddings @ ranking.probe.embedding)]
            for hit in ranking.hits[:MAX_CANDIDATES]
        ]
        with self._gait.gallery.read_transaction() as db:
            nearest_walks = [walks.load_walk_if_exists(db, walk_id) for walk_id in walk_ids]
        return [_render_strip(walk) if walk else None for walk in nearest_walks]

    def save(self, target: Path) -> None:
        """Write the report. Raises GaitError if `target` is unwritable or is a file of another kind."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("gaitcli.report", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        html = environment.get_template("page.html").render(
            inputs=self._inputs,
            signature=REPORT,
            model=self._gait.model_name,
            false_name_rate=self._gait.false_name_rate,
            timestamp=people.get_timestamp(),
        )
        with write_output(target, REPORT) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8", errors="replace")
