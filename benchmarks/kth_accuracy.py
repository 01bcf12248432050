#!/usr/bin/env python3
"""Measure rank-1 on KTH (PERSON/d1-1.mp4 and so on), with each walk's own keypoints and another person's.

"changed" enrols the first two passes of scene d1 and uses the other scenes as probes. "each scene" is the
mean of that protocol with every scene in turn as the gallery. "identified" and "FPIR" are such means too.
"""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import REPOSITORY, create_parser

from gaitcli.api.datasets import prepare_dataset
from gaitcli.bench.runner import use_temporary_home
from gaitcli.cli import console
from gaitcli.datasets.store import Store
from gaitcli.evaluation.open_set_protocol import OpenSetProtocol, create_full_probes
from gaitcli.evaluation.recordings import EmbeddedRecording, embed_recording, list_recordings
from gaitcli.models.template import SKELETON_DIMENSIONS
from gaitcli.perception.backends import blazepose
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import normalize_l2
from gaitcli.walk import Walk
from gaitcli.zoo import modelfile

sys.path.append(str(REPOSITORY / "scripts"))
from thresholds import CachingGaitModel

RATE_COLUMNS = ("changed", "each scene", "identified", "FPIR")
SKELETON_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.3, 1.0)

if "--published" in sys.argv:  # Patched on import, so that it also applies in spawned worker processes.
    blazepose.OPTIMIZE_PUBLISHED_WEIGHTS = False


def measure_rates(recordings: list[EmbeddedRecording], model: GaitModel) -> list[str]:
    """Return the cells of `RATE_COLUMNS`. People absent from the gallery's scene are skipped."""
    return measure_cross_rates(recordings, recordings, model)


def measure_cross_rates(
    enrolment: list[EmbeddedRecording], recordings: list[EmbeddedRecording], model: GaitModel
) -> list[str]:
    """Return `measure_rates` of `recordings`, with the galleries' walks taken from `enrolment`."""
    rates = []
    for scene in sorted({recording.metadata.camera for recording in recordings}):
        protocol = OpenSetProtocol(enrolment, [f"{scene}-[12]"], model.get_calibration)
        enrolled = {person.name for person in protocol.people}
        probes = [
            probe
            for probe in recordings
            if probe.metadata.camera != scene and probe.metadata.person in enrolled
        ]
        identification = protocol.measure_identification(probes)
        *_, fpir = protocol.measure_fpir(create_full_probes(probes)).values()
        rates.append([identification["rank1"], identification["named"], fpir])
    return [f"{rate:.1f}" for rate in (rates[0][0], *np.mean(rates, axis=0))]


def swap_keypoints(recordings: list[EmbeddedRecording], model: GaitModel) -> list[EmbeddedRecording]:
    """Embed each recording again, with the keypoints of a random other person in the same scene."""
    rng, swapped = np.random.default_rng(0), []
    for recording in recordings:
        same_scene = (other for other in recordings if other.metadata.camera == recording.metadata.camera)
        others = [other for other in same_scene if other.metadata.person != recording.metadata.person]
        keypoints = others[rng.integers(len(others))].walks[0].keypoints
        walks = [
            Walk(walk.silhouettes, keypoints[np.arange(len(walk)) % len(keypoints)])
            for walk in recording.walks
        ]
        swapped.append(replace(recording, walks=walks, embeddings=model.embed_walks(walks)))
    return swapped


def reweight_skeletons(recordings: list[EmbeddedRecording], weight: float) -> list[EmbeddedRecording]:
    """Rescale the embeddings so that the skeleton dimensions average `weight` of the squared norm."""
    is_skeleton = np.arange(recordings[0].embeddings.shape[1])[::-1] < SKELETON_DIMENSIONS
    current = np.mean([np.square(item.embeddings[:, is_skeleton]).sum(axis=1).mean() for item in recordings])
    scale = np.sqrt(np.where(is_skeleton, weight / current, (1 - weight) / (1 - current)), dtype=np.float32)
    return [replace(item, embeddings=normalize_l2(item.embeddings * scale)) for item in recordings]


def compare_with_reference(
    recordings: list[EmbeddedRecording], store: Store, model: GaitModel
) -> list[list[str]]:
    """Return the rows of `store`, which has the same videos, and of `recordings` against its galleries."""
    references = [embed_recording(store, metadata, model) for metadata in list_recordings(store)]
    embeddings = {(item.metadata.person, item.metadata.name): item.probe.embedding for item in references}
    cosines = [
        item.probe.embedding @ embeddings[key]
        for item in recordings
        if (key := (item.metadata.person, item.metadata.name)) in embeddings
    ]
    cross_rates = measure_cross_rates(references, recordings, model)
    return [
        ["  reference", *measure_rates(references, model), ""],
        ["  enrolled from the reference", *cross_rates, f"{np.mean(cosines):.4f}"],
    ]


def print_accuracy(args: argparse.Namespace) -> None:
    store = prepare_dataset(
        "folder", args.kth, device="cpu", detector=args.detector, segmenter=args.segmenter
    )
    rows = []
    for model in (CachingGaitModel(name, args.vectors) for name in args.models):
        recordings = [embed_recording(store, metadata, model) for metadata in list_recordings(store)]
        rows.append([model.name, *measure_rates(recordings, model), ""])
        if args.reference:
            rows += compare_with_reference(recordings, prepare_dataset("folder", args.reference), model)
        elif model.metadata["uses_keypoints"]:
            swapped = swap_keypoints(recordings, model)
            cosines = [
                a.probe.embedding @ b.probe.embedding for a, b in zip(recordings, swapped, strict=True)
            ]
            rows.append(
                ["  with swapped keypoints", *measure_rates(swapped, model), f"{np.mean(cosines):.4f}"]
            )
        if model.metadata.get("training", {}).get("recipe", {}).get("skeletons_only"):
            for weight in SKELETON_WEIGHTS:
                reweighted = reweight_skeletons(recordings, weight)
                rows.append([f"  skeleton weight {weight:g}", *measure_rates(reweighted, model), ""])
        model.save_cache()
    console.print_table(["model", *RATE_COLUMNS, "cosine to original"], rows)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("kth", type=Path)
    parser.add_argument("models", nargs="*", default=modelfile.SHIPPED_MODELS)
    parser.add_argument("--detector")
    parser.add_argument("--segmenter")
    parser.add_argument("--reference", type=Path, help="a store of KTH that another release prepared")
    parser.add_argument("--vectors", type=Path, default=Path("runs/vectors"), help="the embedding cache")
    parser.add_argument(
        "--published", action="store_true", help="use BlazePose's original layers, in float32"
    )
    args = parser.parse_args()
    with use_temporary_home() if args.published else nullcontext():  # Do not cache the patched masks.
        print_accuracy(args)


if __name__ == "__main__":
    main()
