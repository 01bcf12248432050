"""The MQTT sink, Home Assistant's entities and the command topic, against Mosquitto."""

import json
import re
import signal
import socket
import threading
import time
import tomllib
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace

import jinja2
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gaitcli import Gait, UsageError
from gaitcli.events.records import Event, format_timestamp, generate_ref
from gaitcli.gallery import people
from gaitcli.watch import home_assistant, mqtt, mqtt_connection
from gaitcli.watch.mqtt_topics import create_slug
from tests.clips import REPOSITORY, get_clip_path
from tests.processes import find_free_port, wait_until
from tests.watch.broker import create_certificate, run_integrations

DOOR_CONFIG_TOPIC = "homeassistant/event/gait_door/config"


@pytest.fixture
def gait(enrolled_gallery):
    return Gait()


def add_event(gait, name=None, source="door", thumbnail=None, outcome="match"):
    """Store an event for the sink, and return its ref."""
    with gait.gallery.read_transaction() as db:
        person = name and SimpleNamespace(
            name=name, token=people.get_token(db, people.get_person_id(db, name))
        )
    fields = (
        {"event": outcome, "id" if outcome == "match" else "candidate": name}
        if name
        else {"event": "unknown"}
    )
    event = Event(source=source, time=format_timestamp(time.time()), ref=generate_ref(), **fields)
    return gait.events.add_event(event, top_person=person, thumbnail=thumbnail, sinks=["mqtt"]).ref


def list_refs(subscriber):
    return [record["ref"] for record in subscriber.list_records("/event")]


def list_sensor_names(broker):
    retained = broker.read_retained().items()
    return sorted(json.loads(payload)["name"] for topic, payload in retained if "/sensor/" in topic)


def test_backlog_outlasts_the_process_and_waits_for_the_birth_message(gait, broker, monkeypatch, caplog):
    monkeypatch.setattr(home_assistant, "BIRTH_TIMEOUT_SECONDS", 250)
    with run_integrations(gait, mqtt=broker.url):
        refs = [add_event(gait) for _ in range(30)]  # more than paho's limit of unacknowledged messages
        wait_until(lambda: "unreachable" in caplog.text)
    subscriber = broker.start()
    with run_integrations(gait, mqtt=broker.url):
        wait_until(lambda: len(list_sensor_names(broker)) == 3)
        assert DOOR_CONFIG_TOPIC in broker.read_retained() and not list_refs(subscriber)
        subscriber.publish("homeassistant/status", "online")
        wait_until(lambda: len(list_refs(subscriber)) == len(refs))
    assert list_refs(subscriber) == refs and not gait.events.count_outbox("mqtt")
    entity = subscriber.list_records(DOOR_CONFIG_TOPIC)[0]
    assert (entity["unique_id"], entity["state_topic"]) == ("gait_door", "gait/door/event")
    wait_until(lambda: broker.read_retained()[entity["availability_topic"]] == b"offline")


def test_unacknowledged_event_is_sent_again_without_home_assistant(gait, broker, monkeypatch, caplog):
    monkeypatch.setattr(home_assistant, "BIRTH_TIMEOUT_SECONDS", 0.3)
    subscriber, publish, is_sent = broker.start(), mqtt_connection.MqttSession.publish, threading.Event()

    def publish_to_frozen_broker(session, topic, payload, retain=False):
        if topic.endswith("/event") and not is_sent.is_set():
            broker.process.send_signal(signal.SIGSTOP)
            threading.Timer(0.1, is_sent.set).start()
        publish(session, topic, payload, retain)

    monkeypatch.setattr(mqtt_connection.MqttSession, "publish", publish_to_frozen_broker)
    with run_integrations(gait, mqtt=broker.url):
        add_event(gait)
        wait_until(is_sent.is_set)
        broker.stop()
        wait_until(lambda: "will be sent again" in caplog.text)
        assert gait.events.count_outbox("mqtt") == 1 and not list_refs(subscriber)
        broker.start()
        wait_until(lambda: not gait.events.count_outbox("mqtt"))
        retained = broker.read_retained()
        assert retained[json.loads(retained[DOOR_CONFIG_TOPIC])["availability_topic"]] == b"online"


