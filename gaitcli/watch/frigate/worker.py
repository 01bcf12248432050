"""Turns each ended person event of Frigate into a stored event, and labels it or learns from its label."""

import logging
import math
import threading
import time
from concurrent.futures import CancelledError
from functools import partial

import pydantic
from paho.mqtt.client import MQTTMessage

from gaitcli.api.gait import Gait
from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.config.schema import FrigateConfig
from gaitcli.errors import GaitError, InputError
from gaitcli.events.database import EventStoreError, UnknownEventError
from gaitcli.events.records import StoredEvent, generate_ref
from gaitcli.gallery.people import fold_name
from gaitcli.watch.context import WatchContext
from gaitcli.watch.frigate.client import FrigateClient, FrigateError, FrigateEvent, NotStoredError
from gaitcli.watch.frigate.clip_download import download_clip
from gaitcli.watch.frigate.clip_identification import IncompleteClipError
from gaitcli.watch.frigate.jobs import Job, JobTable
from gaitcli.watch.frigate.path_matching import PathMatch
from gaitcli.watch.mqtt_connection import MqttConnection

logger = logging.getLogger(__name__)

RETRY_SECONDS, OUTAGE_RETRY_SECONDS = 3.0, 15.0
CATCH_UP_INTERVAL_SECONDS = 300.0
# Frigate stores a 10 s segment up to 5 s after it ends, so an older clip no longer grows.
SHORT_CLIP_TIMEOUT_SECONDS = 25.0
MISSING_CLIP_TIMEOUT_SECONDS = 120.0
MIN_FACE_SCORE = 0.9  # Frigate's default `recognition_threshold`
MAX_OWN_SCORE = 0.89  # below `MIN_FACE_SCORE`, so that no installation learns from a label that gait set


class _EventMessage(pydantic.BaseModel):
    type: str
    after: FrigateEvent


