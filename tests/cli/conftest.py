import shutil

import pytest

from tests.clips import get_clip_path, write_side_by_side
from tests.command import run_command


@pytest.fixture(scope="session")
def get_pair_home(tmp_path_factory, download_directory):
    """A function that returns a `GAIT_HOME` with a video of two people, whose tracks are in its cache."""
    homes = {}

    def get_home(left, right):
        if (left, right) not in homes:
            home = tmp_path_factory.mktemp("pair")
            (home / "models").symlink_to(download_directory, target_is_directory=True)
            video = write_side_by_side(home / "pair.mp4", get_clip_path(left, 1), get_clip_path(right, 1))
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("GAIT_HOME", str(home))
                assert run_command("enroll", video, "--track", "1=first", "--track", "2=second") == 0
            homes[left, right] = home
        return homes[left, right]

    return get_home


@pytest.fixture
def get_pair_video(get_pair_home, gait_home, warm_cache, tmp_path):
    """A function that returns a cached video in which the people `left` and `right` walk side by side."""

    def get_video(left, right):
        home = get_pair_home(left, right)
        shutil.copytree(home / "cache", gait_home / "cache", dirs_exist_ok=True)
        return shutil.copy(home / "pair.mp4", tmp_path / "12:30.mp4")  # a colon also separates VIDEO:N

    return get_video
