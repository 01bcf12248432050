"""`gait review`."""

import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from gaitcli.cli import console, options

RETENTION_POLL_SECONDS = 10


def serve_review_page(
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Listen on this address, not 127.0.0.1. Others require a password."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help="Listen on this port, not 8765. 0 selects a free one."
        ),
    ] = None,
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="PATH", help="Use this file instead of GAIT_HOME/gait.toml."),
    ] = None,
    gallery: options.GalleryOption = None,
    model: options.ModelOption = None,
) -> None:
    """Serve a web page for naming unknown passes, and for browsing the history, the people and the cameras.

    The password comes from GAIT_REVIEW_PASSWORD or from the configuration file's [review] table.
    """
    from gaitcli import Gait
    from gaitcli.config.document import select_config_path
    from gaitcli.config.schema import ReviewConfig, load_config
    from gaitcli.review.server import serve_in_background

    with ExitStack() as stack:
        if config_path:
            stack.enter_context(select_config_path(config_path))
        config = load_config(overrides={"mqtt": None, "frigate": None})  # their variables need not be set
        overrides = {key: value for key, value in {"host": host, "port": port}.items() if value is not None}
        review_config = (config.review or ReviewConfig()).model_copy(update=overrides)
        gait = Gait(gallery, model=model, device="cpu", false_name_rate=config.false_name_rate)
        gait.people()  # an unreadable gallery fails the command, not each request
        url = stack.enter_context(serve_in_background(review_config, gait, None))
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        console.print_result(f"The review page is at {url}")
        while True:
            gait.enforce_retention()
            time.sleep(RETENTION_POLL_SECONDS)
