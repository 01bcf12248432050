"""Network streams from real servers on the loopback interface. No network model is loaded."""

import base64
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import numpy as np
import pytest

from gaitcli.errors import UsageError
from gaitcli.video import streams
from gaitcli.video.live import ReceivedFrame
from gaitcli.video.streams import StreamSource
from gaitcli.video.tls import create_ssl_context
from tests.footage import write_video
from tests.processes import find_free_port, find_program, wait_until
from tests.watch.servers import PASSWORD, build_stream_command, publish_video, start_mediamtx

FRAME_COUNT = 75


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    frames = [np.full((48, 64, 3), index, np.uint8) for index in range(FRAME_COUNT)]
    return write_video(tmp_path_factory.mktemp("video") / "video.mp4", frames, options={"g": "12", "bf": "0"})


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory with `ca`, which issued `issued` and `misnamed`, and the self-signed `device`."""
    directory = tmp_path_factory.mktemp("certificates")
    issuer = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE", "-addext"]
    for name, options in {
        "ca": ["-addext", "keyUsage=keyCertSign"],
        "issued": [*issuer, "subjectAltName=IP:127.0.0.1"],
        "misnamed": [*issuer, "subjectAltName=DNS:other.example"],
        "device": [],
    }.items():
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        command = [find_program("openssl"), "req", "-x509", *key, "-subj", f"/CN={name}", *options]
        subprocess.run([*command, "-out", f"{name}.pem"], cwd=directory, check=True, capture_output=True)
    return directory


def remux_video(video, *options):
    command = [find_program("ffmpeg"), "-i", video, "-c", "copy", *options, "-"]
    return subprocess.run(command, check=True, capture_output=True).stdout


@contextmanager
def serve_content(content, headers=None, status=200, certificate=None):
    """Yield the port of a server that sends `content`, and a growing list of its requests' handlers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self)
            self.send_response_only(status)
            for header in (headers or {}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # clients disconnect early
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.with_suffix(".pem"), certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


def read_items(url, count=1, ca_file=None):
    with closing(StreamSource.from_url(url, None, None, ca_file).read_frames(threading.Event())) as items:
        return list(islice(items, count))


@pytest.mark.parametrize(
    ("options", "has_length", "is_file"),
    [
        (["-f", "mpegts"], True, True),
        (["-f", "mpegts"], False, False),
        (["-f", "mp4", "-movflags", "frag_keyframe+empty_moov"], True, True),
        (["-f", "mp4", "-movflags", "frag_keyframe+empty_moov"], False, False),
        (["-f", "mp4", "-movflags", "frag_keyframe"], False, False),
        (["-f", "flv"], False, False),
    ],
)
def test_http_file_is_read_once_and_a_cut_stream_reconnects(video, monkeypatch, options, has_length, is_file):
    monkeypatch.setattr(streams, "MIN_BACKOFF_SECONDS", 0)
    content = remux_video(video, *options)
    with serve_content(content, {"Content-Length": len(content)} if has_length else {}) as (port, _):
        items = read_items(f"http://127.0.0.1:{port}/video", FRAME_COUNT + 2)
    assert all(isinstance(item, ReceivedFrame) for item in items[:FRAME_COUNT])
    if is_file:
        assert len(items) == FRAME_COUNT and items[0].epoch
    else:
        assert items[-2].is_lost and isinstance(items[-1], ReceivedFrame)


def test_udp_stream_is_read(video, start_process):
    url = f"udp://127.0.0.1:{find_free_port()}"
    start_process(*build_stream_command(video), "-flush_packets", 1, "-f", "mpegts", url)
    wait_until(lambda: isinstance(read_items(url)[0], ReceivedFrame))


def test_nginx_rtmp_flv_is_read(video):
    content = remux_video(video, "-f", "flv")
    offset = (
        int.from_bytes(content[5:9]) + 40
    )  # where FFmpeg's probe for `live_flv` expects the server's name
    with serve_content(content[:offset] + b"NGINX RTMP" + content[offset + 10 :]) as (port, _):
        assert isinstance(read_items(f"http://127.0.0.1:{port}/live")[0], ReceivedFrame)


@pytest.mark.parametrize("status", [200, 302])
def test_redirects_and_playlists_are_not_followed(status):
    with serve_content(b"") as (other_port, other_requests):
        target = f"http://127.0.0.1:{other_port}/other.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n".encode()
        with serve_content(playlist, {"Location": target} if status == 302 else {}, status) as (port, _):
            assert read_items(f"http://127.0.0.1:{port}/list.m3u8")[0].is_lost and not other_requests


def test_server_receives_the_exact_password_and_the_error_omits_it(monkeypatch):
    monkeypatch.setenv("PASSWORD", password := "S3cret @#/?%41+:é")
    with serve_content(b"", {"WWW-Authenticate": 'Basic realm="camera"'}, 401) as (port, requests):
        (item,) = read_items(f"http://admin:${{PASSWORD}}@127.0.0.1:{port}/video")
    assert base64.b64decode(requests[-1].headers["Authorization"].split()[1]).decode() == f"admin:{password}"
    assert "401" in item.reason and "S3cret" not in item.reason


@pytest.mark.parametrize(
    ("certificate", "ca_name", "system_name", "cause"),
    [
        ("issued", None, "ca", None),
        ("issued", "device", "ca", None),
        ("issued", "ca", None, None),
        ("device", "device", None, None),
        ("misnamed", "misnamed", None, None),
        ("device", None, None, "self-signed"),
        ("device", "ca", None, "self-signed"),
        ("misnamed", "ca", None, "other.example"),
        ("misnamed", None, "ca", "mismatch"),
    ],
)
def test_certificate_is_verified(video, certificates, monkeypatch, certificate, ca_name, system_name, cause):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / f"{system_name or 'issued'}.pem"))
    ca_file = ca_name and certificates / f"{ca_name}.pem"
    content = remux_video(video, "-f", "mpegts") if cause is None else b""
    with serve_content(content, certificate=certificates / certificate) as (port, requests):
        (item,) = read_items(f"https://127.0.0.1:{port}/video", ca_file=ca_file)
    if cause is None:
        assert isinstance(item, ReceivedFrame)
    else:
        assert "TLS certificate" in item.reason and cause in item.reason and not requests


