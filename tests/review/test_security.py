import subprocess
import sys
import urllib.request
from urllib.parse import urljoin, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitcli import Gait, GaitError, UsageError
from gaitcli.config.schema import ReviewConfig
from gaitcli.review import login
from gaitcli.review.app import create_app
from gaitcli.review.server import PASSWORD_VARIABLE, serve_in_background

PASSWORD = "correct hörse"


@pytest.fixture
def protected_client():
    return create_app(Gait(), None, PASSWORD, ["gait.example"]).test_client()


def fetch_final_path(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return urlsplit(response.url).path


def log_in(client, password=PASSWORD, address="127.0.0.1", **arguments):
    return client.post(
        "/login", data={"password": password}, environ_base={"REMOTE_ADDR": address}, **arguments
    )


@pytest.mark.parametrize(
    ("host", "open_status", "protected_status"),
    [
        ("localhost:8765", 200, 200),
        ("127.0.0.1", 200, 200),
        ("[::1]:80", 200, 200),
        ("192.0.2.7:8765", 400, 200),
        ("GAIT.example", 400, 200),
        ("other.example", 400, 400),
        ("127.0.0.1.other.example", 400, 400),
        ("other.example@localhost", 400, 400),
        ("[", 400, 400),
    ],
)
def test_host_header_is_checked(protected_client, host, open_status, protected_status):
    environ = {"HTTP_HOST": host}
    with create_app(Gait()).test_request_context("/", environ_overrides=environ) as context:
        assert context.app.full_dispatch_request().status_code == open_status
    with protected_client.application.test_request_context("/login", environ_overrides=environ) as context:
        assert context.app.full_dispatch_request().status_code == protected_status


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
        {"Origin": "http://localhost:9000"},
        {"Origin": "null"},
    ],
)
def test_cross_site_post_changes_nothing(client, gait, headers):
    assert client.post("/api/forget", json={"name": "ada"}, headers=headers).status_code == 403
    assert gait.is_enrolled("ada")


def test_only_json_from_the_same_origin_is_accepted(client, gait):
    assert client.post("/api/forget", data='{"name": "ada"}', content_type="text/plain").status_code == 415
    assert client.get("/api/forget?name=ada").status_code == 405
    assert gait.is_enrolled("ada")
    client.post("/api/forget", json={"name": "ada"}, headers={"Origin": "http://localhost"})
    assert not gait.is_enrolled("ada")


def test_another_site_can_link_to_the_page_but_not_embed_it(client):
    url, headers = "/images/person-walk?name=ada", {"Sec-Fetch-Site": "cross-site"}
    assert client.get(url, headers=headers | {"Sec-Fetch-Dest": "image"}).status_code == 403
    assert client.get("/", headers=headers | {"Sec-Fetch-Dest": "iframe"}).status_code == 403
    response = client.get("/", headers=headers | {"Sec-Fetch-Dest": "document"})
    assert (response.status_code, response.headers["Cache-Control"]) == (200, "no-store")
    policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_every_endpoint_requires_the_login(protected_client):
    protected_client.set_cookie(login.COOKIE_NAME, "unknown-token")
    for rule in protected_client.application.url_map.iter_rules():
        if rule.endpoint not in ("static", "log_in"):
            response = protected_client.open(rule.rule, method="POST" if "POST" in rule.methods else "GET")
            assert response.status_code == 401 or response.location.startswith("/login?"), rule


def test_session_starts_at_the_requested_page_and_ends_at_logout(protected_client):
    login_url = protected_client.get("/timeline?source=door").location
    response = protected_client.post(login_url, data={"password": PASSWORD})
    assert response.location == "/timeline?source=door"
    cookie = protected_client.get_cookie(login.COOKIE_NAME)
    assert (cookie.http_only, cookie.same_site, cookie.secure) == (True, "Lax", False)
    assert protected_client.get("/api/queue").status_code == 200

    protected_client.post("/logout")
    protected_client.set_cookie(login.COOKIE_NAME, cookie.value)
    assert protected_client.get("/api/queue").status_code == 401

    log_in(protected_client, headers={"Origin": "https://localhost"})
    assert protected_client.get_cookie(login.COOKIE_NAME).secure


def test_session_expires(protected_client, monkeypatch):
    log_in(protected_client)
    expiry = login.monotonic() + login.SESSION_SECONDS
    monkeypatch.setattr(login, "monotonic", lambda: expiry)
    assert protected_client.get("/api/queue").status_code == 401


@given(st.lists(st.sampled_from(["/", "\\", "\t", "\n", " ", "https:", "other.example"])).map("".join))
def test_login_never_redirects_to_another_site(target):
    path = login._get_local_path(target)
    assert urljoin("http://localhost/login", path.replace("\\", "/")).startswith("http://localhost/")


def test_wrong_passwords_are_throttled_for_each_client_and_in_total(protected_client, monkeypatch):
    statuses = [log_in(protected_client, "wrong").status_code for _ in range(login.MAX_CLIENT_FAILURES)]
    assert set(statuses) == {401}
    assert log_in(protected_client).status_code == 429
    assert log_in(protected_client, address="127.0.0.2").status_code == 303

    for index in range(login.MAX_TOTAL_FAILURES):
        log_in(protected_client, "wrong", f"127.0.1.{index}")
    assert log_in(protected_client, address="127.0.0.2").status_code == 429

    expiry = login.monotonic() + login.THROTTLE_SECONDS
    monkeypatch.setattr(login, "monotonic", lambda: expiry)
    assert log_in(protected_client).status_code == 303


@pytest.mark.parametrize(
    "settings",
    [{"host": "192.0.2.1"}, {"allowed_hosts": ["gait.example"]}, {"password": "short"}],
)
def test_server_refuses_to_start_without_an_adequate_password(settings, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    with (
        pytest.raises(UsageError, match="password"),
        serve_in_background(ReviewConfig(**settings), Gait(), None),
    ):
        pass


def test_server_reads_the_password_variable_and_releases_its_port(monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    with serve_in_background(ReviewConfig(port=0), Gait(), None) as url:
        config = ReviewConfig(port=urlsplit(url).port)
        assert fetch_final_path(url) == "/login"
        with pytest.raises(GaitError, match="cannot listen"), serve_in_background(config, Gait(), None):
            pass
    with serve_in_background(config, Gait(), None) as second_url:
        assert second_url == url


def test_command_requires_a_password_for_another_address(run_gait, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    result = run_gait("review", "--host", "192.0.2.1")
    assert result.status == 2 and PASSWORD_VARIABLE in result.stderr


def test_command_serves_the_configured_page_until_it_is_terminated(tmp_path):
    config_path = tmp_path / "other.toml"
    config_path.write_text('mqtt = "mqtt://a:${UNSET}@hub"\n[review]\nport = 1\npassword = "long enough"\n')
    command = [sys.executable, "-m", "gaitcli", "review", "--port", "0", "--config", config_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert fetch_final_path(process.stdout.readline().split()[-1]) == "/login"
        finally:
            process.terminate()
    assert process.returncode == 0