def test_event_waits_while_home_assistant_is_offline_and_forget_reaches_it(gait, broker, caplog):
    subscriber = broker.start()
    with run_integrations(gait, mqtt=broker.url):
        subscriber.wait_until_online()
        subscriber.publish("homeassistant/status", "offline")
        status_topic = subscriber.list_records(DOOR_CONFIG_TOPIC)[0]["availability_topic"]
        subscriber.publish(status_topic, "offline", retain=True)  # as the will of an earlier connection
        wait_until(lambda: subscriber.list_payloads(status_topic)[-2:] == [b"offline", b"online"])
        _, ref = add_event(gait, "ada"), add_event(gait, "ben")
        wait_until(lambda: "Home Assistant is offline" in caplog.text)
        gait.forget("ada")
        subscriber.publish("homeassistant/status", "online")
        wait_until(lambda: list_refs(subscriber))
    assert list_refs(subscriber) == [ref]


def test_sensors_follow_the_gallery_and_only_names_are_retained(gait, broker):
    subscriber = broker.start()
    with run_integrations(gait, mqtt=broker.url):
        seen_time = gait.events.get_event(add_event(gait, "ada", "back yard", b"JPEG")).time
        state = {"time": seen_time, "source": "back yard"}
        wait_until(lambda: state in subscriber.list_records("/last_seen"))
        subscriber.publish("homeassistant/status", "online")
        wait_until(lambda: subscriber.list_records("/last_seen").count(state) == 2)
        gait.rename("ada", "Ada #1")
        wait_until(lambda: list_sensor_names(broker) == [f"{n} last seen" for n in ("Ada #1", "ben", "cleo")])
    retained = broker.read_retained()
    assert f"homeassistant/event/gait_{create_slug('back yard')}/config" in retained
    assert all(topic.endswith(("/config", "/status")) for topic in retained)
    assert not [message for message in subscriber.messages if "image" in message.topic]

    gait.forget("ben")
    with run_integrations(gait, mqtt=broker.url):
        wait_until(lambda: list_sensor_names(broker) == ["Ada #1 last seen", "cleo last seen"])
    with run_integrations(gait, mqtt=broker.url, home_assistant={"last_seen": False}):
        wait_until(lambda: not list_sensor_names(broker))


def test_image_precedes_its_event_and_is_not_retained(gait, broker, monkeypatch):
    monkeypatch.setattr(mqtt, "IMAGE_HOLD_SECONDS", 0.3)
    subscriber = broker.start()
    with run_integrations(gait, mqtt=f"{broker.url}/home/gait", home_assistant={"images": True}):
        add_event(gait, "ada", thumbnail=b"JPEG", outcome="unknown")
        add_event(gait)
        wait_until(lambda: len(list_refs(subscriber)) == 2)
    (entity,) = [record for record in subscriber.list_records("/config") if "image_topic" in record]
    messages = [message for message in subscriber.messages if message.topic.startswith("home/gait/door/")]
    assert [message.topic for message in messages] == [entity["image_topic"], "home/gait/door/event"] * 2
    assert [message.payload for message in messages[::2]] == [b"JPEG", b""]
    assert entity["image_topic"] not in broker.read_retained()
    with run_integrations(gait, mqtt=f"{broker.url}/home/gait"):
        wait_until(lambda: not [topic for topic in broker.read_retained() if "/image/" in topic])


def render_documented_answer(event, title):
    """Return the topic and payload that the documented automations send for the button `title`."""
    blocks = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs" / "home-assistant.md").read_text(), re.S)
    question, answer = yaml.safe_load(blocks[-1])
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined)
    environment.filters["to_json"] = json.dumps
    environment.globals |= {"now": datetime.now, "seen": event}
    environment.globals["as_timestamp"] = lambda value: datetime.fromisoformat(str(value)).timestamp()
    assert environment.from_string(question["conditions"][0]).render() == "True"
    buttons = {button["title"]: button for button in question["actions"][0]["data"]["data"]["actions"]}
    trigger = {"event": {"data": {"action": environment.from_string(buttons[title]["action"]).render()}}}
    assert environment.from_string(answer["conditions"][0]).render(trigger=trigger) == "True"
    data = answer["actions"][0]["data"]
    return data["topic"], environment.from_string(data["payload"]).render(trigger=trigger)


