"""The commands that need no network: `list`, `rename`, `move`, `forget`, `export` and `import`."""

import sys
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gaitcli.api.gallery_manager import GalleryManager, Person, WalkRecord, normalize_name
from gaitcli.cli import console
from gaitcli.cli.options import (
    CsvOption,
    GalleryOption,
    JsonOption,
    YesOption,
    check_output_format,
    complete_name,
)
from gaitcli.errors import UsageError

if TYPE_CHECKING:
    from gaitcli.api.walk_outliers import WalkScore

NameArgument = Annotated[
    str, typer.Argument(metavar="NAME", help="The name of an enrolled person.", autocompletion=complete_name)
]


def list_people(
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="List this person's walks.", autocompletion=complete_name),
    ] = None,
    gallery: GalleryOption = None,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
) -> None:
    """List the enrolled people, or one person's walks."""
    check_output_format(as_json, as_csv)
    manager = GalleryManager(gallery)
    if name is not None:
        _print_walks(manager, name, as_json, as_csv)
        return
    people = manager.people()
    if as_json:
        for person in people:
            console.print_json(asdict(person))
    elif as_csv:
        console.print_csv([[field.name for field in fields(Person)], *map(astuple, people)])
    elif people:
        console.print_table(
            ["name", "walks", "seconds", "enrolled", "expires", "consent"], map(_format_person, people)
        )
    else:
        console.print_status(
            console.append_hints(f"the gallery {manager.gallery.path} is empty", operation="enroll")
        )


def _print_walks(manager: GalleryManager, name: str, as_json: bool, as_csv: bool) -> None:
    """Print the walks of `name`, each with its score against the person's other walks."""
    walks = manager.list_walks(name)
    scores = {score.number: score for score in manager.score_walks(name)}
    records = [asdict(walk) | asdict(scores[walk.number]) for walk in walks]
    if as_json:
        for record in records:
            console.print_json(record)
    elif as_csv:
        console.print_csv([list(records[0]), *(list(record.values()) for record in records)])
    else:
        rows = [_format_walk(walk, scores[walk.number]) for walk in walks]
        console.print_table(["walk", "seconds", "from", "at", "enrolled", "score"], rows)


def _format_walk(walk: WalkRecord, score: WalkScore) -> tuple[object, ...]:
    fit = None if score.score is None else f"{score.score:.2f}{' (outlier)' if score.is_outlier else ''}"
    return walk.number, f"{walk.seconds:.1f}", walk.source, f"{walk.start:.1f} s", walk.enrolled[:10], fit


def _format_person(person: Person) -> tuple[object, ...]:
    expiry = f"{person.expires} (expired)" if person.expired else person.expires
    return person.id, person.walks, f"{person.seconds:.1f}", person.enrolled[:10], expiry, person.consent


