#!/usr/bin/env python3
"""Fit and evaluate the thresholds of the shipped models.

fit      fits the thresholds, and writes them and the rank-1 on KTH to the model's metadata
tables   prints open-set rates, each with thresholds that were fitted without that data set

DATA contains casia-b, casia-c, tum-iitkgp and tracking. KTH contains PERSON/d1-1.mp4 and so on.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from calibration_sets import CachingGaitModel, CalibrationSets

from gaitcli.api.datasets import prepare_dataset
from gaitcli.cli import console
from gaitcli.cores import limit_blas_threads
from gaitcli.datasets.store import Store
from gaitcli.evaluation.calibration import create_calibration_entry, create_synthetic_probes, fit_calibration
from gaitcli.evaluation.calibration_data import CameraGroup
from gaitcli.evaluation.open_set_protocol import GALLERY_SIZES, OpenSetProtocol
from gaitcli.evaluation.open_set_report import measure_corruptions, measure_open_set
from gaitcli.evaluation.recordings import embed_recording, list_recordings
from gaitcli.recognition.calibration import Calibration
from gaitcli.recognition.camera import CameraEstimator
from gaitcli.recognition.embed import GaitModel
from gaitcli.walk import USER_MASK_TYPE
from gaitcli.zoo import modelfile

VIDEO_SETS = ("kth", "pets09")
FAMILY_SIZE = 4


class Scenario(NamedTuple):
    """A table row: glob patterns for the recordings to enrol and for those to search with."""

    dataset: str
    enrol_patterns: list[str]
    probe_patterns: list[str]
    has_passersby: bool = False


SCENARIOS = {
    "KTH": Scenario("kth", ["d1-[12]"], ["*"]),
    "KTH, indoors": Scenario("kth", ["d4-[12]"], ["d4-*"]),
    **{f"KTH, all but d{scene}": Scenario("kth", [f"d[!{scene}]-[12]"], ["*"]) for scene in "1234"},
    **{f"PETS09, cast {cast}": Scenario("pets09", [f"cast{cast}-0[01]"], [f"cast{cast}-*"]) for cast in "12"},
    "CASIA-B, front": Scenario("casia-b", ["nm-0[12]/000"], ["nm-0[56]/000"]),
    "CASIA-B, side": Scenario("casia-b", ["nm-0[12]/090"], ["nm-0[56]/090"]),
    "CASIA-B, rear": Scenario("casia-b", ["nm-0[12]/180"], ["nm-0[56]/180"]),
    "CASIA-C": Scenario("casia-c", ["fn-0[01]/*"], ["*"]),
    "CASIA-C, 20 passers-by": Scenario("casia-c", ["fn-0[01]/*"], ["*"], has_passersby=True),
    "TUM-IITKGP": Scenario("tum-iitkgp", ["nm-0[12]/*"], ["*"]),
}


def load_groups(sets: CalibrationSets, segmenter_type: str, kth: Store | None = None) -> list[CameraGroup]:
    """Return every set's groups, and the corrupted ones. `kth` is KTH through another segmenter."""
    groups = list(sets.iter_corrupted_groups())
    for name in sets.stores:
        set_type = segmenter_type if name in VIDEO_SETS else USER_MASK_TYPE
        groups += sets.load_groups(name, set_type, kth if name == "kth" else None)
    return groups


def fit_thresholds(sets: CalibrationSets, yolo_kth: Store) -> None:
    """Calibrate each segmenter type on its version of KTH together with the other data sets."""
    synthetic, entries = create_synthetic_probes(sets.model), {}
    for segmenter_type, kth in {"blazepose": None, "yolo": yolo_kth, USER_MASK_TYPE: None}.items():
        entry = create_calibration_entry(load_groups(sets, segmenter_type, kth), segmenter_type, synthetic)
        print(segmenter_type, entry["people"], entry["tail"], entry["coefficients"], flush=True)
        entries[segmenter_type] = entry
    modelfile.update_metadata(sets.model.path, {"calibration": entries})


