"""Saves and loads across processes: an error on one is an error on all."""

import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    assert_holds,
    assert_no_litter,
    bytes_read,
    check_checkpoint,
    disk_fault,
    error_of,
    shard_files,
)
from ranks import launched_rank, meet, run_ranks

import shardmesh as sm

WHOLE = np.arange(12 * 8, dtype=np.float32).reshape(12, 8)


def start(device_type="CPU", **options):
    sm.initialize(**options)
    return sm.Layout(["x", None], sm.create_mesh({"x": sm.num_clients()}, device_type))


def start_impatient():
    start()  # Every rank has arrived before the short timeout applies.
    sm.shutdown()
    return start(timeout=4)


def random_checkpoints(folder, device_type, count):
    sm.set_logical_gpus(2)
    sm.initialize()
    for seed in range(count):
        check_checkpoint(seed, [device_type], folder)
    return count


@pytest.mark.parametrize(
    ("launcher", "device_type", "count"),
    [
        ("mpirun", "CPU", 40),
        ("directory", "CPU", 5),
        pytest.param("directory", "GPU", 6, marks=pytest.mark.gpu),
    ],
)
def test_random_checkpoints_match_the_reference(tmp_path, launcher, device_type, count):
    options = {"launcher": launcher, "gpu": device_type == "GPU"}
    done = run_ranks(random_checkpoints, 3, str(tmp_path), device_type, count, **options)
    assert done == [count] * 3


def with_only_nccl(folder):
    file = Path(folder, "id")
    if launched_rank() == 0:
        Path(folder, "id.new").write_bytes(sm.unique_id())
        Path(folder, "id.new").rename(file)
    while not file.exists():
        time.sleep(0.01)
    rows = start("GPU", unique_id=file.read_bytes(), timeout=60)
    sm.save(Path(folder, "saved"), {"w": sm.distribute(WHOLE, rows)})
    columns = {"w": sm.Layout([None, "x"], rows.mesh)}
    np.testing.assert_array_equal(sm.load(Path(folder, "saved"), columns)["w"].numpy(), WHOLE)
    return error_of(sm.load, Path(folder, ["saved", "gone"][sm.client_id()]), columns)


@pytest.mark.gpu
def test_a_job_that_only_nccl_joins(tmp_path):
    errors = run_ranks(with_only_nccl, 2, str(tmp_path), launcher="directory", gpu=True)
    assert errors[0].startswith("CheckpointError: load: rank 1 failed: cannot read")
    assert errors[1].startswith("CheckpointError: load: cannot read")


def share_the_work(folder):
    rows = start()
    replicated = sm.Layout([None, None], rows.mesh)
    sm.save(Path(folder, "same"), {f"w{k}": sm.distribute(WHOLE, replicated) for k in range(8)})

    whole = np.arange(64 * 2**15, dtype=np.int32).reshape(64, -1)  # 8 MiB.
    sm.save(Path(folder, "saved"), {"w": sm.distribute(whole, rows)})
    if sm.client_id() == 0:
        sm.export_safetensors(Path(folder, "saved"), Path(folder, "plain.safetensors"))
    counts = []
    for path, dim in itertools.product(["saved", "plain.safetensors"], [0, 1]):
        sm.barrier(rows.mesh)
        layouts = {"w": sm.Layout([None, "x"], rows.mesh) if dim else rows}
        loaded, count = bytes_read(lambda: sm.load(Path(folder, path), layouts))  # noqa: B023
        expected = np.split(whole, 4, dim)[sm.client_id()]
        np.testing.assert_array_equal(sm.unpack(loaded["w"])[0].numpy(), expected)
        counts.append(count)
    return counts


def test_ranks_share_the_writing_of_replicas_and_read_only_their_parts(tmp_path):
    counts = run_ranks(share_the_work, 4, str(tmp_path))
    assert [len(safetensors.numpy.load_file(f)) for f in shard_files(tmp_path / "same")] == [2] * 4
    if counts[0][0] is None:
        pytest.skip("this kernel does not count what a process reads")
    np.testing.assert_allclose(np.divide(counts, 1 << 20), [[2, 2, 2, 2]] * 4, rtol=0.01)


def fill_each_disk_everywhere(folder):
    rows = start()
    old, new = ({"w": sm.distribute(WHOLE + k, rows)} for k in (0, 1))
    outcomes = []
    # Each rank reserves, writes a header and a shard, and syncs. The first then commits.
    for rank, call in [(0, c) for c in range(8)] + [(r, c) for r in (1, 2) for c in range(4)]:
        sm.save(folder, old)
        with disk_fault(call if sm.client_id() == rank else -1, "full"):
            outcomes.append((rank, error_of(sm.save, folder, new)))
        sm.barrier(rows.mesh)
        assert_holds(folder, {"w": WHOLE})
        assert_no_litter(folder)
        sm.barrier(rows.mesh)
    return outcomes


@pytest.mark.usefixtures("faulty_disk")
def test_one_ranks_full_disk_fails_the_save_on_all_and_the_job_goes_on(tmp_path):
    for rank, outcomes in enumerate(run_ranks(fill_each_disk_everywhere, 3, str(tmp_path))):
        for culprit, error in outcomes:
            assert error.startswith("CheckpointError: save: ")
            assert error.endswith("No space left on device")
            assert (f"rank {culprit} failed" in error) == (rank != culprit)


