"""Reads PyTorch's DTensors, and refuses those whose placements do not say where the data is."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardmesh as sm
from shardmesh._arrays import check_storage

Order: TypeAlias = Literal["fully_shard", "distribute_tensor"] | None
"""What `_StridedShard` means where PyTorch has two meanings."""

_unsorted_axes: weakref.WeakKeyDictionary[DeviceMesh, list[int]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a tensor's name in errors."""
    try:
        yield
    except sm.InvalidArgumentError as error:
        if name:
            error.args = (f"{name}: {error}",)
        raise


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if isinstance(local, AsyncCollectiveTensor):
        local = local.wait()
    if local.is_meta or type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise sm.InvalidArgumentError(
            f"PyTorch: the shard is a {type(local).__name__} on {local.device}, with no plain "
            "memory of its own; make it an ordinary tensor first"
        )
    check_storage(local, "PyTorch")
    return local.detach()


def plain_placement(placement: Placement) -> tuple[int | None, int, str | None]:
    # Subclasses, such as the partial norm, mean something else.
    kind = type(placement)
    if kind is Replicate:
        return None, 1, None
    if kind is Partial:
        return None, 1, placement.reduce_op
    if kind in (Shard, _StridedShard):
        return placement.dim, int(getattr(placement, "split_factor", 1)), None
    raise sm.InvalidArgumentError(
        f"PyTorch: no layout means {placement!r}; redistribute it with PyTorch to Shard, Replicate "
        "or Partial first"
    )


def check_shard_order(tensor: DTensor) -> None:
    # PyTorch can also reorder axes through a private field, which placements do not show.
    strided = any(isinstance(placement, _StridedShard) for placement in tensor.placements)
    for entry in getattr(tensor._spec, "shard_order", None) or ():
        if not strided and list(entry.mesh_dims) != sorted(entry.mesh_dims):
            raise sm.InvalidArgumentError(
                f"PyTorch: dimension {entry.tensor_dim} has a shard order that its placements do "
                "not show; spell it with _StridedShard"
            )


def check_rank_order(mesh: DeviceMesh, plain: Sequence[tuple[int | None, int, object]]) -> None:
    """PyTorch slices by place in the mesh, but scatters and gathers by rank in a sorted group."""
    if mesh not in _unsorted_axes:
        ranks = mesh.mesh
        _unsorted_axes[mesh] = [a for a in range(mesh.ndim) if (ranks.diff(dim=a) < 0).any()]
    for axis in _unsorted_axes[mesh]:
        if axis < len(plain) and plain[axis][0] is not None:
            raise sm.InvalidArgumentError(
                f"PyTorch: the ranks {mesh.mesh.tolist()} do not ascend along mesh dimension "
                f"{axis}, and there PyTorch disagrees with itself about which rank has which "
                "shard; list the DeviceMesh's ranks in ascending order"
            )
