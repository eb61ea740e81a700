"""Processes that share one GPU, under plain torchrun, beside a flat copy in one process.

With several GPUs, it also compares NCCL with direct links between them. Times are the host's, from
before the first call of a loop until the GPU has finished the last.
"""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import Row, on_ranks, take_turns

import shardmesh as sm

CALLS = {16384: 20, 4096: 200, 64: 200}  # By side: the calls in one timed loop.
GOALS = {"Transfer": (1.15, 120, 50), "relayout": (1.25, 200, 100)}
JOBS = {"trainer": 4, "server": 2}


def flat_copy_seconds(size: int) -> float:
    """For `size` bytes read and as many written, at the rate of a copy of 1 GiB."""
    import torch

    source = torch.randn(2**28, device="cuda")
    out = torch.empty_like(source)
    wait, ways = torch.cuda.synchronize, {"copy": lambda: out.copy_(source)}
    return take_turns(ways, 20, wait, lambda *_: None, wait)["copy"] * size / 2**30


def rows_to_columns(side: int) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    rank, size = sm.client_id(), sm.num_clients()
    torch.manual_seed(side)
    whole = torch.randn(side, side, device="cuda")
    expected = whole.chunk(size, 1)[rank].contiguous()
    mesh = sm.create_mesh({"x": size}, "GPU")
    columns = sm.Layout([None, "x"], mesh)
    source = sm.pack([whole.chunk(size)[rank].clone()], sm.Layout(["x", None], mesh), whole.shape)
    out = sm.pack([torch.zeros_like(expected)], columns, whole.shape)

    def align() -> None:
        torch.cuda.synchronize()
        dist.barrier()

    def check(way: str, result: sm.DTensor | None) -> None:
        local = torch.from_dlpack(sm.unpack(out if result is None else result)[0])
        if not torch.equal(local, expected):
            raise AssertionError(f"wrong values from {way}")
        local.zero_()

    ways: dict[str, Callable[[], object]] = {
        "Transfer": sm.Transfer(source, out).run,
        "relayout": functools.partial(sm.relayout, source, columns),
    }
    figures = take_turns(ways, CALLS[side], align, check, torch.cuda.synchronize)
    return {f"{side} {way}": seconds for way, seconds in figures.items()}


def one_job(link: str) -> dict[str, float]:
    """On one "shared" GPU, or on one for each rank, joined by "nccl" or "direct" links."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    gpu = 0 if link == "shared" else dist.get_rank()
    torch.cuda.set_device(gpu)
    sm.set_peer_access(link == "direct")
    sm.initialize(gpu=gpu)
    figures = {name: t for side in CALLS for name, t in rows_to_columns(side).items()}
    torch.cuda.synchronize()
    dist.barrier()
    if dist.get_rank() == 0:
        figures["flat"] = flat_copy_seconds(4 * max(CALLS) ** 2)
    dist.barrier()
    dist.destroy_process_group()
    return figures


def llama_3_8b() -> dict[str, tuple[tuple[int, ...], int | None]]:
    """Each weight's shape, and the dimension that tensor parallelism splits."""
    width, keys, inner, words = 4096, 1024, 14336, 128256
    layer: dict[str, tuple[tuple[int, ...], int | None]] = {
        "q": ((width, width), 0),
        "k": ((keys, width), 0),
        "v": ((keys, width), 0),
        "o": ((width, width), 1),
        "gate": ((inner, width), 0),
        "up": ((inner, width), 0),
        "down": ((width, inner), 1),
        "norm1": ((width,), None),
        "norm2": ((width,), None),
    }
    weights = {f"{number}.{name}": form for number in range(32) for name, form in layer.items()}
    return weights | {
        "embed": ((words, width), 0),
        "head": ((words, width), 0),
        "norm": ((width,), None),
    }


def shard_of(seed: int, shape: tuple[int, ...], layout: sm.Layout) -> Any:
    """This rank's part of an outer product of random vectors, which either side can work out."""
    import torch

    random = torch.Generator("cuda").manual_seed(seed)
    ranges = layout.shard_ranges(shape, layout.mesh.local_positions()[0])
    factors = [
        torch.randn(size, device="cuda", generator=random)[slice(*held[0])]
        for size, held in zip(shape, ranges, strict=True)
    ]
    return functools.reduce(torch.outer, factors).clone()


