"""What a job costs to start and to watch: with real processes, and simulated by health.cc.

The processes are forked from one, so the interpreter's own start is left out.
"""

import json
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
from common import Row

import shardmesh as sm

LIVENESS = 10
IDLE_SECONDS = 10


def one_rank(rank: int, size: int, folder: str, together: Barrier) -> None:
    together.wait()
    start = time.monotonic()
    sm.initialize(600, liveness=LIVENESS, rank=rank, size=size, directory=f"{folder}/store")
    figures = {"start": time.monotonic() - start, "start requests": sm.stats()["store_requests"]}

    mesh = sm.create_mesh({"x": size})
    whole = np.arange(size * size, dtype=np.int32).reshape(size, size)
    source = sm.pack([whole[rank : rank + 1]], sm.Layout(["x", None], mesh), whole.shape)
    moved = sm.relayout(source, sm.Layout([None, "x"], mesh))
    np.testing.assert_array_equal(sm.unpack(moved)[0].numpy(), whole[:, rank : rank + 1])
    sm.barrier()

    time.sleep(2)
    requests, busy, start = sm.stats()["store_requests"], time.process_time(), time.monotonic()
    time.sleep(IDLE_SECONDS)
    seconds = time.monotonic() - start
    figures["cores"] = (time.process_time() - busy) / seconds
    figures["requests"] = (sm.stats()["store_requests"] - requests) / seconds
    time.sleep(1)

    together.wait()
    start, victim = time.monotonic(), size // 3
    if rank == victim:
        time.sleep(0.5)  # The others have left the barrier, whose lock it must not keep.
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        sm.barrier()
    except sm.TimeoutError as error:
        if not str(error).startswith(f"rank {victim} has been silent"):
            raise
        figures["notice"] = time.monotonic() - start - 0.5
        Path(folder, f"{rank}.json").write_text(json.dumps(figures))
    sm.shutdown()


def fork_a_job(size: int, folder: str) -> None:
    context = multiprocessing.get_context("fork")
    together = context.Barrier(size)
    ranks = [
        context.Process(target=one_rank, args=(r, size, folder, together)) for r in range(size)
    ]
    for rank in ranks:
        rank.start()
    frozen = ranks.pop(size // 3)
    for rank in ranks:
        rank.join()
    frozen.kill()


def spread(values: list[float]) -> tuple[float, dict[str, float]]:
    return statistics.median(values), {"worst": max(values)}


def run(_slow_peers: bool) -> Iterator[Row]:
    for size in (26, 256):
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            subprocess.run([sys.executable, __file__, str(size), folder], env=env, check=True)
            ranks = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
        if len(ranks) != size - 1:
            raise RuntimeError(f"only {len(ranks)} of {size - 1} survivors named the frozen rank")
        for key, case, unit in [
            ("start", "initialize", "s"),
            ("start requests", "a rank's store requests to start", ""),
            ("requests", "an idle rank's store requests", "a second"),
            ("notice", f"to name a frozen rank, liveness {LIVENESS}", "s"),
        ]:
            median, beside = spread([rank[key] for rank in ranks])
            yield Row(f"{size} processes: {case}", median, unit, beside=beside)
        cores = statistics.fmean(rank["cores"] for rank in ranks) * size
        yield Row(f"{size} processes: idle, in all", cores, "cores", at_most=0.25)

    if shutil.which("health_benchmark") is None:
        print("skipped, health_benchmark is not on the PATH; scripts/benchmark builds it")
        return
    for size in (256, 16384):
        for liveness in (10, 30):
            command = ["health_benchmark", str(size), str(liveness)]
            rate, median, worst = map(float, subprocess.check_output(command).split())
            beside = {"worst": worst, "a rank's requests a second": rate}
            yield Row(
                f"{size} simulated: to notice, liveness {liveness}", median, "s", beside=beside
            )


if __name__ == "__main__":
    fork_a_job(int(sys.argv[1]), sys.argv[2])
