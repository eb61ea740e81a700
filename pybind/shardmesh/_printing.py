"""The values in a DTensor's repr. It reads only this process's memory."""

import math

import numpy as np

from shardmesh import _core
from shardmesh._errors import Error

_MOST_COPIED = 1 << 22  # Elements.
_MOST_SHARDS = 4


def values_of(tensor: _core.DTensor) -> str:
    """The lines that follow the heading."""
    try:
        whole = _core.is_local(tensor) and not tensor.layout.partial
        if whole and math.prod(tensor.shape) <= _MOST_COPIED:
            return f"\n{tensor.numpy()}"
        return "".join(f"\n{line}" for line in _shards_of(tensor))
    except Error as error:  # Its memory may have been freed.
        return f"\n(no values: {error})"


def _shards_of(tensor: _core.DTensor) -> list[str]:
    layout, components = tensor.layout, _core.unpack(tensor)
    lines = []
    for position, shard in zip(
        layout.mesh.local_positions(), components[:_MOST_SHARDS], strict=False
    ):
        ranges = layout.shard_ranges(tensor.shape, position)
        spelt = (
            "+".join(f"{a}:{b}" for a, b in dim[:3]) + "+..." * (len(dim) > 3) for dim in ranges
        )
        lines.append(
            f"{shard.device} has {'a term of ' * bool(layout.partial)}[{', '.join(spelt)}]"
        )
        if shard.device.startswith("CPU") or math.prod(shard.shape) <= _MOST_COPIED:
            lines.append(np.array2string(shard.numpy(), threshold=64, edgeitems=2))
    if len(components) > _MOST_SHARDS:
        lines.append(f"and {len(components) - _MOST_SHARDS} more local shards")
    return lines
