"""Text formatting for templates and messages. Times are shown in the server's time zone."""

from collections.abc import Callable
from datetime import date, datetime


def isolate_text(text: str) -> str:
    """Enclose `text` in Unicode directional isolates, so that it cannot reorder the surrounding sentence."""
    return f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"


def format_sentence(message: str) -> str:
    """Return `message` with an initial capital and a final punctuation mark."""
    return message[:1].upper() + message[1:] + ("" if message.endswith((".", "?")) else ".")


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format `count` with its `noun`, as in "2 walks". `plural` defaults to `noun` plus "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_day(timestamp: str) -> str:
    """Format the date of the ISO 8601 `timestamp` as "Today", "Yesterday" or "Fri 8 Jan 2027"."""
    day = datetime.fromisoformat(timestamp).astimezone().date()
    return {0: "Today", 1: "Yesterday"}.get((date.today() - day).days, f"{day:%a} {day.day} {day:%b %Y}")


def format_clock_time(timestamp: str) -> str:
    """Format the time of day of the ISO 8601 `timestamp`, as in "17:05"."""
    return f"{datetime.fromisoformat(timestamp).astimezone():%H:%M}"


FILTERS: dict[str, Callable[..., str]] = {
    function.__name__: function for function in (isolate_text, format_count, format_day, format_clock_time)
}
