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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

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
        beside = ", ".join(f"{name} {value:.4g}" for name, value in self.beside.items())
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


def launch_command(launcher: str, count: int) -> list[str]:
    """Starts `count` Python ranks on loopback."""
    if launcher == "torchrun":
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={count}",
            *meeting,
        ]
    mpirun = ["mpirun", "-n", str(count), "--allow-run-as-root", "--oversubscribe"]
    mpirun += ["--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    return [*mpirun, "--mca", "oob_tcp_if_include", "lo", sys.executable]


def on_ranks(
    count: int | Mapping[str, int],
    script: str,
    *args: str,
    gpus: bool = False,
    launcher: str = "mpirun",
) -> dict[str, float] | None:
    """Runs `script *args FOLDER` on ranks, and returns the JSON that it left in FOLDER/seconds.

    `count` may give the size of several jobs, which are launched apart with their names in JOB.
    """
    if launcher == "mpirun" and shutil.which("mpirun") is None:
        print("skipped, there is no mpirun")
        return None
    jobs = {"": count} if isinstance(count, int) else count
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    env["SHARDMESH_ADDRESS"] = "127.0.0.1"
    env["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // sum(jobs.values()), 1))
    if not gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        launched = [
            subprocess.Popen(
                [*launch_command(launcher, size), script, *args, folder],
                env=os.environ | env | {"JOB": job},
                stdout=subprocess.DEVNULL,
            )
            for job, size in jobs.items()
        ]
        if any(codes := [process.wait() for process in launched]):
            raise RuntimeError(f"{script} ended with {codes}")
        return dict(json.loads(Path(folder, "seconds").read_text()))


def take_turns(
    ways: Mapping[str, Callable[[], object]],
    calls: int,
    align: Callable[[], object],
    check: Callable[[str, Any], None],
    finish: Callable[[], object] = int,
    repeats: int = 9,
) -> dict[str, float]:
    """Each way's median and worst seconds for a call, over timed loops that follow an untimed one.

    `align` lines the ranks up before a loop, and `check` gets its last result.
    """
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(repeats + 1):
        for name, way in ways.items():
            align()
            start = time.perf_counter()
            for _ in range(calls):
                result = way()
            finish()
            times[name].append((time.perf_counter() - start) / calls)
            align()
            check(name, result)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    return medians | {f"{name}, worst": max(seconds[1:]) for name, seconds in times.items()}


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
