"""Keeps Home Assistant's discovered entities current, and tracks whether it is subscribed to them."""

import json
import logging
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from paho.mqtt.client import MQTTMessage

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.errors import GaitError
from gaitcli.gallery.people import count_people
from gaitcli.watch.context import WatchContext
from gaitcli.watch.event_sinks import DeliveryError
from gaitcli.watch.mqtt_connection import MqttConnection, MqttSession, PublishRejectedError
from gaitcli.watch.mqtt_topics import MqttTopics, create_person_key, create_slug

logger = logging.getLogger(__name__)

DISCOVERY_PREFIX = "homeassistant"
EVENT_TYPES = ["match", "unknown", "unusable", "source"]
# Home Assistant reads the type from `event_type` and treats the other keys as attributes.
VALUE_TEMPLATE = "{{ dict(value_json, event_type=value_json.event) | to_json }}"
# Home Assistant reconnects every 10 s, and sends its birth message 5 s after its last subscription.
BIRTH_TIMEOUT_SECONDS = 20.0
RESTART_TIMEOUT_SECONDS = 300.0  # after its will message
DISCOVERY_DELAY_SECONDS = 1.0  # for it to create an entity and subscribe to the entity's topic
REFRESH_SECONDS = 1.0
MAX_LAST_SEEN_SENSORS = 200  # a larger gallery gets none
_OUTAGE_FLAG = "mqtt outage"  # in the event store, so that an outage outlasts the process


