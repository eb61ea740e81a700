"""Runs a test's function on several processes, on loopback, and returns each one's result.

With `gpu`, the ranks share the machine's first GPU. By default each claims a host of its own to
NCCL, which then carries their data. With `sharing`, that many at a time claim the same, and so use
direct links among themselves; if that is all of them, no variable is set.
"""

import contextlib
import inspect
import itertools
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

NO_DIRECT_LINKS = {"SHARDMESH_DIRECT": "0"}
MPIRUN = [
    "mpirun",
    *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
    *("--mca", "btl_vader_single_copy_mechanism", "none"),
]


def on(link):
    """The options of `run_ranks` under which this link carries the data."""
    return {
        "gpu": link in ("nccl", "cuda_ipc", "cuda_ipc and nccl"),
        "sharing": {"cuda_ipc": 8, "cuda_ipc and nccl": 2}.get(link, 1),
        "env": NO_DIRECT_LINKS if link in ("mpi", "gloo", "store") else {},
    }


def _commands(launcher, size, command, folder, recover):
    import pytest

    if launcher == "mpirun":
        if shutil.which("mpirun") is None:
            pytest.skip("Open MPI is not installed")
        return [([*MPIRUN, *["--enable-recovery"] * recover, "-n", str(size), *command], {})]
    if launcher == "torchrun":
        pytest.importorskip("torch")
        options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        run = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        return [([*run, *options, *command[1:]], {})]
    if launcher == "mpich":
        if "MPICH_MPIEXEC" not in os.environ:
            pytest.skip("MPICH_MPIEXEC does not give the path of MPICH's mpiexec")
        start = [os.environ["MPICH_MPIEXEC"], "-launcher", "fork", "-hosts", "127.0.0.1"]
        return [
            ([*start, "-n", str(size), *command], {"SHARDMESH_DIRECTORY": str(folder / "store")})
        ]
    if launcher == "slurm":
        shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_SUBMIT_DIR": str(folder)}
        shared["SLURM_STEP_NUM_TASKS"] = str(size)
        return [(command, shared | {"SLURM_PROCID": str(rank)}) for rank in range(size)]
    assert launcher == "directory"
    shared = {"SHARDMESH_SIZE": str(size), "SHARDMESH_DIRECTORY": str(folder / "store")}
    return [(command, shared | {"SHARDMESH_RANK": str(rank)}) for rank in range(size)]


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def run_ranks(
    function,
    size,
    *args,
    launcher="mpirun",
    gpu=False,
    sharing=1,
    env=None,
    victim=None,
    timeout=240,
):
    """Calls `function(*args)` on `size` ranks; arguments and results pass as JSON.

    Every rank must return and then exit cleanly, except `victim`, whose result is None. That may
    be a list of ranks.
    """
    victims = victim if isinstance(victim, list) else [victim]
    with tempfile.TemporaryDirectory() as name, open(Path(name) / "log", "w+") as log:
        folder = Path(name)
        call = [inspect.getfile(function), function.__name__, json.dumps(args), name]
        command = [sys.executable, __file__, *call]
        base = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
        if sharing < size:
            base["RANKS_SHARING"] = str(sharing)
        if gpu:
            base |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            base["CUDA_VISIBLE_DEVICES"] = base.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        else:
            base |= {"CUDA_VISIBLE_DEVICES": ""}
        processes = [
            subprocess.Popen(argv, env=base | own, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            for argv, own in _commands(launcher, size, command, folder, victim is not None)
        ]
        survivors = [rank for rank in range(size) if rank not in victims]

        def pids(ranks):
            files = [folder / f"pid.{rank}" for rank in ranks]
            return [int(text) for f in files if f.exists() and (text := f.read_text())]

        def ended():
            if victim is None or not all((folder / f"result.{r}").exists() for r in survivors):
                return all(process.poll() is not None for process in processes)
            return not any(map(_is_running, pids(survivors)))

        deadline = time.monotonic() + timeout
        while not (in_time := ended()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for pid in filter(_is_running, pids(range(size))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
        codes = [process.wait() for process in processes]
        if victim is not None:
            codes = [codes[rank] for rank in survivors] if len(codes) == size else []
        log.seek(0)
        output = log.read()[-6000:]
        assert in_time, f"some ranks hung:\n{output}"
        files = [folder / f"result.{rank}" for rank in range(size)]
        assert all(files[rank].exists() for rank in survivors), f"some ranks failed:\n{output}"
        assert not any(codes), f"exit codes {codes}:\n{output}"
        return [json.loads(file.read_text()) if file.exists() else None for file in files]


def launched_rank():
    names = ["SHARDMESH_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]
    return next(int(os.environ[name]) for name in names if name in os.environ)


def links_used(results):
    """The kinds of link that carried any bytes, from each rank's `sm.stats()`."""
    counts = [(name, count) for stats in results for name, count in stats.items()]
    return {name[9:] for name, count in counts if name.startswith("bytes_by_") and count > 0}


_meetings = itertools.count()


def meet(size):
    """Waits for all ranks, without the library.

    Call it before a fault: a job's failure reaches a slower rank in whatever call it is still in.
    """
    folder, number = Path(os.environ["RANKS_FOLDER"]), next(_meetings)
    (folder / f"met.{number}.{launched_rank()}").touch()
    while len(list(folder.glob(f"met.{number}.*"))) < size:
        time.sleep(0.002)


def pid_of(rank):
    return int(Path(os.environ["RANKS_FOLDER"], f"pid.{rank}").read_text())


def wake_later(seconds, pids):
    """Has a process of its own send SIGCONT to these ranks."""
    script = f"sleep {seconds}; kill -CONT {' '.join(map(str, pids))}"
    return subprocess.Popen(["sh", "-c", script], start_new_session=True)


def _main(file, name, args, folder):
    rank = launched_rank()
    Path(folder, f"pid.{rank}").write_text(str(os.getpid()))
    os.environ["RANKS_FOLDER"] = folder
    if sharing := os.environ.get("RANKS_SHARING"):
        os.environ["NCCL_HOSTID"] = f"{Path(folder).name}-{rank // int(sharing)}"
    try:
        result = runpy.run_path(file)[name](*json.loads(args))
    except Exception:
        sys.exit(f"rank {rank}: {traceback.format_exc()}")
    Path(folder, f"result.{rank}").write_text(json.dumps(result))


if __name__ == "__main__":
    _main(*sys.argv[1:])
