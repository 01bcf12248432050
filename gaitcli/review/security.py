"""Protection against DNS rebinding, cross-site requests and script injection."""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, the login form would send `Origin: null`
    "X-Content-Type-Options": "nosniff",
}
SAFE_METHODS = ("GET", "HEAD")


def is_loopback(host: str) -> bool:
    """Return whether `host`, a host name or an IP address, is reachable only from this machine."""
    address = _parse_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def install_guards(app: Flask, host_names: Collection[str], has_login: bool) -> None:
    """Make `app` check the Host header and the origin of each request, and send `SECURITY_HEADERS`.

    Args:
        app: The application.
        host_names: The names to accept in the Host header, in addition to loopback.
        has_login: Whether a password protects `app`. If so, this machine's name and every IP address are
            also accepted: DNS rebinding requires a name that the attacker controls.
    """
    machine_names = [socket.gethostname(), f"{socket.gethostname()}.local"] if has_login else []
    allowed_names = {name.lower() for name in (*host_names, *machine_names)}

    @app.before_request
    def check_request() -> None:
        host = _parse_host_name(request.headers.get("Host", ""))
        if not (is_loopback(host) or host in allowed_names or (has_login and _parse_address(host))):
            abort(400, "This host name is not allowed. Add it to allowed_hosts in the [review] table.")
        if _is_cross_origin() and not _is_link_navigation():
            abort(403, "Cross-site requests are refused.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _parse_host_name(header: str) -> str:
    """Return the lower-case host of the Host `header` without its port, or "" if it is malformed."""
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == header and "@" not in header else ""


def _is_cross_origin() -> bool:
    """Check Fetch Metadata, or else Origin: browsers omit the former on plain HTTP except to loopback."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    host = request.headers["Host"]
    return request.origin not in (None, f"http://{host}", f"https://{host}")


def _is_link_navigation() -> bool:
    """Return whether the user followed a link, as in a notification. The linking site cannot read it."""
    return request.method in SAFE_METHODS and request.headers.get("Sec-Fetch-Dest") == "document"
