"""`gait doctor`."""

import typer

from gaitcli.cli import console
from gaitcli.cli.options import DeviceOption, GalleryOption, JsonOption


def check_installation(
    gallery: GalleryOption = None, device: DeviceOption = None, as_json: JsonOption = False
) -> None:
    """Check the libraries, devices, weights and gallery.

    Each problem is printed with its remedy and sets the exit status to 1. Nothing is downloaded.
    """
    from gaitcli.api.diagnostics import run_diagnostics

    has_problem = False
    for finding in run_diagnostics(gallery, device):
        has_problem |= finding.status == "problem"
        hints = console.format_hints(finding.parameters, finding.operation)
        remedy = "; ".join(filter(None, [finding.remedy, *hints])) or None
        if as_json:
            console.print_json(
                {
                    "status": finding.status,
                    "subject": finding.subject,
                    "detail": finding.detail,
                    "remedy": remedy,
                }
            )
            continue
        console.print_result(f"{finding.status:8} {finding.subject:10} {finding.detail}")
        if remedy:
            console.print_result(f"{'':19} remedy: {remedy}")
    raise typer.Exit(1 if has_problem else 0)
