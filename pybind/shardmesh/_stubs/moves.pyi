from collections.abc import Mapping, Sequence
from typing import overload

from shardmesh._stubs.arguments import _Axes, _DType, _Key, _Reduction, _Stream, _Tensors, _Viewed
from shardmesh._stubs.layouts import Layout, Rules
from shardmesh._stubs.tensorflow import PendingDTensor
from shardmesh._stubs.tensors import DTensor, Quantized, SparseDTensor

class Transfer:
    def __init__(
        self,
        sources: _Tensors,
        destinations: _Tensors,
        *,
        max_scratch: int | None = None,
        native_collectives: bool = True,
        fast_reductions: bool = False,
    ) -> None: ...
    def run(self, stream: _Stream = None) -> None: ...
    @property
    def scratch_bytes(self) -> int: ...

@overload
def relayout(tensor: SparseDTensor, layout: Layout) -> SparseDTensor: ...
@overload
def relayout(
    tensor: PendingDTensor,
    layout: Layout,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> PendingDTensor: ...
@overload
def relayout(  # type: ignore[overload-overlap]
    tensor: Quantized,
    layout: Layout,
    *,
    dtype: None = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> Quantized: ...
@overload
def relayout(
    tensor: _Viewed,
    layout: Layout | None = None,
    *,
    dtype: _DType = None,
    out: DTensor | None = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
@overload
def relayout(
    tensor: Sequence[_Viewed],
    layout: Layout | Sequence[Layout] | None = None,
    *,
    dtype: _DType = None,
    out: Sequence[DTensor] | None = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> Sequence[DTensor]: ...
@overload
def relayout(
    tensor: Mapping[_Key, _Viewed],
    layout: Layout | Mapping[_Key, Layout] | Rules | None = None,
    *,
    dtype: _DType = None,
    out: Mapping[_Key, DTensor] | None = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> dict[_Key, DTensor]: ...
@overload
def relayout(
    tensor: _Tensors,
    *,
    dtype: _DType = None,
    out: _Tensors,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> _Tensors: ...
def all_reduce(
    tensor: DTensor,
    axes: _Axes,
    op: _Reduction | None = None,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
def reduce_scatter(
    tensor: DTensor,
    axes: _Axes,
    dim: int = 0,
    op: _Reduction | None = None,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
def all_gather(
    tensor: DTensor,
    axes: _Axes,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
def all_to_all(
    tensor: DTensor,
    axes: _Axes,
    dim: int,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
def broadcast(
    tensor: DTensor,
    axes: _Axes,
    root: int = 0,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
def permute(
    tensor: DTensor,
    axes: _Axes,
    targets: Sequence[int],
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> DTensor: ...
