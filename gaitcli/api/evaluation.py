"""Accuracy evaluation and threshold calibration on data sets from `gaitcli.api.datasets.prepare_dataset`.

Preparing a data set can take hours, so models are opened by separate functions that fail early. This module
imports no video, detector or FAISS package, and it imports torch only for closed-set evaluation.
"""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitcli.datasets.protocol_file import ProtocolFile, read_protocol_file
from gaitcli.datasets.store import Store
from gaitcli.errors import UsageError
from gaitcli.evaluation.calibration import create_calibration_entry, create_synthetic_probes
from gaitcli.evaluation.calibration_data import MAX_PEOPLE, load_camera_groups
from gaitcli.evaluation.open_set_protocol import OpenSetProtocol
from gaitcli.evaluation.open_set_report import (
    embed_corrupted,
    list_caveats,
    measure_corruptions,
    measure_open_set,
)
from gaitcli.evaluation.recordings import embed_recording, list_recordings
from gaitcli.files import write_atomically
from gaitcli.recognition.embed import GaitModel
from gaitcli.runtime import resolve_device
from gaitcli.training.memory import disable_heap_trimming
from gaitcli.walk import USER_MASK_TYPE
from gaitcli.zoo import modelfile

if TYPE_CHECKING:
    from gaitcli.evaluation.closed_set_report import EvaluatedModel
    from gaitcli.evaluation.protocols import ProtocolResult

logger = logging.getLogger(__name__)

DISTANCES = ("euclidean", "cosine", "template")
SEGMENTER_TYPES = ("blazepose", "yolo", USER_MASK_TYPE)


def open_closed_set_model(
    model: str | None = None, device: str | None = None, distance: str = "euclidean"
) -> EvaluatedModel:
    """Open a model for `evaluate_closed_set`. On a CPU, the process then keeps freed heap memory for reuse.

    Args:
        model: A model name or path, "mean-silhouette" for the untrained baseline, or None for the default.
        device: "cpu", "cuda" or "cuda:N". By default CUDA is used if it is available.
        distance: One of `DISTANCES`. "template" compares the embeddings that identification uses.

    Raises:
        UsageError: `model`, `device` or `distance` is unknown.
    """
    if distance not in DISTANCES:
        message = f"distance must be one of {', '.join(DISTANCES)}, got {distance!r}"
        raise UsageError(message, parameters=("distance",))
    from gaitcli.evaluation.closed_set_report import EvaluatedModel

    if (device := resolve_device(device)) == "cpu":
        disable_heap_trimming()
    return EvaluatedModel(model, device, distance)


def open_protocol(path: Path) -> ProtocolFile:
    """Read the protocol file at `path`, for `evaluate_closed_set`. Raises `UsageError` if it is malformed."""
    return read_protocol_file(path)


