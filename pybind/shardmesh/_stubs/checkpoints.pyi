from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from shardmesh._checkpoint import TensorInfo
from shardmesh._stubs.arguments import _Block, _DType, _Path, _Progress, _Stream
from shardmesh._stubs.layouts import Rules

class PendingSave:
    def done(self) -> bool: ...
    def wait(self) -> None: ...

_Nested: TypeAlias = Mapping[str, Any] | Sequence[Any]
_Ranks: TypeAlias = Literal["all"] | Sequence[int] | None
_Select: TypeAlias = str | Sequence[str] | None
_Rename: TypeAlias = Mapping[str, str] | None

def save(
    directory: _Path,
    tensors: _Nested,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    progress: _Progress = True,
    ranks: _Ranks = None,
    check_replicas: bool = False,
) -> None: ...
def save_async(
    directory: _Path,
    tensors: _Nested,
    *,
    dtype: _DType = None,
    stream: _Stream = None,
    ranks: _Ranks = None,
    check_replicas: bool = False,
) -> PendingSave: ...
def load(
    path: _Path,
    layouts: _Nested | Rules | None = None,
    *,
    out: _Nested | None = None,
    strict: bool = True,
    select: _Select = None,
    rename: _Rename = None,
    dtype: _DType = None,
    stream: _Stream = None,
    progress: _Progress = True,
    ranks: _Ranks = None,
) -> Any: ...
def list_checkpoint(
    path: _Path, select: _Select, rename: _Rename
) -> tuple[dict[str, TensorInfo], list[str]]: ...
def inspect_checkpoint(
    path: _Path, *, select: _Select = None, rename: _Rename = None
) -> dict[str, TensorInfo]: ...
def verify_checkpoint(path: _Path, *, progress: _Progress = True) -> list[str]: ...
def reshard_checkpoint(
    path: _Path,
    directory: _Path,
    rules: Rules,
    *,
    select: _Select = None,
    rename: _Rename = None,
    dtype: _DType = None,
    progress: _Progress = True,
) -> None: ...
def export_quantized(
    path: _Path,
    destination: _Path,
    format: str,
    *,
    block: _Block = None,
    power_of_two: bool = False,
    recipe: str | None = None,
    precision: _DType = "float32",
    dtype: _DType = None,
    max_file_bytes: int = 5_000_000_000,
    progress: _Progress = True,
) -> list[str]: ...
def export_safetensors(
    path: _Path,
    destination: _Path,
    *,
    select: _Select = None,
    rename: _Rename = None,
    dtype: _DType = None,
    max_file_bytes: int = 5_000_000_000,
    progress: _Progress = True,
) -> None: ...
