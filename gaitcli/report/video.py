"""The annotated video. It is H.264 4:2:0 in an MP4 with a leading index, which every browser plays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np

from gaitcli import Answer, Gait
from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.outputs import write_output
from gaitcli.perception.overlay import PersonOverlay
from gaitcli.report import ANNOTATED_VIDEO
from gaitcli.report.drawing import OUTCOME_COLOURS, draw_person, find_label_box, paste_patch, render_label
from gaitcli.walk import FPS

LONG_SIDE_RANGE = (640, 1920)  # pixels: large enough for legible labels, small enough for browser decoding


def write_annotated_video(
    gait: Gait,
    embedded_input: EmbeddedInput,
    answers: Sequence[Answer],
    target: Path,
    progress: Callable[[float, float], None],
) -> None:
    """Write a copy of a video with each person's box, contour, skeleton and outcome.

    Args:
        gait: The instance that identified the video.
        embedded_input: The video's extracted features.
        answers: The outcome of each track.
        target: The MP4 file to write.
        progress: Called with the completed and the total seconds.

    Raises:
        GaitError: `target` cannot be written, or is an existing file of another kind.
    """
    answers_by_track = {answer.track: answer for answer in answers}
    with (
        write_output(target, ANNOTATED_VIDEO) as temporary_path,
        av.open(temporary_path, "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata["comment"] = ANNOTATED_VIDEO
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast", "crf": "22"})
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"
        codec.thread_type = "FRAME"  # encode concurrently with drawing the next frames
        overlays = gait.read_overlay(embedded_input.video, embedded_input.fps, embedded_input.rotate)
        for index, (frame, people) in enumerate(overlays):
            people = [_assign_track(person, embedded_input, index / FPS) for person in people]
            image = _annotate_frame(frame, people, answers_by_track)
            if index == 0:
                codec.height, codec.width = image.shape[:2]
            image = _letterbox_image(image, codec.width, codec.height)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            progress(index / FPS, embedded_input.perception.seconds)
        container.mux(stream.encode())


def _assign_track(person: PersonOverlay, embedded_input: EmbeddedInput, time: float) -> PersonOverlay:
    """Apply the splits of `embedded_input`, which perception does not know, to `person` at `time`."""
    if not embedded_input.parent_numbers:
        return person
    track = embedded_input.find_track(person.track_number, time)
    return replace(person, track_number=track.number, is_in_walk=track.is_walking_at(time))


def _letterbox_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Fit `image` to `width` and `height`, because a concatenated recording can change resolution."""
    if image.shape[:2] == (height, width):
        return image
    scale = min(width / image.shape[1], height / len(image))
    offset = (np.array([width, height]) - scale * np.array(image.shape[1::-1])) / 2
    return cv2.warpAffine(image, np.column_stack([scale * np.eye(2), offset]), (width, height))


def _annotate_frame(frame: np.ndarray, people: list[PersonOverlay], answers: dict[int, Answer]) -> np.ndarray:
    long_side = int(np.clip(max(frame.shape), *LONG_SIDE_RANGE))
    scale = long_side / max(frame.shape)
    height, width = (max(2 * round(side * scale / 2), 2) for side in frame.shape[:2])  # even, for 4:2:0
    image = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    for person in people:
        draw_person(image, person, scale, OUTCOME_COLOURS[answers[person.track_number].outcome])
    # Labels are drawn last, so that no other drawing covers them.
    label_boxes: list[np.ndarray] = []
    for person in sorted(people, key=lambda person: person.track_number):
        answer = answers[person.track_number]
        text = f"{answer.track}: {answer.id or answer.outcome}"
        label = render_label(text, max(long_side // 45, 18), OUTCOME_COLOURS[answer.outcome])
        left, top = (round(edge * scale) for edge in person.box[:2])
        label_boxes.append(find_label_box(left, top - len(label), label.shape, image, label_boxes))
        paste_patch(image, label, *label_boxes[-1][:2])
    return image
