"""Downloads from a test server on the loopback address."""

import hashlib
import io
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gaitcli.zoo import downloads

WEIGHTS = bytes(range(256)) * 4000


class WeightsHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        body = self.server.files.get(self.path)
        if body is None:
            return self.send_error(404)
        if self.server.error_statuses:
            return self.send_error(self.server.error_statuses.pop())
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * self.server.supports_ranges
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.server.bytes_sent += self.wfile.write(body[start:][: self.server.max_response_bytes])
        self.server.body_sent.set()
        self.server.may_disconnect.wait(30)

    def log_message(self, *_):
        pass


@pytest.fixture
def weights_server(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), WeightsHandler)
    server.requested_paths, server.files, server.error_statuses = [], {}, []
    server.supports_ranges, server.max_response_bytes, server.bytes_sent = True, None, 0
    server.body_sent, server.may_disconnect = threading.Event(), threading.Event()
    server.may_disconnect.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    digest = hashlib.sha256(WEIGHTS).hexdigest()
    catalog = [
        replace(entry, source=f"http://127.0.0.1:{server.server_port}/{entry.name}", sha256=digest)
        for entry in downloads.load_catalog()
    ]
    monkeypatch.setattr(downloads, "load_catalog", lambda: catalog)
    monkeypatch.setenv("GAIT_HOME", str(tmp_path))
    yield server
    server.may_disconnect.set()
    server.shutdown()
    server.server_close()


def test_intact_file_is_downloaded_once(weights_server):
    weights_server.files["/detr"] = WEIGHTS
    path = downloads.fetch_weights("detr")
    assert downloads.fetch_weights("detr") == path and len(weights_server.requested_paths) == 1


def test_corrupt_file_is_downloaded_again(weights_server):
    weights_server.files["/detr"] = WEIGHTS
    downloads.fetch_weights("detr").write_bytes(WEIGHTS[:-1])
    assert downloads.fetch_weights("detr").read_bytes() == WEIGHTS


def test_file_is_extracted_from_its_archive(weights_server):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        wheel.writestr(downloads.get_download("blazepose").member, WEIGHTS)
    weights_server.files["/blazepose"] = archive.getvalue()
    assert downloads.fetch_weights("blazepose").read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("body", "cause"), [(None, "HTTP status 404"), (WEIGHTS[::-1], "SHA-256")], ids=["absent", "altered"]
)
def test_failed_download_leaves_no_data_and_reports_the_remedies(weights_server, body, cause):
    weights_server.files["/hrnet"] = body
    entry = downloads.get_download("hrnet")
    with pytest.raises(downloads.MissingWeightsError, match=cause) as error_info:
        downloads.fetch_weights("hrnet")
    assert all(part in str(error_info.value) for part in (entry.source, str(entry.path), "profile to light"))
    assert error_info.value.parameters == ("profile",)
    assert not any(path.stat().st_size for path in entry.path.parent.iterdir())


def test_download_is_retried_after_503_and_resumed_after_interruption(weights_server):
    weights_server.files["/detr"], weights_server.error_statuses, weights_server.max_response_bytes = (
        WEIGHTS,
        [503],
        2**18,
    )
    assert downloads.fetch_weights("detr").read_bytes() == WEIGHTS
    assert weights_server.bytes_sent < 1.3 * len(WEIGHTS)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_next_call_resumes_if_the_server_supports_ranges(weights_server, supports_ranges):
    weights_server.files["/detr"], weights_server.max_response_bytes, weights_server.supports_ranges = (
        WEIGHTS,
        2**16,
        supports_ranges,
    )
    with pytest.raises(downloads.MissingWeightsError, match="interrupted repeatedly"):
        downloads.fetch_weights("detr")
    weights_server.max_response_bytes, weights_server.bytes_sent = None, 0
    assert downloads.fetch_weights("detr").read_bytes() == WEIGHTS
    assert (weights_server.bytes_sent < len(WEIGHTS) / 2) == supports_ranges


def test_source_urls_are_pinned_to_a_version():
    assert not any(
        name in entry.source for entry in downloads.load_catalog() for name in ("/main/", "/latest/")
    )


def test_killed_download_is_not_installed(weights_server):
    weights_server.files["/detr"], weights_server.max_response_bytes = WEIGHTS, 600_000
    weights_server.may_disconnect.clear()
    entry = downloads.get_download("detr")
    script = (
        f"import gaitcli.zoo.downloads as d; d.load_catalog = lambda: [d.{entry!r}]; d.fetch_weights('detr')"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        assert weights_server.body_sent.wait(30)
        process.kill()
    assert not entry.present
    weights_server.max_response_bytes = None
    weights_server.may_disconnect.set()
    assert downloads.fetch_weights("detr").read_bytes() == WEIGHTS


def test_file_in_gait_weights_directory_is_not_downloaded(weights_server, tmp_path, monkeypatch):
    (tmp_path / "yolo11n.pt").write_bytes(WEIGHTS)
    monkeypatch.setenv("GAIT_WEIGHTS", str(tmp_path))
    assert downloads.fetch_weights("yolo") == tmp_path / "yolo11n.pt" and weights_server.requested_paths == []
