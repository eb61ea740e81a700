"""What the MPI standard asks of a library, and programs that call MPI themselves."""

import ctypes
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from programs import build_library
from ranks import run_ranks

import shardmesh as sm

WHOLE = np.arange(16).reshape(4, 4)
THREAD_SINGLE, THREAD_MULTIPLE = 0, 3


def start_mpi(level):
    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int())) == 0
    return mpi


def exit_under_watch(spy, folder):
    sm.initialize()
    assert ctypes.CDLL(spy).watch_finalize(f"{folder}/{sm.client_id()}.txt".encode()) == 0
    return os.listdir("/proc/self/task")


def test_the_thread_that_initialised_mpi_finalises_it(tmp_path):
    if shutil.which("mpicc") is None:
        pytest.skip("Open MPI's compiler is not installed")
    spy = build_library(Path(__file__).with_name("mpi_spy.c"), tmp_path, compiler="mpicc")
    # MPI would take a later thread for one that has ended, whose pthread id it reuses.
    for rank, threads in enumerate(run_ranks(exit_under_watch, 2, spy, str(tmp_path))):
        assert (tmp_path / f"{rank}.txt").read_text() in threads


def finalize_too_early():
    mpi = start_mpi(THREAD_MULTIPLE)
    sm.initialize(timeout=60, direct=False)
    source = sm.distribute(WHOLE, sm.Layout(["x", None], sm.create_mesh({"x": 2})))
    np.testing.assert_array_equal(source.numpy(), WHOLE)
    assert mpi.MPI_Finalize() == 0
    with pytest.raises(sm.CommunicationError, match="MPI has been finalised; call shutdown"):
        source.numpy()
    sm.shutdown()
    with pytest.raises(sm.UnavailableError, match="cannot start again"):
        sm.initialize()


def test_a_call_after_the_program_finalised_mpi_raises():
    run_ranks(finalize_too_early, 2)


def start_without_threads():
    mpi = start_mpi(THREAD_SINGLE)
    with pytest.raises(sm.UnavailableError, match="without MPI_THREAD_MULTIPLE"):
        sm.initialize()
    assert mpi.MPI_Finalize() == 0


def test_an_mpi_that_was_started_without_threads_is_refused():
    run_ranks(start_without_threads, 2)
