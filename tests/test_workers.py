import os
import signal

import pytest

from gaitcli import workers


def test_killed_worker_fails_only_its_item():
    results = list(
        workers.map_in_workers(
            signal.raise_signal, [signal.SIGCONT, signal.SIGKILL, *[signal.SIGCONT] * 3], 2
        )
    )
    assert [isinstance(result, workers.WorkerDiedError) for result in results] == [
        False,
        True,
        False,
        False,
        False,
    ]


def test_results_keep_their_order():
    assert list(workers.map_in_workers(abs, range(0, -50, -1), 2)) == list(range(50))


def test_unexpected_exception_propagates():
    with pytest.raises(TypeError):
        list(workers.map_in_workers(abs, ["a"], 1))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="requires Linux")
def test_each_core_and_gpu_is_assigned_once_across_ranks(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(workers, "count_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    affinities = []
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        affinities += workers.assign_affinities(workers.get_default_job_count("cuda"), "cuda")
    assert [affinity.gpu for affinity in affinities] == list("4567")
    assert [core for affinity in affinities for core in affinity.cores] == list(range(64))
