from itertools import combinations

import numpy as np
import pytest

from gaitcli.api.embedded_input import EmbeddedInput
from gaitcli.perception.boxes import compute_intersection_area
from gaitcli.perception.results import PerceptionResult, Track
from gaitcli.report.drawing import find_label_box, paste_patch, render_label
from gaitcli.report.thumbnails import extract_thumbnails, render_for_terminal
from gaitcli.walk import Walk
from tests.footage import write_video

BLACK = (0, 0, 0)


@pytest.mark.parametrize(
    "letters", ["ab", "жю", "李明", "さく", "김민", "عم", "דש", "कम", "สม", "ሰላ", "தம", "<&"]
)
def test_letters_of_each_script_render_as_distinct_glyphs(letters):
    first, second = (render_label(letter, 30, BLACK) for letter in letters)
    assert first.any() and second.any() and len(first) == 30 and not np.array_equal(first, second)


@pytest.mark.parametrize("text", ["\u200b", "W" * 200, "a b " * 50])
def test_any_label_fits_in_a_small_frame(text):
    frame = np.zeros((12, 40, 3), np.uint8)
    paste_patch(frame, render_label(text, 18, (9, 9, 9)), 35, -20)
    assert frame.any()


def test_labels_of_adjacent_people_do_not_overlap():
    frame, boxes = np.zeros((100, 200, 3), np.uint8), []
    for left in 10, 20, 30, 190:
        boxes.append(find_label_box(left, 15, (18, 80), frame, boxes))
    assert not any(compute_intersection_area(*pair) for pair in combinations(boxes, 2))
    assert (np.array(boxes) >= 0).all() and (np.array(boxes)[:, 2:] <= (200, 100)).all()


def test_thumbnail_comes_from_a_frame_inside_a_walk(tmp_path):
    video = write_video(tmp_path / "v.mp4", [np.full((200, 200, 3), 10 * n, np.uint8) for n in range(20)])
    trajectory = [[index / 5, 90, 50, 110, 50 + height] for index, height in enumerate([100, 40, 60, 50])]
    walk = Walk(np.zeros((15, 64, 64), np.uint8))
    track = Track(number=4, start=0, end=0.8, walks=[walk], walk_starts=[0.2], path=trajectory)
    perception = PerceptionResult(content_hash="", cache_key=None, seconds=0.8, tracks=[track])
    embedded_input = EmbeddedInput(video=str(video), segmenter_type="blazepose", perception=perception)
    assert np.median(extract_thumbnails(embedded_input)[4]) == pytest.approx(100, abs=3)


def test_terminal_thumbnail_is_captioned_with_its_track_number():
    (text,) = render_for_terminal({4: np.zeros((256, 160, 3), np.uint8)}).renderables
    assert text.plain.startswith("track 4\n\N{UPPER HALF BLOCK}")
