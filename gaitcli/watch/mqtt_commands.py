"""Confirms or dismisses an event on a command that arrives over MQTT, such as a notification's answer."""

import json
import logging
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal, Self

import pydantic
from paho.mqtt.client import MQTTMessage

from gaitcli.errors import GaitError
from gaitcli.watch.context import WatchContext
from gaitcli.watch.event_sinks import DeliveryError
from gaitcli.watch.mqtt_connection import MqttConnection

if TYPE_CHECKING:
    from gaitcli.api.gait import Gait

logger = logging.getLogger(__name__)

COMMAND_FORMAT = '{"action": "confirm", "ref": REF, "id": NAME} or {"action": "dismiss", "ref": REF}'


class Command(pydantic.BaseModel, strict=True, extra="forbid"):
    """A command's JSON. `id` is explicit, because an event's candidate can change after the question."""

    action: Literal["confirm", "dismiss"]
    ref: Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9]{1,40}$")]
    id: str | None = None

    @pydantic.model_validator(mode="after")
    def _require_id(self) -> Self:
        if self.action == "confirm" and not self.id:
            raise ValueError("confirm requires id")
        return self

    def apply(self, gait: Gait) -> None:
        """Run the command. It cannot create a person, who needs a consent note, or override a refusal."""
        if self.action == "confirm":
            gait.confirm(self.ref, gait.resolve_name(self.id or ""))
        else:
            gait.dismiss(self.ref)


class CommandListener:
    """Runs the commands on `topic` in the loop of `context`, and publishes each outcome to `topic`/result."""

    def __init__(self, connection: MqttConnection, topic: str, context: WatchContext) -> None:
        self._connection, self._topic, self._context = connection, topic, context
        self._executor = ThreadPoolExecutor(1)
        connection.subscribe(topic, self._handle_message, retain_as_published=True)

    def close(self) -> None:
        """Discard the commands that have not started."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _handle_message(self, message: MQTTMessage) -> None:
        if message.retain:  # the broker would repeat it at every connection
            logger.warning("ignored a retained message on %s", self._topic)
            return
        try:
            command = Command.model_validate_json(message.payload)
        except pydantic.ValidationError:
            logger.warning("ignored a message on %s; the format is %s", self._topic, COMMAND_FORMAT)
            return
        self._executor.submit(self._run_command, command)

    def _run_command(self, command: Command) -> None:
        try:
            self._context.submit(command.apply).result()
            failure = None
        except CancelledError:
            failure = "the process is stopping"
        except Exception as error:  # the executor would discard it
            failure = str(error) if isinstance(error, GaitError) else type(error).__name__
            logger.warning("%s %s failed with %s", command.action, command.ref, type(error).__name__)
        result = json.dumps(command.model_dump() | {"error": failure})
        with suppress(DeliveryError):
            self._connection.wait_for_session(0).publish(f"{self._topic}/result", result)
