"""Device names, as the adapters write and read them."""

import re

import shardmesh as sm


def device_name(process: int, device_type: str, index: int) -> str:
    return f"/job:{sm.job_name()}/replica:0/task:{process}/device:{device_type}:{index}"


def own_device(device_type: str, index: int) -> sm.Layout:
    """The layout of a tensor that is whole on one of this process's devices."""
    return sm.Layout(sm.Mesh(single_device=device_name(sm.client_id(), device_type, index)))


def locate(name: str, operation: str) -> tuple[int, int]:
    """The process of this job that has the device, and the device's index in it."""
    job, task = (re.search(f"(?:^|/){part}:([^/]+)", name) for part in ("job", "task"))
    if job and job[1] not in (sm.job_name(), "localhost"):
        raise sm.InvalidArgumentError(
            f"{operation}: {name} belongs to another job, which the framework cannot see; "
            "relayout to a mesh of this job first"
        )
    return int(task[1]) if task else sm.client_id(), int(name.rpartition(":")[2])


def locate_all(mesh: sm.Mesh, operation: str) -> list[tuple[int, int]]:
    """`locate` for each position."""
    named = dict(zip(mesh.global_device_ids(), mesh.global_devices(), strict=False))
    named.update(zip(mesh.local_device_ids(), mesh.local_devices(), strict=True))
    if not mesh.dim_names or len(named) < mesh.size:
        raise sm.InvalidArgumentError(
            f"{operation}: {mesh!r} lacks axes or the names of some devices; use create_mesh"
        )
    return [locate(named[key], operation) for key in sorted(named)]


def check_job(module: str, rank: int, size: int, advice: str) -> None:
    """Raises unless shardmesh numbers the processes as the framework does."""
    if (sm.client_id(), sm.num_clients()) != (rank, size):
        raise sm.InvalidArgumentError(
            f"{module}: this is process {rank} of {size} to the framework, but {sm.client_id()} "
            f"of {sm.num_clients()} to shardmesh; {advice} in every process first"
        )
