"""Checks the installation, devices, weights and gallery. It downloads nothing."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from gaitcli.database import Database, check_structure
from gaitcli.errors import GaitError
from gaitcli.events.database import EVENT_STORE_FORMAT, get_store_path
from gaitcli.files import get_cache_directory, get_data_directory
from gaitcli.gallery import people
from gaitcli.gallery.database import Gallery, check_integrity, get_setting

LIBRARIES = ("numpy", "cv2", "av", "openvino", *["faiss"] * (sys.platform != "darwin"), "torch")
REINSTALL = "reinstall gait in a new virtual environment"
MIN_FREE_BYTES = 10**9  # The default downloads and their compiled forms use about half of this.
# The remedy for a check that raises an exception, by subject.
DEFAULT_REMEDIES = {
    "device": "select an available device",
    "weights": "check that the weights exist and are readable",
    "gallery": "if the file is damaged, restore a backup or import an export into a new gallery",
    "events": "delete the file to start an empty history",
    "disk": "set GAIT_HOME to a directory that you can write to",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check. Every problem has a `remedy`, an `operation`, or both.

    Attributes:
        status: "note" needs no action; "problem" does.
        subject: What was checked.
        detail: What was found.
        remedy: What to do about it.
        parameters: The parameters to change, as in `GaitError`.
        operation: The operation that corrects it, as in `GaitError`.
    """

    status: Literal["ok", "note", "problem"]
    subject: str
    detail: str
    remedy: str | None = None
    parameters: tuple[str, ...] = ()
    operation: str | None = None


def run_diagnostics(gallery: str | os.PathLike[str] | None, device: str | None) -> Iterator[Finding]:
    """Yield the findings for the gallery at the path `gallery` and for `device`. None selects the default."""
    opened_gallery = Gallery(None if gallery is None else os.fspath(gallery))
    library_findings = list(_check_libraries())
    yield from library_findings
    checks = {
        "gallery": _check_gallery(opened_gallery),
        "events": _check_events(opened_gallery),
        "disk": _check_disk(),
    }
    if all(finding.status == "ok" for finding in library_findings):  # These checks import the libraries.
        checks = {"device": _check_device(device), "weights": _check_weights(opened_gallery, device)} | checks
    for subject, findings in checks.items():
        try:
            yield from findings
        except GaitError as error:
            remedy = DEFAULT_REMEDIES[subject]
            yield Finding("problem", subject, str(error), remedy, error.parameters, error.operation)
        except OSError as error:
            yield Finding("problem", subject, str(error), DEFAULT_REMEDIES[subject])


def _check_libraries() -> Iterator[Finding]:
    """Import the libraries in a subprocess, because a broken one can crash the interpreter."""
    statement = f"import {', '.join(LIBRARIES)}"
    script = f"from gaitcli import telemetry; telemetry.disable_openvino_telemetry(); {statement}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, errors="replace")
    if process.returncode:
        cause = (process.stderr.strip() or f"`{statement}` crashed").splitlines()[-1]
        is_headless = any(library in cause for library in ("libGL", "libglib", "libgthread"))
        remedy = "apt install libgl1 libglib2.0-0" if is_headless else REINSTALL
        yield Finding("problem", "libraries", cause, remedy)
    else:
        yield Finding("ok", "libraries", f"Python {sys.version.split()[0]}; {', '.join(LIBRARIES)} load")
    with suppress(metadata.PackageNotFoundError):
        if metadata.version("faiss-cpu") and metadata.version("faiss-gpu"):
            remedy = "pip uninstall faiss-cpu faiss-gpu, then install one of them"
            yield Finding("problem", "libraries", "faiss-cpu and faiss-gpu overwrite each other", remedy)


def _check_device(requested_device: str | None) -> Iterator[Finding]:
    from gaitcli.runtime import diagnose_gpu, resolve_device
    from gaitcli.runtime.cpu import get_openvino_core

    device = resolve_device(requested_device)
    processor = get_openvino_core().get_property("CPU", "FULL_DEVICE_NAME")
    yield Finding("ok", "device", f"cpu: {processor.strip()}, {os.cpu_count()} cores")
    if device != "cpu":
        import torch

        gpu = torch.cuda.get_device_properties(device)
        yield Finding("ok", "device", f"{device}: {gpu.name}, {gpu.total_memory / 1e9:.0f} GB")
    elif requested_device is None and shutil.which("nvidia-smi"):
        remedy = "install a torch build for this GPU and driver; `nvidia-smi` shows the CUDA version"
        yield Finding("note", "device", diagnose_gpu(0) or "", remedy)


