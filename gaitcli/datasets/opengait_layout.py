"""Reading walks that were extracted in OpenGait's layout, `PERSON/RECORDING/WALK/WALK.pkl`.

OpenGait loads every file in a walk's directory, so the keypoints are in a parallel, hidden directory tree.
"""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gaitcli.datasets.layouts import list_subdirectories
from gaitcli.datasets.restricted_unpickler import read_pickled_array
from gaitcli.datasets.sequence_loader import list_pickles, load_sequence
from gaitcli.datasets.source import LoadedWalks
from gaitcli.errors import InputError
from gaitcli.perception.silhouettes.masks import is_mask
from gaitcli.walk import JOINT_COUNT, Walk

KEYPOINTS_DIRECTORY = ".keypoints"
STATE_DIRECTORY = ".gait"
SETTINGS_FILE = Path(STATE_DIRECTORY, "settings.json")


def read_segmenter_type(root: Path) -> str | None:
    """Return the type of segmenter that extracted the walks in `root`, or None if it is not recorded."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return json.loads((root / SETTINGS_FILE).read_bytes())["family"]
    return None


def list_recording_pickles(recording_directory: Path) -> list[Path]:
    """List the pickles of all walks in `recording_directory`."""
    return [path for walk in list_subdirectories(recording_directory) for path in list_pickles(walk)]


def load_extracted_walks(root: Path, pickles: list[Path]) -> LoadedWalks:
    """Load the walks that `pickles` belong to, with their keypoints from the hidden tree in `root`.

    Raises:
        InputError: A pickle is malformed or does not contain masks.
    """
    walks, counts = [], Counter[str]()
    for directory in dict.fromkeys(path.parent for path in pickles):
        loaded = load_sequence(directory)
        counts += loaded.counts
        for walk in loaded.walks:
            if not is_mask(walk.silhouettes[len(walk) // 2]):
                raise InputError(f"{directory} contains continuous-tone images, not masks")
            path = root / KEYPOINTS_DIRECTORY / directory.relative_to(root) / f"{directory.name}.pkl"
            keypoints = read_pickled_array(path) if path.is_file() else None
            has_keypoints = keypoints is not None and keypoints.shape == (len(walk), JOINT_COUNT, 3)
            walks.append(Walk(walk.silhouettes, keypoints) if has_keypoints else walk)
    return LoadedWalks(walks, counts)
