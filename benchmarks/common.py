"""What the benchmarks share: timing, and the rows that they report."""

import contextlib
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))


@dataclasses.dataclass
class Row:
    """One figure, with its goal and whatever it was measured beside."""

    case: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    beside: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def met(self) -> bool:
        low = self.at_least is not None and self.value < self.at_least
        return not low and not (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        goal = (
            f"<= {self.at_most:g}"
            if self.at_most
            else f">= {self.at_least:g}"
            if self.at_least
            else ""
        )
        verdict = "" if not goal else "met" if self.met else "MISSED"
        beside = ", ".join(f"{name} {value:.3g}" for name, value in self.beside.items())
        return f"{self.case:<50}{self.value:8.3f} {self.unit:<9}{goal:<8}{verdict:<7}{beside}"


def host_seconds(
    call: Callable[[], object], calls: int, repeats: int = 9, between: Callable[[], object] = int
) -> float:
    """The median time of one call, over `repeats` timed loops that follow one untimed loop."""
    times = []
    for _ in range(repeats + 1):
        between()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def on_ranks(count: int, script: str, *args: str, gpus: bool = False) -> dict[str, float] | None:
    """Runs `script *args FOLDER` under mpirun, and returns the JSON it left in FOLDER/seconds."""
    if shutil.which("mpirun") is None:
        print("skipped, there is no mpirun")
        return None
    mpirun = ["mpirun", "-n", str(count), "--allow-run-as-root", "--oversubscribe"]
    mpirun += ["--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    mpirun += ["--mca", "oob_tcp_if_include", "lo"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    env["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // count, 1))
    if not gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        command = [*mpirun, sys.executable, script, *args, folder]
        subprocess.run(command, env=os.environ | env, stdout=subprocess.DEVNULL, check=True)
        return dict(json.loads(Path(folder, "seconds").read_text()))


@contextlib.contextmanager
def join_ranks(device: str, folder: Path) -> Iterator[Callable[[], float]]:
    """In a rank of `on_ranks`, starts PyTorch's group and ours.

    Gives a function that waits for the work of all ranks, and returns the time.
    """
    import torch
    import torch.distributed as dist

    import shardmesh as sm

    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < size:
            os.environ["NCCL_HOSTID"] = f"{folder.name}-{rank}"  # Lets ranks share a GPU.
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=size)
    on_host = dist.new_group(backend="gloo")
    sm.initialize(gpu=torch.cuda.current_device() if device == "cuda" else None)

    def all_done() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        dist.barrier(on_host)
        return time.perf_counter()

    yield all_done
    sm.shutdown()
    dist.destroy_process_group()
