"""A stub of Frigate's HTTP API, with the behaviour of its source at version 0.19."""

import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class FrigateStub(ThreadingHTTPServer):
    """Serves `events`, and for each the next of its `clips`, of which the last is repeated.

    With `certificate` and `key` it acts as port 8971: it uses TLS, and requires the login `admin:p#ss`.
    """

    def __init__(self, certificate=None, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.events, self.clips, self.labels, self.requests = {}, {}, [], []
        self.token, self.redirect_url = certificate and "first", None
        self.url = f"http://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = f"https://admin:p%23ss@127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_event(self, event, clips):
        """Store `event`, which has the form of an MQTT message's `after`."""
        name, score = event["sub_label"] or (None, None)
        data = {"path_data": event["path_data"], "sub_label_score": score}
        record = {key: value for key, value in event.items() if key != "path_data"}
        self.events[event["id"]], self.clips[event["id"]] = record | {"sub_label": name, "data": data}, clips


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stub, url = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        stub.requests.append(self.path)
        if stub.redirect_url:
            return self._send_response(307, Location=stub.redirect_url + self.path)
        if url.path == "/api/login":
            if body != {"user": "admin", "password": "p#ss"}:
                return self._send_response(401)
            return self._send_response(200, **{"Set-Cookie": f"frigate_token={stub.token}; HttpOnly; Path=/"})
        if stub.token and self.headers["Authorization"] != f"Bearer {stub.token}":
            return self._send_response(401)
        if url.path == "/api/events":
            after = float(parse_qs(url.query)["after"][0])
            events = [event for event in stub.events.values() if event["start_time"] > after]
            return self._send_response(200, json.dumps(events).encode())
        if re.fullmatch(r"/api/[^/]+/start/[\d.]+/end/[\d.]+/clip.mp4", url.path):
            return self._send_response(400)  # no segment is stored
        event_id, resource = re.fullmatch(r"/api/events/([^/]+)/?(.*)", url.path).groups()
        if not (event := stub.events.get(event_id)):
            return self._send_response(404)
        if resource == "clip.mp4":
            clips = stub.clips[event_id]
            clip = clips.pop(0) if len(clips) > 1 else clips[0]
            return self._send_response(200, clip) if clip else self._send_response(400)
        if resource == "sub_label":
            assert self.command == "POST" and 0 < body["subLabelScore"] <= 1
            event["sub_label"], event["data"]["sub_label_score"] = body["subLabel"], body["subLabelScore"]
            stub.labels.append((event_id, body["subLabel"]))
        return self._send_response(200, json.dumps(event).encode())

    do_POST = do_GET

    def _send_response(self, status, content=b"", **headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
