"""The `gait cache` commands."""

from dataclasses import asdict

import typer

from gaitcli.api.events import clear_attachments, open_cache
from gaitcli.cli import console
from gaitcli.cli.options import JsonOption


def run_cache_group(context: typer.Context, as_json: JsonOption = False) -> None:
    """Show or clear the cache of video processing results.

    The cache contains the silhouettes of everyone in the processed videos, including bystanders.
    """
    if not context.invoked_subcommand:
        show_cache(as_json)


def show_cache(as_json: JsonOption = False) -> None:
    """Remove expired entries, then show the cache's directory, size and limits."""
    cache = open_cache()
    cache.prune()
    usage = cache.get_usage()
    if as_json:
        limits = {"cap_gigabytes": cache.gigabytes, "lifetime_days": cache.days}
        console.print_json({"folder": str(cache.directory), **asdict(usage), **limits})
        return
    size, inputs = console.format_size(usage.bytes), console.format_count(usage.inputs, "input")
    console.print_result(f"{cache.directory}: {size} from {inputs}")
    console.print_result(f"Entries expire after {cache.days:g} days (GAIT_CACHE_DAYS, retention_days).")
    console.print_result(f"The oldest entries are removed above {cache.gigabytes:g} GB (GAIT_CACHE_GB).")


def clear_cache(as_json: JsonOption = False) -> None:
    """Remove every cache entry, and the walks and thumbnails of stored events.

    The gallery, the list of events and downloaded weights are kept.
    """
    cache = open_cache()
    usage = cache.get_usage()
    cache.clear()
    event_count = clear_attachments()
    if as_json:
        console.print_json({"folder": str(cache.directory), "removed": asdict(usage), "events": event_count})
        return
    size, inputs = console.format_size(usage.bytes), console.format_count(usage.inputs, "input")
    console.print_result(f"Removed {size} from {inputs}.")
    if event_count:
        console.print_result(
            f"Removed the walks and thumbnails of {console.format_count(event_count, 'event')}."
        )
