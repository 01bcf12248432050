"""A model's closed-set accuracy on a data set, as a JSON record with plots."""

import csv
import json
import time
import zipfile
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gaitcli.datasets.protocol_file import ProtocolFile
from gaitcli.datasets.store import Store
from gaitcli.evaluation.custom_protocol import run_custom_protocol
from gaitcli.evaluation.evaluator import (
    EmbedFunction,
    ProgressCallback,
    compute_mean_silhouettes,
    evaluate_store,
    select_test_sequences,
)
from gaitcli.evaluation.intervals import compute_interval
from gaitcli.evaluation.protocols import ProtocolResult
from gaitcli.evaluation.published import get_published_metrics
from gaitcli.evaluation.retrieval import compute_cmc, compute_det, compute_fnir
from gaitcli.evaluation.subject_overlap import find_store_subjects, has_unlisted_subjects
from gaitcli.files import write_atomically
from gaitcli.models.gaitref import GaitRef
from gaitcli.models.winograd import accelerate_convolutions
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.sequence_embedding import SequenceEmbedder, create_network_input
from gaitcli.walk import Walk
from gaitcli.zoo import modelfile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
MEAN_SILHOUETTE = "mean-silhouette"
TEMPLATE_DISTANCE = "template"  # The cosine distance between the embeddings that identification compares.


class EvaluatedModel:
    """A gait model, or the mean-silhouette baseline, with the distance under which it is evaluated.

    Args:
        name: A model name or path, `MEAN_SILHOUETTE`, or None for the default model.
        device: The torch device.
        distance: "euclidean", "cosine" or `TEMPLATE_DISTANCE`.
    """

    def __init__(self, name: str | None, device: str, distance: str) -> None:
        self.device, self.distance = device, distance
        self.gait_model = None if name == MEAN_SILHOUETTE else GaitModel(name, device)
        self.name = self.gait_model.name if self.gait_model else MEAN_SILHOUETTE
        self.metadata = self.gait_model.metadata if self.gait_model else {}
        self.network = modelfile.load_network(self.gait_model.path) if self.gait_model else None

    def embed_walks(self, walks: list[Walk]) -> np.ndarray:
        """Return the embeddings of `walks`, as [walks, parts, width]."""
        if self.gait_model and self.distance == TEMPLATE_DISTANCE:
            return self.gait_model.embed_walks(walks)[:, None]
        with accelerate_convolutions(self.device):
            return self._sequence_embedder(walks)

    @cached_property
    def _sequence_embedder(self) -> EmbedFunction:
        return SequenceEmbedder(self.network, self.device) if self.network else compute_mean_silhouettes


