"""Starts the integrations that the configuration enables: MQTT, Home Assistant and Frigate."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from gaitcli.api.gallery_manager import GalleryManager
from gaitcli.errors import UsageError
from gaitcli.video.urls import SecretUrl
from gaitcli.watch.context import WatchContext
from gaitcli.watch.event_sinks import EventSink


@contextmanager
def start_integrations(context: WatchContext) -> Iterator[list[EventSink]]:
    """Yield the sinks of the integrations in `context.config`, which run until the block ends.

    Raises:
        UsageError: The configuration is unusable. No connection has been attempted.
    """
    config = context.config
    if config.frigate and not config.mqtt:
        raise UsageError(
            "[frigate] requires mqtt, the broker that Frigate publishes to", parameters=("mqtt",)
        )
    with ExitStack() as stack:
        yield [_start_mqtt(config.mqtt, context, stack)] if config.mqtt else []


def _start_mqtt(url: SecretUrl, context: WatchContext, stack: ExitStack) -> EventSink:
    from gaitcli.watch.frigate.worker import FrigateWorker
    from gaitcli.watch.home_assistant import HomeAssistant
    from gaitcli.watch.mqtt import MqttSink
    from gaitcli.watch.mqtt_commands import CommandListener
    from gaitcli.watch.mqtt_connection import MqttConnection
    from gaitcli.watch.mqtt_topics import MqttTopics

    config, manager = context.config, GalleryManager(context.gallery_path)
    topics = MqttTopics(url, [source.name for source in context.list_sources()])
    connection = stack.enter_context(closing(MqttConnection(url, config.ca_file, topics.status)))
    home_assistant = HomeAssistant(connection, topics, context, manager)
    if config.home_assistant.confirm:
        stack.enter_context(closing(CommandListener(connection, topics.command, context)))
    workers: list[HomeAssistant | FrigateWorker] = [home_assistant]
    if config.frigate:
        workers.append(FrigateWorker(config.frigate, connection, context, manager))
    connection.start()
    for worker in workers:
        worker.start()
        stack.callback(worker.close)
    return MqttSink(connection, topics, home_assistant, manager, config.home_assistant.images)
