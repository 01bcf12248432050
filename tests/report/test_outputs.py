"""The files that `gait identify --report` and `--annotate` write."""

import base64
import shutil
from html.parser import HTMLParser

import av
import cv2
import numpy as np
import pytest

from gaitcli.report.drawing import OUTCOME_COLOURS
from tests.clips import get_clip_path, read_frames

MARKUP = '<img src=x onerror="alert(1)"> {{ 7*7 }} 李'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def decode_data_url(url):
    content = base64.b64decode(url.partition(";base64,")[2])
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)


def count_match_colour_pixels(frames):
    middle_frame = frames[len(frames) // 2].astype(int)
    return (np.abs(middle_frame - OUTCOME_COLOURS["match"]).max(axis=2) < 25).sum()


def test_report_escapes_names_and_has_no_active_content(run_gait, enrolled_gallery, tmp_path):
    run_gait("rename", "ada", MARKUP)
    run_gait("identify", get_clip_path("ada", 1), "<b>missing.mp4", "--report", tmp_path / "report.html")
    page = ParsedPage(tmp_path / "report.html")
    assert MARKUP in page.text and "<b>missing.mp4" in page.text and "no such file" in page.text
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link") or "onerror" in attributes]


def test_report_embeds_the_threshold_thumbnail_and_strips(run_gait, enrolled_gallery, tmp_path):
    options = "--report", tmp_path / "report.html", "--json", "--all-frames"
    result = run_gait("identify", get_clip_path("ada", 1), *options)
    page = ParsedPage(tmp_path / "report.html")
    assert f"{result.records[0]['tracks'][0]['threshold']:.2f}" in page.text
    thumbnail, *strips = [decode_data_url(attributes["src"]) for tag, attributes in page.tags if tag == "img"]
    assert thumbnail.shape == (256, 160) and thumbnail.std() > 20
    assert [strip.shape for strip in strips] == [(64, 440)] * 4
    np.testing.assert_array_equal(strips[0], strips[1])  # the probe is the enrolled clip
    assert (strips[0] != strips[2]).any()


def test_annotated_video_is_browser_compatible_and_marks_the_person(run_gait, enrolled_gallery, tmp_path):
    video, target = get_clip_path("ada", 1), tmp_path / "annotated.mp4"
    for _ in range(2):  # the second run overwrites the first output
        assert run_gait("identify", video, "--annotate", target).status == 0
    with av.open(target) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert target.read_bytes().index(b"moov") < target.read_bytes().index(b"mdat")
    original, annotated = read_frames(video), read_frames(target)
    assert len(annotated) == len(original)
    assert count_match_colour_pixels(original) < 50 and count_match_colour_pixels(annotated) > 500


@pytest.mark.parametrize("option", ["--annotate", "--report"])
def test_output_does_not_overwrite_a_recording(run_gait, enrolled_gallery, tmp_path, option):
    recording = shutil.copy(get_clip_path("ben", 1), tmp_path / "first.mp4")
    assert run_gait("identify", option, recording, get_clip_path("ada", 1)).status == 2
    assert recording.read_bytes() == get_clip_path("ben", 1).read_bytes()
