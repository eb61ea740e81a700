"""How a save and a load grow from 18,000 to 180,000 tensors, on 2 ranks of CPUs.

The tensors are tiny, so all that counts is the bookkeeping. They are saved as rows and loaded as
columns. Each size and contender has processes of its own, whose memory is the growth of the first
rank's peak. PyTorch runs once, and the others 3 times. In proportion would be 10x.
"""

import json
import re
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from common import Row, join_ranks, on_ranks

FEW, MANY = 18_000, 180_000


def status(key: str) -> float:
    text = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{key}:\s*(\d+)", text)[0]) / 1024


def one_rank(name: str, count: int, root: Path) -> None:
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    import shardmesh.torch as smt

    warnings.filterwarnings("ignore", "TypedStorage")  # From within PyTorch.
    with join_ranks("cpu", root) as all_done:
        mesh = DeviceMesh("cpu", [0, 1])

        def state(shape: tuple[int, int], dim: int, scale: int) -> dict[str, DTensor]:
            return {
                f"layers.{k // 100}.experts.{k % 100}.weight": DTensor.from_local(
                    torch.full(shape, float(scale * k)), mesh, [Shard(dim)]
                )
                for k in range(count)
            }

        saved, loaded, folder = state((2, 4), 0, 1), state((4, 2), 1, 0), root / "checkpoint"
        steps: tuple[Callable[[], object], ...] = {
            "shardmesh": (lambda: smt.save(folder, saved), lambda: smt.load(folder, loaded)),
            "PyTorch": (
                lambda: dcp.save(saved, checkpoint_id=folder),
                lambda: dcp.load(loaded, checkpoint_id=folder),
            ),
        }[name]
        before = status("VmRSS")
        figures: dict[str, float] = {}
        for key, step in zip(("save", "load"), steps, strict=True):
            times = []
            for _ in range(1 if name == "PyTorch" else 3):
                start = all_done()
                step()
                times.append(all_done() - start)
            figures |= {key: statistics.median(times), f"{key}, worst": max(times)}
        figures["memory"] = status("VmHWM") - before
        if any((t.to_local() != k).any() for k, t in enumerate(loaded.values())):
            raise AssertionError("wrong values")
        if mesh.get_rank() == 0:
            (root / "seconds").write_text(json.dumps(figures))


def run(slow_peers: bool) -> Iterator[Row]:
    cases = [("shardmesh", FEW), ("shardmesh", MANY), ("PyTorch", FEW)]
    cases += [("PyTorch", MANY)] * slow_peers
    found = {case: on_ranks(2, __file__, case[0], str(case[1])) or {} for case in cases}
    if not all(found.values()):
        return
    for key, unit in (("save", "s"), ("load", "s"), ("memory", "MiB")):
        few, many = (found["shardmesh", count] for count in (FEW, MANY))
        beside = {
            f"{name} {count} {unit}": figures[key] for (name, count), figures in found.items()
        }
        if key != "memory":
            beside["shardmesh worst"] = many[f"{key}, worst"]
        yield Row(f"10x the tensors: {key}", many[key] / few[key], "x", 12, None, beside)


if __name__ == "__main__":
    one_rank(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
