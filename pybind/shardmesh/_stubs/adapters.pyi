from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from shardmesh._stubs.arguments import _DType, _Shape, _Stream
from shardmesh._stubs.layouts import Layout, Mesh
from shardmesh._stubs.tensors import DTensor, Tensor

_Placement: TypeAlias = tuple[int | None, int, str | None]
_Dims: TypeAlias = list[list[str] | None]

class FrameworkDevice:
    def __init__(self, allocate: Callable[[int, int | None], tuple[int, Any]]) -> None: ...
    def relayout_later(
        self, source: DTensor, out: DTensor, max_scratch: int | None
    ) -> Callable[[], None]: ...
    def relayout_into(
        self,
        sources: Sequence[DTensor],
        outs: Sequence[DTensor],
        names: Sequence[str],
        stream: _Stream,
        max_scratch: int | None,
    ) -> None: ...

def prefer_huge_pages(address: int, size: int, /) -> None: ...
def view_on_gpu(
    address: int, dtype: _DType, shape: _Shape, strides: _Shape, gpu: int, stream: _Stream, /
) -> Tensor: ...
def borrow_shard(
    address: int,
    dtype: _DType,
    strides: _Shape,
    gpu: int | None,
    layout: Layout,
    shape: _Shape,
    position: int | None,
    /,
) -> DTensor: ...
def on_own_device(array: Any, stream: _Stream = None) -> DTensor: ...
def from_torch(
    mesh: Mesh, placements: Sequence[_Placement], shape: _Shape, order: str | None
) -> Layout: ...
def to_torch(layout: Layout, shape: _Shape, order: str | None) -> list[_Placement]: ...
def from_jax(mesh: Mesh, dims: _Dims, unreduced: list[str], shape: _Shape) -> Layout: ...
def to_jax(layout: Layout, shape: _Shape) -> tuple[_Dims, list[str]]: ...
