"""The open-set accuracy of a model and its calibration on a data set, as a JSON record."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gaitcli.datasets.store import Store
from gaitcli.evaluation.corruptions import HELD_OUT_CORRUPTIONS, TUNING_CORRUPTIONS
from gaitcli.evaluation.open_set_protocol import (
    JOINED_TRACK_SECONDS,
    OpenSetProtocol,
    create_full_probes,
    create_joined_probes,
    create_live_probes,
    create_one_second_probes,
)
from gaitcli.evaluation.recordings import EmbeddedRecording, RecordingMetadata, embed_recording
from gaitcli.evaluation.subject_overlap import find_training_subjects
from gaitcli.recognition.decision import CalibrationLookup
from gaitcli.recognition.embed import GaitModel


def measure_open_set(protocol: OpenSetProtocol, model: GaitModel, live: bool = False) -> dict[str, Any]:
    """Return the identification rates and FPIRs of `protocol`, as percentages.

    Impostors come from the enrolment's cameras unless the row's name says otherwise. `model` embeds the
    partial walks, and `live` adds a row for tracks that are queried repeatedly.
    """
    impostors = {
        "whole walks": create_full_probes(protocol.same_camera),
        "their first second": create_one_second_probes(protocol.same_camera, model),
        f"joined, up to {JOINED_TRACK_SECONDS} s": create_joined_probes(protocol.same_camera),
        "on other cameras": create_full_probes(protocol.cross_camera_probes),
        "watched live": create_live_probes(protocol.same_camera, model) if live else [],
    }
    recordings = protocol.same_camera + protocol.cross_camera_probes
    return {
        "people": len(protocol.people),
        "recordings": len(recordings),
        "refused": dict(
            Counter(recording.rejection_reason for recording in recordings if not recording.walks)
        ),
        "same": protocol.measure_identification(protocol.same_camera_probes),
        "changed": protocol.measure_identification(protocol.cross_camera_probes),
        "impostor_counts": {name: len(row) for name, row in impostors.items() if row},
        "strangers": {
            name: rates for name, row in impostors.items() if (rates := protocol.measure_fpir(row))
        },
    }


def embed_corrupted(
    store: Store, recordings: Sequence[RecordingMetadata], model: GaitModel
) -> Iterator[tuple[str, list[EmbeddedRecording]]]:
    """Yield the name of each corruption, and `recordings` embedded with it.

    The stored silhouettes are corrupted, so a segmenter's own errors on such footage are not included.
    """
    for name, corruption in (TUNING_CORRUPTIONS | HELD_OUT_CORRUPTIONS).items():
        yield name, [embed_recording(store, metadata, model, corruption) for metadata in recordings]


def measure_corruptions(
    corrupted_sets: Iterable[tuple[str, list[EmbeddedRecording]]],
    enrol_patterns: Sequence[str],
    get_calibration: CalibrationLookup,
    false_name_rate: float,
) -> dict[str, Any]:
    """Measure the FPIR when the enrolment and the probes have the same corruption.

    `corrupted_sets` is from `embed_corrupted`. The other parameters are those of `OpenSetProtocol`.

    Returns:
        For each corruption: the FPIR by gallery size, the percentage of rejected recordings, and whether the
        corruption is held out.
    """
    results = {}
    for name, corrupted in corrupted_sets:
        protocol = OpenSetProtocol(corrupted, enrol_patterns, get_calibration, false_name_rate)
        results[name] = {
            "strangers": protocol.measure_fpir(create_full_probes(corrupted)),
            "refused": 100 * sum(not recording.walks for recording in corrupted) / len(corrupted),
            "held_out": name in HELD_OUT_CORRUPTIONS,
        }
    return results


def list_caveats(store: Store, model: GaitModel, people: list[str], segmenter_types: set[str]) -> list[str]:
    """Return notes on excluded recordings, on training overlap with `people`, and on each calibration."""
    notes = store.exclusion_notes
    if overlap := find_training_subjects(model.metadata, store.dataset, people):
        notes.append(f"the model trained on {len(overlap)} of these {len(people)} people")
    for segmenter_type in sorted(segmenter_types):
        if entry := model.metadata.get("calibration", {}).get(segmenter_type):
            status = f"were fitted on {entry.get('dataset')}, so figures for those people are optimistic"
        else:
            status = "are missing, so nobody is identified"
        notes.append(f"the thresholds for {segmenter_type} {status}")
    return notes
