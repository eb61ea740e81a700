import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar

from shardmesh._stubs.tensors import DTensor, Quantized, View

_Key = TypeVar("_Key")
_Shape: TypeAlias = Iterable[SupportsIndex]
_Axes: TypeAlias = str | Iterable[str]
_Reduction: TypeAlias = Literal["sum", "avg", "min", "max", "prod"]
# A name, or a dtype of NumPy, JAX or PyTorch.
_DType: TypeAlias = Any
# A handle or a framework's stream, or a list with one for each GPU.
_Stream: TypeAlias = Any
_Viewed: TypeAlias = DTensor | View | Quantized
_Block: TypeAlias = Sequence[int] | str | None
_Segments: TypeAlias = Sequence[Sequence[int] | None] | None
_Tensors: TypeAlias = _Viewed | Sequence[_Viewed] | Mapping[Any, _Viewed]
_Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# Whether to draw a bar on a terminal, or a function of the bytes done and in all.
_Progress: TypeAlias = bool | Callable[[int, int], object]
