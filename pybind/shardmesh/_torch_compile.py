"""A relayout of local tensors as an operator, which `torch.compile` can put in its graphs.

A graph may be cached, and run in another process. So the operator has no state: its layouts come
as text.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

import shardmesh as sm

_parse = functools.lru_cache(maxsize=1024)(sm.Layout)


def local_shape(layout: sm.Layout, shape: Sequence[int]) -> Sequence[int]:
    """As PyTorch has it, which off the mesh is empty and flat."""
    held = layout.mesh.local_positions()
    return layout.shard_shape(shape, held[0]) if held else (0,) if shape else ()


@torch.library.custom_op("shardmesh::redistribute", mutates_args=())  # type: ignore[untyped-decorator]
def redistribute_local(
    local: torch.Tensor,
    shape: Sequence[int],
    source: str,
    target: str,
    gradient_source: str,
    gradient_target: str,
    dtype: torch.dtype,
    gradient_dtype: torch.dtype,
    max_scratch: int | None,
    channel: str,
) -> torch.Tensor:
    from shardmesh.torch import _move_locals

    with sm.channel(channel):  # Autograd may run this on a thread of its own.
        move = local, shape, _parse(source), _parse(target), dtype
        return _move_locals({"": move}, max_scratch)[""]


@redistribute_local.register_fake  # type: ignore[untyped-decorator]
def _(
    local: torch.Tensor, shape: Sequence[int], _source: str, target: str, *rest: Any
) -> torch.Tensor:
    layout = _parse(target)
    return torch.empty(local_shape(layout, shape), dtype=rest[2], device=device_of(layout))


def device_of(layout: sm.Layout) -> str:
    return "cuda" if layout.mesh.device_type() == "GPU" else "cpu"


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    local, shape, _, _, source, target, _, dtype, *rest = inputs
    ctx.way_back = (shape, source, target, target, source, dtype, output.dtype, *rest)
    ctx.form = local.shape, local.dtype


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    shape, dtype = ctx.form
    moved = redistribute_local(gradient, *ctx.way_back)
    # PyTorch is loose about the shape of an empty shard.
    return moved.reshape(shape).to(dtype), *[None] * len(ctx.way_back)


redistribute_local.register_autograd(_backward, setup_context=_remember)
# The other ranks need this one's part, even where its own result is unused.
torch.fx.node.has_side_effect(torch.ops.shardmesh.redistribute.default)
