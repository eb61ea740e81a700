"""1 GiB between the host and eight logical devices, against one pinned copy in the same direction.

The clock stops when the GPU is idle. Files are in /dev/shm. The limit of a save is 8 threads, each
of which writes an eighth of the same bytes from the host's memory to a file of its own.
"""

import concurrent.futures
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Row
from gpu_jobs import DEVICES, Job, Work

import shardmesh as sm

SHAPE, NARROW = (16384, 16384), (4194304, 64)
REPEATS = 7


def times(work: Work, check: Callable[[Any], object] = bool) -> list[float]:
    """Of calls that follow an untimed one. `check` gets each result, with the clock stopped."""
    seconds = []
    for _ in range(REPEATS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        check(result)
        del result
    return seconds[1:]


def row(case: str, goal: float | None, seconds: list[float], limit: float) -> Row:
    median = statistics.median(seconds)
    beside = {"ms": 1e3 * median, "worst": max(seconds) / limit, "limit ms": 1e3 * limit}
    return Row(case, median / limit, "x limit", goal, beside=beside)


def uploads(whole: Any, pinned: Any, layouts: dict[str, sm.Layout], limit: float) -> Iterator[Row]:
    pageable = whole.cpu().numpy()
    cases = [
        ("pageable", pageable, SHAPE, "rows", 1.3),
        ("pageable", pageable, SHAPE, "columns", 1.3),
        ("pageable", pageable, NARROW, "columns", 1.3),
        ("pinned", pinned, SHAPE, "rows", 1.1),
        ("pinned", pinned, SHAPE, "columns", 1.1),
        ("pinned", pinned, NARROW, "columns", 1.1),
    ]
    for kind, host, shape, cut, goal in cases:
        work = functools.partial(sm.distribute, host.reshape(shape), layouts[cut])
        check = functools.partial(check_tensor, expected=whole.reshape(shape))
        case = f"distribute {shape[0]}x{shape[1]}, {kind}, by {cut}"
        yield row(case, goal, times(work, check), limit)


def check_tensor(tensor: sm.DTensor, expected: Any) -> None:
    Job(tensor, tensor, expected).check()


def downloads(whole: Any, layouts: dict[str, sm.Layout], limit: float) -> Iterator[Row]:
    def check(array: Any) -> None:
        if not torch.equal(torch.from_numpy(array).cuda(), whole):
            raise AssertionError("wrong values on the host")
        array[::1024] = 0

    array = np.zeros(SHAPE, np.float32)
    out = sm.pack([array], sm.Layout([None, None], sm.create_mesh({"x": 1})))
    for cut, layout in layouts.items():
        source = sm.distribute(whole, layout)
        work = functools.partial(sm.relayout, source, out=out)
        yield row(
            f"{cut} to an existing CPU tensor", 1.4, times(work, lambda _: check(array)), limit
        )
        yield row(f"{cut} to numpy()", 2.5, times(source.numpy, check), limit)


def files(whole: Any, layouts: dict[str, sm.Layout], upload: float) -> Iterator[Row]:
    host = whole.cpu().numpy()
    parts = np.split(host, DEVICES)
    source = sm.distribute(whole, layouts["rows"])
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as root,
        concurrent.futures.ThreadPoolExecutor(2 * DEVICES) as threads,
    ):
        folder = Path(root, "checkpoint")

        def write(number: int) -> None:
            with open(folder / str(number), "wb", buffering=0) as file:
                file.write(parts[number].data)
                os.fsync(file.fileno())

        def write_all() -> None:
            folder.mkdir()
            list(threads.map(write, range(DEVICES)))

        def check_saved(_: object) -> None:
            check_tensor(sm.load(folder, {"w": layouts["rows"]})["w"], whole)
            shutil.rmtree(folder)

        limit = statistics.median(times(write_all, lambda _: shutil.rmtree(folder)))
        save = functools.partial(sm.save, folder, {"w": source})
        yield row("save, over a parallel write", 1.3, times(save, check_saved), limit)
        save()
        for cut, layout in layouts.items():
            load = functools.partial(sm.load, folder, {"w": layout})
            seconds = times(load, lambda state: check_tensor(state["w"], whole))
            yield row(f"load rows as {cut}", 1.6, seconds, upload)

        def read(path: Path, half: int, into: Any) -> None:
            with open(path, "rb", buffering=0) as file:
                os.preadv(file.fileno(), [into], half * into.nbytes)

        paths = sorted(folder.glob("*.safetensors"))
        halves = np.split(host, 2 * len(paths))
        reads = [(path, k) for path in paths for k in range(2)]
        seconds = times(lambda: list(threads.map(read, *zip(*reads, strict=True), halves)))
        yield row("the same files, only read by 16 threads", None, seconds, upload)


def run(_slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(DEVICES)
    mesh = sm.create_mesh({"x": DEVICES}, "GPU")
    layouts = {"rows": sm.Layout(["x", None], mesh), "columns": sm.Layout([None, "x"], mesh)}
    whole = torch.randn(SHAPE, device="cuda")
    pinned = torch.empty(SHAPE, pin_memory=True)
    down = statistics.median(times(lambda: pinned.copy_(whole, non_blocking=True) is None))
    up = statistics.median(times(lambda: whole.copy_(pinned, non_blocking=True) is None))
    yield from uploads(whole, pinned, layouts, up)
    yield from downloads(whole, layouts, down)
    yield from files(whole, layouts, up)
    sm.empty_cache()
