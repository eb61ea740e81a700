from collections.abc import Callable, Sequence
from typing import Any

from shardmesh._stubs.arguments import _Block, _DType, _Segments, _Shape, _Stream
from shardmesh._stubs.layouts import Layout, Mesh
from shardmesh._stubs.tensorflow import DTensorDevice
from shardmesh._stubs.tensors import DTensor, Quantized, SparseDTensor

class DefaultScope:
    def __init__(self, where: Mesh | Layout) -> None: ...
    def close(self) -> None: ...

class FlatIterator:
    def __init__(self, source: Callable[[], list[Any] | None], prefetch: int) -> None: ...
    def set_element_layouts(self, layouts: Sequence[Layout]) -> None: ...
    def next(self) -> list[DTensor] | None: ...

def distribute(
    array: Any,
    layout: Layout | None = None,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    max_scratch: int | None = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def empty(
    shape: _Shape,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def zeros(
    shape: _Shape,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def ones(
    shape: _Shape,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def full(
    shape: _Shape,
    value: Any,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def from_callback(
    callback: Callable[[list[list[tuple[int, int]]]], Any],
    shape: _Shape,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def random_uniform(
    shape: _Shape,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    seed: int | Sequence[int],
    low: float = 0,
    high: float | None = None,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def random_normal(
    shape: _Shape,
    dtype: _DType = "float32",
    layout: Layout | None = None,
    *,
    seed: int | Sequence[int],
    mean: float = 0.0,
    stddev: float = 1.0,
    stream: _Stream = None,
    device: DTensorDevice | None = None,
) -> DTensor: ...
def pack_sparse(
    components: Sequence[tuple[Any, Any, _Shape]],
    layout: Layout,
    shape: _Shape | None = None,
    *,
    dtype: _DType = None,
) -> SparseDTensor: ...
def distribute_sparse(
    indices: Any, values: Any, shape: _Shape, layout: Layout
) -> SparseDTensor: ...
def empty_quantized(
    shape: _Shape,
    layout: Layout,
    format: str,
    *,
    block: _Block = None,
    scale_dtype: _DType = None,
    power_of_two: bool = False,
    recipe: str | None = None,
    precision: _DType = "float32",
    segments: _Segments = None,
    stream: _Stream = None,
) -> Quantized: ...
def current_default() -> Mesh | Layout | None: ...
