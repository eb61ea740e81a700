"""Random relayouts of 128 to 256 MiB on eight logical devices, each against a flat copy.

The plain cases are bf16 in blocks. The wide ones add the other element sizes, casts, views, cyclic
layouts and prime sizes.
"""

import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from common import Row
from gpu_jobs import DEVICES, Job, limit_of, limit_seconds, time_checked

import shardmesh as sm

CASES = 50
COPIES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
CASTS = [
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float16, torch.bfloat16),
    (torch.float64, torch.float32),
]
Case = tuple[str, Job, float]  # With the seconds of its limit.


def random_shape(rng: random.Random, bits: int, size: Callable[[float], int]) -> tuple[int, ...]:
    """2 to 4 dimensions, and 2**bits elements or up to twice that."""
    weights = [rng.random() + 0.15 for _ in range(rng.randint(2, 4))]
    while True:
        sizes = [2 ** (rng.uniform(bits, bits + 1) * weight / sum(weights)) for weight in weights]
        shape = tuple(map(size, sizes))
        if 2**bits <= math.prod(shape) <= 2 ** (bits + 1):
            return shape


def random_axes(rng: random.Random, mesh: sm.Mesh, rank: int, used: float) -> list[list[str]]:
    axes: list[list[str]] = [[] for _ in range(rank)]
    for axis in rng.sample(mesh.dim_names, len(mesh.dim_names)):
        if rng.random() < used:
            rng.choice(axes).append(axis)
    return axes


def describe(job: Job) -> str:
    text = f"{job.source.shape} {job.source.layout.splits} to {job.out.layout.splits}"
    return text.replace("<Split ", "").replace(">", "")


def plain_case(rng: random.Random, mesh: sm.Mesh) -> Case:
    """Half of the sizes are round, and axes go anywhere or nowhere."""
    shape = random_shape(
        rng, 26, lambda n: 2 ** round(math.log2(n)) if rng.random() < 0.5 else round(n)
    )
    src, dst = (sm.Layout(random_axes(rng, mesh, len(shape), 0.85), mesh) for _ in range(2))
    job = Job.make(shape, src, dst)
    return describe(job), job, limit_of([job])


def next_prime(n: float) -> int:
    number = max(round(n), 2)
    while any(number % d == 0 for d in range(2, math.isqrt(number) + 1)):
        number += 1
    return number


def random_view(rng: random.Random, source: sm.DTensor, whole: Any) -> tuple[str, Any, Any]:
    dim = rng.randrange(whole.ndim)
    kind = rng.choice(["whole", "whole", "transpose", "slice", "roll", "flip"])
    if kind == "transpose":
        order = rng.sample(range(whole.ndim), whole.ndim)
        return f"transpose {order}", sm.transpose(source, order), whole.permute(order)
    if kind == "slice":
        index = (slice(None),) * dim + (slice(1, None),)
        return f"slice {dim}", source[index], whole[index]
    if kind == "roll":
        shift = rng.randrange(whole.shape[dim])
        return f"roll {dim}", sm.roll(source, shift, dim), whole.roll(shift, dim)
    if kind == "flip":
        return f"flip {dim}", sm.flip(source, dim), whole.flip(dim)
    return kind, source, whole


def wide_case(rng: random.Random, mesh: sm.Mesh) -> Case:
    """The source has no replicas, so the limit reads each byte of the view once."""
    old, new = rng.choice(CASTS) if rng.random() < 0.3 else [rng.choice(COPIES)] * 2
    rounders: list[Callable[[float], int]] = [round, next_prime, lambda n: 2 ** round(math.log2(n))]
    shape = random_shape(rng, 28 - old.itemsize.bit_length(), lambda n: rng.choice(rounders)(n))

    def layout(used: float) -> sm.Layout:
        splits = [
            sm.Split(axes, rule="cyclic", block=rng.choice([1, 8, 64]))
            if axes and rng.random() < 0.25
            else axes
            for axes in random_axes(rng, mesh, len(shape), used)
        ]
        return sm.Layout(splits, mesh)

    whole = torch.randn(shape, dtype=torch.float32 if old == torch.uint8 else old, device="cuda")
    whole = (whole * 32 + 128).clamp(1, 255).to(old) if old == torch.uint8 else whole
    source = sm.distribute(whole, layout(1))
    name, view, expected = random_view(rng, source, whole)
    out = sm.empty(view.shape, str(new).removeprefix("torch."), layout(0.85))
    limit = limit_seconds(expected.numel() * old.itemsize, sum(c.nbytes for c in sm.unpack(out)))
    case = f"{old} to {new}, {name}, {describe(Job(source, out, None))}".replace("torch.", "")
    return case, Job(view, out, expected.to(new)), limit


def measure(
    kind: str, make: Callable[[random.Random, sm.Mesh], Case], goals: dict[str, float]
) -> Iterator[Row]:
    mesh = sm.create_mesh({"x": 2, "y": 2, "z": 2}, "GPU")
    ratios = {}
    for seed in range(CASES):
        case, job, limit = make(random.Random(seed), mesh)
        work = functools.partial(sm.relayout, job.source, out=job.out)
        ratios[case] = time_checked(work, [job]) / limit
    worst = dict(sorted(ratios.items(), key=lambda item: -item[1])[:8])
    for name, value, beside in [
        ("geometric mean", statistics.geometric_mean(ratios.values()), {}),
        ("median", statistics.median(ratios.values()), {}),
        ("worst", max(ratios.values()), worst),
    ]:
        yield Row(f"{CASES} {kind} cases: {name}", value, "x copy", goals.get(name), beside=beside)


def run(_slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(DEVICES)
    yield from measure("plain", plain_case, {"geometric mean": 1.10, "worst": 1.35})
    yield from measure("wide", wide_case, {})
