"""Score limits for questions and warnings. None of them names anybody."""

from gaitcli.recognition.calibration import TAIL_FRACTION, Calibration

OUTLIER_MISS_RATE = 0.02  # The fraction of impostors' walks that are not flagged against one enrolled walk.


def compute_plausibility_floor(calibration: Calibration) -> float:
    """Return the score (Fisher z) below which another outfit or view seldom explains a mismatch.

    On KTH 01-12, nine in ten scores of one person across scenes exceed it, and about one in ten of impostors.
    """
    return calibration.tail.compute_upper_quantile(TAIL_FRACTION) / 3


def compute_outlier_threshold(calibration: Calibration) -> float:
    """Return the score (Fisher z) against a person's other walks below which a walk may be an impostor's."""
    return calibration.tail.compute_upper_quantile(OUTLIER_MISS_RATE)