class FrigateWorker:
    """Processes the events on `connection` one at a time, in a background thread.

    Raises:
        UsageError: The configured `ca_file` is unusable.
    """

    def __init__(
        self,
        config: FrigateConfig,
        connection: MqttConnection,
        context: WatchContext,
        manager: GalleryManager,
    ) -> None:
        self._config, self._context, self._manager = config, context, manager
        self._client = FrigateClient(config.url, context.config.ca_file)
        self._jobs = JobTable(manager.events)
        self._announced: dict[str, FrigateEvent] = {}  # in memory only, because a sub label is a name
        self._next_catch_up_time, self._problem = math.inf, ""  # monotonic; set by the first connection
        self._stop, self._wake_up = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._process_jobs, daemon=True)
        connection.subscribe(f"{config.topic_prefix}/events", self._handle_message)
        connection.connect_handlers.append(self._request_catch_up)

    def start(self) -> None:
        """Start processing, beginning with the jobs that an earlier run left."""
        self._thread.start()

    def close(self) -> None:
        """Stop. An unfinished job is resumed by the next run."""
        self._stop.set()
        self._wake_up.set()
        self._thread.join(3)

    def _handle_message(self, message: MQTTMessage) -> None:
        try:
            content = _EventMessage.model_validate_json(message.payload)
        except pydantic.ValidationError:
            logger.warning("ignored a message on %s that is not a Frigate event", message.topic)
            return
        if content.type == "end":
            self._add_job(content.after)

    def _add_job(self, event: FrigateEvent) -> None:
        is_selected = event.camera in (self._config.cameras or [event.camera])
        if not is_selected or event.label != "person" or event.false_positive:
            return
        if not event.has_clip:
            logger.info("Frigate: event %s has no clip", event.id)
        elif self._jobs.add_job(event.id):
            self._announced[event.id] = event
            self._wake_up.set()

    def _request_catch_up(self) -> None:
        self._next_catch_up_time = 0.0
        self._wake_up.set()

    def _process_jobs(self) -> None:
        while not self._stop.is_set():
            self._wake_up.clear()
            try:
                if job := self._jobs.select_due_job():
                    job.retry_time = time.monotonic() + RETRY_SECONDS
                    self._attempt_job(job)
                elif time.monotonic() >= self._next_catch_up_time:
                    self._add_missed_events()
                else:
                    self._wake_up.wait(RETRY_SECONDS / 3)
            except CancelledError:  # the loop has stopped
                return
            except (FrigateError, GaitError, OSError) as error:
                self._report_problem(error)
                self._stop.wait(OUTAGE_RETRY_SECONDS)

    def _report_problem(self, error: Exception) -> None:
        if str(error) != self._problem:
            logger.warning("Frigate at %s: %s; retrying", self._config.url, error)
        self._problem = str(error)

    def _add_missed_events(self) -> None:
        """Add the events that ended while Frigate or this process had no connection to the broker."""
        self._next_catch_up_time = time.monotonic() + CATCH_UP_INTERVAL_SECONDS
        try:
            for event in reversed(self._client.list_person_events(self._jobs.catch_up_time)):
                self._add_job(event)
        except FrigateError as error:  # announced events must not wait for this request
            self._report_problem(error)

    def _attempt_job(self, job: Job) -> None:
        try:
            self._run_job(job)
        except IncompleteClipError:  # reading a clip is expensive, so the next attempt is the last
            job.retry_time = time.monotonic() + SHORT_CLIP_TIMEOUT_SECONDS - job.age_seconds
            return
        except (NotStoredError, InputError) as error:
            if job.age_seconds < MISSING_CLIP_TIMEOUT_SECONDS:
                return
            logger.warning("Frigate: skipped event %s: %s", job.event_id, error)
        except FrigateError, GaitError, OSError, CancelledError:
            raise
        except Exception as error:  # one event must not end the thread; the text may contain a name
            logger.warning("Frigate: skipped event %s after %s", job.event_id, type(error).__name__)
        self._jobs.set_state(job, "finished")
        self._announced.pop(job.event_id, None)
        self._problem = ""

    def _run_job(self, job: Job) -> None:
        ref, match = generate_ref("frigate", job.event_id), None
        if job.state == "pending":
            match = self._identify_person(job, ref)
        try:
            event = self._manager.events.get_event(ref)
        except UnknownEventError:
            logger.info("Frigate: no track follows the path of event %s", job.event_id)
            return
        frigate_event = self._fetch_event(job)  # it may have got a label while the clip was being read
        if frigate_event.name:
            if self._config.learn_from_faces and match and match.is_certain:
                self._context.submit(partial(_learn_from_face, event, frigate_event)).result()
        elif event.id:
            self._jobs.set_state(job, "labelling")
            self._client.set_sub_label(
                job.event_id, event.id, min(max(event.score or 0, 0.01), MAX_OWN_SCORE)
            )
            logger.info("Frigate: labelled event %s", job.event_id)

    def _fetch_event(self, job: Job) -> FrigateEvent:
        """Return the stored event of `job`, completed with anything that only its MQTT message has."""
        event = self._client.fetch_event(job.event_id)
        if not (announced := self._announced.get(job.event_id)):
            return event
        sub_label = event.sub_label or announced.sub_label
        if sub_label and sub_label[1] is None and event.name == announced.name:
            sub_label = announced.sub_label
        return event.model_copy(
            update={"sub_label": sub_label, "path_data": event.path_data or announced.path_data}
        )

    def _identify_person(self, job: Job, ref: str) -> PathMatch | None:
        event, accepts_short = self._fetch_event(job), job.age_seconds >= SHORT_CLIP_TIMEOUT_SECONDS
        with download_clip(self._client, event, ref, self._context.config, accepts_short) as clip:
            return self._context.submit_steps(clip.identify_person).result() if clip else None


def _learn_from_face(event: StoredEvent, frigate_event: FrigateEvent, gait: Gait) -> None:
    """Confirm `event` if `frigate_event` has a confident label for somebody who is enrolled."""
    label, score = frigate_event.sub_label or (None, None)
    is_reviewable = event.has_walks and event.status in (None, "pending")
    if not label or (score or 0) < MIN_FACE_SCORE or not is_reviewable:
        return
    people = [person for person in gait.people() if fold_name(person.id) == fold_name(label)]
    if len(people) != 1 or people[0].expired:
        return
    try:
        gait.confirm(str(event.ref), people[0].id)
        logger.info("Frigate: confirmed event %s from its face label", event.ref)
    except EventStoreError:
        raise
    except GaitError as error:  # an enrolment check refused the walk; the text contains names
        logger.warning("Frigate: event %s was not confirmed (%s)", event.ref, type(error).__name__)
