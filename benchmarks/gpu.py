"""Eight logical devices on one GPU, against one flat copy of the same bytes."""

import collections
import dataclasses
import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import common
import gpt2
import torch
from common import Row

import shardmesh as sm

DEVICES = 8
Work = Callable[[], object]


def gpu_seconds(work: Work, calls: int = 10, repeats: int = 7) -> float:
    """The median time of one call, between CUDA events around back-to-back calls."""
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
    return float(statistics.median(times[1:]))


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
        whole = torch.cat([whole.narrow(dim, a, b - a) for a, b in ranges or [(0, 0)]], dim)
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

    def check(self) -> None:
        """Compares the result, then spoils it for the next contender."""
        for position, actual in enumerate(views(self.out)):
            if not torch.equal(actual, shard_of(self.expected, self.out.layout, position)):
                raise AssertionError(f"wrong values in {self.out} at position {position}")
            actual.fill_(math.nan)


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


def split_dim(layout: sm.Layout) -> int | None:
    return next((dim for dim, split in enumerate(layout.splits) if split), None)


def by_hand(sources: list[Any], outs: list[Any], old: int | None, new: int | None) -> None:
    """The relayout with torch.chunk and torch.cat; a source that is not split is a pending sum."""
    if old is None:
        total = functools.reduce(torch.add, sources[1:], sources[0].float())
        for out, part in zip(
            outs, [total] * DEVICES if new is None else total.chunk(DEVICES, new), strict=True
        ):
            out.copy_(part)
        return
    pieces = [
        [source] * DEVICES if new is None else source.chunk(DEVICES, new) for source in sources
    ]
    for k, out in enumerate(outs):
        torch.cat([piece[k] for piece in pieces], old, out=out)


def peers(jobs: list[Job], compiled: bool) -> dict[str, Work]:
    calls = [
        (views(j.source), views(j.out), split_dim(j.source.layout), split_dim(j.out.layout))
        for j in jobs
    ]

    def run_all(function: Callable[..., None]) -> None:
        for arguments in calls:
            function(*arguments)

    def graph_of(work: Work) -> Work:
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return lambda: graph.replay()

    eager = functools.partial(run_all, by_hand)
    result: dict[str, Work] = {"torch": eager, "graph": graph_of(eager)}
    if compiled:
        # The compiler refuses writes to views of one allocation, so it returns new tensors.
        def fresh(
            sources: list[Any], like: list[Any], old: int | None, new: int | None
        ) -> list[Any]:
            outs = [torch.empty_like(out) for out in like]
            by_hand(sources, outs, old, new)
            return outs

        torch.compiler.reset()
        result["compiled"] = graph_of(
            functools.partial(run_all, torch.compile(fresh, dynamic=False))
        )
    return result


def measure(case: str, goal: float, jobs: list[Job], compiled: bool) -> Row:
    limit = limit_of(jobs)
    work: Work = functools.partial(sm.relayout, jobs[0].source, out=jobs[0].out)
    if len(jobs) > 1:
        work = sm.Transfer([job.source for job in jobs], [job.out for job in jobs]).run
    ours = time_checked(work, jobs)
    beside = {"us": ours * 1e6}
    for name, peer in peers(jobs, compiled).items():
        beside[name] = time_checked(peer, [] if name == "compiled" else jobs) / limit
    return Row(case, ours / limit, "x copy", at_most=goal, beside=beside)


def random_job(rng: random.Random, mesh: sm.Mesh) -> Job:
    """2 to 4 dimensions, 128 to 256 MiB, half of the sizes round; axes go anywhere or nowhere."""
    weights = [rng.random() + 0.15 for _ in range(rng.randint(2, 4))]
    while True:
        sizes = [2 ** (rng.uniform(26, 27) * weight / sum(weights)) for weight in weights]
        shape = tuple(2 ** round(math.log2(n)) if rng.random() < 0.5 else round(n) for n in sizes)
        if 2**26 <= math.prod(shape) <= 2**27:
            break

    def layout() -> sm.Layout:
        axes: list[list[str]] = [[] for _ in shape]
        for axis in rng.sample(mesh.dim_names, len(mesh.dim_names)):
            if rng.random() < 0.85:
                rng.choice(axes).append(axis)
        return sm.Layout(axes, mesh)

    return Job.make(shape, layout(), layout())


