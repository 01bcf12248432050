"""Resumable HTTP downloads. This module is separate so that `requests` is imported only when it is needed."""

from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from gaitcli.outputs import get_stderr_console

TIMEOUT_SECONDS = 20  # for connecting and for each read
MAX_BYTES = 2**30
MAX_RESUMES = 8
RETRY_POLICY = Retry(
    4,
    connect=1,
    other=0,
    backoff_factor=0.5,
    status_forcelist=(429, 500, 502, 503, 504),
    raise_on_status=False,
    respect_retry_after_header=False,
)


def download_file(url: str, target: Path, label: str) -> None:
    """Download `url` to `target`, resuming after the bytes that it already contains.

    Args:
        url: The HTTP or HTTPS address.
        target: The output file. Its partial content is kept after a failure.
        label: The name in the progress bar, which is shown only on a terminal.

    Raises:
        requests.RequestException: The request failed, or it was interrupted more than `MAX_RESUMES` times.
        ValueError: The response exceeds `MAX_BYTES`.
    """
    columns = "Fetching {task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    console = get_stderr_console()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with requests.Session() as session, progress:
        for scheme in "http://", "https://":
            session.mount(scheme, HTTPAdapter(max_retries=RETRY_POLICY))
        task = progress.add_task(label, total=None)
        for resume_count in range(MAX_RESUMES + 1):
            offset = target.stat().st_size if target.exists() else 0
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
            with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # already complete
                    return
                response.raise_for_status()
                mode = "ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb"
                with target.open(mode) as file:
                    total_bytes = file.tell() + int(response.headers.get("Content-Length", 0))
                    progress.update(task, total=total_bytes or None)
                    try:
                        for chunk in response.iter_content(2**16):
                            if file.tell() + file.write(chunk) > MAX_BYTES:
                                file.truncate(0)
                                raise ValueError(f"the response exceeds the limit of {MAX_BYTES} bytes")
                            progress.update(task, completed=file.tell())
                        return
                    except requests.RequestException:
                        if resume_count == MAX_RESUMES:
                            raise


def describe_error(error: Exception) -> str:
    """Return a short description of `error`. The messages of `requests` include the whole retry history."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP status {error.response.status_code}"
    if isinstance(error, requests.exceptions.SSLError):
        return "the server's certificate is not valid"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection was interrupted repeatedly"
    return "the server cannot be reached" if isinstance(error, requests.RequestException) else str(error)