def test_only_a_valid_live_command_reviews_an_event(gait, broker, run_gait, caplog):
    name, subscriber = 'Ada "|" {{ 1 }}', broker.start()
    gait.rename("ada", name)
    (record,) = run_gait("watch", f"door={get_clip_path('ada', 2)}", "--json").records
    question = record | {"candidate": name, "time": format_timestamp(time.time())}
    command, walk_count = {"action": "confirm", "ref": record["ref"], "id": name}, len(gait.list_walks(name))
    with run_integrations(gait, mqtt=broker.url):
        subscriber.wait_until_online()
        subscriber.publish("gait/command", command, retain=True)
    wait_until(lambda: subscriber.list_payloads("/status")[-1] == b"offline")

    def send_command(topic, payload):
        count = len(subscriber.list_records("/result"))
        subscriber.publish(topic, payload)
        wait_until(lambda: len(subscriber.list_records("/result")) > count)
        return subscriber.list_records("/result")[count]["error"]

    with run_integrations(gait, mqtt=broker.url, home_assistant={"confirm": True}):
        subscriber.wait_until_online()
        subscriber.publish("gait/command", command, retain=True)
        malformed = [b"\xff", "[]", command | {"id": None}, command | {"ref": 1}, command | {"force": True}]
        for payload in [*malformed, command | {"action": "forget"}]:
            subscriber.publish("gait/command", payload)
        assert send_command("gait/command", command | {"id": "Newcomer"})
        assert send_command("gait/command", command | {"id": "ben"})  # the walk matches somebody else
        assert send_command("gait/command", command | {"ref": "missing"})
        assert len(subscriber.list_records("/result")) == 3 and len(gait.people()) == 3
        assert len(gait.list_walks(name)) == walk_count

        assert send_command(*render_documented_answer(question, "Yes")) is None
        assert len(gait.list_walks(name)) > walk_count
        ref = add_event(gait, thumbnail=b"JPEG")
        assert send_command(*render_documented_answer(question | {"ref": ref}, "Delete this pass")) is None
        assert gait.events.get_event(ref).status == "dismissed"
    assert "Ada" not in caplog.text and "Newcomer" not in caplog.text


def test_refused_event_is_kept_and_refused_discovery_holds_nothing_back(gait, broker, tmp_path, caplog):
    (tmp_path / "acl").write_text("topic read #\ntopic write gait/door/#\n")
    subscriber = broker.start(f"acl_file {tmp_path / 'acl'}")
    with run_integrations(gait, mqtt=broker.url):
        ref, _ = add_event(gait), add_event(gait, source="yard")
        wait_until(lambda: "gait/yard/event (Not authorized)" in caplog.text and list_refs(subscriber))
    assert list_refs(subscriber) == [ref] and gait.events.count_outbox("mqtt") == 1


def test_tls_needs_the_users_certificate(gait, broker, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(home_assistant, "BIRTH_TIMEOUT_SECONDS", 0)
    certificate, key = create_certificate(tmp_path)
    port = find_free_port()
    subscriber = broker.start(f"listener {port} 127.0.0.1", f"certfile {certificate}", f"keyfile {key}")
    url = f"mqtts://user:hunter2@127.0.0.1:{port}"
    with run_integrations(gait, mqtt=url):
        wait_until(lambda: "TLS certificate is not trusted (self-signed certificate)" in caplog.text)
    with run_integrations(gait, mqtt=url, ca_file=str(certificate)):
        ref = add_event(gait)
        wait_until(lambda: list_refs(subscriber) == [ref])
    assert "hunter2" not in caplog.text


def test_broker_without_mqtt5_is_used(gait, broker):
    subscriber = broker.start()

    def forward(source, target):
        with suppress(OSError), source:
            while chunk := source.recv(4096):
                target.sendall(chunk)

    def serve_clients(server):
        with server.accept()[0] as client:
            assert client.recv(4096)[8] == 5  # the protocol level
            client.sendall(b"\x20\x02\x00\x01")  # CONNACK: unacceptable protocol version
        client, upstream = server.accept()[0], socket.create_connection(("127.0.0.1", broker.port))
        threading.Thread(target=forward, args=(upstream, client), daemon=True).start()
        forward(client, upstream)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_clients, args=(server,), daemon=True).start()
        with run_integrations(gait, mqtt=f"mqtt://127.0.0.1:{server.getsockname()[1]}"):
            ref = add_event(gait)
            wait_until(lambda: list_refs(subscriber) == [ref])


@pytest.mark.parametrize(
    "document", [{"mqtt": "mqtt://127.0.0.1:1/a/+"}, {"frigate": {"url": "http://127.0.0.1:1"}}]
)
def test_unusable_configuration_is_a_usage_error(document):
    with pytest.raises(UsageError), run_integrations(Gait(), **document):
        pass


@given(st.text(min_size=1), st.text(min_size=1))
def test_slugs_are_distinct_topic_levels(first, second):
    assert re.fullmatch(r"[A-Za-z0-9_-]+", create_slug(first))
    assert (create_slug(first) == create_slug(second)) == (first == second)


def test_paho_is_a_plain_dependency_and_the_extra_remains():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert any(requirement.startswith("paho-mqtt") for requirement in project["dependencies"])
    assert project["optional-dependencies"]["mqtt"] == []
