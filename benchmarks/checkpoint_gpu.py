"""How long saving 8 GiB of GPU state in the background stalls training, in one process.

A stall lasts from the call until the stream is idle and the tensors may change again. The limit is
one copy of as many bytes into pinned memory. `dcp.async_save` keeps its pinned staging memory
between saves, as shardmesh does. They take turns, and each save ends before the next starts.
"""

import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from common import Row

import shardmesh as sm

REPEATS = 3
LAYER = [(1024, 4096)] * 3 + [(4096, 1024)] + [(1024,)] * 2
LAYERS = 128


def run(_slow_peers: bool) -> Iterator[Row]:
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import BlockingAsyncStager

    import shardmesh.torch as smt

    warnings.filterwarnings("ignore", "torch.distributed is|TypedStorage")
    shapes = {f"h.{n}.{k}": shape for n in range(LAYERS) for k, shape in enumerate(LAYER)}
    state = {name: torch.randn(shape, device="cuda") for name, shape in shapes.items()}
    flat = torch.empty(sum(t.nbytes for t in state.values()), dtype=torch.uint8, device="cuda")
    pinned = torch.empty_like(flat, device="cpu", pin_memory=True)
    stager = BlockingAsyncStager(cache_staged_state_dict=True)  # PyTorch 2.11's other cannot.

    def copy(_: Path) -> Callable[[], object]:
        pinned.copy_(flat, non_blocking=True)
        return int

    # Each returns a function that waits for the files.
    ways: dict[str, Callable[[Path], Callable[[], object]]] = {
        "copy": copy,
        "shardmesh": lambda folder: smt.save_async(folder, state).wait,
        "PyTorch": lambda folder: (
            dcp.async_save(state, checkpoint_id=folder, async_stager=stager).result
        ),
    }
    stalls: dict[str, list[float]] = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as root:
        folder, last = Path(root, "checkpoint"), list(state)[-3]
        for _ in range(REPEATS + 1):
            for name, way in ways.items():
                expected = state[last].clone()
                torch.cuda.synchronize()
                start = time.perf_counter()
                wait = way(folder)
                torch.cuda.synchronize()
                stalls[name].append(time.perf_counter() - start)
                state[last] += 1
                wait()
                if name == "copy":
                    continue
                if not torch.equal(smt.load(folder, {last: 0 * expected})[last], expected):
                    raise AssertionError(f"{name} saved wrong values")
                shutil.rmtree(folder)
    stager.close()
    sm.empty_cache()
    ms = {name: 1e3 * statistics.median(times[1:]) for name, times in stalls.items()}
    beside = {f"{name} ms": value for name, value in ms.items()}
    beside |= {
        "worst ms": 1e3 * max(stalls["shardmesh"][1:]),
        "first ms": 1e3 * stalls["shardmesh"][0],
    }
    yield Row("8 GiB: stall", ms["shardmesh"] / ms["copy"], "x copy", 1.2, None, beside)
    yield Row("8 GiB: stall", ms["shardmesh"] / ms["PyTorch"], "x PyTorch", 1)