def test_ffmpeg_verifies_even_if_the_trial_handshake_is_inconclusive(certificates, monkeypatch):
    def fail_handshake(self, *arguments):
        raise ssl.SSLError

    monkeypatch.setattr("gaitcli.video.tls._PinningSocket.do_handshake", fail_handshake)
    with serve_content(b"", certificate=certificates / "device") as (port, requests):
        assert read_items(f"https://127.0.0.1:{port}/", ca_file=certificates / "ca.pem")[0].is_lost
    assert not requests


def test_unusable_ca_file_is_a_usage_error(certificates):
    for name, cause in ("ca.key", "no valid PEM certificate"), ("missing.pem", "No such file"):
        with pytest.raises(UsageError, match=cause):
            create_ssl_context(certificates / name)


def test_rtsps_camera_connects_once_its_certificate_is_trusted(
    video, certificates, start_process, monkeypatch, tmp_path
):
    port, tls_port = find_free_port(), find_free_port()
    start_mediamtx(start_process, tmp_path, port, tls_port, certificates / "device")
    publish_video(start_process, video, port)
    monkeypatch.setenv("PASSWORD", PASSWORD)
    url = f"rtsps://admin:${{PASSWORD}}@127.0.0.1:{tls_port}/door"
    assert "self-signed certificate" in read_items(url)[0].reason
    wait_until(lambda: isinstance(read_items(url, ca_file=certificates / "device.pem")[0], ReceivedFrame))
