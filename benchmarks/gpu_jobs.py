"""What the GPU suites share: timing, tensors with known results, and the limit of a flat copy."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

import shardmesh as sm

DEVICES = 8
Work = Callable[[], object]


def gpu_times(work: Work, calls: int = 10, repeats: int = 7) -> list[float]:
    """The times of one call, in order, between CUDA events around back-to-back calls."""
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return sorted(times[1:])


def gpu_seconds(work: Work, calls: int = 10, repeats: int = 7) -> float:
    return statistics.median(gpu_times(work, calls, repeats))


def limit_seconds(bytes_read: int, bytes_written: int) -> float:
    """A flat copy that moves as many bytes over the memory bus.

    CUDA copies some odd sizes slowly, so the rate is that of the next multiple of 2 MiB.
    """
    size = (bytes_read + bytes_written) // 2
    source = torch.randint(0, 256, (size + -size % 2**21,), dtype=torch.uint8, device="cuda")
    seconds = gpu_seconds(functools.partial(torch.empty_like(source).copy_, source))
    return float(seconds * size / source.numel())


def shard_of(whole: Any, layout: sm.Layout, position: int) -> Any:
    for dim, ranges in enumerate(layout.shard_ranges(whole.shape, position)):
        if len(ranges) == 1:
            whole = whole.narrow(dim, ranges[0][0], ranges[0][1] - ranges[0][0])
            continue
        indices = [index for start, stop in ranges for index in range(start, stop)]
        whole = whole.index_select(dim, torch.tensor(indices, dtype=torch.int64, device="cuda"))
    return whole


def views(tensor: sm.DTensor) -> list[Any]:
    return [torch.from_dlpack(component) for component in sm.unpack(tensor)]


@dataclasses.dataclass
class Job:
    """One tensor to move, with random values, and the result that it must give."""

    source: sm.DTensor
    out: sm.DTensor
    expected: Any

    @staticmethod
    def make(
        shape: tuple[int, ...],
        src: sm.Layout,
        dst: sm.Layout,
        dtype: Any = torch.bfloat16,
        transposed: bool = False,
    ) -> "Job":
        if src.partial:
            operands = [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(DEVICES)]
            source = sm.pack(operands, src)
            whole = functools.reduce(torch.add, (operand.float() for operand in operands))
        else:
            whole = torch.randn(shape, dtype=dtype, device="cuda")
            source = sm.distribute(whole, src)
        out = sm.empty(shape, "bfloat16", dst)
        if transposed:
            out = sm.pack([v.reshape(v.shape[::-1]).T for v in views(out)], dst)
        return Job(source, out, whole.bfloat16())

    def compare(self, shards: list[Any]) -> None:
        for position, actual in enumerate(shards):
            if not torch.equal(actual, shard_of(self.expected, self.out.layout, position)):
                raise AssertionError(f"wrong values in {self.out} at position {position}")

    def spoil(self) -> None:
        for shard in views(self.out):
            shard.fill_(0 if shard.dtype == torch.uint8 else math.nan)

    def check(self) -> None:
        """Compares the result, then spoils it for the next contender."""
        self.compare(views(self.out))
        self.spoil()


def time_checked(work: Work, jobs: list[Job]) -> float:
    seconds = gpu_seconds(work)
    for job in jobs:
        job.check()
    return seconds


def elements_read(job: Job) -> int:
    """The whole tensor once, and each further replica of what its own device keeps."""
    shape, src, dst = job.source.shape, job.source.layout, job.out.layout
    if src.partial:
        return DEVICES * math.prod(shape)
    kept = collections.Counter(
        tuple(
            range(max(a[0][0], b[0][0]), min(a[0][1], b[0][1])) if a and b else range(0)
            for a, b in zip(src.shard_ranges(shape, p), dst.shard_ranges(shape, p), strict=True)
        )
        for p in range(src.mesh.size)
    )
    return math.prod(shape) + sum((n - 1) * math.prod(map(len, box)) for box, n in kept.items())


def limit_of(jobs: list[Job]) -> float:
    """Each source byte that is needed is read once, and each result byte is written once."""
    read = sum(elements_read(job) * views(job.source)[0].element_size() for job in jobs)
    return limit_seconds(read, sum(c.nbytes for job in jobs for c in sm.unpack(job.out)))
