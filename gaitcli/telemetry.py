"""Disables the telemetry of dependencies through environment variables of the current process."""

import os

from gaitcli.cores import count_usable_cores
from gaitcli.files import get_data_directory


def disable_openvino_telemetry() -> None:
    """Disable OpenVINO's telemetry. Call this before importing OpenVINO, which sends an event on import."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def disable_ultralytics_telemetry() -> None:
    """Disable the DNS lookups, analytics and package installs of ultralytics. Call before importing it."""
    disable_openvino_telemetry()
    # The import writes a settings file, which must not modify the user's own ultralytics configuration.
    config_directory = get_data_directory() / "ultralytics"
    config_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="false",
        YOLO_CONFIG_DIR=str(config_directory),
        YOLO_VERBOSE="false",
        ULTRALYTICS_SAFE_LOAD="1",  # Restrict .pt files to known classes, so that they cannot execute code.
        ORT_DISABLE_TELEMETRY="1",
    )
    # If this is unset, ultralytics sets it to 1, which limits all later torch operations to one thread.
    os.environ.setdefault("OMP_NUM_THREADS", str(count_usable_cores()))
