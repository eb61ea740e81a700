"""Defaults, and the small conveniences that TensorFlow's DTensor programs use."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardmesh import _core
from shardmesh._core import DTensor, Layout, Mesh, PendingDTensor, SparseDTensor, View
from shardmesh._errors import ArgumentTypeError, InvalidArgumentError
from shardmesh._specs import device_names

MeshDims = Mapping[str, int] | Iterable[tuple[str, int]]


@contextlib.contextmanager
def _default(operation: str, where: Mesh | Layout, kind: type) -> Iterator[None]:
    if not isinstance(where, kind):
        raise ArgumentTypeError(f"{operation} takes a {kind.__name__}, not {type(where).__name__}")
    with contextlib.closing(_core.DefaultScope(where)):
        yield


def default_mesh(mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Within it, this thread's new tensors that name no layout are replicated on `mesh`."""
    return _default("default_mesh", mesh, Mesh)


def default_layout(layout: Layout) -> contextlib.AbstractContextManager[None]:
    """Within it, this thread's new tensors that name no layout get `layout`."""
    return _default("default_layout", layout, Layout)


@contextlib.contextmanager
def channel(name: str) -> Iterator[None]:
    """Within it, this thread's calls between processes have an order of their own.

    They match the peers' calls in the channel of the same name, whatever other threads do.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f"channel takes a name, not {type(name).__name__}")
    with contextlib.closing(_core.Channel(name)):
        yield


def with_xla_flag(mesh: Mesh, use_xla_spmd: bool) -> Mesh:
    """The same mesh, carrying TensorFlow's flag."""
    if not use_xla_spmd:
        return mesh
    return Mesh(
        mesh.name,
        mesh.dim_names,
        mesh.shape(),
        mesh.global_device_ids(),
        mesh.global_devices(),
        mesh.local_device_ids(),
        mesh.local_devices(),
        True,
    )


def create_distributed_mesh(
    mesh_dims: MeshDims,
    mesh_name: str = "",
    local_devices: Sequence[Any] | None = None,
    device_type: str | None = None,
    use_xla_spmd: bool = False,
) -> Mesh:
    """A mesh across all clients, in order. Each gives the same numbers in `local_devices`."""
    if not _core.is_initialized():
        raise InvalidArgumentError(
            "create_distributed_mesh: the job has not started; call initialize in every process"
        )
    # Each client spells its own task into the names, and the mesh needs only what they share.
    devices = local_devices and [name.rpartition("/")[2] for name in device_names(local_devices)]
    mesh = _core.create_mesh(mesh_dims, device_type, devices=devices, name=mesh_name)
    return with_xla_flag(mesh, use_xla_spmd)


def is_dtensor(value: object) -> bool:
    """Whether `value` is laid out on a mesh: dense, sparse, or still being computed."""
    return isinstance(value, DTensor | SparseDTensor | PendingDTensor)


def fetch_layout(tensor: DTensor | SparseDTensor | PendingDTensor) -> Layout:
    """The tensor's layout."""
    if not is_dtensor(tensor):
        raise InvalidArgumentError(
            f"fetch_layout: a {type(tensor).__name__} has no layout; distribute it first"
        )
    return tensor.layout


def check_layout(tensor: DTensor | SparseDTensor | PendingDTensor, layout: Layout) -> None:
    """Raises unless the tensor has `layout`."""
    if (actual := fetch_layout(tensor)) != layout:
        raise InvalidArgumentError(
            f"check_layout: the tensor has {actual!r}, not {layout!r}; relayout it"
        )


def copy_to_mesh(tensor: Any, layout: Layout, source_layout: Layout | None = None) -> Any:
    """A copy of a whole array or a DTensor in `layout`, on any mesh. `source_layout` is unused."""
    move = _core.relayout if is_dtensor(tensor) or isinstance(tensor, View) else _core.distribute
    return move(tensor, layout)


def relayout_like(tensor: Any, layout_tensor: DTensor | SparseDTensor | PendingDTensor) -> Any:
    """A copy of a whole array or a DTensor in the layout of `layout_tensor`."""
    return copy_to_mesh(tensor, fetch_layout(layout_tensor))
