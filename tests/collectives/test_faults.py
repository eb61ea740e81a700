"""Jobs that fail: every surviving rank gets an error that names the rank at fault."""

import itertools
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from ranks import launched_rank, meet, on, run_ranks

import shardmesh as sm

gpu = pytest.mark.gpu
WHOLE = np.arange(16 * 16, dtype=np.float32).reshape(16, 16)
CULPRIT = 2


class Ranks:
    """A fresh job, which has already moved a tensor so that its plan is cached."""

    def __init__(self, device_type, timeout):
        sm.initialize(timeout=timeout)
        self.at_fault = sm.client_id() == CULPRIT
        self.mesh = sm.create_mesh({"x": sm.num_clients()}, device_type)
        self.rows, self.columns = (
            sm.Layout(["x", None], self.mesh),
            sm.Layout([None, "x"], self.mesh),
        )
        self.source = sm.distribute(WHOLE, self.rows)
        np.testing.assert_array_equal(self.move(), WHOLE)
        meet(sm.num_clients())

    def move(self, source=None, layout=None):
        return sm.relayout(source or self.source, layout or self.columns).numpy()

    def error_of(self, action):
        """The error's class and text. Checks that the job stays failed, and the source intact."""
        with pytest.raises((sm.Error, KeyboardInterrupt)) as caught:
            action()
        with pytest.raises(sm.CommunicationError):
            sm.relayout(self.source, self.columns)
        expected = np.split(WHOLE, sm.num_clients())[sm.client_id()]
        sm.shutdown()
        np.testing.assert_array_equal(sm.unpack(self.source)[0].numpy(), expected)
        return f"{caught.type.__name__}: {caught.value}"


def other_shape(job):
    job.move(sm.distribute(WHOLE.reshape(8, 32), job.rows) if job.at_fault else None)


def other_dtype(job):
    job.move(sm.distribute(WHOLE.astype(np.int32), job.rows) if job.at_fault else None)


def other_layout(job):
    job.move(layout=sm.Layout([None, None], job.mesh) if job.at_fault else None)


def other_order(job):
    calls = [lambda: sm.all_gather(job.source, "x"), lambda: sm.relayout(job.source, job.columns)]
    for call in reversed(calls) if job.at_fault else calls:
        call()
    sm.synchronize()


def other_names(job):
    sm.relayout({"b" if job.at_fault else "a": job.source}, job.columns)
    sm.synchronize()


def out_of_memory(job):
    sizes = [0] * sm.num_clients()
    sizes[CULPRIT] = 2**46
    one = sm.Layout(sm.Mesh(single_device=f"/job:worker/task:{CULPRIT}/device:CPU:0"))
    endless = [np.broadcast_to(np.uint8(1), (2**46,))] if job.at_fault else []
    source = sm.pack(endless, one, (2**46,), dtype="uint8")
    sm.relayout(source, sm.Layout([sm.Split("x", sizes=sizes)], job.mesh), max_scratch=2**50)
    sm.barrier(job.mesh)


def leaves(job):
    if job.at_fault:
        time.sleep(0.2)
        raise SystemExit
    job.move()


def interrupted(job):
    if job.at_fault:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        job.move()
        return
    while True:
        time.sleep(0.05)
        sm.synchronize()


def recoverable_faults(device_type):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    errors = {}
    for fault in [
        other_shape,
        other_dtype,
        other_layout,
        other_order,
        other_names,
        out_of_memory,
        interrupted,
        leaves,
    ]:
        job = Ranks(device_type, timeout=120)
        try:
            errors[fault.__name__] = job.error_of(lambda fault=fault, job=job: fault(job))
        except SystemExit:
            sm.shutdown()
    Ranks(device_type, timeout=120)
    return errors


