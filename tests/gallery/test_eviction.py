import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gaitcli.gallery import eviction, people, walks
from gaitcli.gallery.search import GallerySearcher
from tests.gallery.factories import MODEL_HASH, create_random_walk, create_sourced_walk, normalize_l2


@given(st.lists(st.integers(0, 4), min_size=6, max_size=30), st.integers(0, 2**32))
def test_every_outfit_keeps_a_walk(outfits, seed):
    rng = np.random.default_rng(seed)
    embeddings = normalize_l2(rng.normal(size=(5, 64))[outfits] + 0.2 * rng.normal(size=(len(outfits), 64)))
    selected = eviction.select_redundant_walks(embeddings, np.ones(len(outfits), bool), len(outfits) - 5)
    remaining = np.delete(outfits, selected)
    assert len(remaining) == 5 and set(remaining) == set(outfits)


def test_walks_from_files_and_the_latest_confirmation_are_never_evicted(gallery, monkeypatch):
    """Every confirmed walk repeats the embedding of alice's first walk, so all of them are redundant."""
    monkeypatch.setattr(eviction, "MAX_CONFIRMED_WALKS", 2)
    with gallery.write_transaction() as db:
        person_id = people.get_person_id(db, "alice")
        embedding = GallerySearcher(gallery, MODEL_HASH).load_enrolled_person(db, person_id).embeddings[0]
        for seed in range(10, 15):
            sourced = create_sourced_walk(create_random_walk(seed), f"{people.EVENT_CONTENT_PREFIX}{seed}")
            walks.add_embeddings(db, MODEL_HASH, {walks.add_walk(db, person_id, sourced): embedding})
            eviction.evict_redundant_walks(db, person_id, MODEL_HASH)
        assert [walk.ref for walk in people.list_walks(db, "alice")] == [None, None, "13", "14"]
