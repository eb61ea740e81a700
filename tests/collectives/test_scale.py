"""A job of 256 real processes, forked from one so that they start quickly."""

import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from ranks import run_ranks

import shardmesh as sm


def one_of_many(rank, size, folder, victim, direct):
    sm.initialize(timeout=600, liveness=10, rank=rank, size=size, directory=folder, direct=direct)
    mesh = sm.create_mesh({"x": size})
    whole = np.arange(size * size, dtype=np.int32).reshape(size, size)
    source = sm.pack([whole[rank : rank + 1]], sm.Layout(["x", None], mesh), whole.shape)
    columns = sm.Layout([None, "x"], mesh)
    moved = sm.unpack(sm.relayout(source, columns))[0].numpy()
    np.testing.assert_array_equal(moved, whole[:, rank : rank + 1])
    sm.barrier()

    time.sleep(1)
    start, before = time.monotonic(), sm.stats()["store_requests"]
    time.sleep(2)
    rate = (sm.stats()["store_requests"] - before) / (time.monotonic() - start)
    sm.barrier()
    time.sleep(1)
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL if direct else signal.SIGSTOP)
    with pytest.raises(sm.CommunicationError) as caught:
        sm.relayout(source, columns)
    sm.shutdown()
    return rate, str(caught.value)


def fork_a_job(size, folder, victim, direct):
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def serve(rank):
        try:
            results.put(one_of_many(rank, size, folder, victim, direct))
        except BaseException as error:
            results.put((None, repr(error)))

    ranks = [context.Process(target=serve, args=[rank]) for rank in range(size)]
    try:
        for rank in ranks:
            rank.start()
        return [results.get(timeout=200) for _ in range(size - 1)]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(("size", "victim", "direct"), [(256, 171, True), (26, 21, False)])
def test_a_large_job_relayouts_idles_cheaply_and_names_a_lost_rank(tmp_path, size, victim, direct):
    (results,) = run_ranks(fork_a_job, 1, size, str(tmp_path), victim, direct, launcher="directory")
    for rate, error in results:
        assert error.startswith(f"rank {victim} has been silent"), error
        assert rate < 80  # Each second: at most 10 beats, of one write and six reads.
