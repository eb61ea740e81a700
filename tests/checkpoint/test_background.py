"""save_async: the snapshot, the work beside it, and where its error surfaces."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import assert_holds, assert_no_litter, disk_fault, error_of
from every_link import LINKS, run_on, start
from ranks import meet, run_ranks

import shardmesh as sm

WHOLE = np.arange(12 * 8, dtype=np.float32).reshape(12, 8)


def test_later_writes_do_not_reach_the_checkpoint(tmp_path, device_type, monkeypatch):
    layout = sm.Layout([None, "x"], sm.create_mesh({"x": 2}, device_type))
    large = np.arange(3000 * 3000, dtype=np.float32).reshape(3000, -1)
    monkeypatch.chdir(tmp_path)
    for step, array in enumerate([WHOLE, large, WHOLE]):
        tensor, history = sm.distribute(array, layout), [step]
        pending = sm.save_async(str(step), {"w": tensor, "part": tensor[1:], "history": history})
        sm.relayout(sm.zeros(array.shape, "float32", layout), out=tensor)
        history.append(0)
    monkeypatch.chdir("/")
    assert sm.load(tmp_path / "2", out={"history": None}) == {"history": [2]}  # It waits.
    assert pending.done()
    sm.empty_cache()
    for step, array in enumerate([WHOLE, large, WHOLE]):
        assert_holds(tmp_path / str(step), {"w": array, "part": array[1:]})


@pytest.mark.gpu
def test_the_snapshot_is_in_the_order_of_its_stream(tmp_path):
    torch = pytest.importorskip("torch")
    layout = sm.Layout([None], sm.create_mesh({"x": 1}, "GPU"))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        values = torch.zeros(1 << 20, device="cuda")
        tensor = sm.pack([values], layout, stream=stream)
        torch.cuda._sleep(200_000_000)
        values += 7
        pending = sm.save_async(tmp_path, {"w": tensor}, stream=stream)
        values += 1
    pending.wait()
    assert_holds(tmp_path, {"w": np.full(1 << 20, 7, np.float32)})


def test_an_error_surfaces_once_at_the_next_save_or_at_every_wait(tmp_path):
    (tmp_path / "file").touch()
    pending = sm.save_async(tmp_path / "file", {"step": 1})
    for _ in range(2):
        with pytest.raises(sm.CheckpointError, match="save_async: cannot write"):
            pending.wait()
    sm.save(tmp_path / "good", {"step": 1})
    for save in (sm.save, sm.save_async):
        sm.save_async(tmp_path / "file", {"step": 2})
        with pytest.raises(
            sm.CheckpointError, match=r"nothing was saved.*file' failed in the back"
        ):
            save(tmp_path / "good", {"step": 2})
    assert sm.load(tmp_path / "good", out={"step": 0}) == {"step": 1}


def test_exit_waits_for_the_save_and_fails_with_it(tmp_path):
    script = "import sys, numpy as np, shardmesh as sm; w = np.ones(1 << 24, 'i1');"
    script += "sm.save_async(sys.argv[1], {'w': sm.pack([w], sm.Layout('x=1:[_]'))})"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_holds(tmp_path, {"w": np.ones(1 << 24, "i1")})
    command = [sys.executable, "-c", script, "/dev/null/folder"]
    failed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert failed.returncode == 1
    assert "the save to '/dev/null/folder' failed in the background" in failed.stderr


def beside_relayouts(link, folder):
    device_type = start(link)
    rank, mesh = sm.client_id(), sm.create_mesh({"x": 3}, device_type)
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
    tensor = sm.distribute(WHOLE, rows)
    with disk_fault(0 if rank == 1 else -1, "delay"):
        pending = sm.save_async(folder, {"w": tensor, "seed": sm.PerRank(rank)})
        for step in range(40):
            sm.relayout(sm.distribute(WHOLE + step, columns), out=tensor)
            np.testing.assert_array_equal(tensor.numpy(), WHOLE + step)
        pending.wait()
    assert sm.load(folder, out={"seed": None})["seed"].value == rank
    assert_holds(folder, {"w": WHOLE})
    sm.barrier()

    pending = sm.save_async(Path(folder, "other") if rank == 2 else folder, {"w": tensor})
    errors = [error_of(pending.wait) if rank == 0 else None]
    errors.append(error_of(sm.save, folder, {"w": tensor}))
    assert_holds(folder, {"w": WHOLE})
    sm.barrier()
    sm.save_async(folder, {"w": tensor})  # Exit waits for it.
    return errors


@pytest.mark.usefixtures("faulty_disk")
@pytest.mark.parametrize("link", LINKS)
def test_relayouts_go_on_and_an_error_reaches_every_rank(tmp_path, link):
    errors = run_on(link, beside_relayouts, 3, str(tmp_path))
    assert "save_async: rank 2 failed" in errors[0][0]
    assert all("nothing was saved" in later and "is not the folder" in later for _, later in errors)
    assert_holds(tmp_path, {"w": WHOLE + 39})
    assert_no_litter(tmp_path)


def one_rank_dies(folder, victim):
    sm.initialize()
    rows = sm.Layout(["x", None], sm.create_mesh({"x": 2}))
    sm.save(folder, {"w": sm.distribute(WHOLE, rows)})
    meet(2)
    with disk_fault(2 if sm.client_id() == victim else -1, "kill"):
        error = error_of(lambda: sm.save_async(folder, {"w": sm.distribute(-WHOLE, rows)}).wait())
    sm.shutdown()
    return error


@pytest.mark.usefixtures("faulty_disk")
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_fails_the_save_and_leaves_the_earlier_one(tmp_path, victim):
    errors = run_ranks(one_rank_dies, 2, str(tmp_path), victim, launcher="directory", victim=victim)
    assert f"rank {victim}" in errors[1 - victim]
    assert_holds(tmp_path, {"w": WHOLE})


def fork_meanwhile(folder):
    sm.save_async(folder, {"step": 0}).wait()  # No child can finish a static's initialisation.
    with disk_fault(0, "delay"):
        pending = sm.save_async(folder, {"step": 1})
        if (child := os.fork()) == 0:
            signal.alarm(60)
            error = error_of(pending.wait)
            sm.save_async(Path(folder, "child"), {"step": 2}).wait()
            os._exit(0 if error is None or "forked" in error else 1)
        pending.wait()
    return os.waitpid(child, 0)[1]


@pytest.mark.usefixtures("faulty_disk")
def test_a_forked_child_neither_hangs_nor_disturbs_the_save(tmp_path):
    assert run_ranks(fork_meanwhile, 1, str(tmp_path), launcher="directory") == [0]
    assert [sm.load(tmp_path / name, out={"step": 0})["step"] for name in ("", "child")] == [1, 2]
