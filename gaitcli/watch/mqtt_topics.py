"""The names of the MQTT topics. Users' automations depend on them."""

import re
from collections.abc import Sequence

from gaitcli.cache import compute_digest
from gaitcli.errors import UsageError
from gaitcli.video.urls import SecretUrl


class MqttTopics:
    """The topics under the path of the broker's `url`, for a process that starts with `source_names`.

    Attributes:
        base: The common prefix.
        status: "online" or "offline". Processes with different sources have different status topics.
        command: Receives confirmations and dismissals.

    Raises:
        UsageError: The path is not a valid topic.
    """

    def __init__(self, url: SecretUrl, source_names: Sequence[str]) -> None:
        self.base = url.path.strip("/") or "gait"
        if re.search(r"[+#]", self.base) or not self.base.isprintable():
            raise UsageError(
                "the broker URL's path is an MQTT topic, so it must not contain +, # or a control character",
                parameters=("mqtt",),
            )
        self.status = f"{self.base}/{compute_digest(sorted(source_names))[:8]}/status"
        self.command = f"{self.base}/command"

    def get_event_topic(self, source: str) -> str:
        """Return the topic of the events of `source`."""
        return f"{self.base}/{create_slug(source)}/event"

    def get_image_topic(self, source: str) -> str:
        """Return the topic of the thumbnails of `source`."""
        return f"{self.base}/{create_slug(source)}/image"

    def get_last_seen_topic(self, name: str) -> str:
        """Return the last-seen topic of the person `name`."""
        return f"{self.base}/people/{create_person_key(name)}/last_seen"


def create_slug(name: str) -> str:
    """Convert `name` to a valid topic level. A hash suffix keeps altered names distinct."""
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")
    return name if slug == name else f"{slug[-40:]}_{compute_digest(name)[:6]}"


def create_person_key(name: str) -> str:
    """Return the topic level of the person `name`. It is a hash, because topics appear in logs."""
    return compute_digest(name)[:12]
