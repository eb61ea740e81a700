"""Views and scattered layouts on eight logical devices, against one flat copy of the same bytes."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from common import Row
from gpu_jobs import DEVICES, Job, limit_seconds, time_checked

import shardmesh as sm

GOAL = 1.15


def measure(case: str, source: sm.DTensor | sm.View, layout: sm.Layout, expected: Any) -> Row:
    """No device has a replica, so each byte is read once and written once."""
    out = sm.empty(source.shape, "bfloat16", layout)
    limit = limit_seconds(expected.nbytes, expected.nbytes)
    jobs = [Job(out, out, expected)]
    bound = time_checked(sm.Transfer(source, out).run, jobs)
    called = time_checked(functools.partial(sm.relayout, source, out=out), jobs)
    return Row(
        case, bound / limit, "x copy", GOAL, beside={"us": bound * 1e6, "relayout": called / limit}
    )


def run(_slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(DEVICES)
    line, grid = sm.create_mesh({"x": DEVICES}, "GPU"), sm.create_mesh({"x": 2, "y": 4}, "GPU")
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")

    whole = random(128, 768, 2048)  # Qwen3-30B-A3B's experts.
    homes = [sm.create_mesh({"x": 1}, devices=[f"GPU:{d}"]) for d in range(DEVICES)]
    experts = [
        sm.distribute(w, sm.Layout([None, None], homes[e // 16])) for e, w in enumerate(whole)
    ]
    for dim, cut in ((1, "rows"), (2, "columns")):
        layout = sm.Layout.batch_sharded(line, "x", 3, dim)
        yield measure(
            f"128 experts of 768x2048, stacked and cut by {cut}", sm.stack(experts), layout, whole
        )

    whole = random(2, 32768, 32, 128)
    zigzag = sm.Layout([None, sm.Split("x", rule="zigzag"), None, None], line)
    sequence, heads = (sm.Layout.batch_sharded(line, "x", 4, dim) for dim in (1, 2))
    yield measure(
        "2x32768x32x128, sequence to zigzag", sm.distribute(whole, sequence), zigzag, whole
    )
    yield measure("the same, zigzag to heads", sm.distribute(whole, zigzag), heads, whole)

    whole = random(16384, 16384)
    blocks = sm.Layout(["x", "y"], grid)
    cyclic = sm.Layout([sm.Split(axis, rule="cyclic", block=64) for axis in "xy"], grid)
    yield measure(
        "16384x16384, blocks to 64x64 block-cyclic", sm.distribute(whole, blocks), cyclic, whole
    )
    yield measure("the same, back", sm.distribute(whole, cyclic), blocks, whole)
