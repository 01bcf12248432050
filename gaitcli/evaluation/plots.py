"""CMC and DET plots of closed-set records, and GaitRef's skeletons before and after refinement."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from gaitcli.models.gaitref.graph import BONES

Record = dict[str, Any]  # From `create_closed_set_report`.

SKELETON_FRAME_COUNT = 10
_MARKERS = "os^Dv"  # They keep coinciding curves distinguishable.
_LEGEND_LABELS = {"nm": "normal", "bg": "with a bag", "cl": "in a coat", "rank1": "all probes"}


def _create_panels(
    records: Sequence[Record], x_label: str, y_label: str
) -> tuple[Figure, list[tuple[Axes, Record, str, dict[str, Any]]]]:
    """Return a figure, and the axes, record, metric and line style of each curve.

    The metrics of a single record share one panel. Several records get a panel for each metric.
    """
    metrics, is_comparison = list(records[0]["cmc"]), len(records) > 1
    panel_count = len(metrics) if is_comparison else 1
    figure = Figure(figsize=(2.5 + 3.5 * panel_count, 4.5), layout="constrained")
    panels = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
    title = records[0]["dataset"] if is_comparison else "{model} on {dataset}".format_map(records[0])
    figure.suptitle(title, parse_math=False, wrap=True)
    for axes in panels:
        axes.set(xlabel=x_label, ylim=(-2, 102))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(y_label)
    curves = []
    for index, metric in enumerate(metrics):
        axes = panels[index if is_comparison else 0]
        axes.set_title(_LEGEND_LABELS[metric] if is_comparison else "")
        for record, marker in zip(records, cycle(_MARKERS)):
            label = record["model"] if is_comparison else _LEGEND_LABELS[metric]
            style = {"label": label, "marker": marker, "markersize": 4, "fillstyle": "none"}
            curves.append((axes, record, metric, style))
    return figure, curves


def _add_legend(figure: Figure) -> None:
    lines = figure.axes[0].lines
    labels = [str(line.get_label()).replace("$", r"\$") for line in lines]
    figure.legend(lines, labels, loc="outside lower center", ncols=min(len(figure.axes) + 1, len(lines)))


def plot_cmc(records: Sequence[Record]) -> Figure:
    """Plot the cumulative match characteristic curves of `records`, which share a protocol."""
    figure, curves = _create_panels(records, "rank", "identification rate, %")
    for axes, record, metric, style in curves:
        rates = record["cmc"][metric]
        axes.plot(range(1, len(rates) + 1), rates, **style)
        axes.set_xticks([1, 5, 10, 15, 20])
    _add_legend(figure)
    return figure


def plot_det(records: Sequence[Record]) -> Figure:
    """Plot the detection error trade-off curves of `records`, which share a protocol."""
    x_label, y_label = "impostors identified (FPIR), %", "enrolled people missed (FNIR), %"
    figure, curves = _create_panels(records, x_label, y_label)
    for axes, record, metric, style in curves:
        axes.semilogx(record["det"][metric]["false_names"], record["det"][metric]["misses"], **style)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(LogFormatter())
    _add_legend(figure)
    return figure


def plot_skeletons(silhouettes: np.ndarray, raw: np.ndarray, refined: np.ndarray) -> Figure:
    """Plot raw skeletons above refined ones, for every third frame in the middle of a walk.

    Args:
        silhouettes: [frames, 64, 44], from 0 to 1.
        raw: The input keypoints, [frames, 17, 3].
        refined: The refined keypoints, [frames, 17, 2].
    """
    first_frame = max(0, len(silhouettes) - 3 * SKELETON_FRAME_COUNT) // 2
    frames = range(first_frame, len(silhouettes), 3)[:SKELETON_FRAME_COUNT]
    figure = Figure(figsize=(1.2 * len(frames) + 0.3, 3.6), layout="constrained")
    rows = figure.subplots(2, len(frames), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, keypoints, label, colour in [(rows[0], raw, "raw", "C3"), (rows[1], refined, "refined", "C0")]:
        row[0].set_ylabel(label)
        for axes, frame in zip(row, frames, strict=True):
            axes.imshow(silhouettes[frame], cmap="Greys", vmin=0, vmax=4)
            bones = keypoints[frame, np.array(BONES["coco"]).T]  # [2 endpoints, bones, coordinates]
            axes.plot(bones[..., 0], bones[..., 1], color=colour, marker=".", markersize=3, linewidth=1)
    return figure
