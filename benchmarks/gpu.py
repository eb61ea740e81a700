"""Eight logical devices on one GPU, against one flat copy of the same bytes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import gpt2
import torch
from common import Row
from gpu_jobs import DEVICES, Job, Work, gpu_seconds, limit_of, time_checked, views

import shardmesh as sm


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


def peer_seconds(jobs: list[Job], compiled: bool) -> dict[str, float]:
    calls = [
        (views(j.source), views(j.out), split_dim(j.source.layout), split_dim(j.out.layout))
        for j in jobs
    ]

    def run_all(function: Callable[..., Any]) -> list[Any]:
        return [function(*arguments) for arguments in calls]

    def graph_of(function: Callable[..., Any]) -> tuple[Work, list[Any]]:
        """And the results that its replays write."""
        run_all(function)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run_all(function)
        return lambda: graph.replay(), results

    seconds = {"torch": time_checked(functools.partial(run_all, by_hand), jobs)}
    replay, _ = graph_of(by_hand)
    for job in jobs:
        job.spoil()
    seconds["graph"] = time_checked(replay, jobs)
    if not compiled:
        return seconds

    # The compiler refuses writes to views of one allocation, so it returns new tensors.
    def fresh(sources: list[Any], like: list[Any], old: int | None, new: int | None) -> list[Any]:
        outs = [torch.empty_like(out) for out in like]
        by_hand(sources, outs, old, new)
        return outs

    torch.compiler.reset()
    replay, results = graph_of(torch.compile(fresh, dynamic=False))
    seconds["compiled"] = gpu_seconds(replay)
    for job, shards in zip(jobs, results, strict=True):
        job.compare(shards)
    return seconds


def measure(case: str, goal: float, jobs: list[Job], compiled: bool) -> Row:
    limit = limit_of(jobs)
    work: Work = functools.partial(sm.relayout, jobs[0].source, out=jobs[0].out)
    if len(jobs) > 1:
        work = sm.Transfer([job.source for job in jobs], [job.out for job in jobs]).run
    ours = time_checked(work, jobs)
    beside = {"us": ours * 1e6}
    beside |= {name: seconds / limit for name, seconds in peer_seconds(jobs, compiled).items()}
    return Row(case, ours / limit, "x copy", at_most=goal, beside=beside)


def cases() -> list[tuple[str, float, Callable[[], list[Job]]]]:
    """With their goals."""
    sm.set_logical_gpus(DEVICES)
    mesh = sm.create_mesh({"x": DEVICES}, "GPU")
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
    whole, sums = sm.Layout([None, None], mesh), sm.Layout([None, None], mesh, {"x": "sum"})
    sequence, heads = (sm.Layout.batch_sharded(mesh, "x", 4, dim) for dim in (1, 2))
    square, half = (16384, 16384), (8192, 8192)
    matrices = [shape for shape in gpt2.shapes().values() if len(shape) == 2]
    return [
        ("16384x16384, rows to columns", 1.05, lambda: [Job.make(square, rows, columns)]),
        ("16384x16384, columns to rows", 1.05, lambda: [Job.make(square, columns, rows)]),
        (
            "4x32768x32x128, sequence to heads",
            1.08,
            lambda: [Job.make((4, 32768, 32, 128), sequence, heads)],
        ),
        ("4194304x64, rows to columns", 1.12, lambda: [Job.make((4194304, 64), rows, columns)]),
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
            1.12,
            lambda: [Job.make(square, rows, columns, transposed=True)],
        ),
    ]


def run(slow_peers: bool) -> Iterator[Row]:
    for case, goal, make in cases():
        yield measure(case, goal, make(), compiled=slow_peers)
