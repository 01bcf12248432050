import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

# Test arrays are too small to benefit from threads, which are very slow under CPU contention. NumPy and torch
# read this when they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.clips import PEOPLE, REPOSITORY, get_clip_path
from tests.command import CommandResult, run_command

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of third-party videos and test weights next to the checkout."""
    directory = REPOSITORY.parent / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("requires the third-party data in ../shared")
    return directory


@pytest.fixture(scope="session")
def download_directory():
    """The directory of downloaded weights, which persists between test runs."""
    directory = Path(os.environ.get("GAIT_TEST_MODELS", Path.home() / ".cache" / "gait-test-models"))
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@pytest.fixture(autouse=True)
def gait_home(tmp_path_factory, monkeypatch, download_directory):
    """A new `GAIT_HOME` for each test, which isolates its gallery and cache."""
    home = tmp_path_factory.mktemp("home")
    (home / "models").symlink_to(download_directory, target_is_directory=True)
    monkeypatch.setenv("GAIT_HOME", str(home))
    return home


@pytest.fixture
def run_gait(capsys):
    """A function that runs the command in this process, so that the inference libraries load only once."""

    def run(*arguments):
        capsys.readouterr()
        return CommandResult(run_command(*arguments), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def populated_home(tmp_path_factory, download_directory):
    """A `GAIT_HOME` in which each person's first clip is enrolled and every clip is cached."""
    home = tmp_path_factory.mktemp("populated")
    (home / "models").symlink_to(download_directory, target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAIT_HOME", str(home))
        for name in PEOPLE:
            assert run_command("enroll", get_clip_path(name, 1), "--id", name) == 0
        # A search and an enrolment cache a clip separately.
        assert run_command("identify", *(get_clip_path(name, n) for name in PEOPLE for n in (1, 2))) == 0
        assert run_command("identify", "--all-frames", *(get_clip_path(name, 2) for name in PEOPLE)) == 0
    return home


@pytest.fixture
def warm_cache(gait_home, populated_home):
    """Put every example clip in the cache and leave the gallery empty."""
    shutil.copytree(populated_home / "cache", gait_home / "cache")


@pytest.fixture
def enrolled_gallery(gait_home, populated_home, warm_cache):
    """The path of a gallery in which each example person is enrolled from their first clip."""
    return shutil.copy2(populated_home / "gallery.sqlite", gait_home / "gallery.sqlite")
