"""The speed of the closed-set protocols, on random embeddings with the sizes of the real data sets."""

import time
from collections.abc import Iterator
from itertools import product

import numpy as np

from gaitcli.bench.measurement import BenchmarkConfig, Measurement, get_peak_megabytes, run_in_subprocess
from gaitcli.datasets.store import StoredSequence

EMBEDDING_SHAPE = (16, 256)  # HiH's parts and width.
GAIT3D_PEOPLE, GAIT3D_SEQUENCES = 1000, 6369
OUMVLP_PEOPLE, OUMVLP_VIEWS = 5154, 14
OUMVLP_CPU_VIEWS = 2  # All 182 view pairs take 40 TFLOP, and every pair has the same cost.


def _create_sequences(dataset: str, view_count: int) -> list[StoredSequence]:
    if dataset == "gait3d":
        return [
            StoredSequence(
                f"{i % GAIT3D_PEOPLE:04}", "cam", f"seq{i}", "test", 0, 1, False, i < GAIT3D_PEOPLE
            )
            for i in range(GAIT3D_SEQUENCES)
        ]
    return [
        StoredSequence(f"{person:05}", condition, f"{view:03}", "test", 0, 1, False)
        for person, condition, view in product(range(OUMVLP_PEOPLE), ("00", "01"), range(view_count))
    ]


def _time_protocol(dataset: str, device: str) -> Measurement:
    from gaitcli.evaluation.protocols import PROTOCOLS, EmbeddedTestSet

    view_count = OUMVLP_CPU_VIEWS if device == "cpu" else OUMVLP_VIEWS
    sequences = _create_sequences(dataset, view_count)
    embeddings = np.random.default_rng(0).random((len(sequences), *EMBEDDING_SHAPE), np.float32)
    warm_up_set = EmbeddedTestSet(sequences[:2], embeddings[:2], "euclidean", device)
    warm_up_set.create_gallery().find_nearest(embeddings[:2], 1)
    start_time = time.perf_counter()
    PROTOCOLS[dataset](EmbeddedTestSet(sequences, embeddings, "euclidean", device))
    name = f"{dataset}, {len(sequences):,} sequences" + (
        f" in {view_count} views" if dataset == "oumvlp" else ""
    )
    return Measurement(
        name=name, seconds=time.perf_counter() - start_time, peak_mb=get_peak_megabytes(device)
    )


def measure_section(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the Gait3D and OUMVLP protocols on `config.device`."""
    for dataset in ("gait3d", "oumvlp"):
        yield run_in_subprocess(_time_protocol, dataset, config.device)
