"""An RTSP camera on the loopback interface: MediaMTX, to which ffmpeg publishes a video."""

import json
from urllib.parse import quote

from tests.processes import find_program, is_listening, wait_until

PASSWORD = "hunter2#@+"  # MediaMTX accepts no / or ? in a password


def start_mediamtx(start_process, directory, port, tls_port=None, certificate=None):
    """Serve RTSP on `port` and, with the .pem and .key files at `certificate`, RTSPS on `tls_port`."""
    permissions = [{"action": "publish"}, {"action": "read"}]
    config = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": permissions}],
        "paths": {"all_others": {}},
    }
    if certificate:
        config |= {
            "rtspEncryption": "optional",
            "rtspsAddress": f"127.0.0.1:{tls_port}",
            "rtspServerCert": f"{certificate}.pem",
            "rtspServerKey": f"{certificate}.key",
        }
    (directory / "mediamtx.yml").write_text(json.dumps(config))
    server = start_process(find_program("mediamtx"), directory / "mediamtx.yml", cwd=directory)
    wait_until(lambda: is_listening(tls_port or port))
    return server


def build_stream_command(video):
    """Return the start of an ffmpeg command that sends `video` in real time, in a loop."""
    return [find_program("ffmpeg"), "-re", "-stream_loop", -1, "-i", video, "-c", "copy"]


def publish_video(start_process, video, port):
    """Send `video` to the path `door` of the server on `port`."""
    url = f"rtsp://admin:{quote(PASSWORD, '')}@127.0.0.1:{port}/door"
    return start_process(*build_stream_command(video), "-rtsp_transport", "tcp", "-f", "rtsp", url)
