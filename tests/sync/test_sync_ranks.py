"""Publishers and subscribers in processes of their own: jobs, hosts, signals and faults."""

import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import sync_chaos
from ranks import launched_rank, meet, pid_of, run_ranks

import shardmesh as sm

gpu = pytest.mark.gpu
W = np.arange(1024 * 600, dtype=np.float32).reshape(1024, 600)


def own_folder():
    return os.environ["RANKS_FOLDER"]


def a_job(folder, role):
    sm.initialize()
    mesh = sm.create_mesh({"x": sm.num_clients()})
    if role == "trainer":
        weight = sm.distribute(W, sm.Layout(["x", None], mesh))
        return sm.Publisher({"w": weight}, directory=folder).publish(4, wait_for=2, timeout=100)
    weight = sm.zeros(W.shape, "float32", sm.Layout([None, "x"], mesh))
    subscriber = sm.Subscriber({"w": weight}, directory=folder)
    assert subscriber.pull(timeout=100) == 4
    np.testing.assert_array_equal(weight.numpy(), W)
    return subscriber.name, subscriber.stats()["bytes_by_shared_memory"]


def test_jobs_of_different_launchers_need_only_the_directory(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(run_ranks, a_job, size, str(tmp_path), role, launcher=launcher)
            for size, role, launcher in [
                (3, "trainer", "slurm"),
                (2, "server", "directory"),
                (3, "server", "directory"),
            ]
        ]
        reports, two, three = (job.result() for job in jobs)
    assert two == [[two[0][0], W.nbytes // 2]] * 2
    assert three == [[three[0][0], W.nbytes // 3]] * 3
    assert reports == [[4, sorted([two[0][0], three[0][0]]), [], {}]] * 3


def on_two_hosts():
    rank = launched_rank()
    os.environ["SHARDMESH_HOST"] = "server" if rank else "trainer"
    if rank == 0:
        with sm.Publisher({"w": W}, directory=own_folder()) as publisher:
            meet(4)
            time.sleep(1)
            return publisher.publish(1, wait_for=3).delivered
    rows = [slice(0, 512), slice(256, 1024), slice(0, 1024)][rank - 1]
    out = np.zeros_like(W[rows])
    part = sm.Part(out, W.shape, (rows.start, 0))
    subscriber = sm.Subscriber({"w": part}, directory=own_folder(), name=str(rank), verify=True)
    meet(4)
    subscriber.pull()
    np.testing.assert_array_equal(out, W[rows])
    return subscriber.stats()


def test_subscribers_on_one_host_fetch_each_byte_once():
    delivered, *stats = run_ranks(on_two_hosts, 4, launcher="directory")
    assert delivered == ["1", "2", "3"]
    assert sum(own.get("bytes_by_tcp", 0) for own in stats) == W.nbytes
    assert sum(own.get("bytes_by_shared_memory", 0) for own in stats) == W.nbytes * 5 // 4


def with_a_frozen_reader(snapshot):
    """Rank 1 stops itself as soon as its first element has come."""
    weight = np.zeros(64 << 20, np.int8)
    if launched_rank() == 1:
        subscriber = sm.Subscriber({"w": weight}, directory=own_folder(), name="sleeper")

        def watch():
            while not weight[0]:
                pass
            os.kill(os.getpid(), signal.SIGSTOP)

        threading.Thread(target=watch).start()
        meet(2)
        try:
            outcome = subscriber.pull()
        except sm.CommunicationError as error:
            outcome = str(error)
        first = [outcome, subscriber.version, np.unique(weight).tolist()]
        return first, [subscriber.pull(version=9), np.unique(weight).tolist()]
    with sm.Publisher({"w": weight}, directory=own_folder()) as publisher:
        meet(2)
        weight[:] = 1
        reports = [publisher.publish(1, timeout=2, snapshot=snapshot, wait_for=1)]
        for version in (2, 3, 4):
            weight[:] = version
            reports.append(publisher.publish(version, timeout=0.3, snapshot=snapshot, wait_for=0))
        os.kill(pid_of(1), signal.SIGCONT)
        weight[:] = 9
        return reports[0], publisher.publish(9)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_reader_that_froze_never_reports_a_torn_version(snapshot):
    (frozen, last), (first, second) = run_ranks(
        with_a_frozen_reader, 2, snapshot, launcher="directory"
    )
    outcome, version, values = first
    if version is None:
        assert "publisher" in outcome
        assert frozen[1:3] == [[], [] if snapshot else ["sleeper"]]
    else:
        assert (outcome, values) == (1, [1])
    assert last[1] == ["sleeper"]
    assert second == [9, [9]]


def interrupted_and_forked():
    folder = own_folder()
    out = np.zeros_like(W)
    subscriber = sm.Subscriber({"w": out}, directory=folder)
    for call in (subscriber.pull, lambda: sm.Publisher({}, directory=folder + "/other").publish(1)):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()
    with sm.Publisher({"w": W}, directory=folder) as publisher:
        publisher.publish(1, snapshot=True)
        assert subscriber.pull() == 1
        if (child := os.fork()) == 0:
            try:
                publisher.publish(2)
            except sm.InvalidArgumentError as error:
                publisher.close()
                subscriber.close()
                os._exit("forked child" not in str(error))
        assert os.waitpid(child, 0)[1] == 0
        publisher.publish(2, snapshot=True)
        assert subscriber.pull() == 2
    np.testing.assert_array_equal(out, W)


def test_ctrl_c_and_a_data_loaders_fork_do_no_harm():
    assert run_ranks(interrupted_and_forked, 1, launcher="directory") == [None]


def frozen_while_training_goes_on():
    """Tries again if the subscriber froze between two parcels, when no kernel waits for it."""
    import torch

    rank, alone = launched_rank(), {"directory": own_folder(), "rank": 0, "size": 1}
    layout = sm.Layout([None, None], sm.create_mesh({"x": 1}, "GPU"))
    weight = sm.full((8192, 16384), 1 - rank, "float32", layout)
    failure = Path(own_folder(), "failure")
    attempts = itertools.takewhile(lambda _: not failure.exists(), range(10))
    if rank == 0:
        torch.cuda.synchronize()
        with sm.Publisher({"w": weight}, timeout=5, **alone) as publisher:
            publisher.publish(1, snapshot=True)
            for _ in attempts:
                meet(2)
                time.sleep(0.5)
                torch.cuda.synchronize()
                os.kill(pid_of(1), signal.SIGCONT)
                meet(2)
            return meet(2)

    def freeze():
        meet(2)
        os.kill(os.getpid(), signal.SIGSTOP)

    subscriber = sm.Subscriber({"w": weight}, timeout=100, **alone)
    subscriber.pull()
    for _ in attempts:
        start = time.monotonic()
        subscriber.pull(version=1)
        freezer = threading.Timer((time.monotonic() - start) / 3, freeze)
        freezer.start()
        try:
            subscriber.pull(version=1)
        except sm.CommunicationError as error:
            failure.write_text(str(error))
        freezer.join()
        meet(2)
    assert subscriber.pull(version=1) == 1
    meet(2)
    return failure.read_text(), list(subscriber.stats()), bool(np.all(weight.numpy() == 1))


@gpu
def test_a_frozen_subscriber_does_not_hold_the_trainers_gpu_for_ever():
    pytest.importorskip("torch")
    options = {"launcher": "directory", "gpu": True, "sharing": 1}
    failure, counters, is_whole = run_ranks(frozen_while_training_goes_on, 2, **options)[1]
    assert "bytes were not taken within 5 s" in failure
    assert "bytes_by_nccl" in counters
    assert is_whole


@pytest.mark.parametrize(
    ("route", "rounds", "links"),
    [
        ("shared_memory", 200, ["shared_memory"]),
        ("tcp", 40, ["tcp"]),
        ("neighbours", 40, ["shared_memory", "tcp"]),
        pytest.param("cuda_ipc", 20, ["cuda_ipc"], marks=gpu),
        pytest.param("nccl", 10, ["nccl"], marks=[gpu, pytest.mark.timeout(600)]),
    ],
)
def test_either_side_is_killed_frozen_and_restarted(route, rounds, links):
    result = sync_chaos.run_apart(route, rounds)
    assert result["routes"] == links
    assert result["calls"]["pulled"] > rounds
    # The three other subscribing processes may each have a line to the witness, and it to them.
    neighbours = 3 * (route == "neighbours")
    for descriptors, threads, resident, allocated, _ in result["growth"].values():
        assert descriptors <= 2 + 2 * neighbours, result
        assert threads <= 1 + neighbours, result
        assert allocated < 24 << 20, result
        assert resident < 48 << 20, result


@gpu
def test_publishers_die_while_the_pairs_to_the_last_are_being_aborted():
    result = sync_chaos.run_apart("nccl", 16, "--storm")
    assert result["routes"] == ["nccl"]
    assert result["faults"]["kill"] + result["faults"]["freeze and kill"] >= 6
