"""SHARDMESH_LOG, and the ranges that profilers see."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from programs import build_library
from ranks import run_ranks

import shardmesh as sm

PROGRAM = """
import sys, shardmesh as sm
mesh = sm.create_mesh({"x": 4})
rows = sm.ones((8, 8), "float32", sm.Layout(["x", None], mesh))
for _ in range(2):
    sm.relayout(rows, sm.Layout([None, "x"], mesh))
if sys.argv[1:]:
    sm.save(sys.argv[1], {"rows": rows})
"""
MOVE = "relayout float32 (8, 8) from x=4:[x,_] to x=4:[_,x]"


def stderr_with(*arguments, code=0, **variables):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    env = os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stderr.splitlines()


def test_nothing_is_logged_unless_asked():
    assert stderr_with(SHARDMESH_LOG="") == []


@pytest.mark.parametrize(("level", "runs"), [("1", 0), ("2", 2)])
def test_a_plan_is_logged_once_and_its_runs_on_request(level, runs):
    assert stderr_with(SHARDMESH_LOG=level) == [
        f"shardmesh: plan 1: {MOVE}",
        "  1. copy 16 boxes",
        "  between devices: 192 B (192 B inside hosts, 0 B between hosts)",
        "  1 rank, 1 round, at most 0 B of scratch on a rank",
        *[f"shardmesh: run 1: {MOVE}"] * runs,
    ]


def test_a_level_that_is_no_number_is_refused():
    error = stderr_with(code=1, SHARDMESH_LOG="verbose")[-1]
    assert "InvalidArgumentError" in error
    assert "SHARDMESH_LOG" in error


def log_a_gather():
    os.environ["SHARDMESH_LOG"] = "1"
    sm.initialize()
    rows = sm.Layout(["x"], sm.create_mesh({"x": 2}))
    with tempfile.TemporaryFile("w+") as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        sm.distribute(sm.ones((8,), "int8", rows).numpy(), rows)
        os.dup2(original, 2)
        log.seek(0)
        return [line.split(" int8")[0] for line in log if not line.startswith(" ")]


def test_each_rank_signs_its_log():
    for rank, lines in enumerate(run_ranks(log_a_gather, 2, launcher="directory")):
        speaker = f"shardmesh rank {rank}"
        assert lines == [f"{speaker}: plan 1: gather", f"{speaker}: plan 2: distribute"]


def test_profilers_see_a_range_for_each_operation(build_settings, tmp_path):
    compiler = build_settings.get("CMAKE_CUDA_COMPILER", "")
    headers = Path(compiler).resolve().parent.parent / "include"
    if not (headers / "nvtx3").exists():
        pytest.skip("the build has no NVTX")
    profiler = build_library(Path(__file__).with_name("profiler.c"), tmp_path, "-I", headers)

    ranges = stderr_with(str(tmp_path / "saved"), NVTX_INJECTION64_PATH=profiler)
    outermost = [line.removeprefix("shardmesh: ") for line in ranges if not line.startswith(" ")]
    assert outermost == ["ones", "plan relayout", "compile relayout", MOVE, MOVE, "save"]
