"""Creation, the iterator and sparse relayouts, on eight logical devices."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from common import Row, host_seconds

import shardmesh as sm


def tiles(device_type: str) -> sm.Layout:
    return sm.Layout(["x", "y"], sm.create_mesh({"x": 2, "y": 4}, device_type))


def check_moments(values: Any, mean: float, variance: float) -> None:
    assert abs(values.mean() - mean) < 0.01
    assert abs(values.var() - variance) < 0.01


def sparse_rate() -> Row:
    count, side = 2**20, 2**20
    numbers = np.random.default_rng(0)
    indices = numbers.integers(0, side, (count, 2))
    values = np.arange(count, dtype=np.float32)
    mesh = sm.create_mesh({"x": 8})
    tensor = sm.distribute_sparse(indices, values, [side] * 2, sm.Layout(["x", None], mesh))
    move = functools.partial(sm.relayout, tensor, sm.Layout([None, "x"], mesh))
    for c, (moved, labels, _) in enumerate(sm.unpack(move())):
        assert len(labels.numpy()) == np.sum(indices[:, 1] // (side // 8) == c)
        origin = indices[labels.numpy().astype(int)] - [0, c * side // 8]
        assert np.array_equal(moved.numpy(), origin)
    return Row("sparse, rows to columns", count / host_seconds(move, 1, 5) / 1e6, "M entry/s")


def run(_slow_peers: bool) -> Iterator[Row]:
    shape, numbers = (4096, 4096), np.random.default_rng(0)
    out = np.empty(shape, np.float32)
    cases: list[tuple[Any, ...]] = [
        (sm.random_uniform, numbers.random, (0.5, 1 / 12)),
        (sm.random_normal, numbers.standard_normal, (0, 1)),
    ]
    for create, peer, moments in cases:
        make = functools.partial(create, shape, "float32", tiles("CPU"), seed=1)
        check_moments(make().numpy(), *moments)
        ours = out.size / host_seconds(make, 1, 5) / 1e6
        seconds = host_seconds(functools.partial(peer, dtype=np.float32, out=out), 1, 5)
        beside = {"NumPy on one thread": out.size / seconds / 1e6}
        yield Row(f"{create.__name__}, float32", ours, "M/s", beside=beside)
    yield sparse_rate()


def iterator_overhead(torch: Any) -> Row:
    """The time of a step that reads a batch of 64 MiB, over that of the step alone."""
    batch, steps = np.ones((4096, 4096), np.float32), 20

    def loop(batches: Any) -> None:
        for _ in batches:
            torch.cuda._sleep(50_000_000)
            torch.cuda.synchronize()

    def fed(prefetch: int) -> None:
        loop(sm.DistributedIterator([batch] * steps, tiles("GPU"), prefetch=prefetch))

    assert np.array_equal(next(sm.DistributedIterator([batch], tiles("GPU"))).numpy(), batch)
    alone = host_seconds(lambda: loop(range(steps)), 1, 1)
    with_one, without = (host_seconds(functools.partial(fed, n), 1, 1) / alone for n in (1, 0))
    return Row("iterator, 64 MiB a step", with_one, "x step", beside={"no prefetch": without})


def on_gpus(_slow_peers: bool) -> Iterator[Row]:
    torch, gpu = importlib.import_module("torch"), importlib.import_module("gpu_jobs")
    sm.set_logical_gpus(8)
    shape = (16384, 16384)
    for dtype in ("float32", "bfloat16"):
        out = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
        cases: list[tuple[Any, ...]] = [
            ("ones", sm.ones, functools.partial(out.fill_, 1), (1, 0)),
            ("uniform", functools.partial(sm.random_uniform, seed=1), out.uniform_, (0.5, 1 / 12)),
            ("normal", functools.partial(sm.random_normal, seed=1), out.normal_, (0, 1)),
        ]
        for name, create, peer, moments in cases:
            make = functools.partial(create, shape, dtype, tiles("GPU"))
            for view in gpu.views(make()):
                check_moments(view.float(), *moments)
            ours, theirs = gpu.gpu_seconds(make), gpu.gpu_seconds(peer)
            beside = {"GB/s": out.nbytes / ours / 1e9}
            case = f"{name}, {dtype}, 16384x16384"
            yield Row(case, ours / theirs, "x PyTorch", 1.1, beside=beside)
    yield iterator_overhead(torch)