def rename_person(
    old: Annotated[
        str, typer.Argument(metavar="OLD", help="The person's current name.", autocompletion=complete_name)
    ],
    new: Annotated[str, typer.Argument(metavar="NEW", help="A name that is not in use.")],
    gallery: GalleryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change a person's name."""
    GalleryManager(gallery).rename(old, new)
    if as_json:
        console.print_json({"old": old, "id": normalize_name(new)})
    else:
        console.print_result(f"Renamed '{old}' to '{normalize_name(new)}'.")


def move_walk(
    name: NameArgument,
    walk: Annotated[int, typer.Option(metavar="N", help="Move walk N. `gait list NAME` shows the numbers.")],
    to: Annotated[
        str, typer.Option(metavar="NAME", help="Assign it to this person.", autocompletion=complete_name)
    ],
    gallery: GalleryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move a wrongly enrolled walk to another person.

    If nobody has the name given by --to, a new person is created with the same consent note and expiry.
    """
    manager = GalleryManager(gallery)
    new_number = manager.move(name, walk, to)
    target, still_enrolled = normalize_name(to), manager.is_enrolled(name)
    if as_json:
        console.print_json({"old": name, "id": target, "walk": new_number, "still_enrolled": still_enrolled})
    else:
        suffix = "" if still_enrolled else f" '{name}' had no other walk and is no longer enrolled."
        console.print_result(f"Walk {walk} of '{name}' is now walk {new_number} of '{target}'.{suffix}")


def forget_person(
    name: NameArgument,
    walk: Annotated[
        int | None, typer.Option(metavar="N", help="Erase only walk N. `gait list NAME` shows the numbers.")
    ] = None,
    yes: YesOption = False,
    gallery: GalleryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase a person from the gallery, the event history and the cache."""
    manager = GalleryManager(gallery)
    resumed = manager.resume_forget(name, walk)
    if not yes and not resumed:
        _confirm_erasure(_describe_erasure(manager, name, walk))
    removed_count = 0 if resumed else manager.forget(name, walk)
    still_enrolled = manager.is_enrolled(name)
    if as_json:
        console.print_json({"id": name, "removed": removed_count, "still_enrolled": still_enrolled})
    elif resumed:
        console.print_result("Finished the earlier `forget`: the gallery's file is now wiped.")
    elif still_enrolled:
        console.print_result(f"Forgot walk {walk} of '{name}'.")
    else:
        console.print_result(f"Forgot '{name}' and their {console.format_count(removed_count, 'walk')}.")


def _describe_erasure(manager: GalleryManager, name: str, walk: int | None) -> str:
    numbers = [record.number for record in manager.list_walks(name)]
    if walk is not None and numbers != [walk]:
        return f"walk {walk} of {name!r}"
    description = f"'{name}' and their {console.format_count(len(numbers), 'walk')}"
    if pending_count := manager.count_events(pending=True):
        description += f", and the walks of {console.format_count(pending_count, 'pending event')}"
    return description


def _confirm_erasure(description: str) -> None:
    """Ask whether to erase `description`, and exit unless the answer is yes."""
    prompt = f"Forget {console.sanitize_text(description)}? This cannot be undone. [y/N] "
    print(prompt, end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        print(file=sys.stderr)
        raise UsageError("standard input gave no answer, so nothing was erased; add --yes to skip the prompt")
    if answer.strip().lower() not in ("y", "yes"):
        console.print_status("Nothing was erased.")
        raise typer.Exit(1)


def export_gallery(
    target: Annotated[Path, typer.Argument(metavar="OUT.zip", help="The file to write.")],
    name: Annotated[
        str | None,
        typer.Option("--id", metavar="NAME", help="Export only this person.", autocompletion=complete_name),
    ] = None,
    gallery: GalleryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export the gallery, or one person, to a zip file."""
    summary = GalleryManager(gallery, salvage=name is not None).export(target, name)
    if as_json:
        console.print_json({"file": str(target), "people": summary.people, "walks": summary.walks})
    else:
        console.print_result(f"Exported {_format_totals(summary.people, summary.walks)} to {target}.")


def import_gallery(
    source: Annotated[Path, typer.Argument(metavar="FILE.zip", help="A file written by `gait export`.")],
    merge: Annotated[
        bool,
        typer.Option("--merge", help="Merge people who have the same name without comparing their gaits."),
    ] = False,
    gallery: GalleryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add the people in an exported file to the gallery.

    A person who is already enrolled under the same name receives only the walks that they lack. If the name
    appears to belong to a different person, nothing is imported.
    """
    summary = GalleryManager(gallery).restore(source, merge=merge)
    if as_json:
        console.print_json({"file": str(source), **asdict(summary)})
    else:
        suffix = f"; {summary.already_enrolled} already enrolled" if summary.already_enrolled else ""
        console.print_result(f"Imported {_format_totals(summary.people, summary.walks)}{suffix}.")


def _format_totals(person_count: int, walk_count: int) -> str:
    people = console.format_count(person_count, "person", "people")
    return f"{console.format_count(walk_count, 'walk')} of {people}"
