"""Smoke-tests each downloaded network once per device type, and falls back to the next if it fails."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gaitcli.cache import compute_digest
from gaitcli.errors import GaitError
from gaitcli.files import get_models_directory, write_atomically
from gaitcli.perception import boxes
from gaitcli.perception.backends.base import SAMPLE_PERSON_BOX, load_sample_image
from gaitcli.perception.backends.registry import NetworkSpec, resolve_network
from gaitcli.runtime.cpu import get_openvino_device
from gaitcli.zoo.downloads import MissingWeightsError, get_download

logger = logging.getLogger(__name__)

NetworkLoader = Callable[[NetworkSpec], Any]


def _get_result_path(network: NetworkSpec, device: str) -> Path:
    device_type = get_openvino_device().lower() if device == "cpu" else device.partition(":")[0]
    digest = compute_digest(network.identity, device_type)
    return get_models_directory() / "proofs" / f"{network.download}-{digest}.txt"


def read_validation_failure(network: NetworkSpec, device: str) -> str | None:
    """Return why `network` failed on `device`: an empty string if it passed, or None if it is untested."""
    with suppress(OSError):
        return _get_result_path(network, device).read_text(encoding="utf-8")
    return None


def _write_result(network: NetworkSpec, device: str, failure: str) -> None:
    with suppress(OSError), write_atomically(_get_result_path(network, device)) as temporary_path:
        temporary_path.write_text(failure, encoding="utf-8")


def validate_network(network: NetworkSpec, device: str, load: NetworkLoader) -> None:
    """Download `network` and run it on the sample image, unless it has passed before or has custom weights.

    Args:
        network: The network to validate.
        device: The device that `load` uses. The result is stored per device type.
        load: Loads a network.

    Raises:
        GaitError: The network cannot be downloaded, loaded or run, or it does not find the sample person.
    """
    if not network.download:
        return
    if read_validation_failure(network, device) == "" and get_download(network.download).present:
        return
    network.fetch_weights()
    try:
        passed = _passes_smoke_test(network.stage, load(network))
    except MemoryError:
        raise
    except Exception as error:  # Third-party libraries can raise any exception type.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise GaitError(f"{network.download} does not load or run on {device}: {cause}") from error
    if not passed:
        raise GaitError(f"{network.download} runs, but does not find the person in the sample image")
    _write_result(network, device, "")


def _passes_smoke_test(stage: str, backend: Any) -> bool:
    image = load_sample_image()
    if stage == "detector":
        (detections,) = backend.detect_people([image])
        return bool((boxes.compute_iou(detections[:, :4], SAMPLE_PERSON_BOX) > 0.5).any())
    (body,) = backend.estimate_bodies([(image, SAMPLE_PERSON_BOX)])
    if stage == "segmenter":
        return bool(body.mask and boxes.compute_iou(body.mask.box, SAMPLE_PERSON_BOX) > 0.5)
    if body.keypoints is None:
        return False
    shoulder_y, ankle_y = (body.keypoints[joints, 1].mean() for joints in ([5, 6], [15, 16]))
    return bool(0.45 < (ankle_y - shoulder_y) / boxes.get_height(SAMPLE_PERSON_BOX) < 1)


def select_working_network(stage: str, names: Sequence[str], device: str, load: NetworkLoader) -> NetworkSpec:
    """Return the first network that passes validation, and log a warning for each one that fails before it.

    Networks with a stored failure are tried last. A failure is stored only if another network passes.

    Args:
        stage: "detector", "segmenter" or "pose".
        names: Backend names, in order of preference.
        device: The device that `load` uses.
        load: Loads a network.

    Raises:
        GaitError: Every network failed. The message has one line per network.
    """
    networks = [resolve_network(stage, name) for name in names]
    networks.sort(key=lambda network: bool(read_validation_failure(network, device)))
    failures: dict[NetworkSpec, str] = {}
    for network in networks:
        try:
            validate_network(network, device, load)
        except GaitError as error:
            failures[network] = error.summary if isinstance(error, MissingWeightsError) else str(error)
            continue
        for failed_network, failure in failures.items():
            _write_result(failed_network, device, failure)
            hint = {"operation": f"models fetch {failed_network.download}"}
            logger.warning("%s; using %s as the %s instead", failure, network.backend, stage, extra=hint)
        return network
    raise GaitError("\n".join(failures.values()))