def create_closed_set_report(
    store: Store,
    model: EvaluatedModel,
    *,
    protocol_file: ProtocolFile | None = None,
    compared_models: Sequence[EvaluatedModel] = (),
    max_people: int | None = None,
    false_name_rate: float = 0.01,
    progress: ProgressCallback | None = None,
    scores_directory: Path | None = None,
) -> tuple[dict[str, Any], ProtocolResult]:
    """Evaluate `model` on `store`, excluding test people that it trained on unless that would be all of them.

    `protocol_file` replaces the data set's protocol and split. `false_name_rate` is the FPIR, from 0 to 1, at
    which the FNIR is reported. The training people of `compared_models` are excluded too, so that all models
    have the same probes. The other parameters and the exceptions are those of `evaluate_store`.

    Returns:
        The record that docs/evaluation.md describes, and the protocol's result.
    """
    # HiH-M overlays each pose on its silhouette, so it cannot use poses that come from other frames.
    estimate_poses = not store.poses_aligned and model.network and model.network.requires_aligned_keypoints
    subjects = find_store_subjects(model.metadata, store)
    compared_subjects = subjects.union(
        *(find_store_subjects(other.metadata, store) for other in compared_models)
    )
    has_test_split = any(sequence.split == "test" for sequence in store.sequences)
    protocol, unlisted_count = None, 0
    if protocol_file:
        rows = protocol_file.match_sequences(store)
        unlisted_count = len(store.sequences) - len(rows)
        store = store.select_test_split(rows)
        protocol = partial(
            run_custom_protocol, {key._replace(split="test"): row for key, row in rows.items()}
        )
    test_people = {store.sequences[index].person for index in select_test_sequences(store)[0]}
    overlap = subjects & test_people
    excluded = compared_subjects & test_people if test_people - compared_subjects else set()
    store = store.exclude_people(excluded) if excluded else store

    def embed_walks(walks: list[Walk]) -> np.ndarray:
        return model.embed_walks([Walk(walk.silhouettes) for walk in walks] if estimate_poses else walks)

    start_time = time.perf_counter()
    result = evaluate_store(
        store,
        embed_walks,
        device=model.device,
        distance="cosine" if model.distance == TEMPLATE_DISTANCE else model.distance,
        max_people=max_people,
        progress=progress,
        scores_directory=scores_directory,
        protocol=protocol,
    )
    training = model.metadata.get("training", {})
    trained_on = training.get("dataset")
    architecture = model.metadata.get("model", "")
    paper_metrics, paper_trained_on = get_published_metrics(architecture, store.dataset, trained_on)
    notes = list(result.notes)
    if protocol_file:
        paper_metrics = {}
        if unlisted_count:
            notes.append(
                f"sequences left out, as they are not in {protocol_file.path.name}: {unlisted_count:,}"
            )
    if excluded - overlap:
        paper_metrics = {}
        notes.insert(
            0, f"test people left out, as a compared model trained on them: {len(excluded - overlap)}"
        )
    if overlap:
        paper_metrics = {}
        consequence = "they are left out" if excluded else "the figures are optimistic"
        count = f"{len(overlap)} of its {len(test_people)} test people"
        notes.insert(0, f"not this set's protocol: the model trained on {count}, so {consequence}")
    if store.dataset == "folder":
        notes += store.exclusion_notes
        if not subjects and not has_test_split and has_unlisted_subjects(model.metadata):
            notes.append(
                "the model trained on another directory; anybody in both makes the figures optimistic"
            )
    if estimate_poses:
        notes.append("HiH-M needs poses that overlay the silhouettes, so model-labelled ones were used")
    if paper_metrics and trained_on not in (None, paper_trained_on):
        notes.append(f"this model trained on {trained_on}, and the paper's on {paper_trained_on}")

    mated = {metric: results for metric, results in result.retrievals.items() if results.has_mate.any()}
    intervals = {metric: compute_interval(scores) for metric, scores in result.person_scores.items()}
    misses: dict[str, float | None] = dict.fromkeys(mated)
    for metric, results in mated.items():
        if false_name_rate * len(results.rank) >= 1:
            misses[metric] = float(compute_fnir(results, np.array([100 * false_name_rate]))[0])
        else:
            notes.append(
                f"no miss rate for {metric}: {len(results.rank):,} impostor searches cannot resolve an FPIR "
                f"of {100 * false_name_rate:g}%"
            )
    record = {
        "format": FORMAT_VERSION,
        "dataset": store.dataset,
        "protocol": protocol_file and str(protocol_file.path),
        "model": model.name,
        "trained_on": trained_on,
        "distance": model.distance,
        "people": result.person_count,
        "seconds": time.perf_counter() - start_time,
        "metrics": result.metrics,
        "intervals": intervals,
        "margins": {
            metric: max(abs(bound - result.metrics[metric]) for bound in intervals[metric])
            for metric in mated
        },
        "paper": paper_metrics,
        "departures": training.get("departures", []) if paper_metrics else [],
        "by_view": result.by_view,
        "by_condition": result.by_condition,
        "view_matrices": result.view_matrices,
        "open_set": {
            "false_name_rate": false_name_rate,
            "misses": misses,
        },
        "cmc": {metric: compute_cmc(results) for metric, results in mated.items()},
        "det": {metric: compute_det(results) for metric, results in mated.items()},
        "notes": notes,
        "store_notes": store.notes,
    }
    return record, result


def write_results(directory: Path, record: dict[str, Any], figures: dict[str, Figure]) -> list[Path]:
    """Write `record` as results.json and `figures` under their keys to `directory`, and return the paths."""
    with write_atomically(directory / "results.json") as temporary:
        temporary.write_text(json.dumps(record, indent=1), encoding="utf-8")
    for name, figure in figures.items():
        with write_atomically(directory / name) as temporary:
            figure.savefig(temporary, dpi=120)
    return [directory / name for name in ("results.json", *figures)]


def save_report(
    directory: Path, record: dict[str, Any], result: ProtocolResult, store: Store, model: EvaluatedModel
) -> list[Path]:
    """Write `record` and its plots to `directory`, and return the paths.

    GREW's submission is added if `result` has one. If `model` refines skeletons, they are plotted for the
    first test walk of `store`.
    """
    from gaitcli.evaluation import plots

    figures = {"cmc.png": plots.plot_cmc([record]), "det.png": plots.plot_det([record])}
    if isinstance(model.network, GaitRef) and model.network.config.refine:
        walk = store.load_walk(select_test_sequences(store)[0][0])
        inputs = create_network_input([walk], model.device, estimate_keypoints=True)
        refined = model.network.to(model.device).refine_keypoints(*inputs).detach()
        arrays = (tensor.cpu().numpy() for tensor in (*inputs[:2], refined))
        figures["skeletons.png"] = plots.plot_skeletons(*arrays)
    paths = write_results(directory, record, figures)

    if result.submission:
        csv_path, zip_path = directory / "submission.csv", directory / "submission.zip"
        with (
            write_atomically(csv_path) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            csv.writer(file, lineterminator="\n").writerows(result.submission)
        with write_atomically(zip_path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            archive.write(csv_path, csv_path.name, zipfile.ZIP_DEFLATED)
        paths += [csv_path, zip_path]
    return paths
