"""Selection of the hardware decoder that the environment variable `GAIT_HWACCEL` names."""

import logging
import os
from functools import cache

import av
from av.codec.hwaccel import HWAccel

logger = logging.getLogger(__name__)


def select_hwaccel() -> HWAccel | None:
    """Return the `hwaccel` argument of `av.open` for `GAIT_HWACCEL=TYPE[:DEVICE]`, or None for software.

    PyAV falls back to software for a codec or profile that the device lacks, but raises an error if the
    device cannot be opened. The device is therefore opened here first.
    """
    if not (value := os.environ.get("GAIT_HWACCEL")):
        return None
    device_type, _, device = value.partition(":")
    try:
        hwaccel = HWAccel(device_type, device or None, allow_software_fallback=True)
        hwaccel.create(av.Codec("h264", "r"))
    except NotImplementedError:
        _warn_once(value, "this build of PyAV cannot decode with that device type")
    except (av.FFmpegError, ValueError) as error:
        _warn_once(value, str(error))
    else:
        return hwaccel
    return None


@cache
def _warn_once(value: str, cause: str) -> None:
    logger.warning("GAIT_HWACCEL=%s is unusable, so video is decoded in software: %s", value, cause)
