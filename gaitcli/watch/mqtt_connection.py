"""A connection to an MQTT broker that reconnects, and publishes only with an acknowledgement."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTMessage, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from gaitcli.video.tls import create_ssl_context, describe_certificate_error
from gaitcli.video.urls import SecretUrl
from gaitcli.watch.event_sinks import DeliveryError

logger = logging.getLogger(__name__)

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
ACK_TIMEOUT_SECONDS = 15
RECONNECT_DELAY_SECONDS = 2.0  # Home Assistant sends its birth message at least 5 s after it connects
KEEPALIVE_SECONDS = 30


class PublishRejectedError(DeliveryError):
    """The broker refused a message, for example because of its access control list."""


class MqttSession:
    """One network connection, with a paho client of its own.

    A paho client that reconnects sends its unacknowledged messages again at once, before Home Assistant has
    subscribed and even if their person has been forgotten. A session therefore ends with its connection.

    Attributes:
        client: The paho client.
        connack: The broker's response to the connection request, or None if there has been none.
        is_closed: Whether the connection has ended.
    """

    def __init__(self, protocol: MQTTProtocolVersion) -> None:
        self.client = Client(CallbackAPIVersion.VERSION2, protocol=protocol, reconnect_on_failure=False)
        self.connack: ReasonCode | None = None
        self.is_closed = False
        self._pubacks: dict[int, ReasonCode] = {}
        self._condition = threading.Condition()
        self.client.on_connect = self._handle_connack
        self.client.on_publish = self._handle_puback
        self.client.on_disconnect = lambda *_: self._mark_closed()

    def open(self, host: str, port: int) -> None:
        """Connect, and wait for `connack`. Raises OSError if the network or TLS connection fails."""
        self.client.connect(host, port, KEEPALIVE_SECONDS)
        self.client.loop_start()
        with self._condition:
            self._condition.wait_for(lambda: self.connack is not None or self.is_closed, ACK_TIMEOUT_SECONDS)

    def publish(self, topic: str, payload: str | bytes, retain: bool = False) -> None:
        """Publish at QoS 1, and wait for the broker's PUBACK. A message handler must not call this.

        Raises:
            DeliveryError: The connection was lost, or the broker did not respond.
            PublishRejectedError: The broker refused the message. Only MQTT 5 reports that.
        """
        message_id = self.client.publish(topic, payload, qos=1, retain=retain).mid
        with self._condition:
            self._condition.wait_for(
                lambda: message_id in self._pubacks or self.is_closed, ACK_TIMEOUT_SECONDS
            )
            reason = self._pubacks.pop(message_id, None)
        if reason is None:
            self._mark_closed()
            raise DeliveryError("the broker did not acknowledge a message")
        if reason.is_failure:
            raise PublishRejectedError(f"the broker refused a message on {topic} ({reason})")

    def wait_until_closed(self, timeout: float | None = None) -> bool:
        """Wait for at most `timeout` seconds, and return `is_closed`."""
        with self._condition:
            return self._condition.wait_for(lambda: self.is_closed, timeout)

    def close(self) -> None:
        """Disconnect, without the will message."""
        self.client.disconnect()
        self._mark_closed()

    def _mark_closed(self) -> None:
        with self._condition:
            self.is_closed = True
            self._condition.notify_all()

    def _handle_connack(self, client: Client, userdata: Any, flags: Any, reason: ReasonCode, _: Any) -> None:
        with self._condition:
            self.connack = reason
            self._condition.notify_all()

    def _handle_puback(
        self, client: Client, userdata: Any, message_id: int, reason: ReasonCode, _: Any
    ) -> None:
        with self._condition:
            self._pubacks[message_id] = reason
            self._condition.notify_all()


class MqttConnection:
    """Keeps a session open in a background thread. Register the handlers before calling `start`.

    Args:
        url: The broker's address and credentials.
        ca_file: Additional trusted certificates for `mqtts`.
        status_topic: Receives a retained "offline" when the process stops or is killed.

    Attributes:
        connect_handlers: Called for each new session, before it subscribes.
        failure_handlers: Called when a session is lost, or an attempt to open one fails.

    Raises:
        UsageError: `ca_file` is unusable.
    """

    def __init__(self, url: SecretUrl, ca_file: Path | None, status_topic: str) -> None:
        self.status_topic = status_topic
        self.connect_handlers: list[Callable[[], None]] = []
        self.failure_handlers: list[Callable[[], None]] = []
        self._url, self._port = url, url.port or DEFAULT_PORTS[url.scheme]
        self._ssl_context = create_ssl_context(ca_file) if url.scheme == "mqtts" else None
        self._subscriptions: dict[str, tuple[Callable[[MQTTMessage], None], bool]] = {}
        self._session: MqttSession | None = None
        self._problem: str | None = None
        self._stop = threading.Event()

    def subscribe(
        self, topic: str, handler: Callable[[MQTTMessage], None], retain_as_published: bool = False
    ) -> None:
        """Pass the messages on `topic` to `handler`, which runs in the network thread and must not block.

        A message's `retain` flag normally means that it predates the session. With `retain_as_published`, an
        MQTT 5 broker also sets the flag on a new message that was published with it.
        """
        self._subscriptions[topic] = handler, retain_as_published

    def start(self) -> None:
        """Start connecting."""
        threading.Thread(target=self._maintain_session, daemon=True).start()

    def wait_for_session(self, timeout: float) -> MqttSession:
        """Return the open session. Raises DeliveryError if there is none within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while (session := self._session) is None or session.is_closed:
            if time.monotonic() >= deadline or self._stop.wait(0.05):
                raise DeliveryError(f"broker {self._url}: {self._problem or 'not connected'}")
        return session

    def close(self) -> None:
        """Publish the offline status and disconnect."""
        self._stop.set()
        if (session := self._session) and not session.is_closed:
            session.client.publish(self.status_topic, "offline", qos=1, retain=True)
            session.client.disconnect()  # queued after the message
            session.wait_until_closed(3)

    def _maintain_session(self) -> None:
        while not self._stop.is_set():
            try:
                session = self._open_session()
            except ssl.SSLCertVerificationError as error:
                problem = describe_certificate_error(error)
            except ssl.SSLError as error:
                problem = f"the TLS handshake failed ({error.reason})"
            except (OSError, UnicodeError) as error:  # UnicodeError: a host name with an empty label
                problem = f"unreachable ({getattr(error, 'strerror', None) or error})"
            except DeliveryError as error:
                problem = str(error)
            else:
                logger.info("connected to broker %s", self._url)
                self._session, self._problem = session, None
                if not self._stop.is_set():
                    session.wait_until_closed()
                session.close()
                problem = "the connection was lost"
            if not self._stop.is_set():
                self._report_failure(problem)
                self._stop.wait(RECONNECT_DELAY_SECONDS)

    def _report_failure(self, problem: str) -> None:
        if problem != self._problem:
            logger.warning("broker %s: %s; reconnecting", self._url, problem)
        self._problem = problem
        for handler in self.failure_handlers:
            handler()

    def _open_session(self) -> MqttSession:
        """Return a subscribed session. MQTT 5 is preferred, because it reports a refused message."""
        for protocol in (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311):
            session = self._create_session(protocol)
            session.open(self._url.host, self._port)
            if session.connack is not None and not session.connack.is_failure:
                self._subscribe_session(session, is_mqtt5=protocol == MQTTProtocolVersion.MQTTv5)
                return session
            session.close()
            if session.connack is not None and session.connack != "Unsupported protocol version":
                raise DeliveryError(f"the connection was refused ({session.connack})")
        raise DeliveryError("no MQTT response; check the port, and whether it needs mqtts://")

    def _create_session(self, protocol: MQTTProtocolVersion) -> MqttSession:
        session = MqttSession(protocol)
        if self._url.user:
            session.client.username_pw_set(self._url.user, self._url.password or "")
        if self._ssl_context:
            session.client.tls_set_context(self._ssl_context)
        session.client.will_set(self.status_topic, "offline", qos=1, retain=True)
        return session

    def _subscribe_session(self, session: MqttSession, is_mqtt5: bool) -> None:
        for connect_handler in self.connect_handlers:
            connect_handler()
        for topic, (handler, retain_as_published) in self._subscriptions.items():
            session.client.message_callback_add(topic, _create_callback(handler))
            if is_mqtt5:
                options = SubscribeOptions(qos=1, retainAsPublished=retain_as_published)
                session.client.subscribe(topic, options=options)
            else:
                session.client.subscribe(topic, qos=1)


def _create_callback(handler: Callable[[MQTTMessage], None]) -> Callable[[Client, Any, MQTTMessage], None]:
    def handle_message(client: Client, userdata: Any, message: MQTTMessage) -> None:
        try:
            handler(message)
        except Exception as error:  # it would end paho's thread; its text may quote the payload
            logger.warning("a message on %s caused %s", message.topic, type(error).__name__)

    return handle_message
