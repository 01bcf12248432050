import stat
import subprocess
import sys

import pytest

from gaitcli.config.document import read_retention_days
from gaitcli.config.editing import save_zones
from gaitcli.config.schema import load_config
from gaitcli.errors import UsageError
from tests.clips import REPOSITORY

SAMPLE = """\
# The house
false_name_rate = 0.02
retention_days = 30
mqtt = "mqtt://gait:${MQTT_PASSWORD}@broker"

[sources.door]
url = "rtsp://admin:${DOOR_PASSWORD}@camera/stream"
rotate = 90
false_name_rate = 0.001
zones = { path = [[0.1, 0.4], [0.9, 0.4], [0.9, 1], [0.1, 1]] }   # feet

[frigate]
url = "https://frigate:8971"
learn_from_faces = true
"""
TRIANGLE = [(0.0, 0.0), (1.0, 0.0), (0.5, 1.0)]


@pytest.fixture
def config_path(gait_home, monkeypatch):
    monkeypatch.setenv("MQTT_PASSWORD", "SECRET/#@")
    (gait_home / "gait.toml").write_text(SAMPLE)
    return gait_home / "gait.toml"


@pytest.mark.parametrize(
    "content", [SAMPLE, "\ufeff" + SAMPLE.replace("\n", "\r\n")], ids=["unix", "windows"]
)
def test_sample_is_read(config_path, content):
    config_path.write_bytes(content.encode())
    config = load_config()
    door = config.resolve_source("door")
    assert (config.mqtt.host, config.mqtt.password, config.frigate.url.port) == ("broker", "SECRET/#@", 8971)
    assert (door.rotate, door.false_name_rate, door.zones["path"][2]) == (90, 0.001, (0.9, 1))
    assert config.retention_days == read_retention_days() == 30 and "SECRET" not in repr(config)


def test_documented_example_is_valid(config_path, monkeypatch):
    for variable in ("DOOR_PASSWORD", "REVIEW_PASSWORD"):
        monkeypatch.setenv(variable, "a long password")
    page = (REPOSITORY / "docs" / "configuration.md").read_text()
    config_path.write_text(page.split("```toml\n")[1].split("```")[0])
    assert load_config().sources["door"].zones


def test_options_override_the_file_and_each_source(config_path, monkeypatch):
    monkeypatch.delenv("MQTT_PASSWORD")
    config = load_config(overrides={"mqtt": "mqtt://other", "false_name_rate": 0.01, "rotate": 0})
    door = config.resolve_source("door")
    assert (config.mqtt.host, door.false_name_rate, door.rotate) == ("other", 0.01, 0) and door.zones


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("rotate", "rotation", "sources.door: unknown key 'rotation' (did you mean 'rotate'?)"),
        ("[frigate]", "[frigat]", "unknown key 'frigat'"),
        ("rotate = 90", "thumbnails = false", "must come before the first [table]"),
        ("= 90", "= 45", "sources.door.rotate: it must be 0, 90, 180 or 270"),
        ("= 30", "= true", "retention_days: it must be a valid number"),
        ("[0.9, 1]", "[640, 480]", "zone 'path' must be three or more [x, y] points from 0 to 1"),
        ("[0.9, 1]", "[0.9]", "sources.door.zones.path[2]"),
        ("${MQTT_PASSWORD}", "SECRET/SECRET", "mqtt: the URL's host is ambiguous"),
        ("${MQTT_PASSWORD}", "${UNSET}", "mqtt: ${UNSET} has no value"),
        ('"rtsp://admin:${DOOR_PASSWORD}@camera/stream"', '["SECRET"]', "sources.door.url: it must be"),
        ('${DOOR_PASSWORD}@camera/stream"', "SECRET@camera", "line 7"),
        ('url = "https://frigate:8971"', "", "frigate.url: it is required"),
    ],
)
def test_error_names_the_key_and_quotes_no_secret(config_path, old, new, expected):
    config_path.write_text(SAMPLE.replace(old, new))
    with pytest.raises(UsageError) as error:
        load_config()
    assert expected in str(error.value) and "SECRET" not in str(error.value)


def test_only_the_default_file_may_be_missing(tmp_path):
    assert load_config().sources == {} and read_retention_days() is None
    with pytest.raises(UsageError, match="No such file"):
        load_config(tmp_path / "gait.toml")


@pytest.mark.parametrize("line", ["retention_days = '30'", "retention-days = 30", "retention_days = 30 days"])
def test_invalid_retention_is_not_replaced_by_the_default(config_path, line):
    config_path.write_text(line)
    with pytest.raises(UsageError):
        read_retention_days()


def test_reading_the_retention_imports_no_heavy_library(config_path):
    code = (
        "import sys; from gaitcli.config.document import read_retention_days as read\n"
        "assert read() == 30 and not {'numpy', 'pydantic', 'tomlkit'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_saving_zones_changes_nothing_else(config_path):
    config_path.chmod(0o640)
    save_zones(config_path, "door", {'gate "A"': TRIANGLE})
    old_lines, new_lines = SAMPLE.splitlines(), config_path.read_text().splitlines()
    (changed_line,) = (new for old, new in zip(old_lines, new_lines, strict=True) if old != new)
    assert changed_line.endswith("# feet") and stat.S_IMODE(config_path.stat().st_mode) == 0o640
    assert load_config().sources["door"].zones == {'gate "A"': TRIANGLE}
    with pytest.raises(UsageError, match="three or more"):
        save_zones(config_path, "door", {"line": TRIANGLE[:2]})
    assert config_path.read_text().splitlines() == new_lines


@pytest.mark.parametrize("source", ["door", "nvr/back yard"])
@pytest.mark.parametrize(
    "content",
    [
        "",
        "[sources.door]\nrotate = 90",
        "[sources.door]\nrotate = 90\n[review]\n[sources.door.zones]\nold = [[0, 0], [1, 0], [1, 1]]\n",
        "[sources.door]\r\nrotate = 90\r\nzones.old = [[0, 0], [1, 0], [1, 1]]\r\n",
        "[sources]\ndoor = { rotate = 90 }\n",
        "sources = { door = { rotate = 90 } }\n",
        "sources.door.rotate = 90\nthumbnails = false\n",
    ],
)
def test_zones_are_saved_in_any_table_syntax(config_path, content, source):
    config_path.write_bytes(content.encode())
    thumbnails = load_config().thumbnails
    for zones in ({"new": TRIANGLE}, {}):
        save_zones(config_path, source, zones)
        config = load_config()
        assert config.resolve_source(source).zones == zones and config.thumbnails == thumbnails
        assert config.resolve_source("door").rotate == (90 if content else 0)
