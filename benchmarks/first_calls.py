"""Calls that must plan first, on eight logical devices, from the call until the GPU is idle.

Every first call has a shape that the process has not seen, and writes into an existing tensor.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import gpt2
import torch
from common import Row
from gpu_jobs import DEVICES, Job

import shardmesh as sm


def call_seconds(jobs: list[Job]) -> float:
    sources, outs = [job.source for job in jobs], [job.out for job in jobs]
    torch.cuda.synchronize()
    start = time.perf_counter()
    sm.relayout(sources, out=outs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_and_warm(make: Callable[[int], list[Job]], count: int) -> dict[str, float]:
    """In microseconds. `make` gives other shapes for each number."""
    calls = [make(number) for number in range(count + 1)]
    first = [call_seconds(jobs) for jobs in calls]
    for job in itertools.chain(*calls):
        job.check()
    warm = [call_seconds(jobs) for jobs in calls]
    return {
        "first us": 1e6 * statistics.median(first[1:]),
        "worst us": 1e6 * max(first[1:]),
        "warm us": 1e6 * statistics.median(warm[1:]),
    }


def run(_slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(DEVICES)
    mesh = sm.create_mesh({"x": DEVICES}, "GPU")
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)

    def jobs(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, number: int) -> list[Job]:
        return [Job.make((a + DEVICES * number, b), rows, columns, dtype) for a, b in shapes]

    us = first_and_warm(functools.partial(jobs, [(4096, 8192)], torch.bfloat16), 41)
    yield Row("64 MiB, a new shape on each call", us["first us"], "us", 100, beside=us)
    matrices = [shape for shape in gpt2.shapes().values() if len(shape) == 2]
    for case, shapes, dtype in [
        ("16384x16384", [(16384, 16384)], torch.bfloat16),
        ("16384x16384, float32 to bf16", [(16384, 16384)], torch.float32),
        ("4194304x64", [(4194304, 64)], torch.bfloat16),
        ("50257x4099", [(50257, 4099)], torch.bfloat16),
        ("GPT-2's 50 matrices", matrices, torch.bfloat16),
    ]:
        us = first_and_warm(functools.partial(jobs, shapes, dtype), 7)
        yield Row(f"{case}: first call", us["first us"] / us["warm us"], "x warm", 2, beside=us)