def weight_sync(folder: Path) -> dict[str, float]:
    import torch

    serving = os.environ["JOB"] == "server"
    sm.initialize(job=os.environ["JOB"], jobs=JOBS, directory=folder / "store", gpu=0)
    trainers, servers = (sm.create_mesh({"x": n}, "GPU", job=job) for job, n in JOBS.items())
    devices = [*trainers.global_devices(), *servers.global_devices()]
    everyone = sm.create_mesh({"x": len(devices)}, devices=devices)
    sources, outs, moved = [], [], 0
    for seed, (shape, dim) in enumerate(llama_3_8b().values()):
        fsdp = sm.Layout.batch_sharded(trainers, "x", len(shape))
        split = sm.Layout(["x" if d == dim else None for d in range(len(shape))], servers)
        trained = [] if serving else [shard_of(seed, shape, fsdp)]
        held = split.shard_shape(shape, 0)
        served = [torch.zeros(held, dtype=torch.bfloat16, device="cuda")] if serving else []
        sources.append(sm.pack(trained, fsdp, shape, dtype="float32"))
        outs.append(sm.pack(served, split, shape, dtype="bfloat16"))
        moved += 4 * torch.Size(shape).numel() + 2 * JOBS["server"] * torch.Size(held).numel()
    torch.cuda.empty_cache()

    def check(_way: str, _result: None) -> None:
        for seed, out in enumerate(outs if serving else []):
            local = torch.from_dlpack(sm.unpack(out)[0])
            if not torch.equal(local, shard_of(seed, out.shape, out.layout).bfloat16()):
                raise AssertionError(f"wrong values in weight {seed}")
            local.zero_()
        torch.cuda.synchronize()

    ways = {"sync": sm.Transfer(sources, outs).run}
    figures = take_turns(ways, 1, lambda: sm.barrier(everyone), check, torch.cuda.synchronize)
    sm.barrier(everyone)
    if serving and sm.client_id() == 0:
        figures["flat"] = flat_copy_seconds(moved // 2)
    sm.barrier(everyone)
    return figures


def one_rank(case: str, folder: Path) -> None:
    figures = weight_sync(folder) if case == "llama" else one_job(case)
    if "flat" in figures:
        (folder / "seconds").write_text(json.dumps(figures))
    sm.shutdown()


def microseconds(case: str, count: int | dict[str, int]) -> dict[str, float]:
    seconds = on_ranks(count, __file__, case, gpus=True, launcher="torchrun")
    return {name: value * 1e6 for name, value in (seconds or {}).items()}


def within_one_process(gpus: int, direct: bool) -> dict[str, float]:
    """Microseconds, as `microseconds` gives them."""
    sm.set_peer_access(direct)
    mesh, figures = sm.create_mesh({"x": gpus}, "GPU"), {}
    for side, calls in CALLS.items():
        whole = np.random.default_rng(0).standard_normal((side, side), np.float32)
        out = sm.zeros(whole.shape, "float32", sm.Layout([None, "x"], mesh))
        ways = {
            "Transfer": sm.Transfer(sm.distribute(whole, sm.Layout(["x", None], mesh)), out).run
        }
        seconds = take_turns(ways, calls, sm.synchronize, lambda *_: None, sm.synchronize)
        if not np.array_equal(out.numpy(), whole):
            raise AssertionError("wrong values within one process")
        figures[f"{side} Transfer"] = seconds["Transfer"] * 1e6
    sm.set_peer_access(False)
    return figures


def between_gpus(gpus: int) -> Iterator[Row]:
    for where, nccl, direct in [
        (f"{gpus} ranks", microseconds("nccl", gpus), microseconds("direct", gpus)),
        ("one process", within_one_process(gpus, False), within_one_process(gpus, True)),
    ]:
        for side in CALLS:
            us = {"NCCL us": nccl[f"{side} Transfer"], "direct us": direct[f"{side} Transfer"]}
            case = f"{gpus} GPUs, {where}, direct, {side}x{side}"
            yield Row(case, us["NCCL us"] / us["direct us"], "x faster", beside=us)


def run(_slow_peers: bool) -> Iterator[Row]:
    us = microseconds("shared", 4)
    for way, goals in GOALS.items():
        for side, goal in zip(CALLS, goals, strict=True):
            case, median = f"4 ranks on one GPU, {way}, {side}x{side}", us[f"{side} {way}"]
            beside = {"worst us": us[f"{side} {way}, worst"]}
            if side == max(CALLS):
                beside |= {"us": median, "flat copy": us["flat"]}
                yield Row(case, median / us["flat"], "x copy", goal, None, beside)
            else:
                yield Row(case, median, "us", goal, None, beside)

    us = microseconds("llama", JOBS)
    beside = {
        "ms": us["sync"] / 1e3,
        "worst": us["sync, worst"] / 1e3,
        "flat copy": us["flat"] / 1e3,
    }
    yield Row(
        "Llama-3-8B, 4 FSDP ranks to a job of 2, one GPU",
        us["sync"] / us["flat"],
        "x copy",
        1.2,
        None,
        beside,
    )

    sm.set_logical_gpus(0)
    if sm.num_gpus() < 2:
        print("NCCL beside direct links between GPUs: skipped, there is only one")
    else:
        yield from between_gpus(min(sm.num_gpus(), 4))


if __name__ == "__main__":
    one_rank(sys.argv[1], Path(sys.argv[2]))
