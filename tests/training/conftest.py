import pytest


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


@pytest.fixture(autouse=True)
def share_stores(gait_home, store_directory):
    """Share default stores between the tests of a module, so that each dataset is prepared once."""
    (gait_home / "stores").symlink_to(store_directory, target_is_directory=True)