class HomeAssistant:
    """Publishes discovery messages, the online status and the last-seen states on `connection`.

    Only discovery messages and the status are retained, so the broker keeps no record of who was seen.
    """

    def __init__(
        self, connection: MqttConnection, topics: MqttTopics, context: WatchContext, manager: GalleryManager
    ) -> None:
        self._connection, self._topics, self._context, self._manager = connection, topics, context, manager
        self._config, self._node_id = context.config.home_assistant, create_slug(topics.base)
        self._sources: set[str] = set()
        self._last_seen: dict[str, str] | None = None  # states by name; None until the gallery has been read
        # The payloads that the current session has published, by topic. None marks one to publish or clear.
        self._retained: dict[str, str | None] = {}
        self._states: dict[str, str] = {}
        self._birth_deadline = self._discovery_deadline = 0.0  # monotonic times
        self._had_outage = manager.events.has_flag(_OUTAGE_FLAG)
        self._has_warned = False
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._refresh_periodically, daemon=True)
        connection.connect_handlers.append(self._handle_connect)
        connection.failure_handlers.append(lambda: self._record_outage(True))
        connection.subscribe(f"{DISCOVERY_PREFIX}/status", self._handle_birth_or_will)
        connection.subscribe(f"{DISCOVERY_PREFIX}/+/{self._node_id}/+/config", self._handle_discovery)
        connection.subscribe(topics.status, self._handle_status)

    def start(self) -> None:
        """Start following the sources, the gallery and the history."""
        self._thread.start()

    def close(self) -> None:
        """Publish any last change, and stop."""
        self._stop.set()
        self._thread.join(3)

    @property
    def wait_seconds(self) -> float:
        """How much longer a message that is not retained could miss Home Assistant's subscription."""
        return max(self._birth_deadline, self._discovery_deadline) - time.monotonic()

    def announce_entities(self, session: MqttSession, sources: Iterable[str]) -> None:
        """Add `sources`, then make the retained messages match the entities. Raises DeliveryError."""
        with self._lock:
            self._sources.update(sources)
            entities, retained = self._list_entities(), self._retained
            expected = {topic: json.dumps(entity) for topic, entity in entities.items()}
            expected[self._topics.status] = "online"
            if self._last_seen is not None:
                for topic in set(retained) - expected.keys():
                    self.publish_optional(session, topic, "", retain=True)
                    del retained[topic]
            for topic, payload in expected.items():
                if retained.get(topic) != payload:
                    self.publish_optional(session, topic, payload, retain=True)
                    retained[topic] = payload
                    self._discovery_deadline = time.monotonic() + DISCOVERY_DELAY_SECONDS

    def publish_optional(
        self, session: MqttSession, topic: str, payload: str | bytes, retain: bool = False
    ) -> None:
        """Publish a message whose refusal by the broker must not hold back events."""
        try:
            session.publish(topic, payload, retain)
        except PublishRejectedError as error:
            logger.log(logging.DEBUG if self._has_warned else logging.WARNING, "%s", error)
            self._has_warned = True

    def _list_entities(self) -> dict[str, dict[str, Any]]:
        """Return each entity's configuration by its discovery topic."""
        topics, node_id = self._topics, self._node_id
        entities: dict[str, dict[str, Any]] = {}
        for source in sorted(self._sources):
            slug, common = create_slug(source), {"name": source, "availability_topic": topics.status}
            entities[f"event/{node_id}_{slug}"] = common | {
                "unique_id": f"{node_id}_{slug}",
                "state_topic": topics.get_event_topic(source),
                "event_types": EVENT_TYPES,
                "value_template": VALUE_TEMPLATE,
            }
            if self._config.images:
                entities[f"image/{node_id}/{slug}"] = common | {
                    "unique_id": f"{node_id}_{slug}_image",
                    "image_topic": topics.get_image_topic(source),
                    "content_type": "image/jpeg",
                }
        for name in self._last_seen or ():
            key, state_topic = create_person_key(name), topics.get_last_seen_topic(name)
            entities[f"sensor/{node_id}/{key}"] = {
                "name": f"{name} last seen",
                "unique_id": f"{node_id}_{key}_last_seen",
                "device_class": "timestamp",
                "state_topic": state_topic,
                "value_template": "{{ value_json.time }}",
                "json_attributes_topic": state_topic,
            }
        shared = {"qos": 1, "device": {"identifiers": [topics.base], "name": "Gait"}}
        return {f"{DISCOVERY_PREFIX}/{path}/config": entity | shared for path, entity in entities.items()}

    def _read_last_seen(self) -> dict[str, str]:
        """Return the state of each person's sensor, by name."""
        if not self._config.last_seen:
            return {}
        with self._manager.gallery.read_transaction() as db:
            if count_people(db) > MAX_LAST_SEEN_SENSORS:
                return {}
        events = self._manager.events.get_last_seen()
        latest = {person.id: events.get(person.id) for person in self._manager.people() if not person.expired}
        return {
            name: json.dumps({"time": event and event.time, "source": event and event.source})
            for name, event in latest.items()
        }

    def _refresh_periodically(self) -> None:
        while True:
            is_last_refresh = self._stop.is_set()
            with suppress(DeliveryError):  # the connection logs it, and the next session starts afresh
                self._refresh_entities(self._connection.wait_for_session(0))
            if is_last_refresh:
                return
            self._stop.wait(REFRESH_SECONDS)

    def _refresh_entities(self, session: MqttSession) -> None:
        with suppress(GaitError):  # the loop reports an unreadable gallery; the sensors stay as they are
            self._last_seen = self._read_last_seen()
        self.announce_entities(session, [source.name for source in self._context.list_sources()])
        if self.wait_seconds > 0:
            return
        self._record_outage(False)
        states = self._states
        for name in states.keys() - (self._last_seen or {}).keys():
            del states[name]
        for name, state in (self._last_seen or {}).items():
            if states.get(name) != state:
                self.publish_optional(session, self._topics.get_last_seen_topic(name), state)
                states[name] = state

    def _record_outage(self, had_outage: bool) -> None:
        if had_outage != self._had_outage:
            self._had_outage = had_outage
            with suppress(GaitError):
                self._manager.events.set_flag(_OUTAGE_FLAG, had_outage)

    def _handle_connect(self) -> None:
        self._retained, self._states = {}, {}
        if self._had_outage:  # the broker may have restarted and lost every subscription
            self._birth_deadline = max(self._birth_deadline, time.monotonic() + BIRTH_TIMEOUT_SECONDS)

    def _handle_birth_or_will(self, message: MQTTMessage) -> None:
        if message.retain:  # it predates this session, so it says nothing about the present
            return
        if message.payload == b"online":
            self._retained, self._states = dict.fromkeys(list(self._retained)), {}
            self._birth_deadline = time.monotonic() + DISCOVERY_DELAY_SECONDS
        elif message.payload == b"offline":
            self._birth_deadline = time.monotonic() + RESTART_TIMEOUT_SECONDS

    def _handle_discovery(self, message: MQTTMessage) -> None:
        """Record an entity of an earlier run, so that it is removed if it is no longer expected."""
        is_image = message.topic.startswith(f"{DISCOVERY_PREFIX}/image/")
        # While images are enabled, an unexpected image entity may belong to another process's source.
        if message.retain and not (is_image and self._config.images):
            self._retained.setdefault(message.topic)

    def _handle_status(self, message: MQTTMessage) -> None:
        if message.payload == b"offline" and not message.retain:  # the late will of an earlier connection
            self._retained[message.topic] = None
