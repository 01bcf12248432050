"""The durable record of which Frigate events are pending and which are finished."""

import json
import threading
import time
from dataclasses import dataclass
from typing import Literal

from gaitcli.database import get_setting, set_setting
from gaitcli.events.store import EventStore

CATCH_UP_SECONDS = 24 * 3600  # how far back the events that were missed are read
JOB_LIFETIME_SECONDS = 2 * CATCH_UP_SECONDS  # so that a finished event is never listed after its job expires
_JOB_PREFIX, _FIRST_START_SETTING = "frigate job ", "frigate first start"  # names in the `settings` table

JobState = Literal["pending", "labelling", "finished"]


@dataclass
class Job:
    """The work for the Frigate event `event_id`.

    Attributes:
        created: The Unix time at which the event was received.
        state: From "labelling" on, the event's sub label may be one that this program set.
        retry_time: The monotonic time of the next attempt. It is not stored.
    """

    event_id: str
    created: float
    state: JobState = "pending"
    retry_time: float = 0.0

    @property
    def age_seconds(self) -> float:
        """The time since `created`."""
        return time.time() - self.created


def load_jobs(store: EventStore) -> list[Job]:
    """Return the jobs in `store`, oldest first."""
    with store.read_transaction() as db:
        rows = db.execute(
            "SELECT name, value FROM settings WHERE name GLOB ?", [f"{_JOB_PREFIX}*"]
        ).fetchall()
    jobs = (Job(name.removeprefix(_JOB_PREFIX), *json.loads(value)) for name, value in rows)
    return sorted(jobs, key=lambda job: job.created)


class JobTable:
    """The jobs in `store`, which contain no names. It is thread-safe, and a failed write raises GaitError."""

    def __init__(self, store: EventStore) -> None:
        self._store, self._lock = store, threading.Lock()
        self._jobs = {job.event_id: job for job in load_jobs(store)}
        with store.transaction() as db:
            self._first_start_time = float(get_setting(db, _FIRST_START_SETTING) or time.time())
            set_setting(db, _FIRST_START_SETTING, str(self._first_start_time))

    @property
    def catch_up_time(self) -> float:
        """The Unix time after which every event needs a job. Frigate's earlier history is not read."""
        return max(self._first_start_time, time.time() - CATCH_UP_SECONDS)

    def add_job(self, event_id: str) -> bool:
        """Add a job for `event_id`, and return True. Return False if it has one."""
        with self._lock:
            if event_id in self._jobs:
                return False
            job = self._jobs[event_id] = Job(event_id, time.time())
            self.set_state(job, "pending")
            return True

    def set_state(self, job: Job, state: JobState) -> None:
        """Store `state` for `job`."""
        with self._store.transaction() as db:
            set_setting(db, _JOB_PREFIX + job.event_id, json.dumps([job.created, state]))
        job.state = state

    def select_due_job(self) -> Job | None:
        """Delete the expired jobs, and return the unfinished one that has been due for longest, if any."""
        with self._lock:
            for job in [job for job in self._jobs.values() if job.age_seconds > JOB_LIFETIME_SECONDS]:
                with self._store.transaction() as db:
                    db.execute("DELETE FROM settings WHERE name = ?", [_JOB_PREFIX + job.event_id])
                del self._jobs[job.event_id]
            now = time.monotonic()
            due = [job for job in self._jobs.values() if job.state != "finished" and job.retry_time <= now]
        return min(due, key=lambda job: job.retry_time, default=None)
