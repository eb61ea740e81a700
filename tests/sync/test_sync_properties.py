"""Random tensors, layouts and views, on every route."""

import collections
import os

import pytest
from ranks import launched_rank, run_ranks
from sync_properties import Scenario

import shardmesh as sm

gpu = pytest.mark.gpu


def routes_of(stats):
    return {name[9:] for name, count in stats.items() if name.startswith("bytes_by_") and count}


@pytest.mark.parametrize(
    ("route", "types", "seeds"),
    [
        ("shared_memory", ["CPU"], range(250)),
        ("tcp", ["CPU"], range(250, 350)),
        pytest.param("shared_memory", ["CPU", "GPU"], range(60), marks=gpu),
        pytest.param("tcp", ["CPU", "GPU"], range(60, 100), marks=gpu),
    ],
)
def test_in_one_process(route, types, seeds, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMESH_DIRECT", str(int(route != "tcp")))
    stats = collections.Counter()
    for seed in seeds:
        scenario = Scenario(seed, types, types)
        with scenario.offered(tmp_path) as reports:
            stats.update(scenario.pull(tmp_path))
        assert all(len(report.delivered) == 1 and not report.failed for report in reports)
    assert routes_of(stats) == {route}


def either_side(device_type, count):
    if device_type == "GPU":
        sm.set_logical_gpus(8)
    directory, stats = os.environ["RANKS_FOLDER"], collections.Counter()
    for seed in range(count):
        scenario = Scenario(seed, [device_type], [device_type])
        if launched_rank() == 1:
            stats.update(scenario.pull(directory))
        else:
            with scenario.offered(directory, to_the_end=True) as reports:
                pass
            assert reports[0].delivered
    return stats


@pytest.mark.parametrize(
    ("route", "count"),
    [
        ("shared_memory", 40),
        pytest.param("cuda_ipc", 100, marks=gpu),
        pytest.param("nccl", 12, marks=gpu),
    ],
)
def test_between_processes(route, count):
    on_gpu = route != "shared_memory"
    options = {"launcher": "directory", "gpu": on_gpu, "sharing": 1 if route == "nccl" else 2}
    _, stats = run_ranks(either_side, 2, "GPU" if on_gpu else "CPU", count, **options)
    # A view's constants are in host memory.
    assert routes_of(stats) | {"shared_memory"} == {route, "shared_memory"}
    assert stats[f"bytes_by_{route}"] > 0