def evaluate_closed_set(
    store: Store,
    model: EvaluatedModel,
    *,
    protocol: ProtocolFile | None = None,
    baseline: bool = False,
    max_people: int | None = None,
    false_name_rate: float = 0.01,
    output_directory: Path | None = None,
    write_scores: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Measure accuracy under the data set's published protocol, or under `protocol`.

    Args:
        store: The prepared data set.
        model: The result of `open_closed_set_model`.
        protocol: The result of `open_protocol`. It replaces the data set's protocol and split.
        baseline: Also evaluate the mean-silhouette baseline.
        max_people: Test only the first `max_people` people.
        false_name_rate: The false positive identification rate, from 0 to 1, at which misses are reported.
        output_directory: Where to write the record and its plots. GREW's submission is always written, by
            default under `runs/`, because it is the only result for the official probes.
        write_scores: Also write per-probe results and the distance matrix to `output_directory`.
        progress: Called with the embedded and total sequence counts.

    Returns:
        The record that docs/evaluation.md describes.

    Raises:
        UsageError: A row of `protocol` does not match exactly one recording.
        GaitError: The store has too few test sequences, or an embedding is not finite.
    """
    from gaitcli.evaluation.closed_set_report import MEAN_SILHOUETTE, create_closed_set_report, save_report
    from gaitcli.evaluation.evaluator import SCORE_FILES

    record, result = create_closed_set_report(
        store,
        model,
        protocol_file=protocol,
        max_people=max_people,
        false_name_rate=false_name_rate,
        progress=progress,
        scores_directory=output_directory if write_scores else None,
    )
    if baseline:
        baseline_model = open_closed_set_model(MEAN_SILHOUETTE, model.device)
        baseline_record, _ = create_closed_set_report(
            store, baseline_model, protocol_file=protocol, compared_models=[model], max_people=max_people
        )
        record["baseline"] = baseline_record["metrics"]
    if result.submission and not output_directory:
        output_directory = Path(
            "runs", f"grew-{model.gait_model.hash[:8] if model.gait_model else model.name}"
        )
    if output_directory:
        paths = save_report(output_directory, record, result, store, model)
        paths += [output_directory / name for name in SCORE_FILES if write_scores]
        record["files"] = [str(path) for path in paths if path.exists()]
    return record


def compare_models(
    store: Store,
    models: Sequence[EvaluatedModel],
    *,
    protocol: ProtocolFile | None = None,
    max_people: int | None = None,
    false_name_rate: float = 0.01,
    output_directory: Path | None = None,
    progress: Callable[[int, int, str], None] = lambda completed, total, label: None,
) -> dict[str, Any]:
    """Evaluate `models` and the mean-silhouette baseline on the same probes, and compare each pair.

    `models` come from `open_closed_set_model`. `progress` also receives a label that names the current model.
    The other parameters and the exceptions are those of `evaluate_closed_set`.

    Returns:
        The comparison record that docs/evaluation.md describes.
    """
    from gaitcli.evaluation.closed_set_report import MEAN_SILHOUETTE, create_closed_set_report
    from gaitcli.evaluation.model_comparison import create_comparison_report, save_comparison_report

    if all(model.name != MEAN_SILHOUETTE for model in models):
        models = [*models, open_closed_set_model(MEAN_SILHOUETTE, models[0].device)]

    def evaluate_model(model: EvaluatedModel) -> tuple[dict[str, Any], ProtocolResult]:
        return create_closed_set_report(
            store,
            model,
            protocol_file=protocol,
            compared_models=models,
            max_people=max_people,
            false_name_rate=false_name_rate,
            progress=lambda completed, total: progress(completed, total, f"Embedding with {model.name}"),
        )

    record = create_comparison_report([evaluate_model(model) for model in models])
    if output_directory:
        record["files"] = [str(path) for path in save_comparison_report(output_directory, record)]
    return record


def open_gait_model(model: str | None = None, device: str | None = None) -> GaitModel:
    """Open the model with the name or path `model` on `device`. Raises `UsageError` if either is unknown."""
    return GaitModel(model, resolve_device(device))


def evaluate_open_set(
    store: Store,
    model: GaitModel,
    enrol_patterns: Sequence[str],
    probe_patterns: Sequence[str] = ("*",),
    *,
    false_name_rate: float = 0.01,
    max_people: int | None = None,
    corruptions: bool = False,
    live: bool = False,
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> dict[str, Any]:
    """Measure identification and false positive rates with the model's calibrated thresholds.

    Args:
        store: The prepared data set.
        model: The result of `open_gait_model`.
        enrol_patterns: Glob patterns for the names of the recordings to enrol.
        probe_patterns: Glob patterns for the names of the probe recordings.
        false_name_rate: The target false positive identification rate, from 0 to 1.
        max_people: Test only the first `max_people` people.
        corruptions: Also test with each synthetic corruption applied to both enrolment and probes.
        live: Also test impostors that are queried repeatedly, as in a stream.
        progress: Called with the embedded and total recording counts.

    Returns:
        The record that docs/evaluation.md describes.

    Raises:
        UsageError: No recording matches `enrol_patterns`.
    """
    listed = list_recordings(store, [*enrol_patterns, *probe_patterns])
    people = sorted({metadata.person for metadata in listed})[:max_people]
    selected = [metadata for metadata in listed if metadata.person in people]
    logger.info("embedding %d recordings of %d people", len(selected), len(people))
    recordings = []
    for completed, metadata in enumerate(selected):
        progress(completed, len(selected))
        recordings.append(embed_recording(store, metadata, model))
    protocol = OpenSetProtocol(recordings, enrol_patterns, model.get_calibration, false_name_rate)
    record = {"dataset": store.dataset, "model": model.name, "false_name_rate": false_name_rate}
    record |= measure_open_set(protocol, model, live)
    if corruptions:
        same_camera = [recording.metadata for recording in protocol.same_camera]
        record["oddities"] = measure_corruptions(
            embed_corrupted(store, same_camera, model), enrol_patterns, model.get_calibration, false_name_rate
        )
    segmenter_types = {recording.segmenter_type for recording in recordings}
    return record | {"notes": list_caveats(store, model, people, segmenter_types)}


def validate_calibration_options(model: str, segmenter_type: str | None, out: Path | None) -> None:
    """Raise `UsageError` if `calibrate_model` would reject `segmenter_type` or `out` for `model`."""
    if segmenter_type not in (None, *SEGMENTER_TYPES):
        message = f"the segmenter type must be one of {', '.join(SEGMENTER_TYPES)}, got {segmenter_type!r}"
        raise UsageError(message, parameters=("for",))
    if model in modelfile.SHIPPED_MODELS and not out:
        raise UsageError(f"{model} is part of the installation: calibrate a copy", parameters=("out",))
    if out and out.exists():
        message = f"{out} exists: select it as the model to calibrate it, or choose another output file"
        raise UsageError(message, parameters=("model", "out"))


def calibrate_model(
    model: GaitModel,
    stores: Sequence[Store],
    *,
    segmenter_type: str | None = None,
    out: Path | None = None,
    max_people: int = MAX_PEOPLE,
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> dict[str, Any]:
    """Fit a model's thresholds for one segmenter type, and save them in its metadata.

    Args:
        model: The result of `open_gait_model`.
        stores: The prepared data sets. Test people that the model trained on are excluded.
        segmenter_type: One of `SEGMENTER_TYPES`. By default, the segmenter that processed the stores'
            videos, or "masks" if they had none.
        out: Calibrate a new copy at this path, instead of updating the model file.
        max_people: The maximum number of people from each store.
        progress: Called with the embedded and total recording counts of each store.

    Returns:
        The file's path ("model"), the segmenter type ("for"), "dataset", "people", "recordings", "tail",
        and all the segmenter types that the model now has thresholds for ("calibrated").

    Raises:
        UsageError: `out` exists or is missing for a shipped model, or `segmenter_type` does not fit `stores`.
        GaitError: There are too few eligible people or recordings.
    """
    validate_calibration_options(model.name, segmenter_type, out)
    segmenter_type = _resolve_segmenter_type(stores, segmenter_type)
    logger.info("calibrating for %s on %d data sets", segmenter_type, len(stores))
    groups = []
    for store in stores:
        groups += load_camera_groups(model, store, segmenter_type, max_people, progress=progress)
    earlier = model.get_calibration(segmenter_type)
    coefficients = earlier.coefficients if earlier else None
    entry = create_calibration_entry(groups, segmenter_type, create_synthetic_probes(model), coefficients)
    if out:
        with write_atomically(out) as temporary:
            shutil.copyfile(model.path, temporary)
    path = out or model.path
    calibrations = modelfile.read_metadata(path).get("calibration", {})
    modelfile.update_metadata(path, {"calibration": calibrations | {segmenter_type: entry}})
    summary = {key: entry[key] for key in ("dataset", "people", "recordings", "tail")}
    return {
        "model": str(path),
        "for": segmenter_type,
        "calibrated": sorted({*calibrations, segmenter_type}),
    } | summary


def _resolve_segmenter_type(stores: Sequence[Store], requested: str | None) -> str:
    """Return the type to calibrate. Thresholds are valid only for the segmenter that they were fitted on."""
    stored_types = {
        store.segmenter
        for store in stores
        if store.dataset == "folder" and any(sequence.has_keypoints for sequence in store.sequences)
    }
    if requested is None and (None in stored_types or len(stored_types) > 1):
        message = "the stores do not name a single segmenter: specify the one that read their videos"
        raise UsageError(message, parameters=("for",))
    if requested not in (None, USER_MASK_TYPE) and (other_types := stored_types - {requested, None}):
        message = (
            f"thresholds for {requested} cannot use a store whose videos were read by {other_types.pop()}"
        )
        raise UsageError(message, parameters=("for",))
    return requested or next(iter(stored_types), None) or USER_MASK_TYPE