@pytest.mark.parametrize(
    ("launcher", "size", "link"),
    [
        ("mpirun", 4, "mpi"),
        ("directory", 4, "store"),
        ("torchrun", 4, "gloo"),
        ("directory", 4, "shared_memory"),
        pytest.param("torchrun", 4, "nccl", marks=gpu),
        pytest.param("mpirun", 4, "nccl", marks=gpu),
        pytest.param("torchrun", 8, "nccl", marks=gpu),
        pytest.param("mpirun", 8, "nccl", marks=gpu),
        pytest.param("torchrun", 4, "cuda_ipc", marks=gpu),
        pytest.param("mpirun", 4, "cuda_ipc and nccl", marks=gpu),
    ],
)
def test_faults_of_live_ranks_are_named_and_the_job_can_restart(launcher, size, link):
    device_type = "GPU" if on(link)["gpu"] else "CPU"
    results = run_ranks(recoverable_faults, size, device_type, launcher=launcher, **on(link))
    for rank, errors in enumerate(results):
        for fault, sides in {
            "other_shape": ["float32 (8, 32)", "float32 (16, 16)"],
            "other_dtype": ["int32 (16, 16)", "float32 (16, 16)"],
            "other_layout": [":[_,_]", ":[_,x]"],
            "other_order": ["called all_gather", "called relayout"],
            "other_names": ["only rank 2 has the key 'b'", "has the key 'a'"],
        }.items():
            assert errors[fault].startswith("DisagreementError")
            assert all(part in errors[fault] for part in ["rank 2 called", *sides]), errors[fault]
        if rank == CULPRIT:
            assert errors["out_of_memory"].startswith("OutOfMemoryError")
            assert errors["interrupted"].startswith("KeyboardInterrupt")
        else:
            assert "rank 2 failed in" in errors["out_of_memory"]
            assert "out of memory" in errors["out_of_memory"]
            assert "rank 2 failed in" in errors["interrupted"]
            assert "KeyboardInterrupt" in errors["interrupted"]
            assert "rank 2 left the job without calling relayout" in errors["leaves"]


