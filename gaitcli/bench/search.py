"""The speed of gallery search and enrolment by gallery size, on synthetic embeddings."""

import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np

from gaitcli.bench.measurement import (
    BenchmarkConfig,
    Measurement,
    get_peak_megabytes,
    measure_median_seconds,
    run_in_subprocess,
)
from gaitcli.gallery import people, walks
from gaitcli.gallery.database import Gallery
from gaitcli.gallery.search import GallerySearcher
from gaitcli.recognition.score import DESCRIPTOR_SIZE, Probe, compute_cumulative_scores, normalize_l2
from gaitcli.walk import SILHOUETTE_SIZE, Walk

MODEL_HASH = "synthetic"
DIMENSIONS, LATENT_FACTORS = 512, 256
WALKS_PER_PERSON = 5
PROBE_COUNT, SHORTLIST_SIZE = 200, 40
ENROLMENT_SEED, PROBE_SEED = 2, 3


@cache
def _create_basis() -> np.ndarray:
    """Return [factors, dimensions] with a decaying spectrum, like that of real embeddings."""
    basis = np.random.default_rng(0).standard_normal((LATENT_FACTORS, DIMENSIONS), np.float32)
    return basis / np.sqrt(np.arange(1, LATENT_FACTORS + 1, dtype=np.float32))[:, None]


def _generate_embeddings(person_ids: range, seed: int) -> np.ndarray:
    """Return unit embeddings [people, walks, dimensions]. `seed` changes the noise, not the identities."""

    def sample_factors(stream: int, count: int) -> np.ndarray:
        generators = (np.random.default_rng([stream, person_id]) for person_id in person_ids)
        return np.stack([rng.standard_normal((count, LATENT_FACTORS), np.float32) for rng in generators])

    factors = sample_factors(1, 1) + 0.9 * sample_factors(seed, WALKS_PER_PERSON)
    embeddings = normalize_l2(factors.reshape(-1, LATENT_FACTORS) @ _create_basis())
    return embeddings.reshape(len(person_ids), WALKS_PER_PERSON, DIMENSIONS)


def enrol_synthetic_people(gallery: Gallery, person_ids: range) -> np.ndarray:
    """Enrol `person_ids` in `gallery` in one transaction. Returns embeddings [people, walks, dimensions]."""
    embeddings, embeddings_by_walk = _generate_embeddings(person_ids, ENROLMENT_SEED), {}
    with gallery.write_transaction() as db:
        for person_id, person_embeddings in zip(person_ids, embeddings, strict=True):
            person = people.add_person(db, str(person_id))
            for index, embedding in enumerate(person_embeddings):
                content = f"{person_id}-{index}"
                pixels = np.frombuffer(content.encode().ljust(SILHOUETTE_SIZE**2), np.uint8)
                walk = Walk(pixels.reshape(1, SILHOUETTE_SIZE, SILHOUETTE_SIZE))
                sourced = walks.SourcedWalk(walk=walk, family="masks", source="", content=content)
                if walk_id := walks.add_walk(db, person, sourced):
                    embeddings_by_walk[walk_id] = embedding
        walks.add_embeddings(db, MODEL_HASH, embeddings_by_walk)
    return embeddings


def _build_gallery(path: Path, person_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Create the gallery. Returns probes, at least half of them impostors, and their exact top-1."""
    probe_ids = range(max(person_count - PROBE_COUNT // 2, 0), person_count + PROBE_COUNT // 2)
    probes = _generate_embeddings(probe_ids, PROBE_SEED)[:, 0]
    batches = [range(start, min(start + 1000, person_count)) for start in range(0, person_count, 1000)]
    cosines = [(enrol_synthetic_people(Gallery(path), batch) @ probes.T).max(axis=1) for batch in batches]

    def compute_score(probe: np.ndarray, person_id: int) -> float:
        enrolled = _generate_embeddings(range(person_id, person_id + 1), ENROLMENT_SEED)[0]
        return compute_cumulative_scores(probe, enrolled, np.ones(WALKS_PER_PERSON))[-1]

    # The top-scoring person always has one of the nearest walks.
    shortlists = np.argsort(-np.concatenate(cosines), axis=0)[:SHORTLIST_SIZE].T.tolist()
    top1 = [
        max(ids, key=partial(compute_score, probe)) for probe, ids in zip(probes, shortlists, strict=True)
    ]
    return probes, np.array(top1)


def _time_search(
    path: Path, person_count: int, embeddings: np.ndarray, exact_top1: np.ndarray, device: str
) -> list[Measurement]:
    descriptor = np.zeros(DESCRIPTOR_SIZE)
    probes = [
        Probe(
            embedding=row, energy_descriptor=descriptor, seconds=2, is_frontal=False, segmenter_type="masks"
        )
        for row in embeddings
    ]
    label = f"{person_count * WALKS_PER_PERSON:,} walks"
    start_time = time.perf_counter()
    searcher = GallerySearcher(Gallery(path), MODEL_HASH, device)
    searcher.embed_missing_walks(lambda missing: np.empty(0))  # None is missing, but every search checks.
    searcher.rank_people(probes[0])
    cold = Measurement(name=f"{label}: open and search", seconds=time.perf_counter() - start_time)
    cold.peak_mb = get_peak_megabytes()

    probe_cycle = cycle(probes)
    warm_seconds = measure_median_seconds(lambda: searcher.rank_people(next(probe_cycle)))
    warm = Measurement(name=f"{label}: a further search", seconds=warm_seconds)
    top1 = np.array([int(searcher.rank_people(probe).hits[0].name) for probe in probes])
    warm.details["top1_equals_exact"] = float(100 * (top1 == exact_top1).mean())

    start_time = time.perf_counter()
    enrol_synthetic_people(Gallery(path), range(person_count, person_count + 1))
    return [
        cold,
        warm,
        Measurement(name=f"{label}: enrol one more", seconds=time.perf_counter() - start_time),
    ]


def measure_section(config: BenchmarkConfig) -> Iterator[Measurement]:
    """Time a first search, a further search and an enrolment, for sizes up to `config.max_gallery_walks`."""
    path, max_walks = config.temporary_directory / "search.sqlite", config.max_gallery_walks
    for walk_count in [*(10**power for power in range(2, 7) if 10**power < max_walks), max_walks]:
        person_count = walk_count // WALKS_PER_PERSON
        probes, exact_top1 = run_in_subprocess(_build_gallery, path, person_count)
        yield from run_in_subprocess(_time_search, path, person_count, probes, exact_top1, config.device)
        path.unlink()
