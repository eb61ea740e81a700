"""`tf.experimental.dtensor`'s everyday names, with TensorFlow's signatures.

`from shardmesh import dtensor` takes the place of `from tensorflow.experimental import dtensor`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from shardmesh import MATCH, UNSHARDED, _core
from shardmesh._core import Layout, Mesh, client_id, job_name, num_clients, pack, unpack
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
    "is_dtensor",
    "job_name",
    "num_clients",
    "pack",
    "relayout",
    "relayout_like",
    "unpack",
]


def create_mesh(
    mesh_dims: MeshDims,
    mesh_name: str = "",
    devices: Sequence[str] | None = None,
    device_type: str | None = None,
    use_xla_spmd: bool = False,
) -> Mesh:
    """A mesh on this client's devices alone."""
    mesh = _core.create_mesh(
        mesh_dims, device_type, devices=devices, clients=[client_id()], name=mesh_name
    )
    return with_xla_flag(mesh, use_xla_spmd)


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
