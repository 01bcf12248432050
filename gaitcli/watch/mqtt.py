"""The event sink that publishes to an MQTT broker."""

import time
from datetime import datetime

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.events.records import Event
from gaitcli.watch.event_sinks import DeliveryError, serialize_event
from gaitcli.watch.home_assistant import BIRTH_TIMEOUT_SECONDS, HomeAssistant
from gaitcli.watch.mqtt_connection import MqttConnection, MqttSession
from gaitcli.watch.mqtt_topics import MqttTopics

CONNECT_TIMEOUT_SECONDS = 5.0
IMAGE_HOLD_SECONDS = 3.0  # for a phone to fetch a question's image before the next one replaces it
MAX_QUESTION_AGE_SECONDS = 300  # the documented notification skips older events, so a backlog is not held


class MqttSink:
    """Publishes each event without the retain flag, once Home Assistant can be expected to receive it.

    Args:
        connection: The connection to the broker.
        topics: The topic names.
        home_assistant: Announces each event's source.
        manager: The gallery and its event store.
        publishes_images: Whether each track's thumbnail is published before its event.
    """

    name = "mqtt"

    def __init__(
        self,
        connection: MqttConnection,
        topics: MqttTopics,
        home_assistant: HomeAssistant,
        manager: GalleryManager,
        publishes_images: bool,
    ) -> None:
        self._connection, self._topics, self._home_assistant = connection, topics, home_assistant
        self._manager, self._publishes_images = manager, publishes_images
        self._image_deadlines: dict[str, float] = {}  # monotonic times, by source

    def deliver(self, event: Event) -> None:
        """Publish `event`, and return after the broker's PUBACK. Raises DeliveryError if there is none."""
        session = self._connection.wait_for_session(CONNECT_TIMEOUT_SECONDS)
        self._home_assistant.announce_entities(session, [event.source])
        self._wait_for_subscriber(session, event.source)
        if not all(self._manager.is_enrolled(name) for name in (event.id, event.candidate) if name):
            raise DeliveryError("a person was forgotten or renamed while their event was waiting")
        if self._publishes_images and event.event != "source":
            self._publish_image(session, event)
        session.publish(self._topics.get_event_topic(event.source), serialize_event(event))

    def _wait_for_subscriber(self, session: MqttSession, source: str) -> None:
        image_deadline = self._image_deadlines.get(source, 0)
        while (seconds := max(self._home_assistant.wait_seconds, image_deadline - time.monotonic())) > 0:
            if seconds > BIRTH_TIMEOUT_SECONDS:
                raise DeliveryError("Home Assistant is offline")
            if session.wait_until_closed(min(seconds, 0.1)):
                raise DeliveryError("the connection to the broker was lost")

    def _publish_image(self, session: MqttSession, event: Event) -> None:
        # An empty image replaces the previous one, which shows another pass.
        thumbnail = (event.ref and self._manager.events.load_thumbnail(event.ref)) or b""
        self._home_assistant.publish_optional(session, self._topics.get_image_topic(event.source), thumbnail)
        age_seconds = time.time() - datetime.fromisoformat(event.time).timestamp()
        if thumbnail and event.candidate and age_seconds < MAX_QUESTION_AGE_SECONDS:
            self._image_deadlines[event.source] = time.monotonic() + IMAGE_HOLD_SECONDS