def _check_weights(gallery: Gallery, device: str | None) -> Iterator[Finding]:
    from gaitcli.gallery.walks import get_perception_settings
    from gaitcli.perception.backends.registry import list_downloadable_networks
    from gaitcli.perception.backends.validation import read_validation_failure
    from gaitcli.perception.network_selection import NetworkSelection, PerceptionSettings
    from gaitcli.zoo import downloads, modelfile

    for name in modelfile.list_gait_models():
        try:
            calibrations = modelfile.read_metadata(modelfile.locate_model(name)).get("calibration")
        except (GaitError, OSError) as error:
            remedy = REINSTALL if name in modelfile.SHIPPED_MODELS else "import it again, or remove the file"
            yield Finding("problem", name, str(error), remedy)
            continue
        if calibrations:
            yield Finding("ok", name, f"calibrated for {', '.join(calibrations)}")
        else:
            yield Finding("note", name, "not calibrated, so it matches nobody", operation="models calibrate")

    pinned_networks: dict[str, str] = {}
    with suppress(GaitError), gallery.read_transaction() as db:  # `_check_gallery` reports the error.
        pinned_networks = get_perception_settings(db)
    networks, required = NetworkSelection(PerceptionSettings(device=device, **pinned_networks)), set()
    for candidates in networks.candidates.values():
        working = [network for network in candidates if not read_validation_failure(network, networks.device)]
        required.add((working or candidates)[0].download)
    failures = {
        network.download: failure
        for network in list_downloadable_networks()
        if (failure := read_validation_failure(network, networks.device))
    }
    for download in downloads.load_catalog():
        name, fetch = download.name, f"models fetch {download.name}"
        if name in failures:
            yield Finding("note", name, f"replaced by a fallback network: {failures[name]}", operation=fetch)
        elif downloads.is_intact(download):
            yield Finding("ok", name, "downloaded, and its SHA-256 is correct")
        elif download.present:
            yield Finding("problem", name, f"{download.path} fails its SHA-256 check", operation=fetch)
        elif name in required:
            yield Finding("note", name, "will be downloaded on first use", operation=fetch)


def _check_gallery(gallery: Gallery) -> Iterator[Finding]:
    with gallery.read_transaction() as db:
        check_integrity(db)
        enrolled, is_erasing = people.list_people(db), get_setting(db, "erasing")
    if not enrolled:
        yield Finding("note", "gallery", f"{gallery.path} is empty", operation="enroll")
    else:
        counts = f"people: {len(enrolled):,}, walks: {sum(person.walks for person in enrolled):,}"
        yield Finding("ok", "gallery", f"{gallery.path} is intact ({counts})")
    if expired := ", ".join(person.id for person in enrolled if person.expired):
        remedy = "erase them, or enrol them again with a later expiry date"
        yield Finding("note", "gallery", f"expired but still stored: {expired}", remedy, operation="forget")
    if is_erasing:
        detail = "an erasure was interrupted before it overwrote the deleted data"
        yield Finding("problem", "gallery", detail, "repeat the erasure", operation="forget")
    yield from _check_permissions("gallery", gallery.path)


def _check_events(gallery: Gallery) -> Iterator[Finding]:
    store = Database(get_store_path(gallery.path), EVENT_STORE_FORMAT)
    if not store.size:
        return
    with store.read_transaction() as db:
        check_structure(db)
    yield Finding("ok", "events", f"{store.path} is intact")
    yield from _check_permissions("events", store.path)


def _check_disk() -> Iterator[Finding]:
    yield from _check_permissions("cache", get_cache_directory())
    home = get_data_directory().absolute()
    existing = next(directory for directory in (home, *home.parents) if directory.exists())
    free_bytes = shutil.disk_usage(existing).free
    detail = f"{free_bytes / 1e9:,.1f} GB free for {home}"
    if not os.access(existing, os.W_OK):
        yield Finding("problem", "disk", f"{existing} is not writable", DEFAULT_REMEDIES["disk"])
    elif free_bytes < MIN_FREE_BYTES:
        remedy = "clear the cache, or set GAIT_HOME to a larger disk"
        yield Finding("note", "disk", detail, remedy, operation="cache clear")
    else:
        yield Finding("ok", "disk", detail)


def _check_permissions(subject: str, path: Path) -> Iterator[Finding]:
    if os.name == "posix" and path.exists() and path.stat().st_mode & 0o077:
        remedy = f"chmod go= {shlex.quote(str(path))}"
        yield Finding("problem", subject, f"{path} is accessible to other users", remedy)
