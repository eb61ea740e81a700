"""What NCCL's user guide asks of a program that calls it."""

import ctypes
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from programs import build_library
from ranks import meet, run_ranks

import shardmesh as sm

pytestmark = pytest.mark.gpu
WHOLE = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def _spy(tmp_path, monkeypatch):
    cuda = "/usr/local/cuda/lib64"
    link = [f"-L{cuda}", f"-Wl,-rpath,{cuda},--no-as-needed", "-l:libnccl.so.2"]
    spy = build_library(Path(__file__).with_name("nccl_spy.c"), tmp_path, *link)
    monkeypatch.setenv("SHARDMESH_NCCL_LIBRARY", spy)


def spied(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(os.environ["SHARDMESH_NCCL_LIBRARY"]), name)


def rows_and_columns():
    mesh = sm.create_mesh({"x": 2}, "GPU")
    return sm.distribute(WHOLE, sm.Layout(["x", None], mesh)), sm.Layout([None, "x"], mesh)


def fail_within_a_process():
    sm.set_logical_gpus(2)
    source, columns = rows_and_columns()
    sm.set_nccl_self_send(True)
    spied("groups_to_fail").value = 1
    with pytest.raises(sm.CommunicationError, match="NCCL failed"):
        sm.relayout(source, columns)
    result = sm.relayout(source, columns)
    sm.set_nccl_self_send(False)
    np.testing.assert_array_equal(result.numpy(), WHOLE)
    return spied("communicators_made").value, spied("communicators_aborted").value


@pytest.mark.usefixtures("_spy")
def test_a_communicator_that_failed_within_a_process_is_replaced():
    assert run_ranks(fail_within_a_process, 1, launcher="directory", gpu=True) == [[2, 1]]


def interrupt_while_connecting():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sm.initialize(timeout=60)
    source, columns = rows_and_columns()
    sm.all_gather(source, "x")  # Opens the communicator, but not its connections for sends.
    sm.synchronize()
    meet(2)
    if sm.client_id() == 0:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            sm.relayout(source, columns)
        return spied("communicators_aborted").value
    try:
        while True:
            sm.synchronize()
            time.sleep(0.01)
    except sm.CommunicationError as error:
        return "rank 0 failed in relayout" in str(error)


@pytest.mark.usefixtures("_spy")
def test_an_interrupted_call_returns_only_once_nccl_has_let_go_of_its_memory():
    assert run_ranks(interrupt_while_connecting, 2, launcher="directory", gpu=True) == [1, True]


def two_groups_on_two_streams():
    import torch

    sm.initialize(timeout=60)
    mesh = sm.create_mesh({"x": 2, "y": 2}, "GPU")
    sources = [sm.distribute(WHOLE, sm.Layout([axis, None], mesh)) for axis in "xy"]
    slow, other = torch.cuda.Stream(), torch.cuda.Stream()
    for cycles in (0, 1_000_000_000):  # The first pass opens the communicators.
        sm.barrier(mesh)
        with torch.cuda.stream(slow):
            torch.cuda._sleep(cycles)
        first = sm.all_gather(sources[0], "x", stream=slow)
        first_done = slow.record_event()
        second = sm.all_gather(sources[1], "y", stream=other)
        lagged = not first_done.query()
        other.synchronize()
        in_order = first_done.query()
        for result in (first, second):
            np.testing.assert_array_equal(sm.unpack(result)[0].numpy(), WHOLE)
        del first, second
    return lagged, in_order


def test_operations_of_two_communicators_keep_their_order_across_streams():
    pytest.importorskip("torch")
    results = run_ranks(two_groups_on_two_streams, 4, launcher="directory", gpu=True)
    assert results == [[True, True]] * 4


def many_groups():
    sm.initialize(timeout=120)
    orders = list(itertools.permutations(range(4)))
    for order in [*orders, orders[-1], orders[16], orders[0]]:  # A guest, a closed one, a resident.
        rows = sm.Layout(["x", None], sm.create_mesh({"x": 4}, "GPU", clients=list(order)))
        whole = sm.all_gather(sm.distribute(WHOLE, rows), "x")
        np.testing.assert_array_equal(sm.unpack(whole)[0].numpy(), WHOLE)
    made, deadline = spied("communicators_joined").value, time.monotonic() + 20
    while made - spied("communicators_aborted").value > 20 and time.monotonic() < deadline:
        time.sleep(0.05)
    return made, made - spied("communicators_aborted").value


@pytest.mark.usefixtures("_spy")
def test_a_process_keeps_a_bounded_number_of_communicators():
    assert run_ranks(many_groups, 4, gpu=True) == [[25, 20]] * 4


def leave_with_slow_aborts():
    sm.initialize(timeout=120)
    source, columns = rows_and_columns()
    for channel in "abcdefgh":
        with sm.channel(channel):
            np.testing.assert_array_equal(sm.relayout(source, columns).numpy(), WHOLE)
    spied("aborts_are_slow").value = 1
    return spied("communicators_joined").value


@pytest.mark.usefixtures("_spy")
def test_a_process_waits_at_exit_for_aborts_that_outlast_its_shutdown():
    """A busy GPU makes them slow. The spy fails the process if one is left."""
    assert min(run_ranks(leave_with_slow_aborts, 2, launcher="torchrun", gpu=True)) >= 8


def on_the_per_thread_stream():
    import torch

    sm.initialize(timeout=60)
    source, columns = rows_and_columns()
    per_thread = torch.cuda.ExternalStream(2)
    own = torch.from_dlpack(sm.unpack(source)[0])
    expected = WHOLE
    for move in (
        lambda: sm.relayout(source, columns, stream=2),
        lambda: sm.all_gather(source, "x", stream=2),
    ):
        torch.cuda.synchronize()
        with torch.cuda.stream(per_thread):  # The work must wait for this.
            torch.cuda._sleep(2_000_000_000)
            own.add_(1)
        expected = expected + 1
        np.testing.assert_array_equal(move().numpy(), expected)


def test_work_stays_in_the_order_of_the_callers_per_thread_stream():
    pytest.importorskip("torch")
    run_ranks(on_the_per_thread_stream, 2, launcher="directory", gpu=True)