def random_cases() -> Iterator[Row]:
    mesh = sm.create_mesh({"x": 2, "y": 2, "z": 2}, "GPU")
    ratios = {}
    for seed in range(50):
        job = random_job(random.Random(seed), mesh)
        seconds = time_checked(functools.partial(sm.relayout, job.source, out=job.out), [job])
        case = f"{job.source.shape} {job.source.layout.splits} to {job.out.layout.splits}"
        ratios[case.replace("<Split ", "").replace(">", "")] = seconds / limit_of([job])
    worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:12]
    yield Row(
        "50 random cases: geometric mean",
        statistics.geometric_mean(ratios.values()),
        "x copy",
        1.10,
    )
    yield Row(
        "50 random cases: worst",
        ratios[worst[0]],
        "x copy",
        1.5,
        beside={c: ratios[c] for c in worst},
    )


def run(compiled: bool) -> Iterator[Row]:
    sm.set_logical_gpus(DEVICES)
    mesh = sm.create_mesh({"x": DEVICES}, "GPU")
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
    whole, sums = sm.Layout([None, None], mesh), sm.Layout([None, None], mesh, {"x": "sum"})
    sequence, heads = (sm.Layout.batch_sharded(mesh, "x", 4, dim) for dim in (1, 2))
    square, half = (16384, 16384), (8192, 8192)
    matrices = [shape for shape in gpt2.shapes().values() if len(shape) == 2]
    cases: list[tuple[str, float, Callable[[], list[Job]]]] = [
        ("16384x16384, rows to columns", 1.05, lambda: [Job.make(square, rows, columns)]),
        ("16384x16384, columns to rows", 1.05, lambda: [Job.make(square, columns, rows)]),
        (
            "4x32768x32x128, sequence to heads",
            1.08,
            lambda: [Job.make((4, 32768, 32, 128), sequence, heads)],
        ),
        ("4194304x64, rows to columns", 1.15, lambda: [Job.make((4194304, 64), rows, columns)]),
        ("50257x4099, rows to columns", 1.15, lambda: [Job.make((50257, 4099), rows, columns)]),
        (
            "GPT-2's 50 matrices, one Transfer",
            1.10,
            lambda: [Job.make(s, rows, columns) for s in matrices],
        ),
        ("8192x8192, all-gather", 1.15, lambda: [Job.make(half, rows, whole)]),
        ("8192x8192, reduce-scatter", 1.15, lambda: [Job.make(half, sums, rows)]),
        ("8192x8192, all-reduce", 1.15, lambda: [Job.make(half, sums, whole)]),
        (
            "16384x16384, float32 to bf16",
            1.15,
            lambda: [Job.make(square, rows, columns, torch.float32)],
        ),
        (
            "16384x16384, transposed destination",
            1.15,
            lambda: [Job.make(square, rows, columns, transposed=True)],
        ),
    ]
    for case, goal, make in cases:
        yield measure(case, goal, make(), compiled)
    yield from random_cases()


def host_cost(_thorough: bool) -> Iterator[Row]:
    """The time that a call keeps the host busy; the GPU is waited for only between loops."""
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def seconds(call: Work) -> float:
        return common.host_seconds(call, 200, 21, between=torch.cuda.synchronize)

    sm.set_logical_gpus(DEVICES)
    mesh = sm.create_mesh({"x": DEVICES}, "GPU")
    columns = sm.Layout([None, "x"], mesh)
    job = Job.make((64, 64), sm.Layout(["x", None], mesh), columns)
    ours = seconds(lambda: sm.relayout(job.source, columns))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=DEVICES)
    theirs = DTensor.from_local(
        views(job.source)[0], init_device_mesh("cuda", (DEVICES,)), [Shard(0)]
    )
    peer = seconds(lambda: theirs.redistribute(placements=[Shard(1)]))
    dist.destroy_process_group()
    yield Row(
        "tiny relayout, over PyTorch's redistribute",
        ours / peer,
        "x",
        0.1,
        beside={"us": ours * 1e6, "torch us": peer * 1e6},
    )

    transfer = sm.Transfer(job.source, job.out)
    ours = seconds(transfer.run)
    job.check()
    bare = seconds(functools.partial(torch.cuda._sleep, 0))
    yield Row(
        "Transfer.run, over a bare kernel launch",
        ours / bare,
        "x",
        1.5,
        beside={"us": ours * 1e6, "bare us": bare * 1e6},
    )
