"""Two CPU ranks on one host: beside PyTorch DTensor under torchrun, and beside MPI under mpirun.

Every source is the framework's own memory, as in a real program.
"""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import Row, on_ranks, take_turns

import shardmesh as sm

TORCH_SIDE = 2048
MPI_CALLS = {64: 2000, 4096: 5}  # By side: the calls in one timed loop.
COLLECTIVES = ("all-to-all", "all-gather", "all-reduce")


def beside_dtensor(collective: str) -> dict[str, float]:
    """All make new results. `smt.redistribute` takes PyTorch's memory for them, as DTensor does."""
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

    import shardmesh.torch as smt

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    both = torch.randn(2, TORCH_SIDE, TORCH_SIDE)
    rows = both[0].chunk(2)[rank]
    own, before, after, expected = {
        "all-to-all": (rows, Shard(0), Shard(1), both[0].chunk(2, 1)[rank]),
        "all-gather": (rows, Shard(0), Replicate(), both[0]),
        "all-reduce": (both[rank], Partial(), Replicate(), both[0] + both[1]),
    }[collective]
    theirs = DTensor.from_local(own.clone(), mesh, [before])
    ours, layout = smt.from_dtensor(theirs), smt.from_placements([after], mesh, theirs.shape)

    def check(way: str, result: Any) -> None:
        local = torch.from_dlpack(sm.unpack(result)[0]) if way == "relayout" else result
        if not torch.equal(local, expected):
            raise AssertionError(f"wrong values from {way} in {collective}")
        local.zero_()

    ways = {
        "relayout": lambda: sm.relayout(ours, layout),
        "redistribute": lambda: smt.redistribute(theirs, placements=[after]).to_local(),
        "DTensor": lambda: theirs.redistribute(placements=[after]).to_local(),
    }
    return take_turns(ways, 10, dist.barrier, check)


def beside_mpi(side: int) -> dict[str, float]:
    """Rows to columns, all into the same existing array."""
    from mpi4py import MPI

    world, half = MPI.COMM_WORLD, side // 2
    whole = np.random.default_rng(0).standard_normal((side, side), np.float32)
    own, out = np.split(whole, 2)[world.rank].copy(), np.zeros((side, half), np.float32)
    mesh = sm.create_mesh({"x": 2})
    source = sm.pack([own], sm.Layout(["x", None], mesh), whole.shape)
    result = sm.pack([out], sm.Layout([None, "x"], mesh), whole.shape)

    block = MPI.FLOAT.Create_vector(half, half, side).Commit()
    sent = [own, ([1, 1], [0, 4 * half]), [block] * 2]
    received = [out, ([half * half] * 2, [0, 4 * half * half]), [MPI.FLOAT] * 2]
    blocks = own.reshape(half, 2, half).transpose(1, 0, 2)
    packed = np.empty(blocks.shape, np.float32)

    def pack_and_send() -> None:
        np.copyto(packed, blocks)
        world.Alltoall(packed, out)

    def check(way: str, _result: object) -> None:
        if not np.array_equal(out, np.split(whole, 2, 1)[world.rank]):
            raise AssertionError(f"wrong values from {way}")
        out.fill(0)

    ways: dict[str, Callable[[], object]] = {
        "relayout": functools.partial(sm.relayout, source, out=result),
        "Alltoallw": functools.partial(world.Alltoallw, sent, received),
        "pack": pack_and_send,
    }
    return take_turns(ways, MPI_CALLS[side], world.Barrier, check)


def one_rank(launcher: str, folder: Path) -> None:
    if launcher == "torchrun":
        import torch.distributed as dist

        dist.init_process_group("gloo")
        sm.initialize()
        figures = {name: beside_dtensor(name) for name in COLLECTIVES}
        dist.destroy_process_group()
    else:
        from mpi4py import MPI  # noqa: F401  # It starts MPI, which must come first.

        sm.initialize()
        figures = {str(side): beside_mpi(side) for side in MPI_CALLS}
    if sm.client_id() == 0:
        flat = {f"{case} {way}": t for case, ways in figures.items() for way, t in ways.items()}
        (folder / "seconds").write_text(json.dumps(flat))
    sm.shutdown()


def run(_slow_peers: bool) -> Iterator[Row]:
    if seconds := on_ranks(2, __file__, "torchrun", launcher="torchrun"):
        for name in COLLECTIVES:
            for way in ("relayout", "redistribute"):
                ours, theirs = seconds[f"{name} {way}"], seconds[f"{name} DTensor"]
                worst = seconds[f"{name} {way}, worst"]
                beside = {"ms": ours * 1e3, "worst": worst * 1e3, "DTensor": theirs * 1e3}
                yield Row(f"torchrun, {name}, {way}", theirs / ours, "x faster", None, 3, beside)
    if seconds := on_ranks(2, __file__, "mpirun"):
        for side in MPI_CALLS:
            names = {
                "us": "relayout",
                "worst": "relayout, worst",
                "Alltoallw": "Alltoallw",
                "pack": "pack",
            }
            us = {label: seconds[f"{side} {way}"] * 1e6 for label, way in names.items()}
            ratio, case = us["us"] / min(us["Alltoallw"], us["pack"]), f"mpirun, {side}x{side}"
            if side == min(MPI_CALLS):
                yield Row(case, ratio, "x MPI", 1.5, None, us)
            else:
                yield Row(case, 1 / ratio, "x faster", None, 1.5, us)


if __name__ == "__main__":
    one_rank(sys.argv[1], Path(sys.argv[2]))