def record_accuracy(model: GaitModel, kth: Store) -> None:
    """Write the rank-1 on KTH to the model's metadata and, for a shipped model, its hash to the manifest."""
    recordings = [embed_recording(kth, metadata, model) for metadata in list_recordings(kth)]
    protocol = OpenSetProtocol(
        recordings, SCENARIOS["KTH"].enrol_patterns, GaitModel(model.path).get_calibration
    )
    rank1 = protocol.measure_identification(protocol.cross_camera_probes)["rank1"]
    accuracy = model.metadata.get("accuracy", {}) | {"KTH, changed conditions": round(rank1, 1)}
    modelfile.update_metadata(model.path, {"accuracy": accuracy})
    if model.name in modelfile.SHIPPED_MODELS:
        path = model.path.with_name("manifest.json")
        manifest = json.loads(path.read_text(encoding="utf-8"))
        sha256 = hashlib.sha256(model.path.read_bytes()).hexdigest()
        manifest["shipped"][model.name] |= {"sha256": sha256, "terms": model.metadata["terms"]}
        path.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def evaluate_scenarios(sets: CalibrationSets) -> Iterator[tuple[str, dict]]:
    """Yield each scenario's open-set record. Its data set, cameras and corruptions are new to the fit."""
    groups, synthetic = load_groups(sets, "blazepose"), create_synthetic_probes(sets.model)

    @cache
    def fit_without(name: str) -> Calibration:
        return fit_calibration(
            [group for group in groups if group.dataset != name], USER_MASK_TYPE, synthetic
        )

    for label, (name, enrol_patterns, probe_patterns, has_passersby) in SCENARIOS.items():
        if not (listed := sets.list_recordings(name, [*enrol_patterns, *probe_patterns])):
            continue
        calibration, estimator = fit_without(name), CameraEstimator()
        get_calibration = dict.fromkeys(("blazepose", USER_MASK_TYPE), calibration).get
        for passerby in sets.embed_passersby() if has_passersby else []:
            estimator.add_pass(calibration.remove_nuisance_components(passerby.probe.embedding))
        recordings = [embed_recording(sets.stores[name], metadata, sets.model) for metadata in listed]
        protocol = OpenSetProtocol(recordings, enrol_patterns, get_calibration, camera=estimator.aggregate)
        record = measure_open_set(protocol, sets.model, live=label == "KTH")
        for key, probes in ("same", protocol.same_camera_probes), ("changed", protocol.cross_camera_probes):
            record[key]["family"] = protocol.measure_identification(probes, FAMILY_SIZE).get("named", np.nan)
        if label == "CASIA-B, side":
            lookups = {
                "fitted without CASIA-B": get_calibration,
                "shipped": GaitModel(sets.model.path).get_calibration,
            }
            record["corruptions"] = {
                title: measure_corruptions(sets.corrupted_sets[name].items(), ["nm-01/*"], lookup, 0.01)
                for title, lookup in lookups.items()
            }
        yield label, record


def print_tables(records: dict[str, dict]) -> None:
    def format_fpirs(by_size: dict[int, float]) -> list[str]:
        return [f"{rate:.2f}" for rate in by_size.values()]

    rows = [
        [f"{label}: {probe_type}", record["people"], *format_fpirs(by_size)]
        for label, record in records.items()
        for probe_type, by_size in record["strangers"].items()
    ]
    title = "Impostors identified, in percent, by gallery size. Sizes are capped at all the other people."
    console.print_table(["", "people", *map(str, GALLERY_SIZES)], rows, title)
    metrics = ("rank1", "named", "family", "misnamed")
    headings = ["", "rank-1", "identified", f"in galleries of {FAMILY_SIZE}", "misidentified", "rejected"]
    rows = [
        [f"{label}: {cameras}", *(f"{record[cameras][key]:.1f}" for key in metrics), record["refused"]]
        for label, record in records.items()
        for cameras in ("same", "changed")
        if "named" in record[cameras]
    ]
    console.print_table(headings, rows)
    for title, corruptions in records.get("CASIA-B, side", {}).get("corruptions", {}).items():
        rows = [
            [name, f"{result['refused']:.0f}", *format_fpirs(result["strangers"])]
            for name, result in corruptions.items()
        ]
        console.print_table([f"shared corruption, {title}", "rejected", *map(str, GALLERY_SIZES)], rows)


@limit_blas_threads()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("actions", nargs="+", choices=["fit", "tables"])
    parser.add_argument("data", type=Path)
    parser.add_argument("kth", type=Path)
    parser.add_argument("--model", default=modelfile.DEFAULT_MODEL)
    parser.add_argument("--yolo", default="yolo", help="the YOLO segmenter's weights, for fit")
    parser.add_argument(
        "--yolo-kth", type=Path, help="the videos for that segmenter, or their store; default: KTH"
    )
    parser.add_argument(
        "--cache", type=Path, default=Path("runs/calibration"), help="for embeddings and PETS09"
    )
    args = parser.parse_args()
    model = CachingGaitModel(args.model, args.cache)
    sets = CalibrationSets(model, args.data, args.kth, args.cache / "pets09")
    try:
        if "fit" in args.actions:
            fit_thresholds(
                sets, prepare_dataset("folder", args.yolo_kth or args.kth, device="cpu", segmenter=args.yolo)
            )
            record_accuracy(model, sets.stores["kth"])
        if "tables" in args.actions:
            print_tables(dict(evaluate_scenarios(sets)))
    finally:
        model.save_cache()


if __name__ == "__main__":
    main()
