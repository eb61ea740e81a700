"""Rows to columns between processes, beside PyTorch; and what shardmesh adds to NCCL."""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import Row, host_seconds, join_ranks, on_ranks

import shardmesh as sm

SIDES = {"cpu": {64: 200, 4096: 2}, "cuda": {64: 5, 4096: 2}}  # The calls in one timed loop.
REPEATS = 9


def contenders(side: int, device: str) -> tuple[dict[str, Callable[[], Any]], Any]:
    """The ways to get this rank's columns, in new memory, and what they must give."""
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(side)
    whole = torch.randn(side, side, device=device)
    own = whole.chunk(size)[rank].clone()
    mesh = sm.create_mesh({"x": size}, "GPU" if device == "cuda" else "CPU")
    ours = sm.pack([own], sm.Layout(["x", None], mesh), whole.shape)
    columns = sm.Layout([None, "x"], mesh)
    theirs = DTensor.from_local(own, init_device_mesh(device, (size,)), [Shard(0)])

    def by_hand() -> Any:
        packed = torch.cat(own.chunk(size, 1))
        result = torch.empty_like(packed)
        dist.all_to_all_single(result, packed)
        return result

    def redistribute() -> Any:
        return theirs.redistribute(placements=[Shard(1)]).to_local()

    ways = {
        "shardmesh": lambda: sm.relayout(ours, columns),
        "DTensor": redistribute,
        "by hand": by_hand,
    }
    return ways, whole.chunk(size, 1)[rank]


def agreement_seconds(device_type: str) -> float:
    """What a call that sends nothing costs on a mesh of all ranks, over one of this rank alone."""
    calls = []
    for clients in (range(sm.num_clients()), [sm.client_id()]):
        mesh = sm.create_mesh({"x": len(clients)}, device_type, clients=list(clients))
        source, out = (
            sm.zeros((len(clients), 8), layout=sm.Layout(["x", None], mesh)) for _ in "ab"
        )
        calls.append(functools.partial(sm.relayout, source, out=out))
    together, alone = (host_seconds(call, 100, 15, between=sm.synchronize) for call in calls)
    return together - alone


def one_rank(device: str, folder: Path) -> None:
    import torch

    figures: dict[str, float] = {}
    with join_ranks(device, folder) as all_done:
        for side, calls in SIDES[device].items():
            ways, expected = contenders(side, device)
            times: dict[str, list[float]] = {name: [] for name in ways}
            for _ in range(REPEATS + 1):
                for name, way in ways.items():
                    start = all_done()
                    for _ in range(calls):
                        result = way()
                    # A host call returns with its result; the barrier would only add its own time.
                    end = all_done() if device == "cuda" else time.perf_counter()
                    times[name].append((end - start) / calls)
                    if name == "shardmesh":
                        result = torch.from_dlpack(sm.unpack(result)[0])
                    if not torch.equal(result, expected):
                        raise AssertionError(f"wrong values from {name}")
                    result.zero_()
            figures |= {f"{name} {side}": statistics.median(t[1:]) for name, t in times.items()}
        figures["agreement"] = agreement_seconds("GPU" if device == "cuda" else "CPU")
        if sm.client_id() == 0:
            (folder / "seconds").write_text(json.dumps(figures))


def compare(ranks: int, device: str, where: str, goals: dict[str, float | None]) -> Iterator[Row]:
    seconds = on_ranks(ranks, __file__, device, gpus=device == "cuda")
    if seconds is None:
        return
    for side in SIDES[device]:
        ours = seconds[f"shardmesh {side}"]
        for peer, goal in goals.items():
            theirs = seconds[f"{peer} {side}"]
            beside = {"shardmesh us": ours * 1e6, "PyTorch us": theirs * 1e6}
            yield Row(
                f"{side}x{side}, {where}: {peer}", theirs / ours, "x faster", None, goal, beside
            )
    yield Row(f"agreement check, {where}", seconds["agreement"] * 1e6, "us", 5)


def run(_slow_peers: bool) -> Iterator[Row]:
    return compare(2, "cpu", "2 CPU ranks", {"DTensor": 5, "by hand": 2})


def on_gpus(_slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(0)
    where = "4 GPUs" if sm.num_gpus() >= 4 else "4 ranks sharing a GPU"
    return compare(4, "cuda", where, {"DTensor": 1, "by hand": None})


if __name__ == "__main__":
    one_rank(sys.argv[1], Path(sys.argv[2]))
