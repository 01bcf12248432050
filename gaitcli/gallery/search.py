"""Two-stage gallery search: the index shortlists people, and exact scores rank them."""

import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from gaitcli.gallery import index, people, walks
from gaitcli.gallery.database import Gallery, GalleryError, get_setting
from gaitcli.recognition.calibration import Calibration
from gaitcli.recognition.decision import CANDIDATE_COUNT, COHORT_SIZE, EnrolledPerson, Hit, Ranking
from gaitcli.recognition.score import Probe
from gaitcli.walk import Walk

logger = logging.getLogger(__name__)

# Shortlisted people are scored on all their walks, nearest first, until about this many walks are scored.
MAX_SCORED_WALKS = 4096
EMBEDDING_BATCH_SIZE = 64  # walks per transaction; a killed process loses at most one batch


class _Snapshot(NamedTuple):
    """The search state for one `version` (gallery revision, date). Expired people are excluded."""

    version: tuple[str | None, str]
    gallery_index: index.GalleryIndex
    gallery_size: int
    cohort_ids: list[int]


class GallerySearcher:
    """Searches the embeddings of one gait model. The index stays in memory between searches.

    Args:
        gallery: The gallery to search.
        model_hash: Identifies the gait model.
        device: The device for the index, as for `GalleryIndex`.
    """

    def __init__(self, gallery: Gallery, model_hash: str, device: str = "cpu") -> None:
        self.gallery, self.model_hash, self.device = gallery, model_hash, device
        self._snapshot: _Snapshot | None = None

    def embed_missing_walks(
        self, embed: Callable[[list[Walk]], np.ndarray], progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Compute and store this model's embeddings for the walks that were enrolled with other models.

        Args:
            embed: Maps n walks to unit embeddings [n, dimension].
            progress: Called with (completed, total) walk counts before each batch.
        """
        with self.gallery.read_transaction() as db:
            missing_ids = walks.list_unembedded_ids(db, self.model_hash)
        for start in range(0, len(missing_ids), EMBEDDING_BATCH_SIZE):
            if progress:
                progress(start, len(missing_ids))
            with self.gallery.read_transaction() as db:
                batch_ids = missing_ids[start : start + EMBEDDING_BATCH_SIZE]
                batch = {id_: walk for id_ in batch_ids if (walk := walks.load_walk_if_exists(db, id_))}
            if batch:
                embeddings = embed(list(batch.values()))
                with self.gallery.write_transaction() as db:
                    walks.add_embeddings(db, self.model_hash, dict(zip(batch, embeddings, strict=True)))

    def rank_people(self, probe: Probe, calibration: Calibration | None = None) -> Ranking:
        """Return the `CANDIDATE_COUNT` best unexpired people for `probe`, and the cohort's hits.

        `calibration` is passed to `Hit.from_probe`. Raises `GalleryError` if the gallery is unreadable.
        """
        with self.gallery.read_transaction() as db:
            _, gallery_index, gallery_size, cohort_ids = self._get_snapshot(db)
            hits: dict[int, Hit] = {}
            scored_count = 0
            for person_id in gallery_index.shortlist_people(probe.embedding, CANDIDATE_COUNT):
                hits[person_id] = Hit.from_probe(probe, self.load_enrolled_person(db, person_id), calibration)
                scored_count += len(hits[person_id].cumulative_scores)
                if scored_count > MAX_SCORED_WALKS and len(hits) >= 4 * CANDIDATE_COUNT:
                    break
            for person_id in set(cohort_ids) - hits.keys():
                hits[person_id] = Hit.from_probe(probe, self.load_enrolled_person(db, person_id), calibration)
        if gallery_index.rebuilt_walk_ids:
            logger.info("rebuilt %d missing or corrupt index blocks", len(gallery_index.rebuilt_walk_ids))
            # A read-only gallery remains searchable.
            with suppress(GalleryError), self.gallery.write_transaction() as db:
                index.update_blocks(db, self.model_hash, gallery_index.rebuilt_walk_ids)
            gallery_index.rebuilt_walk_ids = []
        best_ids = sorted(hits, key=lambda person_id: (-hits[person_id].z, person_id))[:CANDIDATE_COUNT]
        best_hits = [hits[person_id] for person_id in best_ids]
        cohort_hits = [hits[person_id] for person_id in cohort_ids if person_id != best_ids[0]]
        return Ranking(probe=probe, hits=best_hits, gallery_size=gallery_size, cohort=cohort_hits)

    def load_enrolled_person(self, db: Connection, person_id: int) -> EnrolledPerson:
        """Return `person_id` with this model's embeddings. At least one of their walks must have one."""
        name, token = db.execute("SELECT name, token FROM people WHERE id = ?", [person_id]).fetchone()
        rows = db.execute(
            """SELECT id, seconds, family, vector, content, source FROM walks JOIN embeddings ON walk = id
            WHERE person = ? AND model = ? ORDER BY number""",
            [person_id, self.model_hash],
        )
        walk_ids, seconds, segmenter_types, blobs, contents, labels = zip(*rows, strict=True)
        first_walk_by_camera: dict[str, int] = {}
        for walk_index, (content, label) in enumerate(zip(contents, labels, strict=True)):
            if people.get_event_ref(content):
                first_walk_by_camera.setdefault(people.parse_event_camera(label), walk_index)
        return EnrolledPerson(
            name=name,
            token=token,
            embeddings=np.stack([index.deserialize_embedding(blob) for blob in blobs]),
            seconds=np.array(seconds),
            segmenter_types=frozenset(segmenter_types),
            walk_ids=walk_ids,
            first_walk_by_camera=first_walk_by_camera,
        )

    def _get_snapshot(self, db: Connection) -> _Snapshot:
        """Return the cached snapshot, reloading it if the gallery or the date has changed."""
        version = (get_setting(db, "revision"), people.get_current_date())
        if self._snapshot is None or self._snapshot.version != version:
            expired_ids = people.list_expired_ids(db)
            gallery_index = index.GalleryIndex(db, self.model_hash, expired_ids, self.device)
            gallery_size = people.count_people(db) - len(expired_ids)
            query = """SELECT id FROM people WHERE EXISTS (
                SELECT 1 FROM walks JOIN embeddings ON walk = walks.id WHERE person = people.id AND model = ?
            ) ORDER BY id DESC"""
            newest_ids = (row[0] for row in db.execute(query, [self.model_hash]) if row[0] not in expired_ids)
            cohort_ids = list(islice(newest_ids, COHORT_SIZE))
            self._snapshot = _Snapshot(version, gallery_index, gallery_size, cohort_ids)
            logger.debug("loaded the gallery index: %d people, %d expired", gallery_size, len(expired_ids))
        return self._snapshot
