"""Password login, with throttled attempts and sessions that exist only in the server's memory."""

import logging
import secrets
import threading
from time import monotonic
from urllib.parse import urlencode

from flask import Flask, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

logger = logging.getLogger(__name__)

COOKIE_NAME = "gait_session"
SESSION_SECONDS = 30 * 24 * 3600
THROTTLE_SECONDS = 300
MAX_CLIENT_FAILURES = 5  # within THROTTLE_SECONDS, from one IP address
MAX_TOTAL_FAILURES = 30  # within THROTTLE_SECONDS; one IPv6 client has any number of addresses


class PasswordLogin:
    """Requires a login with `password` for every endpoint of `app` except its static files."""

    def __init__(self, app: Flask, password: str) -> None:
        self._password = password.encode(errors="surrogateescape")
        self._expiry_by_token: dict[str, float] = {}
        self._failures: list[tuple[float, str | None]] = []  # time and client address
        self._lock = threading.Lock()
        app.before_request(self._require_session)
        app.add_url_rule("/login", "log_in", self._log_in, methods=["GET", "POST"])
        app.add_url_rule("/logout", "log_out", self._log_out, methods=["POST"])

    def _require_session(self) -> ResponseReturnValue | None:
        expiry = self._expiry_by_token.get(request.cookies.get(COOKIE_NAME, ""))
        if request.endpoint in ("log_in", "static") or (expiry and monotonic() < expiry):
            return None
        if request.blueprint != "pages":
            abort(401, "Log in first.")
        return redirect(f"/login?{urlencode({'next': request.full_path.rstrip('?')})}")

    def _log_in(self) -> ResponseReturnValue:
        if request.method != "POST":
            return render_template("login.html")
        password = request.form.get("password", "").encode()
        with self._lock:  # parallel attempts must not all pass the check before the first is recorded
            if self._is_throttled(request.remote_addr):
                error = f"Too many wrong passwords. Try again in {THROTTLE_SECONDS // 60} minutes."
                return render_template("login.html", error=error), 429, {"Retry-After": str(THROTTLE_SECONDS)}
            if not secrets.compare_digest(password, self._password):
                self._failures.append((monotonic(), request.remote_addr))
                logger.warning("review page: wrong password from %s", request.remote_addr)
                return render_template("login.html", error="The password is wrong."), 401
        token = secrets.token_urlsafe()
        self._expiry_by_token[token] = monotonic() + SESSION_SECONDS
        response = redirect(_get_local_path(request.args.get("next", "")), 303)
        # Behind a proxy that terminates TLS, only Origin shows that the browser uses HTTPS.
        is_https = (request.origin or "").startswith("https://")
        response.set_cookie(
            COOKIE_NAME, token, SESSION_SECONDS, secure=is_https, httponly=True, samesite="Lax"
        )
        return response

    def _log_out(self) -> ResponseReturnValue:
        self._expiry_by_token.pop(request.cookies[COOKIE_NAME], None)
        response = redirect("/login", 303)
        response.delete_cookie(COOKIE_NAME)
        return response

    def _is_throttled(self, client: str | None) -> bool:
        self._failures = [
            failure for failure in self._failures if monotonic() - failure[0] < THROTTLE_SECONDS
        ]
        client_failure_count = sum(address == client for _, address in self._failures)
        return client_failure_count >= MAX_CLIENT_FAILURES or len(self._failures) >= MAX_TOTAL_FAILURES


def _get_local_path(target: str) -> str:
    """Return `target` if it is a path on this server, else "/". Browsers read a backslash as a slash."""
    is_local = target.startswith("/") and target[1:2] not in ("/", "\\") and target.isprintable()
    return target if is_local else "/"
