"""Keeps each source's camera aggregates in the event store, and attaches them to its probes."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from gaitcli.cache import compute_digest
from gaitcli.events.store import EventStore
from gaitcli.recognition.camera import CameraAggregate, CameraEstimator
from gaitcli.recognition.embed import GaitModel
from gaitcli.recognition.score import Probe


class CameraReference:
    """What the unidentified passes of one source reveal about its camera.

    Frontal and other views have separate aggregates, as has each model and calibration. Forgetting anybody
    erases them all.

    Args:
        store: Holds the aggregates.
        source: The source's name.
        model: The gait model that embeds the probes.
    """

    def __init__(self, store: EventStore, source: str, model: GaitModel) -> None:
        self._store, self._source, self._model = store, source, model
        self._estimators: dict[str, CameraEstimator] = defaultdict(CameraEstimator)
        self._erasure_count: int | None = None

    def load_aggregate(self, segmenter_type: str, is_frontal: bool) -> CameraAggregate | None:
        """Return the stored aggregate for probes with these properties, if enough people have passed."""
        stored = self._store.get_source_state(self._source, self._get_key(segmenter_type, is_frontal))
        if stored is None:
            return None
        values = np.frombuffer(stored, "<f4")
        return CameraAggregate(mean=values[1:], person_count=float(values[0]))

    def attach_aggregate(self, probe: Probe) -> Probe:
        """Return `probe` with the aggregate for its view."""
        return replace(probe, camera=self.load_aggregate(probe.segmenter_type, probe.is_frontal))

    def add_pass(self, probe: Probe, erasure_count: int | None) -> None:
        """Add an unidentified `probe`, unless somebody was forgotten since its track's `erasure_count`."""
        if (current_count := self._store.get_erasure_count()) != self._erasure_count:
            self._estimators.clear()
            self._erasure_count = current_count
        calibration = self._model.get_calibration(probe.segmenter_type)
        if calibration is None or erasure_count != current_count:
            return
        key = self._get_key(probe.segmenter_type, probe.is_frontal)
        estimator = self._estimators[key]
        estimator.aggregate = self.load_aggregate(probe.segmenter_type, probe.is_frontal)
        if aggregate := estimator.add_pass(calibration.remove_nuisance_components(probe.embedding)):
            values = np.append(aggregate.person_count, aggregate.mean).astype("<f4")
            self._store.set_source_state(self._source, key, values.tobytes(), current_count)

    def _get_key(self, segmenter_type: str, is_frontal: bool) -> str:
        calibration = self._model.get_calibration(segmenter_type)  # Its tail changes whenever it is refitted.
        return compute_digest(self._model.hash, segmenter_type, calibration and calibration.tail, is_frontal)