def lost_rank(device_type, fate, timeout):
    Ranks(device_type, timeout=120)  # Everything is loaded before the short timeout applies.
    sm.shutdown()
    job = Ranks(device_type, timeout)
    if job.at_fault:
        if fate != "absent":
            os.kill(os.getpid(), signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
        time.sleep(600)
    return job.error_of(job.move)


@pytest.mark.parametrize("fate", ["killed", "frozen", "absent"])
@pytest.mark.parametrize(
    ("launcher", "size", "link"),
    [
        ("mpirun", 4, "mpi"),
        ("directory", 4, "store"),
        ("directory", 4, "shared_memory"),
        pytest.param("directory", 4, "nccl", marks=gpu),
        pytest.param("mpirun", 8, "nccl", marks=gpu),
        pytest.param("directory", 4, "cuda_ipc", marks=gpu),
        pytest.param("directory", 4, "cuda_ipc and nccl", marks=gpu),
    ],
)
def test_a_lost_rank_is_named_and_the_others_exit(launcher, size, link, fate):
    on_gpu = on(link)["gpu"]
    results = run_ranks(
        lost_rank,
        size,
        "GPU" if on_gpu else "CPU",
        fate,
        12 if on_gpu else 3,
        launcher=launcher,
        victim=CULPRIT,
        timeout=90,
        **on(link),
    )
    cause = "rank 2 is alive, but" if fate == "absent" else "rank 2 has been silent"
    for rank, error in enumerate(results):
        if rank != CULPRIT:
            assert cause in error


def lose_an_idle_rank(device_type):
    job = Ranks(device_type, timeout=3 if device_type == "CPU" else 8)
    sm.synchronize()
    meet(4)
    if job.at_fault:
        os.kill(os.getpid(), signal.SIGKILL)
    others = sm.create_mesh({"x": 3}, device_type, clients=[0, 1, 3])
    source = sm.distribute(WHOLE, sm.Layout(["x", None], others))
    for _ in range(20):  # For longer than the timeout.
        np.testing.assert_array_equal(job.move(source, sm.Layout([None, "x"], others)), WHOLE)
        time.sleep(0.2 if device_type == "CPU" else 0.5)
    with pytest.raises(sm.TimeoutError) as caught:
        job.move()
    np.testing.assert_array_equal(job.move(source, sm.Layout([None, "x"], others)), WHOLE)
    return str(caught.value)


@pytest.mark.parametrize(
    "link",
    ["shared_memory", "store", *[pytest.param(link, marks=gpu) for link in ("cuda_ipc", "nccl")]],
)
def test_a_lost_rank_fails_only_the_communicators_that_it_is_in(link):
    device_type = "GPU" if on(link)["gpu"] else "CPU"
    errors = run_ranks(
        lose_an_idle_rank, 4, device_type, launcher="directory", victim=CULPRIT, **on(link)
    )
    assert ["rank 2 has been silent" in error for error in errors if error] == [True] * 3


def lose_a_rank_while_a_kernel_waits_for_another(fate):
    """Aborting the communicator with rank 1 may wait in the driver for the kernel with rank 2."""
    sm.initialize(timeout=60, liveness=4)
    rank = sm.client_id()
    layouts = [
        sm.Layout([None, None], sm.create_mesh({"x": 1}, "GPU", clients=[r])) for r in range(3)
    ]
    received = sm.zeros(WHOLE.shape, "float32", layouts[0])
    for peer in {0: [1, 2], 1: [1], 2: [2]}[rank]:
        transfer = sm.Transfer(sm.distribute(WHOLE, layouts[peer]), received)
        transfer.run()
    sm.synchronize()
    meet(3)
    time.sleep([0, 0.5, 8][rank])
    if rank == 1 or (rank == 2 and fate == "killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        for _ in range(40):
            transfer.run()
            time.sleep(0.2 * (rank == 0))
        sm.synchronize()
    except sm.CommunicationError as error:
        return str(error)
    return rank != 0 or np.array_equal(received.numpy(), WHOLE)


@gpu
@pytest.mark.parametrize("fate", ["late", "killed"])
def test_a_rank_is_lost_while_a_kernel_waits_for_another(fate):
    results = run_ranks(
        lose_a_rank_while_a_kernel_waits_for_another,
        3,
        fate,
        launcher="directory",
        victim=1 if fate == "late" else [1, 2],
        timeout=50,
        **on("nccl"),
    )
    if fate == "late":
        assert results == [True, None, True]
    else:
        assert "rank 2 has been silent" in results[0]


def shut_down_beside_a_busy_thread():
    errors = []

    def keep_planning(job):
        try:
            for height in itertools.count(1):  # Each new shape is planned, then sent.
                sm.relayout(sm.ones((height, 8), "int8", job.rows), job.columns)
        except sm.Error as error:
            errors.append(error)

    for delay in range(20):
        thread = threading.Thread(target=keep_planning, args=[Ranks("CPU", timeout=60)])
        thread.start()
        time.sleep(delay / 2000)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # That the peer has left.
            sm.shutdown()
        thread.join()
    return len(errors)


def test_a_shutdown_ends_another_threads_calls_with_an_error():
    assert run_ranks(shut_down_beside_a_busy_thread, 2) == [20, 20]


def never_arrives(stale):
    if stale:  # A whole run, whose files stay in the directory.
        Ranks("CPU", timeout=60)
        sm.shutdown()
    if launched_rank() == CULPRIT:
        time.sleep(600)
    with pytest.raises(sm.TimeoutError) as caught:
        sm.initialize(timeout=2)
    assert not sm.is_initialized()
    return str(caught.value)


@pytest.mark.parametrize(
    ("launcher", "stale", "cause"),
    [
        ("directory", True, "rank 2 never arrived"),
        ("mpirun", True, "rank 2 never arrived"),
        ("mpirun", False, "some rank never arrived"),
    ],
)
def test_a_rank_that_never_arrives_is_reported(launcher, stale, cause):
    results = run_ranks(never_arrives, 4, stale, launcher=launcher, victim=CULPRIT, timeout=60)
    assert [cause in error for error in results if error] == [True] * 3


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RANK": "1"}, "RANK is set but WORLD_SIZE is not"),
        ({"RANK": "4", "WORLD_SIZE": "4"}, "no rank 4 in a job of size 4"),
        ({"RANK": "one", "WORLD_SIZE": "4"}, "set it to a whole number"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "give a shared directory"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "nowhere to meet"),
        ({"SLURM_NTASKS": "8"}, "SLURM_PROCID is not"),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, "put srun before"),
        (
            {
                "RANK": "0",
                "WORLD_SIZE": "1",
                "OMPI_COMM_WORLD_RANK": "1",
                "OMPI_COMM_WORLD_SIZE": "2",
            },
            "mpirun started rank 1 of 2",
        ),
    ],
)
def test_a_mislaunched_job_is_refused(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(sm.InvalidArgumentError, match=cause):
        sm.initialize(timeout=1)
    assert not sm.is_initialized()


def test_a_lone_process_is_a_job_of_one():
    sm.initialize()
    try:
        assert (sm.client_id(), sm.num_clients()) == (0, 1)
        with pytest.raises(sm.InvalidArgumentError, match="call shutdown first"):
            sm.initialize()
    finally:
        sm.shutdown()
