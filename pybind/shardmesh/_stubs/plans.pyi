from collections.abc import Sequence
from typing import overload

from shardmesh._stubs.arguments import _DType, _Shape, _Viewed
from shardmesh._stubs.layouts import Layout

class Plan:
    @property
    def bytes_received(self) -> list[int]: ...
    @property
    def bytes_sent(self) -> list[int]: ...
    @property
    def bytes_inside_hosts(self) -> int: ...
    @property
    def bytes_between_hosts(self) -> int: ...
    @property
    def bytes_by_hosts(self) -> dict[tuple[int, int], int]: ...
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def rounds(self) -> int: ...
    @property
    def native_collective(self) -> str | None: ...
    def to_svg(self) -> str: ...
    def _repr_svg_(self) -> str: ...

@overload
def plan(
    src: Layout | _Viewed,
    dst: Layout | _Viewed,
    *,
    max_scratch: int | None = None,
    hosts: int | Sequence[str] | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> Plan: ...
@overload
def plan(
    shape: _Shape,
    dtype: _DType,
    src: Layout | _Viewed,
    dst: Layout | _Viewed,
    *,
    max_scratch: int | None = None,
    hosts: int | Sequence[str] | None = None,
    native_collectives: bool = True,
    fast_reductions: bool = False,
) -> Plan: ...
