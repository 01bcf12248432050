"""Frigate's events, and the part of its HTTP API that reads and labels them."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.cookies import SimpleCookie
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Self
from urllib.parse import quote, urlencode

import pydantic
import urllib3

from gaitcli.video.tls import create_ssl_context, describe_certificate_error
from gaitcli.video.urls import SecretUrl

TIMEOUT_SECONDS = 30
MAX_CLIP_BYTES = 2**30
MAX_LISTED_EVENTS = 1000
MAX_SUB_LABEL_LENGTH = 100

Identifier = Annotated[str, pydantic.Field(pattern=r"^[\w-][\w.-]{0,99}$")]  # a single URL path segment


class FrigateError(Exception):
    """Frigate is unreachable, or refuses or fails a request. The message has no secret or name."""


class NotStoredError(FrigateError):
    """The event or its recording is not stored yet, or no longer."""


class FrigateEvent(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """A tracked object, as in the `after` key of a message on `frigate/events`.

    Attributes:
        start_time: A Unix time, like `end_time`.
        sub_label: The name and its score.
        path_data: Pairs of a point and its Unix time. A point is the box's bottom centre, from 0 to 1.
    """

    id: Identifier
    camera: Identifier
    label: str
    start_time: float
    end_time: float | None = None
    has_clip: bool = True
    false_positive: bool | None = None
    sub_label: tuple[str | None, float | None] | None = None
    path_data: list[tuple[tuple[float, float], float]] | None = None

    @property
    def name(self) -> str | None:
        """The sub label's text."""
        return self.sub_label[0] if self.sub_label else None

    @classmethod
    def from_record(cls, record: Any) -> Self:
        """Convert an event of the HTTP API, which keeps the score and the path under `data`."""
        try:
            data, name = record.get("data") or {}, record.get("sub_label")
            sub_label = (name, data.get("sub_label_score")) if isinstance(name, str) else name
            return cls.model_validate(record | {"sub_label": sub_label, "path_data": data.get("path_data")})
        except AttributeError, pydantic.ValidationError:
            raise FrigateError("an event has an unexpected format") from None


class FrigateClient:
    """Sends requests only to the host of `url`, and logs in with the credentials in `url` when asked to.

    Each method raises FrigateError if it fails.

    Raises:
        UsageError: `ca_file`, which has additional trusted certificates, is unusable.
    """

    def __init__(self, url: SecretUrl, ca_file: Path | None) -> None:
        self._url, self._prefix = url, quote(url.path.rstrip("/"))
        self._headers: dict[str, str] = {}
        options: dict[str, Any] = {"timeout": TIMEOUT_SECONDS, "retries": False}
        if url.scheme == "https":  # with `ca_file`, the context's socket checks the host name
            options |= {"ssl_context": create_ssl_context(ca_file)}
            options |= {"assert_hostname": False} if ca_file else {}
        self._pool = urllib3.connection_from_url(url.reveal(with_credentials=False), **options)

    def fetch_event(self, event_id: str) -> FrigateEvent:
        """Return the stored event `event_id`."""
        return FrigateEvent.from_record(self._fetch_json(f"events/{quote(event_id)}"))

    def list_person_events(self, after: float) -> list[FrigateEvent]:
        """Return the latest ended person events that have a clip and started `after` that Unix time."""
        query = {"labels": "person", "has_clip": 1, "in_progress": 0, "after": after}
        records = self._fetch_json(f"events?{urlencode(query | {'limit': MAX_LISTED_EVENTS})}")
        if not isinstance(records, list):
            raise FrigateError("the list of events has an unexpected format")
        return [FrigateEvent.from_record(record) for record in records]

    def download_event_clip(self, event_id: str, padding_seconds: int, file: BinaryIO) -> None:
        """Write the recording of `event_id` to `file`, with `padding_seconds` before and after the event."""
        self._download_file(f"events/{quote(event_id)}/clip.mp4?padding={padding_seconds}", file)

    def download_camera_clip(self, camera: str, start: float, end: float, file: BinaryIO) -> None:
        """Write the recording of `camera` between the Unix times `start` and `end` to `file`."""
        self._download_file(f"{quote(camera)}/start/{start:.3f}/end/{end:.3f}/clip.mp4", file)

    def set_sub_label(self, event_id: str, name: str, score: float) -> None:
        """Replace the sub label of `event_id`. `score` is above 0 and at most 1."""
        body = {"subLabel": name[:MAX_SUB_LABEL_LENGTH], "subLabelScore": score}
        with self._request("POST", f"events/{quote(event_id)}/sub_label", body):
            pass

    def _fetch_json(self, path: str) -> Any:
        with self._request("GET", path) as response:
            try:
                return response.json()
            except ValueError:
                raise FrigateError("the response is not JSON; check the URL") from None

    def _download_file(self, path: str, file: BinaryIO) -> None:
        with self._request("GET", path) as response:
            for chunk in response.stream(2**16):
                file.write(chunk)
                if file.tell() > MAX_CLIP_BYTES:  # a fragmented MP4 is readable up to the cut
                    break
        file.flush()

    @contextmanager
    def _request(
        self, method: str, path: str, body: Mapping[str, Any] | None = None
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            response = self._send_request(method, path, body)
            if response.status == 401 and self._url.user:  # the first request, or an expired token
                response.close()
                self._log_in()
                response = self._send_request(method, path, body)
            with closing(response):
                _check_status(response.status)
                yield response
        except urllib3.exceptions.HTTPError as error:
            cause = error.args[0] if error.args else None
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise FrigateError(describe_certificate_error(cause)) from None
            raise FrigateError(f"the connection failed ({type(error).__name__})") from None

    def _send_request(
        self, method: str, path: str, body: Mapping[str, Any] | None
    ) -> urllib3.BaseHTTPResponse:
        url = f"{self._prefix}/api/{path}"
        return self._pool.request(
            method, url, json=body, headers=self._headers, redirect=False, preload_content=False
        )

    def _log_in(self) -> None:
        self._headers, body = {}, {"user": self._url.user, "password": self._url.password or ""}
        with closing(self._send_request("POST", "login", body)) as response:
            _check_status(response.status)
            cookies = SimpleCookie("; ".join(response.headers.getlist("Set-Cookie")))
        # The cookie's name is configurable.
        if not (cookie := cookies.get("frigate_token") or next(iter(cookies.values()), None)):
            raise FrigateError("the login returned no token")
        self._headers = {"Authorization": f"Bearer {cookie.value}"}


def _check_status(status: int) -> None:
    if status in (400, 404):
        raise NotStoredError(f"the event or its recording was not found (HTTP {status})")
    if status == 401:
        raise FrigateError("the login is missing or wrong (HTTP 401); put USER:PASSWORD@ in the URL")
    if status == 403:
        raise FrigateError("access was denied (HTTP 403); the user needs the admin role")
    if 300 <= status < 400:
        raise FrigateError(f"a redirect (HTTP {status}) was not followed; set the URL to its target")
    if status >= 400:
        raise FrigateError(f"a request failed (HTTP {status})")
