import pickle

import numpy as np

from gaitcli.api.enrolment_checks import SomebodyElse, generate_advice
from gaitcli.walk import Walk


def make_walk(stride_width):
    silhouettes = np.zeros((20, 64, 64), np.uint8)
    for frame, width in zip(silhouettes, np.linspace(6, stride_width, 20).astype(int), strict=True):
        frame[:, 32 - width // 2 : 32 + width // 2] = 255
    return Walk(silhouettes)


def test_advice_lists_missing_duration_and_directions():
    duration_advice, direction_advice = generate_advice([make_walk(36)], seconds=3)
    assert "seconds" in duration_advice
    assert "diagonally or toward the camera" in direction_advice and "across" not in direction_advice


def test_complete_enrolment_gets_no_advice():
    assert generate_advice([make_walk(36), make_walk(26), make_walk(13)], seconds=12) == []


def test_somebody_else_error_can_be_sent_between_processes():
    error = SomebodyElse("door.mp4", 1, "ada", "ben", 0.9, 0.6, 0.2)
    restored = pickle.loads(pickle.dumps(error))
    assert (str(restored), restored.other_name, restored.parameters) == (str(error), "ben", ("force",))
