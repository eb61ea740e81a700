"""What views and cyclic layouts cost to plan, and a halo exchange beside hand-written MPI."""

import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from common import Row, on_ranks, take_turns
from limits import cost

import shardmesh as sm

COLUMNS = 18_000
HALO_CALLS = {256: 2000, 4096: 300}  # By side: the calls in one timed loop.
HALO_CASES = list(itertools.product(HALO_CALLS, (0, 1), (False, True)))


def plan_for_every_rank(
    shape: tuple[int, ...], src: sm.Layout, dst: sm.Layout, cap: int | None = None
) -> None:
    """Each device is a process. The scratch is known only once every rank's schedule is made."""
    plan = sm.plan(shape, "float32", src, dst, hosts=1, max_scratch=cap)
    if plan.scratch_bytes == 0 or sum(plan.bytes_received) == 0:
        raise AssertionError(f"{plan} moves nothing")


def planning() -> Iterator[Row]:
    grid, line = sm.Mesh("x=2,y=2"), sm.Mesh("x=4")
    cyclic = sm.Layout([sm.Split(axis, rule="cyclic", block=64) for axis in "xy"], grid)
    blocks = sm.Layout(["x", "y"], grid)
    seconds, grown = cost(functools.partial(plan_for_every_rank, (40960, 40960), cyclic, blocks))
    yield Row("40960x40960, block-cyclic to blocks, 4 ranks", seconds * 1e3, "ms", 1)
    yield Row("the same: memory", grown / 1e6, "MB", 1)
    for count in (250, 790):
        split = sm.Split("x", segments=[4] * count)
        ends = sm.Layout([split, None], line), sm.Layout([None, split], line)
        seconds, grown = cost(functools.partial(plan_for_every_rank, (4 * count,) * 2, *ends))
        yield Row(
            f"rows to columns in {count} segments", seconds * 1e3, "ms", beside={"MB": grown / 1e6}
        )
    ends = sm.Layout(["x", None], line), sm.Layout([None, "x"], line)
    seconds, grown = cost(functools.partial(plan_for_every_rank, (4096, 4096), *ends, 256))
    yield Row("64 MiB with max_scratch=256", grown / 1e6, "MB", beside={"s": seconds})


def bind_columns(as_views: bool) -> Row:
    """Each column of a weight is the destination of a tensor of its own."""
    layout = sm.Layout("x=2:[x,_]")
    weight, expected = (
        np.zeros((64, COLUMNS), np.float32),
        np.random.default_rng(0).random((64, COLUMNS), np.float32),
    )
    sources = [sm.distribute(expected[:, c : c + 1], layout) for c in range(COLUMNS)]
    whole, transfers = sm.pack(np.split(weight, 2), layout), []

    def bind() -> None:
        outs: list[sm.DTensor | sm.View] = [
            whole[:, c : c + 1]
            if as_views
            else sm.pack([weight[:32, c : c + 1], weight[32:, c : c + 1]], layout)
            for c in range(COLUMNS)
        ]
        transfers.append(sm.Transfer(sources, outs))

    seconds, _ = cost(bind)
    transfers[-1].run()
    if not np.array_equal(weight, expected):
        raise AssertionError("wrong values in the columns")
    return Row(
        f"{COLUMNS} columns, {'views' if as_views else 'packed'}: made and bound", seconds, "s", 1
    )


def beside_sendrecv(side: int, dim: int, fresh: bool) -> dict[str, float]:
    """A periodic rim of one element around a matrix that is cut along `dim`, in one array.

    With `fresh`, each call first writes the edges again, as a stencil's step would.
    """
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    peer, layout = 1 - world.rank, sm.Layout.batch_sharded(sm.create_mesh({"x": 2}), "x", 2, dim)
    whole = np.random.default_rng(0).standard_normal((side, side))
    halo = sm.Halo(whole.shape, "float64", layout, [1, 1], [True, True])
    sm.relayout(sm.distribute(whole, layout), out=halo.interior)
    local = halo.components[0].numpy()
    lines = np.moveaxis(local, dim, 0)  # The peer has the first and the last.
    expected = np.moveaxis(np.pad(whole, 1, "wrap"), dim, 0)[world.rank * side // 2 :][: len(lines)]

    flat, pitch = local.reshape(-1), local.shape[1]
    line = MPI.DOUBLE.Create_vector(side, 1, pitch if dim else 1).Commit()
    at = [
        [flat[(k % len(lines)) + pitch if dim else (k % len(lines)) * pitch + 1 :], 1, line]
        for k in (0, 1, -2, -1)
    ]
    outgoing, incoming = np.empty(side), np.empty(side)

    def wrap() -> None:
        lines[:, 0], lines[:, -1] = lines[:, -2], lines[:, 1]

    def with_types() -> None:
        world.Sendrecv(at[1], peer, 0, at[3], peer, 0)
        world.Sendrecv(at[2], peer, 1, at[0], peer, 1)
        wrap()

    def with_packing() -> None:
        for sent, received in ((1, -1), (-2, 0)):
            outgoing[:] = lines[sent, 1:-1]
            world.Sendrecv(outgoing, peer, 0, incoming, peer, 0)
            lines[received, 1:-1] = incoming
        wrap()

    def check(way: str, _result: object) -> None:
        if not np.array_equal(lines, expected):
            raise AssertionError(f"wrong values from {way}")
        lines[[0, -1]] = lines[:, [0, -1]] = 0

    ways: dict[str, Callable[[], object]] = {
        "Halo": halo.exchange,
        "types": with_types,
        "packing": with_packing,
    }
    edges = lines[1, 1:-1].copy(), lines[-2, 1:-1].copy()

    def after_a_step(way: Callable[[], object]) -> None:
        lines[1, 1:-1], lines[-2, 1:-1] = edges
        way()

    if fresh:
        ways = {name: functools.partial(after_a_step, way) for name, way in ways.items()}
    return take_turns(ways, HALO_CALLS[side], world.Barrier, check)


def one_rank(folder: Path) -> None:
    from mpi4py import MPI  # noqa: F401  # It starts MPI, which must come first.

    sm.initialize()
    figures = {
        f"{case} {way}": seconds
        for case in HALO_CASES
        for way, seconds in beside_sendrecv(*case).items()
    }
    if sm.client_id() == 0:
        (folder / "seconds").write_text(json.dumps(figures))
    sm.shutdown()


def run(_slow_peers: bool) -> Iterator[Row]:
    yield from planning()
    yield from map(bind_columns, (True, False))
    seconds = on_ranks(2, __file__)
    if seconds is None:
        return
    for side, dim, fresh in HALO_CASES:
        names = {"us": "Halo", "worst": "Halo, worst", "types": "types", "packing": "packing"}
        us = {label: seconds[f"{side, dim, fresh} {way}"] * 1e6 for label, way in names.items()}
        case = f"halo, {side}x{side} by {'columns' if dim else 'rows'}{', fresh edges' * fresh}"
        yield Row(case, us["us"] / min(us["types"], us["packing"]), "x MPI", 1, beside=us)


if __name__ == "__main__":
    one_rank(Path(sys.argv[1]))
