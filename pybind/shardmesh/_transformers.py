"""The names that a transformers model's tensors have in its checkpoint."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import shardmesh as sm
from shardmesh._torch_sync import Transform, unwrap


class _WithoutCopies(TorchDispatchMode):  # type: ignore[misc]
    """Makes `contiguous` and `clone` give views, whose strides then say where they are from."""

    def __torch_dispatch__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.ops.aten.clone.default:
            return torch.ops.aten.alias.default(args[0])
        return function(*args, **(kwargs or {}))


def _view_like(
    tensor: sm.DTensor, whole: torch.Tensor, part: torch.Tensor
) -> sm.DTensor | sm.View | None:
    """What `part` is of `whole`, if that is a box with its dimensions in any order."""
    if (part.shape, part.stride()) == (whole.shape, whole.stride()):
        return tensor
    by_stride = {whole.stride(d): d for d in range(whole.ndim) if whole.shape[d] > 1}
    sides = [
        (size, by_stride.get(step))
        for size, step in zip(part.shape, part.stride(), strict=True)
        if size > 1
    ]
    sizes = {dim: size for size, dim in sides if dim is not None}
    start = [int(index) for index in np.unravel_index(part.storage_offset(), whole.shape)]
    if len(sizes) < len(sides) or any(
        start[d] + size > whole.shape[d] for d, size in sizes.items()
    ):
        return None
    box = tensor[
        tuple(slice(at, at + sizes[d]) if d in sizes else at for d, at in enumerate(start))
    ]
    return sm.reshape(sm.transpose(box, [sorted(sizes).index(d) for d in sizes]), part.shape)


def checkpoint_names(model: torch.nn.Module) -> Transform:
    """A `transform` that gives a transformers model's tensors the names of `save_pretrained`.

    For example, it cuts stacked experts into a view for each. A tensor whose conversion is not a
    renaming or a view keeps the model's name.
    """
    from transformers.core_model_loading import revert_weight_conversion

    def transform(tensors: dict[str, sm.DTensor]) -> dict[str, Any]:
        blanks = {
            name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()
        }
        by_storage = {blank.untyped_storage(): name for name, blank in blanks.items()}
        with _WithoutCopies():
            converted = revert_weight_conversion(unwrap(model), dict(blanks))
        views: dict[str, dict[str, Any]] = {name: {} for name in tensors}
        for saved_as, part in converted.items():
            if (name := by_storage.get(part.untyped_storage())) is not None:
                views[name][saved_as] = _view_like(tensors[name], blanks[name], part)
        result: dict[str, Any] = {}
        for name, own in views.items():
            is_whole = own and all(view is not None for view in own.values())
            result |= own if is_whole else {name: tensors[name]}
        return result

    return transform


def names_in_file(
    model: torch.nn.Module, state: dict[str, Any], stored: Collection[str]
) -> dict[str, Any]:
    """A transformers model's state, under the names that a checkpoint has for it.

    Those may lack or add the base model's prefix, or be the ones that `save_pretrained` writes.
    """
    prefix = f"{model.base_model_prefix}."

    def find(name: str) -> str:
        old = re.sub(r"LayerNorm\.bias$", "LayerNorm.beta", name)
        old = re.sub(r"LayerNorm\.weight$", "LayerNorm.gamma", old)
        choices = (c for n in (name, old) for c in (n, n.removeprefix(prefix), prefix + n))
        return next((choice for choice in choices if choice in stored), name)

    result = {find(k) if isinstance(v, sm.DTensor) else k: v for k, v in state.items()}
    if len(result) < len(state):
        return state
    for name, tensor in list(result.items()):
        if name not in stored and isinstance(tensor, sm.DTensor):
            views = {find(k): v for k, v in checkpoint_names(model)({name: tensor}).items()}
            if all(key in stored and key not in result for key in views):
                del result[name]
                result |= views
    return result
