"""GPT-2 is saved from 4 FSDP ranks and loaded in a tensor-parallel layout, on CPUs.

shardmesh against torch.distributed.checkpoint. Both save the same PyTorch tensors to a new folder
and sync it to the disk, both load into the same tensors, and they take turns. TMPDIR chooses the
disk. The plain write is each rank's bytes in one file, synced, which is about all the disk can do.
shardmesh also loads the folder that PyTorch wrote, and both load rows as columns, counting bytes.
"""

import json
import os
import shutil
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from common import Row, join_ranks, on_ranks

import shardmesh as sm

RANKS, REPEATS = 4, 7
Step = Callable[[Path], object]


def contenders(
    by_columns: bool,
) -> tuple[dict[str, tuple[Step, Step]], Step, Callable[[], None]]:
    """Each one's save and load; the plain write; and a check of a load, which then spoils it."""
    import gpt2
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    import shardmesh.torch as smt

    mesh = DeviceMesh("cpu", range(RANKS), mesh_dim_names=("tp",))
    layouts = gpt2.tensor_parallel(smt.from_device_mesh(mesh))
    saved, loaded, expected = {}, {}, {}
    torch.manual_seed(0)
    for name, shape in gpt2.shapes().items():
        whole = torch.randn(shape)
        # PyTorch's checkpoints cannot cut Q, K and V apart, so neither contender does.
        cut = [Shard(d) for d, split in enumerate(layouts[name].splits) if split] or [Replicate()]
        cut = [Shard(len(shape) - 1)] if by_columns else cut
        saved[name] = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).clone()
        expected[name] = distribute_tensor(whole, mesh, cut, src_data_rank=None).clone()
        loaded[name] = torch.zeros_like(expected[name])

    def write(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with open(folder / str(sm.client_id()), "wb", buffering=0) as file:
            for tensor in saved.values():
                file.write(tensor.to_local().numpy())
            os.fsync(file.fileno())

    def check() -> None:
        for name, tensor in loaded.items():
            if not torch.equal(tensor.to_local(), expected[name].to_local()):
                raise AssertionError(f"wrong values in {name}")
            tensor.to_local().zero_()

    ways: dict[str, tuple[Step, Step]] = {
        "shardmesh": (
            lambda folder: sm.save(folder, smt.from_state_dict(saved)),
            lambda folder: sm.load(folder, out=smt.from_state_dict(loaded)),
        ),
        "PyTorch": (
            lambda folder: dcp.save(saved, checkpoint_id=folder),
            lambda folder: dcp.load(loaded, checkpoint_id=folder),
        ),
    }
    return ways, write, check


def evict(folder: Path) -> None:
    """Drops the files from the page cache."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def count_reads(folder: Path, all_done: Callable[[], float]) -> dict[str, float]:
    """What all ranks read to load rows as columns, over the size of the folder."""
    import torch
    import torch.distributed as dist

    ways, _, check = contenders(by_columns=True)
    ratios = {}
    for name, (save, load) in ways.items():
        save(folder / name)
        all_done()
        load(folder / name)  # So that no module is imported in the next.
        check()
        before = bytes_read()
        load(folder / name)
        dist.all_reduce(count := torch.tensor(bytes_read() - before))
        check()
        size = sum(path.stat().st_size for path in (folder / name).iterdir())
        ratios[f"{name} reads"] = count.item() / size
    return ratios


def one_rank(root: Path, all_done: Callable[[], float]) -> None:
    warnings.filterwarnings("ignore", "TypedStorage")  # From within PyTorch.
    rank = sm.client_id()
    ways, write, check = contenders(by_columns=False)
    folder = root / "checkpoint"
    times: dict[str, list[float]] = defaultdict(list)

    def timed(key: str, step: Step) -> None:
        start = all_done()
        step(folder)
        times[key].append(all_done() - start)

    def clear() -> None:
        if rank == 0:
            shutil.rmtree(folder)
            os.sync()

    for _ in range(REPEATS + 1):
        for name, (save, load) in ways.items():
            timed(f"{name} save", save)
            timed(f"{name} load", load)
            check()
            if name == "PyTorch":
                timed("shardmesh load of PyTorch's folder", ways["shardmesh"][1])
                times["PyTorch load of PyTorch's folder"].append(times["PyTorch load"][-1])
                check()
            evict(folder)
            timed(f"{name} load from the disk", load)
            check()
            clear()
            times[f"{name} save and load"].append(
                times[f"{name} save"][-1] + times[f"{name} load"][-1]
            )
        timed("plain write", write)
        clear()
    reads = count_reads(root, all_done)
    if rank == 0:
        medians = {key: statistics.median(seconds[1:]) for key, seconds in times.items()}
        worst = {f"{key}, worst": max(seconds[1:]) for key, seconds in times.items()}
        (root / "seconds").write_text(json.dumps(medians | worst | reads))


def run(_slow_peers: bool) -> Iterator[Row]:
    seconds = on_ranks(RANKS, __file__)
    if seconds is None:
        return
    for step in ("save and load", "save", "load", "load from the disk", "load of PyTorch's folder"):
        ours, theirs = seconds[f"shardmesh {step}"], seconds[f"PyTorch {step}"]
        beside = {
            "shardmesh s": ours,
            "worst": seconds[f"shardmesh {step}, worst"],
            "PyTorch s": theirs,
        }
        if step == "save":
            beside["plain write s"] = seconds["plain write"]
        goal = 2 if step in ("save and load", "load of PyTorch's folder") else None
        yield Row(f"GPT-2 on 4 ranks: {step}", theirs / ours, "x faster", None, goal, beside)
    ours, theirs = seconds["shardmesh reads"], seconds["PyTorch reads"]
    yield Row(
        "GPT-2 on 4 ranks: read, rows to columns", ours, "x folder", 1.05, None, {"PyTorch": theirs}
    )


if __name__ == "__main__":
    with join_ranks("cpu", Path(sys.argv[1])) as wait:
        one_rank(Path(sys.argv[1]), wait)
