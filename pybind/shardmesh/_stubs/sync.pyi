from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

from shardmesh._checkpoint import TensorInfo
from shardmesh._stubs.arguments import _DType, _Path, _Shape, _Stream
from shardmesh._sync import SyncReport

class Part:
    def __init__(
        self, box: Any, shape: _Shape, start: _Shape, *, stream: _Stream = None
    ) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def start(self) -> tuple[int, ...]: ...

class Publisher:
    def __init__(
        self,
        tensors: Mapping[str, Any],
        *,
        directory: _Path | None = None,
        store: Any = None,
        dtype: _DType = None,
        rank: int | None = None,
        size: int | None = None,
        timeout: float = 300.0,
        verify: bool = False,
        address: str | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def publish(
        self,
        version: SupportsIndex,
        *,
        wait_for: int | None = None,
        timeout: float | None = None,
        snapshot: bool = False,
        keep_waiting: Callable[[], object] | None = None,
        stream: _Stream = None,
    ) -> SyncReport: ...
    def set_tensors(self, tensors: Mapping[str, Any], *, stream: _Stream = None) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Publisher: ...
    def __exit__(self, *args: object) -> None: ...

class Subscriber:
    def __init__(
        self,
        tensors: Mapping[str, Any],
        *,
        directory: _Path | None = None,
        store: Any = None,
        name: str | None = None,
        rank: int | None = None,
        size: int | None = None,
        timeout: float = 300.0,
        verify: bool = False,
        max_scratch: SupportsIndex | None = None,
        stream: _Stream = None,
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> int | None: ...
    def poll(self) -> int | None: ...
    def published(self, *, timeout: float | None = None) -> dict[str, TensorInfo]: ...
    def pull(
        self,
        *,
        timeout: float | None = None,
        version: int | None = None,
        verify: bool | None = None,
        stream: _Stream = None,
    ) -> int: ...
    def set_tensors(
        self, tensors: Mapping[str, Any], *, same_values: bool = False, stream: _Stream = None
    ) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Subscriber: ...
    def __exit__(self, *args: object) -> None: ...