def one_rank_errs(root):
    rows = start()
    last = sm.client_id() == 2
    folder, other = Path(root, "a"), Path(root, "b")
    tensors = {"w": sm.distribute(WHOLE, rows)}
    sm.save(folder, tensors)
    sm.save(other, {"w": sm.distribute(WHOLE + 1, rows)})

    def interrupt(done, total):
        if last:
            raise RuntimeError("stop here")

    errors = {
        "is not the folder": error_of(sm.save, other if last else folder, tensors),
        "is a URL": error_of(sm.save, "gs://x" if last else folder, tensors),
        "stop here": error_of(sm.save, folder, tensors, progress=interrupt),
        "is not the checkpoint": error_of(sm.load, other if last else folder, {"w": rows}),
        "has no tensor 'v'": error_of(sm.load, folder, {"v" if last else "w": rows}),
    }
    if last:
        with open(shard_files(other)[2], "r+b") as stream:
            stream.seek(-1, os.SEEK_END)
            stream.write(b"\1")
    errors["do not match their checksum"] = error_of(sm.load, other, {"w": rows})
    np.testing.assert_array_equal(sm.load(folder, {"w": rows})["w"].numpy(), WHOLE)
    meet(3)
    errors["DisagreementError"] = error_of(sm.save, folder, {"v" if last else "w": tensors["w"]})
    sm.shutdown()
    return errors


def test_one_ranks_error_reaches_all(tmp_path):
    for rank, errors in enumerate(run_ranks(one_rank_errs, 3, str(tmp_path))):
        for message, error in errors.items():
            assert message in error
            assert rank == 2 or "rank 2" in error
    assert_holds(tmp_path / "a", {"w": WHOLE})
    assert_no_litter(tmp_path / "a")


def behind_queued_relayouts(folder):
    rows = start(timeout=30)
    columns = sm.Layout([None, "x"], rows.mesh)
    _, device = sm.dtensor_device.Allocate("queue", True, 0)
    large = sm.ones((1024, 1024), "float32", rows, device=device)
    tensors = {"w": sm.distribute(WHOLE, rows)}
    for call in (lambda: sm.save(folder, tensors), lambda: sm.load(folder, out=tensors)):
        queued = [sm.relayout(large, columns) for _ in range(20)]
        if sm.client_id() == 0:
            device.synchronize()  # Only the other rank's queue is still full.
        call()
        assert all(pending.done() for pending in queued)
    return tensors["w"].numpy().tolist()


def test_a_save_or_load_takes_its_turn_after_queued_relayouts(tmp_path):
    assert run_ranks(behind_queued_relayouts, 2, str(tmp_path)) == [WHOLE.tolist()] * 2


def pipeline_stages(root):
    everyone = start().mesh
    stages = [sm.Layout([None, None], sm.create_mesh({"x": 1}, clients=[r])) for r in range(2)]
    tensors = {f"stage{r}": sm.distribute(WHOLE + r, stages[r]) for r in range(2)}
    sm.save(Path(root, "together"), tensors)
    for name, tensor in tensors.items():
        error = error_of(sm.save, Path(root, "apart"), {name: tensor})
        sm.barrier(everyone)
    return error


def test_stages_save_together_and_cannot_erase_each_other(tmp_path):
    errors = run_ranks(pipeline_stages, 2, str(tmp_path))
    assert_holds(tmp_path / "together", {"stage0": WHOLE, "stage1": WHOLE + 1})
    assert errors[0] is None
    assert "would erase tensor 'stage0'" in errors[1]
    assert_holds(tmp_path / "apart", {"stage0": WHOLE})
    assert_no_litter(tmp_path / "apart")


def one_rank_dies(folder, victim):
    rows = start_impatient()
    sm.save(folder, {"w": sm.distribute(WHOLE, rows)})

    def die(done, total):
        if sm.client_id() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    error = error_of(sm.save, folder, {"w": sm.distribute(WHOLE + 1, rows)}, progress=die)
    sm.shutdown()
    return error


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_fails_the_save_and_leaves_the_earlier_one(tmp_path, victim):
    errors = run_ranks(one_rank_dies, 2, str(tmp_path), victim, launcher="directory", victim=victim)
    assert f"rank {victim}" in errors[1 - victim]
    assert_holds(tmp_path, {"w": WHOLE})


def one_rank_is_slow(folder):
    rows = start_impatient()
    slow = sm.create_mesh({"x": 5 * 64}, clients=[1])  # It reports after every 64 files.
    tensors = {
        "slow": sm.distribute(np.arange(5 * 64), sm.Layout(["x"], slow)),
        "w": sm.distribute(WHOLE, rows),
    }
    began = time.monotonic()
    sm.save(folder, tensors, progress=lambda *_: time.sleep(sm.client_id()))
    return time.monotonic() - began


def test_a_save_that_makes_progress_may_outlast_the_timeout(tmp_path):
    assert min(run_ranks(one_rank_is_slow, 2, str(tmp_path))) > 4
    assert_holds(tmp_path, {"slow": np.arange(5 * 64), "w": WHOLE})
