import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from gaitcli import Gait
from gaitcli.api.datasets import prepare_dataset
from gaitcli.datasets.store import Store
from tests.clips import PEOPLE, get_clip_path
from tests.processes import find_free_port


@pytest.fixture
def dataset_root(tmp_path, warm_cache):
    """A directory with two cached videos in each person's subdirectory."""
    root = tmp_path / "people"
    for name in PEOPLE:
        (root / name).mkdir(parents=True)
        for number in 1, 2:
            shutil.copy(get_clip_path(name, number), root / name / f"day{number}.mp4")
    return root


def read_pickle_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.pkl")}


def read_store_contents(store):
    walks = map(store.load_walk, range(len(store.sequences)))
    return [
        (sequence.person, walk.silhouettes.tobytes(), walk.keypoints.tobytes())
        for sequence, walk in zip(store.sequences, walks, strict=True)
    ]


def test_npz_contains_the_walk_that_the_api_returns(run_gait, warm_cache, tmp_path):
    video = get_clip_path("ada", 1)
    (record,) = run_gait("extract", video, "--out", tmp_path / "out", "--json").records
    arrays, (embedding,) = np.load(tmp_path / "out" / record["files"][0]), Gait().embed(video)
    assert np.array_equal(arrays["silhouettes"], embedding.walks[0].silhouettes)
    assert np.array_equal(arrays["keypoints"], embedding.walks[0].keypoints)
    assert arrays["vector"] @ embedding.vector > 0.999 and np.diff(arrays["times"]) == pytest.approx(0.04)
    assert arrays["boxes"].shape == (len(arrays["times"]), 4) and np.ptp(arrays["boxes"][:, 0]) > 200


def test_opengait_output_prepares_to_the_same_store_as_the_videos(run_gait, dataset_root, tmp_path):
    output = tmp_path / "out"
    assert run_gait("extract", dataset_root, "--out", output, "--format", "opengait", "--jobs", 2).status == 0
    (walk,) = (output / "ben" / "day2").iterdir()
    assert [path.name for path in walk.iterdir()] == [f"{walk.name}.pkl"]
    assert pickle.loads((walk / f"{walk.name}.pkl").read_bytes()).shape[1:] == (64, 64)
    store = prepare_dataset("folder", output)
    assert read_store_contents(store) == read_store_contents(prepare_dataset("folder", dataset_root))
    assert store.segmenter == "blazepose"


def test_rerun_extracts_only_failed_and_missing_videos(run_gait, dataset_root, tmp_path):
    def run_extract():
        result = run_gait("extract", dataset_root, "--out", tmp_path / "out", "--json")
        return result.status, [record["video"][-12:] for record in result.records if not record["skipped"]]

    (dataset_root / "ada" / "day1.mp4").write_bytes(b"corrupt")
    assert run_extract()[0] == 1 and len(list((tmp_path / "out").rglob("*.npz"))) == 5
    shutil.copy(get_clip_path("ada", 1), dataset_root / "ada" / "day1.mp4")
    shutil.rmtree(tmp_path / "out" / "ben" / "day2")
    assert run_extract() == (0, ["ada/day1.mp4", "ben/day2.mp4"])
    assert run_extract() == (0, [])


def test_later_run_keeps_the_walks_of_another_video_with_the_same_name(run_gait, warm_cache, tmp_path):
    def extract_day(day, number):
        (tmp_path / day / "alice").mkdir(parents=True, exist_ok=True)
        shutil.copy(get_clip_path("ada", number), tmp_path / day / "alice" / "clip.mp4")
        assert run_gait("extract", tmp_path / day, "--out", tmp_path / "out").status == 0
        return len(list((tmp_path / "out" / "alice").rglob("*.npz")))

    runs = [("monday", 1), ("tuesday", 2), ("tuesday", 2), ("copy of monday", 1)]
    assert [extract_day(*run) for run in runs] == [1, 2, 2, 2]


def test_rerun_with_another_format_is_rejected(run_gait, warm_cache, tmp_path):
    command = ["extract", get_clip_path("ada", 1), "--out", tmp_path / "out"]
    assert (run_gait(*command).status, run_gait(*command, "--format", "opengait").status) == (0, 2)


def test_output_directory_with_other_files_is_rejected(run_gait, dataset_root):
    assert run_gait("extract", dataset_root, "--out", dataset_root).status == 2


def test_concurrent_tracks_and_equal_stems_get_distinct_paths(run_gait, get_pair_video, tmp_path):
    hall = tmp_path / "hall"
    hall.mkdir()
    shutil.copy(get_pair_video("ada", "ben"), hall / "a.mp4")
    shutil.copy(get_clip_path("ada", 1), hall / "a.mov")
    records = run_gait("extract", hall, "--out", tmp_path / "out", "--format", "opengait", "--json").records
    paths = [path.split("/") for record in records for path in record["files"]]
    assert (len({parts[0] for parts in paths}), len({parts[1] for parts in paths})) == (3, 2)


def run_two_nodes(arguments):
    """Run `gait` under torchrun on two local nodes, and return their exit statuses."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={find_free_port()}", "--local-addr=127.0.0.1"]
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={rank}", "-m", "gaitcli", *arguments]) for rank in (0, 1)
    ]
    return [node.wait(120) for node in nodes]


@pytest.mark.parametrize("command", ["extract", "prepare"])
def test_two_node_run_resumes_after_a_node_failure(run_gait, dataset_root, tmp_path, command):
    if command == "extract":
        arguments = ["extract", dataset_root, "--format", "opengait", "--out"]
        output_pattern, read_output = "[!.]*/*/*/[!.]*.pkl", read_pickle_files
    else:
        arguments = ["prepare", "--dataset", "folder", "--root", dataset_root, "--store"]
        output_pattern, read_output = "parts/[!.]*", lambda directory: read_store_contents(Store(directory))
    distributed, single = tmp_path / "distributed", tmp_path / "single"

    # Rank 0 completes its shard, and rank 1 never starts.
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
    subprocess.run([sys.executable, "-m", "gaitcli", *arguments, distributed], env=environment, timeout=120)
    assert len(list(distributed.glob(output_pattern))) == 3 and not (distributed / "store.json").exists()

    assert run_two_nodes([*arguments, distributed]) == [0, 0]
    assert run_gait(*arguments, single).status == 0
    assert read_output(distributed) == read_output(single) and not (distributed / "parts").exists()
