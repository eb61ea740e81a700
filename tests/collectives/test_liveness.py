"""Being alive and being late: who is taken for dead, when, and what goes on without them."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

import pytest
from every_link import GPU_LINKS, LINKS, Group, run_on, run_to_the_end, start
from ranks import launched_rank, meet, on, pid_of, run_ranks, wake_later

import shardmesh as sm

gpu = pytest.mark.gpu


def liveness_on(link):
    return 4 if link in GPU_LINKS else 1.5


def lose_the_server(link, fate, folder):
    """Ranks 0 to 2 train, and send their weights to rank 3."""
    device_type = start(link, timeout=3600, liveness=liveness_on(link))
    trainers, server = Group(device_type, [0, 1, 2], side=600), Group(device_type, [3], side=600)
    weights = sm.empty((600, 600), "int32", server.columns)
    transfer = sm.Transfer(trainers.source(5), weights)
    transfer.run()
    sm.synchronize()
    if sm.client_id() == 3:
        server.check(weights, 5)
    meet(4)
    if sm.client_id() == 3:
        os.kill(os.getpid(), getattr(signal, fate))
    trainers.move(1)
    with pytest.raises(sm.CommunicationError) as caught:
        run_to_the_end(transfer)  # Before anyone knows.
    trainers.move(2)
    trainers.save_and_load(folder, 3)
    sm.barrier(trainers.mesh)
    sm.synchronize()
    with pytest.raises(sm.CommunicationError, match="rank 3"):
        transfer.run()
    trainers.move(4)
    return str(caught.value)


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("link", LINKS)
def test_trainers_outlive_a_call_with_a_lost_server_and_can_save(tmp_path, link, fate):
    errors = run_on(link, lose_the_server, 4, fate, str(tmp_path), victim=3, timeout=90)
    assert ["rank 3 has been silent" in error for error in errors[:3]] == [True] * 3


def train_past_a_lost_server(link):
    """The trainers queue more work before they hear that the transfer was called off."""
    start(link, timeout=3600, liveness=4)
    trainers, server = Group("GPU", [0, 1, 2]), Group("GPU", [3])
    transfer = sm.Transfer(trainers.source(5), sm.empty((24, 24), "int32", server.columns))
    transfer.run()
    source = trainers.source(1)
    if sm.client_id() != 3:
        trainers.move()
    sm.synchronize()
    meet(4)
    if sm.client_id() == 3:
        os.kill(os.getpid(), signal.SIGSTOP)
    with contextlib.suppress(sm.TimeoutError):  # A launcher waits for its crew.
        transfer.run()
    trainers.check(sm.relayout(source, trainers.columns), 1)
    return True


@gpu
@pytest.mark.parametrize("link", GPU_LINKS)
def test_work_queued_behind_a_transfer_that_only_sent_goes_on(link):
    assert run_on(link, train_past_a_lost_server, 4, victim=3, timeout=90)[:3] == [True] * 3


def pass_on_a_lost_result(link):
    start(link, timeout=3600, liveness=4)
    everyone, pair = Group("GPU", [0, 1, 2]), Group("GPU", [1, 3])
    here = sm.Layout([None, None], sm.create_mesh({"x": 1}, "GPU", clients=[1]))

    def relay():
        gathered = sm.relayout(everyone.source(9), here)
        moved = sm.relayout(gathered, pair.columns)
        if sm.client_id() in pair.clients:
            pair.check(moved, 9)
        sm.synchronize()

    relay()
    meet(4)
    if sm.client_id() == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        relay()
    except sm.CommunicationError as error:
        return str(error)
    return None


@gpu
@pytest.mark.parametrize("link", ["cuda_ipc", "nccl"])
def test_a_result_that_never_came_is_not_passed_on_to_ranks_outside_its_group(link):
    errors = run_on(link, pass_on_a_lost_result, 4, victim=2, timeout=90)
    assert "rank 2 has been silent" in errors[1]
    assert "rank 2 has been silent" in errors[3]


def wait_long(link):
    group = Group(start(link, timeout=3600, liveness=liveness_on(link) / 2))
    group.move()
    if sm.client_id() == 1:
        time.sleep(1.5 * liveness_on(link))
    group.move(1)
    return True


@pytest.mark.parametrize("link", LINKS)
def test_a_call_may_wait_for_longer_than_a_peer_may_be_silent(link):
    assert all(run_on(link, wait_long, 3))


def hold_the_gil(link, file):
    options = {"timeout": 60, "liveness": 1}
    if file:
        import torch.distributed as dist

        options["store"] = dist.PrefixStore("mine", dist.FileStore(file, -1))
    sm.initialize(**options)
    group = Group("CPU")
    group.move()
    if sm.client_id() == 1:
        ctypes.PyDLL(None).sleep(3)
    group.move(1)
    return sm.links()[0]["cpu"]


@pytest.mark.parametrize(("link", "store"), [("gloo", "tcp"), ("gloo", "file")])
def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(tmp_path, link, store):
    file = str(tmp_path / "store") if store == "file" else None
    assert run_ranks(hold_the_gil, 2, link, file, launcher="torchrun", **on(link)) == [link] * 2


def suspend_all(link):
    limit = liveness_on(link)
    start(link, timeout=60)  # Everything is loaded before the short deadlines apply.
    sm.shutdown()
    group = Group(
        start(link, timeout=3 * limit if link in GPU_LINKS else 2 * limit, liveness=limit)
    )
    for step in range(2):
        group.move()
        meet(3)
        if sm.client_id() == 0:  # The others are waiting for it in the next call.
            time.sleep(0.2)
            pids = [pid_of(rank) for rank in (1, 2, 0)]
            waker = wake_later((3.2 if link in GPU_LINKS else 2.2) * limit, pids)
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            waker.wait()
            time.sleep(0.2)
        group.move(step)
        if link in GPU_LINKS:
            break
    return True


@pytest.mark.parametrize("link", LINKS)
def test_a_job_that_is_suspended_past_its_deadlines_goes_on(link):
    assert all(run_on(link, suspend_all, 3))


def wake_too_late(link):
    group = Group(start(link, timeout=3600, liveness=1))
    group.move()
    meet(3)
    if sm.client_id() == 1:
        wake_later(3, [os.getpid()])
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(sm.TimeoutError) as caught:
        group.move_for_ever()
    meet(3)
    return str(caught.value)


@pytest.mark.parametrize("link", ["shared_memory", "mpi"])
def test_a_rank_that_wakes_after_it_was_lost_learns_that_and_blames_nobody_else(link):
    assert [e.startswith("rank 1 has been silent") for e in run_on(link, wake_too_late, 3)] == [
        True
    ] * 3


def killed_beside_its_neighbours():
    group = Group(start("shared_memory"))  # With the default deadlines, of 5 minutes.
    group.move()
    meet(3)
    if sm.client_id() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sm.TimeoutError) as caught:
        group.move()
    return str(caught.value)


def test_a_neighbour_whose_process_has_ended_is_not_waited_for():
    errors = run_ranks(killed_beside_its_neighbours, 3, launcher="directory", victim=1, timeout=60)
    assert ["rank 1 has been silent" in error for error in errors if error] == [True] * 2


def go_on_after_a_peer_has_left(link):
    device_type = start(link, timeout=60)
    Group(device_type).move()
    if sm.client_id() == 2:
        return None
    pair, sizes = Group(device_type, [0, 1]), []
    status = Path(os.environ["SHARDMESH_DIRECTORY"], f"shardmesh.status.{launched_rank()}")
    for calls in (10, 400):
        for _ in range(calls):
            pair.move()
        time.sleep(0.5)
        sizes.append(status.stat().st_size)
    return sizes


@pytest.mark.parametrize("link", ["shared_memory", "store", pytest.param("nccl", marks=gpu)])
def test_a_status_does_not_grow_with_the_calls_after_a_peer_has_left(link):
    for few, many in run_on(link, go_on_after_a_peer_has_left, 3)[:2]:
        assert many <= few + 8


@pytest.mark.parametrize("liveness", [0, -1, float("nan"), 1e9])
def test_a_liveness_that_is_no_time_is_refused(liveness):
    with pytest.raises(sm.InvalidArgumentError, match=r"liveness is .*; give seconds"):
        sm.initialize(liveness=liveness)
