import os
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gaitcli.errors import UsageError
from gaitcli.video.urls import is_url, parse_url, redact_url

SCHEMES = ("rtsp", "rtsps", "http", "udp")
MARKERS = ("SECR", "9731")
# Fragments that make a password resemble a port, a host, a path or a query.
FRAGMENTS = [*"@:/?#%=&[]\\ +;'\"\né", *MARKERS, "%41", "${", "x=y", "other.example"]
passwords = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=7).map("".join)
addresses = st.sampled_from(["camera", "camera.local:554", "192.0.2.7", "[2001:db8::1]:8554"])
templates = st.sampled_from(
    [
        "rtsp://admin:{password}@{address}/live",
        "rtsp://john.doe:{password}@{address}",
        "http://{address}/v.cgi?user=admin&pwd={password}",
        "rtsp://{address}/user=admin_password={password}_channel=1.sdp",
        "rtsps://{address}/{password}?enableSrtp",
    ]
)


@settings(max_examples=500)
@given(templates, addresses, passwords)
@example("rtsp://admin:{password}@{address}/live", "camera", "9731?x=y")
@example("rtsp://admin:{password}@{address}/live", "camera", "9731/pwd=SECR")
@example("rtsp://admin:{password}@{address}/live", "camera", "SECR@other.example/")
def test_literal_password_is_never_printed_and_never_changes_the_host(template, address, password):
    text = template.format(address=address, password=password)
    try:
        url = parse_url(text, SCHEMES)
        output = f"{url} {url!r} {[url]}"
        assert urlsplit(url.reveal()).netloc.rpartition("@")[2] == address
    except UsageError as error:
        output = f"{error} {error.__cause__}"
    assert not [marker for marker in MARKERS if marker in output + redact_url(text)]


@settings(max_examples=200)
@given(templates, addresses, passwords)
def test_variable_may_contain_any_character(template, address, password):
    with mock.patch.dict(os.environ, PASSWORD=password):
        url = parse_url(template.format(address=address, password="${PASSWORD}"), SCHEMES)
    parts = urlsplit(url.reveal())
    assert parts.netloc.rpartition("@")[2] == address
    assert password == url.password or [password] == parse_qs(parts.query).get("pwd") or password in url.path
    assert not [marker for marker in MARKERS if marker in str(url)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "RTSP://admin:p@ss[1]@camera:554/Streaming/Channels/101",
            "rtsp://camera:554/Streaming/Channels/101",
        ),
        ("rtsp://admin:pw@camera/cam/realmonitor?channel=1&subtype=0", "rtsp://camera/cam/realmonitor"),
        ("http://camera:81/video.cgi?user=a&pwd=S3@cret", "http://camera:81/video.cgi"),
        ("rtsps://192.0.2.1:7441/5nPr7RCmueGTKMP7?enableSrtp", "rtsps://192.0.2.1:7441/..."),
        ("rtsp://192.0.2.1:8554/door@sub", "rtsp://192.0.2.1:8554/..."),
        ("udp://@239.0.0.1:1234", "udp://239.0.0.1:1234"),
        ("udp://:5000", "udp://:5000"),
    ],
)
def test_camera_url_keeps_its_path_and_query_for_the_connection_only(text, expected):
    url = parse_url(text, SCHEMES)
    assert str(url) == expected
    assert unquote(url.reveal()).lower() == text.replace("//@", "//").lower()


@pytest.mark.parametrize(
    "text", ["rtsp:/admin:S3cret@camera/s", "rtsp//admin:S3cret@camera", "rtsp://a:S3cret"]
)
def test_mistyped_url_is_rejected_and_redacted(text):
    assert is_url(text) and redact_url(text) == "rtsp://..."
    with pytest.raises(UsageError, match="URL"):
        parse_url(text, SCHEMES)


def test_variable_is_read_from_a_file_and_a_missing_one_is_named(monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="DOOR or DOOR_FILE"):
        parse_url("rtsp://admin:${DOOR}@camera", SCHEMES)
    (tmp_path / "secret").write_bytes(b" a/b\r\n")
    monkeypatch.setenv("DOOR_FILE", str(tmp_path / "secret"))
    assert parse_url("rtsp://admin:${DOOR}@camera", SCHEMES).password == " a/b"
    monkeypatch.setenv("CAMERA", "rtsp://admin:a%2Fb@camera/live")
    assert parse_url("${CAMERA}", SCHEMES).password == "a/b"
