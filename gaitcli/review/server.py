"""Serves the review page with Waitress, in background threads."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from waitress import create_server, wasyncore

from gaitcli.api.gait import Gait
from gaitcli.config.schema import ReviewConfig
from gaitcli.errors import GaitError, UsageError
from gaitcli.review.app import create_app
from gaitcli.review.cameras import Cameras
from gaitcli.review.security import is_loopback

PASSWORD_VARIABLE = "GAIT_REVIEW_PASSWORD"
MIN_PASSWORD_LENGTH = 8
THREAD_COUNT = 2  # each busy thread competes with the watch loop for the interpreter lock
MAX_REQUEST_BYTES = 2**18


@contextmanager
def serve_in_background(config: ReviewConfig, gait: Gait, cameras: Cameras | None) -> Iterator[str]:
    """Serve the review page until the context exits, and yield its URL.

    Args:
        config: The address, the password and the additional host names. Port 0 selects a free port.
        gait: The gallery and the model. No other code may use this object meanwhile.
        cameras: The sources of this process, or None to show only the status of other processes.

    Raises:
        UsageError: The page would be reachable from other machines without an adequate password.
        GaitError: The address cannot be bound.
    """
    app = create_app(gait, cameras, _get_password(config), [config.host, *config.allowed_hosts])
    listener = _create_listener(config.host, config.port)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever a request waits
    channels: dict[int, Any] = {}
    server = create_server(
        app,
        channels,
        sockets=[listener],
        threads=THREAD_COUNT,
        max_request_body_size=MAX_REQUEST_BYTES,
        asyncore_use_poll=True,
    )
    thread = threading.Thread(target=server.run, name="review page", daemon=True)
    thread.start()
    try:
        yield _format_url(*listener.getsockname()[:2])
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(channels))  # runs in `thread`, and ends it
        thread.join()


def _get_password(config: ReviewConfig) -> str | None:
    password = config.password.get_secret_value() if config.password else os.environ.get(PASSWORD_VARIABLE)
    if not password and (config.allowed_hosts or not is_loopback(config.host)):
        raise UsageError(
            "the review page requires a password unless it is reachable only on loopback; "
            f"set {PASSWORD_VARIABLE}, or password in the configuration's [review] table"
        )
    if password and len(password) < MIN_PASSWORD_LENGTH:
        raise UsageError(f"the review page's password must have at least {MIN_PASSWORD_LENGTH} characters")
    return password or None


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: `host` cannot be encoded
        raise GaitError(f"the review page cannot listen on {host} port {port}: {error}") from error


def _format_url(address: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
