"""A Mosquitto broker on the loopback interface, and the integrations of `watch` without its cameras."""

import getpass
import json
import subprocess
import threading
from contextlib import contextmanager

from paho.mqtt.client import CallbackAPIVersion, Client

from gaitcli.config.schema import Config
from gaitcli.watch.context import WatchContext
from gaitcli.watch.integrations import start_integrations
from gaitcli.watch.outbox import Outbox
from tests.processes import TIMEOUT_SECONDS, find_free_port, find_program, is_listening, wait_until


class Subscriber:
    """A client that records every message on the broker at `port`."""

    def __init__(self, port):
        self.messages, is_subscribed = [], threading.Event()
        self.client = Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        self.client.on_message = lambda client, userdata, message: self.messages.append(message)
        self.client.on_subscribe = lambda *_: is_subscribed.set()
        self.client.connect("127.0.0.1", port)
        self.client.subscribe("#")
        self.client.loop_start()
        assert is_subscribed.wait(TIMEOUT_SECONDS)

    def publish(self, topic, payload, retain=False):
        payload = json.dumps(payload) if isinstance(payload, dict) else payload
        self.client.publish(topic, payload, qos=1, retain=retain).wait_for_publish(TIMEOUT_SECONDS)

    def list_payloads(self, suffix):
        return [message.payload for message in list(self.messages) if message.topic.endswith(suffix)]

    def list_records(self, suffix):
        return [json.loads(payload) for payload in self.list_payloads(suffix) if payload]

    def wait_until_online(self):
        wait_until(lambda: self.list_payloads("/status")[-1:] == [b"online"])


class Broker:
    """A broker that keeps its port across restarts, and forgets its retained messages."""

    def __init__(self, start_process, directory):
        self._start_process, self._directory = start_process, directory
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def start(self, *settings):
        """Start with the additional configuration lines `settings`, and return a subscriber."""
        lines = [f"user {getpass.getuser()}", "set_tcp_nodelay true", "allow_anonymous true"]
        lines += [f"listener {self.port} 127.0.0.1", *settings]
        (path := self._directory / "mosquitto.conf").write_text("\n".join(lines))
        self.process = self._start_process(find_program("mosquitto"), "-c", path)
        wait_until(lambda: is_listening(self.port))
        return Subscriber(self.port)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def read_retained(self):
        """Return the retained payloads by topic."""
        subscriber = Subscriber(self.port)
        subscriber.publish("marker", "end")
        wait_until(lambda: subscriber.list_payloads("marker"))
        subscriber.client.disconnect()
        return {message.topic: message.payload for message in subscriber.messages if message.retain}


def create_certificate(directory):
    """Return the paths of a new self-signed certificate, which names no host, and of its key."""
    certificate, key = directory / "server.pem", directory / "server.key"
    options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=test"]
    command = [find_program("openssl"), "req", "-x509", *options, "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@contextmanager
def run_integrations(gait, source_names=("door",), **document):
    """Run the integrations of the configuration `document`, their outbox, and the loop's tasks."""
    config = Config.from_document(document, gait.gallery.path.with_name("gait.toml"))
    context = WatchContext(config, gait, source_names)

    def run_tasks():
        while not context.stop_requested.is_set():
            context.ready.clear()
            if not context.run_task_step(gait):
                context.ready.wait(0.05)
        context.cancel_tasks()

    with start_integrations(context) as sinks:
        outbox, thread = Outbox(gait.events, sinks), threading.Thread(target=run_tasks)
        gait.events.sinks = outbox.keys
        thread.start()
        try:
            yield context
        finally:
            context.stop_requested.set()
            thread.join()
            outbox.close(context.stop_requested)
