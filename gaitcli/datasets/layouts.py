"""Directory layouts of the published data sets, both as distributed and as rearranged by OpenGait."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

GREW_PROBE = "probe"  # the person label of GREW's unlabelled probes


class SequenceLocation(NamedTuple):
    """A sequence's labels in OpenGait's naming, and the directory that contains its frames."""

    person: str
    condition: str
    view: str
    directory: Path


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The description of a published data set.

    Attributes:
        find_sequences: Yields the sequences under a root directory.
        get_split: Maps a person's label to "train" or "test". A partition file overrides it.
        person_count: The number of people in a complete copy.
        example: A relative path in the distributed layout, for error messages.
        pickled_example: A relative path in OpenGait's layout, for error messages.
        provider: Where to apply for the data.
        pose_directories: Names of pose trees, searched for in the root directory and its parent.
        aligned_images: Whether the distributed masks are already aligned.
    """

    find_sequences: Callable[[Path], Iterator[SequenceLocation]]
    get_split: Callable[[str], str] = lambda person: "train"
    person_count: int
    example: str
    pickled_example: str
    provider: str
    pose_directories: tuple[str, ...] = ()
    aligned_images: bool = False


def list_subdirectories(directory: Path, pattern: str = r"[^.].*") -> list[Path]:
    """List the subdirectories of `directory` whose names match `pattern`, sorted. It may be missing."""
    if not directory.is_dir():
        return []
    with os.scandir(directory) as entries:
        names = [entry.name for entry in entries if re.fullmatch(pattern, entry.name) and entry.is_dir()]
    return [directory / name for name in sorted(names)]


def find_pose_directory(pose_root: Path, location: SequenceLocation) -> Path | None:
    """Return the directory for `location` in a Gait3D, OpenGait, OUMVLP or GREW `pose_root`, or None."""
    person, condition, view, directory = location
    candidates = [pose_root / person / condition / view, pose_root / person / f"{view}_{condition}"]
    candidates += [pose_root.joinpath(*directory.parts[-depth:]) for depth in (3, 4)]
    return next(filter(Path.is_dir, candidates), None)


def _scan_tree(
    root: Path, person_pattern: str, condition_pattern: str, view_pattern: str
) -> Iterator[SequenceLocation]:
    """Yield the `PERSON/CONDITION/VIEW` directories whose names match the three patterns."""
    for person in list_subdirectories(root, person_pattern):
        for condition in list_subdirectories(person, condition_pattern):
            for view in list_subdirectories(condition, view_pattern):
                yield SequenceLocation(person.name, condition.name, view.name, view)


def _scan_casia_b(root: Path) -> Iterator[SequenceLocation]:
    root = root / "crop_seg" if (root / "crop_seg").is_dir() else root  # one edition of CASIA-B*
    return _scan_tree(root, r"\d{3}", r"(nm|bg|cl)-\d\d", r"\d{3}")


def _scan_casia_c(root: Path) -> Iterator[SequenceLocation]:
    """CASIA-C has only the side view (090), and is distributed without a directory level for it."""
    yield from _scan_tree(root, r"\d{3}", r"f[nsqb]-?\d\d", r"\d{3}")
    for person in list_subdirectories(root, r"\d{3}"):
        for sequence in list_subdirectories(person, r"f[nsqb]\d\d"):
            if not list_subdirectories(sequence):
                condition = f"{sequence.name[:2]}-{sequence.name[2:]}"
                yield SequenceLocation(person.name, condition, "090", sequence)


def _scan_gait3d(root: Path) -> Iterator[SequenceLocation]:
    root = root / "2D_Silhouettes" if (root / "2D_Silhouettes").is_dir() else root
    return _scan_tree(root, r"\d{4}", r"camid\d+_videoid\d+", r"seq\d+")


def _scan_grew(root: Path) -> Iterator[SequenceLocation]:
    """Sequences get OpenGait's labels, because GREW's training and test people share numbers."""
    yield from _scan_tree(root, r"\d{5}(train)?|probe", r"0[0-3]", r"[^.].*")
    for person in list_subdirectories(root / "train", r"\d{5}"):
        for sequence in list_subdirectories(person):
            yield SequenceLocation(f"{person.name}train", "00", sequence.name, sequence)
    for person in list_subdirectories(root / "test" / "gallery", r"\d{5}"):
        for number, sequence in enumerate(list_subdirectories(person), 1):
            yield SequenceLocation(person.name, f"{number:02}", sequence.name, sequence)
    for sequence in list_subdirectories(root / "test" / "probe"):
        yield SequenceLocation(GREW_PROBE, "03", sequence.name, sequence)


def _scan_oumvlp(root: Path) -> Iterator[SequenceLocation]:
    yield from _scan_tree(root, r"\d{5}", r"0[01]", r"\d{3}")
    for recording in list_subdirectories(root, r"Silhouette_\d{3}-0[01]"):
        view, condition = recording.name.removeprefix("Silhouette_").split("-")
        for person in list_subdirectories(recording, r"\d{5}"):
            yield SequenceLocation(person.name, condition, view, person)


_CASIA_B = Layout(
    find_sequences=_scan_casia_b,
    get_split=lambda person: "train" if int(person) <= 74 else "test",
    person_count=124,
    example="001/bg-01/000/001-bg-01-000-001.png",
    pickled_example="001/bg-01/000/000.pkl",
    provider="http://www.cbsr.ia.ac.cn/english/Gait%20Databases.asp",
)
LAYOUTS = {
    "casia-b": _CASIA_B,
    "casia-b-star": replace(
        _CASIA_B, example="crop_seg/001/bg-01/000/*.png", pickled_example="001/bg-01/000/000-aligned-sils.pkl"
    ),
    "casia-c": Layout(
        find_sequences=_scan_casia_c,
        get_split=lambda person: "train" if int(person) <= 120 else "test",
        person_count=153,
        example="001/fn00/001.png",
        pickled_example="001/fn-00/090/090.pkl",
        provider=_CASIA_B.provider,
    ),
    "tum-iitkgp": Layout(
        find_sequences=lambda root: _scan_tree(root, r"\d{3}", r"[a-z]+-\d\d", r"\d{3}"),
        person_count=35,
        example="001/nm-01/090/001.png",
        pickled_example="001/nm-01/090/090.pkl",
        provider="the Institute for Human-Machine Communication of TU München",
    ),
    "gait3d": Layout(  # its split comes from a required partition file
        find_sequences=_scan_gait3d,
        person_count=4000,
        example="2D_Silhouettes/0000/camid0_videoid2/seq0/human_crop_f11627.png",
        pickled_example="0000/camid0_videoid2/seq0/seq0.pkl",
        provider="https://gait3d.github.io/",
        pose_directories=("2D_Poses",),
    ),
    "grew": Layout(
        find_sequences=_scan_grew,
        get_split=lambda person: "train" if person.endswith("train") else "test",
        person_count=26000,
        example="train/00001/4XPn5Z28/00001.png",
        pickled_example="00001train/00/4XPn5Z28/4XPn5Z28.pkl",
        provider="https://www.grew-benchmark.org/download.html",
        aligned_images=True,
    ),
    "oumvlp": Layout(
        find_sequences=_scan_oumvlp,
        get_split=lambda person: "train" if int(person) % 2 and int(person) <= 10305 else "test",
        person_count=10307,
        example="Silhouette_000-00/00001/0001.png",
        pickled_example="00001/00/000/000.pkl",
        provider="http://www.am.sanken.osaka-u.ac.jp/BiometricDB/GaitMVLP.html",
        pose_directories=("alphapose", "openpose"),
    ),
}
