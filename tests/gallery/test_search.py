import sys
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest

from gaitcli.cache import Cache
from gaitcli.gallery import index, people, search
from gaitcli.gallery.database import Gallery
from gaitcli.gallery.search import GallerySearcher
from gaitcli.recognition.score import compute_cumulative_scores
from tests.gallery.factories import (
    MODEL_HASH,
    create_random_walk,
    embed_walks,
    enroll_person,
    execute_sql,
    forget_person,
    normalize_l2,
)
from tests.recognition.factories import make_probe

ALICE_EMBEDDING = embed_walks([create_random_walk(1)])[0]


def rank_names(searcher, probe):
    return [hit.name for hit in searcher.rank_people(make_probe(probe)).hits]


@pytest.fixture
def small_index(monkeypatch):
    """Shrink the index's limits, so that a few hundred walks require FAISS and span many blocks."""
    monkeypatch.setattr(index, "BLOCK_SIZE", 32)
    monkeypatch.setattr(index, "SHORTLIST_SIZE", 40)
    monkeypatch.setattr(search, "MAX_SCORED_WALKS", 100)


@pytest.fixture
def large_gallery(tmp_path, small_index):
    """A gallery of 100 people, their enrolled embeddings [100, 3, 300], and their probes [100, 300]."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((100, 1, 300))
    embeddings = normalize_l2(centres + 0.8 * rng.standard_normal((100, 4, 300)))
    gallery = Gallery(tmp_path / "crowd")
    for person, person_embeddings in enumerate(embeddings):
        enroll_person(gallery, str(person), range(3 * person, 3 * person + 3), person_embeddings[:3])
    return gallery, embeddings[:, :3], embeddings[:, 3]


@pytest.mark.parametrize("dimension", [256, 2048, 8192])
def test_hamming_distance_approximates_angle(dimension):
    first_axis, second_axis = normalize_l2(np.random.default_rng(dimension).standard_normal((2, dimension)))
    angles = np.linspace(0, np.pi, 9)
    codes = index.encode_embeddings(
        np.cos(angles)[:, None] * first_axis + np.sin(angles)[:, None] * second_axis
    )
    hamming_fractions = np.unpackbits(codes ^ codes[0], axis=1).mean(axis=1)
    np.testing.assert_allclose(hamming_fractions, angles / np.pi, atol=0.05)


def test_shortlisted_search_equals_exact_search(large_gallery):
    gallery, enrolled, probes = large_gallery
    impostors = normalize_l2(probes[:20] + probes[20:40] + probes[40:60])
    searcher = GallerySearcher(gallery, MODEL_HASH)
    for probe in [*probes[::3], *impostors]:
        exact_scores = [
            compute_cumulative_scores(probe, person_embeddings, np.ones(3))[-1]
            for person_embeddings in enrolled
        ]
        best = searcher.rank_people(make_probe(probe)).hits[0]
        assert (best.name, best.z) == (
            str(np.argmax(exact_scores)),
            pytest.approx(max(exact_scores), abs=1e-5),
        )


def test_gpu_and_cpu_shortlists_agree(large_gallery):
    if not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("needs FAISS on a GPU")
    gallery, _, probes = large_gallery
    with gallery.read_transaction() as db:
        cpu_index, gpu_index = (index.GalleryIndex(db, MODEL_HASH, [], device) for device in ("cpu", "cuda"))
    assert [gpu_index.shortlist_people(probe, 5)[0] for probe in probes] == [
        cpu_index.shortlist_people(probe, 5)[0] for probe in probes
    ]
    assert type(gpu_index._faiss_index).__name__.startswith("Gpu")


def test_person_with_many_walks_does_not_displace_other_candidates(large_gallery):
    gallery, _, probes = large_gallery
    enroll_person(gallery, "frequent", range(1000, 1060), np.tile(probes[7], (60, 1)))
    names = rank_names(GallerySearcher(gallery, MODEL_HASH), probes[7])
    assert names[:2] == ["frequent", "7"] and len(names) == search.CANDIDATE_COUNT


def test_enrolment_encodes_only_new_walk(large_gallery, monkeypatch):
    gallery, _, probes = large_gallery
    batch_sizes, encode = [], index.encode_embeddings
    monkeypatch.setattr(
        index,
        "encode_embeddings",
        lambda embeddings: batch_sizes.append(len(embeddings)) or encode(embeddings),
    )
    enroll_person(gallery, "new", [1000], probes[:1])
    assert rank_names(GallerySearcher(gallery, MODEL_HASH), probes[0])[0] == "new"
    assert batch_sizes == [1, 1]  # the walk, then the probe


@pytest.mark.parametrize(
    "statement", ["DELETE FROM index_blocks", "UPDATE index_blocks SET entries = randomblob(length(entries))"]
)
def test_corrupt_index_is_rebuilt(large_gallery, statement):
    gallery, _, probes = large_gallery
    query = "SELECT * FROM index_blocks ORDER BY block"
    expected = execute_sql(gallery.path, query)
    execute_sql(gallery.path, statement)
    assert rank_names(GallerySearcher(Gallery(gallery.path), MODEL_HASH), probes[42])[0] == "42"
    assert execute_sql(gallery.path, query) == expected


def test_search_does_not_modify_file(gallery):
    before = gallery.path.read_bytes()
    searcher = GallerySearcher(gallery, MODEL_HASH)
    searcher.embed_missing_walks(pytest.fail)
    assert rank_names(searcher, ALICE_EMBEDDING) == ["alice", "bob"]
    assert gallery.path.read_bytes() == before


def test_open_searcher_observes_gallery_changes(gallery, tmp_path):
    searcher = GallerySearcher(gallery, MODEL_HASH)
    assert searcher.rank_people(make_probe(ALICE_EMBEDDING)).gallery_size == 2
    with gallery.write_transaction() as db:
        people.record_consent(db, people.get_person_id(db, "alice"), None, date(2020, 1, 1))
    assert (
        rank_names(searcher, ALICE_EMBEDDING),
        searcher.rank_people(make_probe(ALICE_EMBEDDING)).gallery_size,
    ) == (["bob"], 1)
    enroll_person(gallery, "carol", [8])
    forget_person(gallery, Cache(tmp_path), "bob")
    assert rank_names(searcher, ALICE_EMBEDDING) == ["carol"]


def test_models_have_separate_embeddings(gallery):
    def embed_with_other_model(walks):
        return normalize_l2(embed_walks(walks)[:, :40])

    searcher = GallerySearcher(gallery, "another model")
    probe = embed_with_other_model([create_random_walk(4)])[0]
    assert rank_names(searcher, probe) == []
    searcher.embed_missing_walks(embed_with_other_model)
    assert rank_names(searcher, probe) == ["bob", "alice"]
    assert rank_names(GallerySearcher(gallery, MODEL_HASH), ALICE_EMBEDDING) == ["alice", "bob"]


def test_macos_fallback_matches_faiss(large_gallery, monkeypatch):
    gallery, _, probes = large_gallery
    expected = [rank_names(GallerySearcher(gallery, MODEL_HASH), probe)[0] for probe in probes[:10]]
    monkeypatch.setattr(index, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert [rank_names(GallerySearcher(gallery, MODEL_HASH), probe)[0] for probe in probes[:10]] == expected
