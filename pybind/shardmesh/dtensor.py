"""`tf.experimental.dtensor`'s everyday names, with TensorFlow's signatures.

`from shardmesh import dtensor` takes the place of `from tensorflow.experimental import dtensor`.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardmesh import MATCH, UNSHARDED, _core
from shardmesh._core import Layout, Mesh, client_id, job_name, num_clients, unpack
from shardmesh._errors import InvalidArgumentError
from shardmesh._everyday import (
    MeshDims,
    check_layout,
    copy_to_mesh,
    create_distributed_mesh,
    default_layout,
    default_mesh,
    fetch_layout,
    is_dtensor,
    relayout_like,
    with_xla_flag,
)
from shardmesh._specs import device_names

__all__ = [
    "MATCH",
    "UNSHARDED",
    "Layout",
    "Mesh",
    "barrier",
    "call_with_layout",
    "check_layout",
    "client_id",
    "copy_to_mesh",
    "create_distributed_mesh",
    "create_mesh",
    "default_mesh",
    "fetch_layout",
    "full_job_name",
    "get_default_mesh",
    "initialize_accelerator_system",
    "is_dtensor",
    "is_local_mode",
    "job_name",
    "local_devices",
    "num_clients",
    "num_global_devices",
    "num_local_devices",
    "pack",
    "preferred_device_type",
    "relayout",
    "relayout_like",
    "run_on",
    "shutdown_accelerator_system",
    "unpack",
]


def full_job_name(task_id: int | None = None) -> str:
    """What precedes the device in the names of a client's devices; by default, of this one's."""
    return f"{job_name()}/replica:0/task:{client_id() if task_id is None else task_id}"


def is_local_mode() -> bool:
    """Whether this process is the only client."""
    return num_clients() == 1


def preferred_device_type() -> str:
    """Returns "GPU" if there is one, and else "CPU"."""
    return "GPU" if _core.num_gpus() > 0 else "CPU"


def num_local_devices(device_type: str) -> int:
    """How many devices of a type this client has.

    A mesh may have any number of CPUs. This counts one, or TensorFlow's if that is imported.
    """
    kind = device_type.upper()
    if kind not in ("CPU", "GPU", "TPU"):
        raise InvalidArgumentError(f"num_local_devices: {device_type!r} is not CPU, GPU or TPU")
    if kind != "CPU":
        return _core.num_gpus() if kind == "GPU" else 0
    tensorflow = sys.modules.get("tensorflow")
    return len(tensorflow.config.list_logical_devices("CPU")) if tensorflow else 1


def num_global_devices(device_type: str) -> int:
    """How many devices of a type all clients have, if each has as many as this one."""
    return num_local_devices(device_type) * num_clients()


def local_devices(device_type: str, for_client_id: int | None = None) -> list[str]:
    """The full names of a client's devices of a type; by default, of this one's."""
    return [
        f"/job:{full_job_name(for_client_id)}/device:{device_type.upper()}:{index}"
        for index in range(num_local_devices(device_type))
    ]


def initialize_accelerator_system(device_type: str | None = None) -> str:
    """Joins the job that the launcher has started, and returns the type of device to use."""
    _core.initialize()
    return (device_type or preferred_device_type()).upper()


def shutdown_accelerator_system() -> None:
    """Leaves the job."""
    _core.shutdown()


def create_mesh(
    mesh_dims: MeshDims | None = None,
    mesh_name: str = "",
    devices: Sequence[Any] | None = None,
    device_type: str | None = None,
    use_xla_spmd: bool = False,
) -> Mesh:
    """A mesh on this client's devices alone.

    With no `mesh_dims` it has all the devices on the axis "x", as has a lone axis of size -1.
    """
    names = None if devices is None else device_names(devices)
    if isinstance(mesh_dims, Mapping):
        mesh_dims = mesh_dims.items()
    axes = [("x", -1)] if mesh_dims is None else list(mesh_dims)
    if len(axes) == 1 and tuple(axes[0][1:]) == (-1,):
        count = num_local_devices(device_type or "CPU") if names is None else len(names)
        axes = [(axes[0][0], count)]
    mesh = _core.create_mesh(
        axes, device_type, devices=names, clients=[client_id()], name=mesh_name
    )
    return with_xla_flag(mesh, use_xla_spmd)


def get_default_mesh() -> Mesh | None:
    """The mesh of this thread's innermost `default_mesh` or `default_layout`, if there is one."""
    default = _core.current_default()
    return default.mesh if isinstance(default, Layout) else default


run_on = default_mesh


def pack(components: Sequence[Any], layout: Layout, *args: Any, **options: Any) -> Any:
    """`shardmesh.pack`, which also takes TensorFlow's sparse tensors."""
    if isinstance(components, list | tuple) and any(hasattr(c, "dense_shape") for c in components):
        if not all(hasattr(c, "dense_shape") for c in components):
            raise InvalidArgumentError("pack: some components are sparse; make them all alike")
        triples = [(c.indices, c.values, np.asarray(c.dense_shape).tolist()) for c in components]
        return _core.pack_sparse(triples, layout, *args, **options)
    return _core.pack(components, layout, *args, **options)


def relayout(tensor: Any, layout: Layout, name: str | None = None) -> Any:
    """A copy of a whole array or a DTensor in `layout`. `name` is unused."""
    return copy_to_mesh(tensor, layout)


def barrier(mesh: Mesh, barrier_name: str | None = None) -> None:
    """Waits for the mesh's clients and their queued work. `barrier_name` is unused."""
    _core.barrier(mesh)


def call_with_layout(
    fn: Callable[..., Any], layout: Layout | None, *args: Any, **kwargs: Any
) -> Any:
    """Calls `fn` with `layout` as the default, and gives its result that layout."""
    if layout is None:
        return fn(*args, **kwargs)
    with default_layout(layout):
        result = fn(*args, **kwargs)
    placed = is_dtensor(result) and result.layout == layout
    return result if placed else copy_to_mesh(result, layout)
