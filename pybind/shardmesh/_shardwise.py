"""NumPy's functions on each shard, with NumPy's dtypes on any device.

On a GPU, PyTorch does the work where it gives the same results. NumPy does the rest, on a copy in
host memory.
"""

import contextlib
import importlib.util
import string
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from shardmesh import _core
from shardmesh._arrays import numpy_dtype
from shardmesh._core import DTensor, Layout
from shardmesh._map_shards import map_shards

_FLOATS = {"float16", "bfloat16", "float32", "float64"}
_REALS = _FLOATS | {"int8", "int16", "int32", "int64", "uint8"}
# PyTorch's name for each, and the dtypes in which the two agree.
_IN_TORCH: dict[str, tuple[str, set[str]]] = {
    "add": ("add", _REALS),
    "subtract": ("sub", _REALS),
    "multiply": ("mul", _REALS),
    "divide": ("div", _FLOATS),
    "floor_divide": ("floor_divide", _FLOATS),
    "remainder": ("remainder", _FLOATS),
    "power": ("pow", _FLOATS),
    "negative": ("neg", _REALS),
    "absolute": ("abs", _REALS),
    "less": ("lt", _REALS),
    "less_equal": ("le", _REALS),
    "greater": ("gt", _REALS),
    "greater_equal": ("ge", _REALS),
    "equal": ("eq", _REALS),
    "not_equal": ("ne", _REALS),
    "matmul": ("matmul", _FLOATS),
}


def apply(function: np.ufunc, operands: Sequence[Any], rule: str = "") -> DTensor:
    """The operands are DTensors and Python's numbers. The default rule is that of broadcasting."""
    tensors = [each for each in operands if isinstance(each, DTensor)]
    samples = [np.ones(1, _dtype(each)) if isinstance(each, DTensor) else each for each in operands]
    with np.errstate(all="ignore"):  # This raises NumPy's errors, before anything is sent.
        result = function(*samples).dtype
    common = result
    if result == np.bool_:
        with contextlib.suppress(TypeError):  # NumPy compares some that have no common dtype.
            common = np.result_type(*samples)
    name, agreeing = _IN_TORCH.get(function.__name__, ("", set()))

    def on_shards(*shards: Any) -> Any:
        rest = iter(shards)
        given = [next(rest) if isinstance(each, DTensor) else each for each in operands]
        if isinstance(shards[0], np.ndarray):
            return function(*given)
        import torch

        dtype, device = getattr(torch, common.name), shards[0].device
        return getattr(torch, name)(
            *(
                each.to(dtype)
                if torch.is_tensor(each)
                else shards[0].new_full((), each, dtype=dtype, device=device)
                for each in given
            )
        )

    numbers = [each for each in operands if not isinstance(each, DTensor)]
    suits = common.name in agreeing and all(_fits(number, common) for number in numbers)
    rule = rule or ",".join(["..."] * len(tensors)) + "->..."
    return _run(on_shards, tensors, suits, rule=rule, reduce="max" if result == np.bool_ else "sum")


def cast(tensor: DTensor, dtype: np.dtype[Any]) -> DTensor:
    def on_shard(shard: Any) -> Any:
        if isinstance(shard, np.ndarray):
            return shard.astype(dtype)
        import torch

        return shard.to(getattr(torch, dtype.name), copy=True)

    # The two differ on floats that an integer cannot hold.
    to_integer = tensor.dtype in _FLOATS and dtype.name not in _FLOATS | {"bool"}
    suits = dtype.name in _REALS | {"bool"} and not to_integer
    return _run(on_shard, [tensor], suits, rule="...->...")


def reduce(tensor: DTensor, kind: str, dims: Sequence[int], dtype: np.dtype[Any]) -> DTensor:
    """`kind` is "sum", "min" or "max", and `dims` ascend."""
    names = string.ascii_letters[: len(tensor.shape)]
    kept = [name for d, name in enumerate(names) if d not in dims]

    def on_shard(shard: Any) -> Any:
        if isinstance(shard, np.ndarray):
            return getattr(np, kind)(
                shard, tuple(dims), **({"dtype": dtype} if kind == "sum" else {})
            )
        import torch

        if kind == "sum":
            return shard.sum(tuple(dims), dtype=getattr(torch, dtype.name))
        return getattr(shard, f"a{kind}")(tuple(dims))

    # Devices cannot reduce complex numbers by their order.
    whole = [names[d] for d in dims if kind != "sum" and dtype.kind == "c"]
    rule = f"{names}->{''.join(kept)}"
    suits = dtype.name in _REALS and len(dims) > 0
    return _run(on_shard, [tensor], suits, rule=rule, reduce=kind, whole=whole)


def spread(mesh: _core.Mesh, shape: Sequence[int]) -> Layout:
    """Cuts the first dimension that has an index for every device, or else the longest."""
    if mesh.is_single_device():
        return Layout(mesh)
    cut = max(range(len(shape)), key=lambda d: min(shape[d], mesh.size), default=None)
    return Layout([mesh.dim_names if d == cut else None for d in range(len(shape))], mesh)


def _dtype(tensor: DTensor) -> np.dtype[Any]:
    return numpy_dtype(tensor.dtype)


def _fits(number: Any, dtype: np.dtype[Any]) -> bool:
    """PyTorch refuses a number that the dtype cannot hold."""
    limits = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    return bool(float(limits.min) <= number <= float(limits.max)) and abs(number) < 2**53


def _prefers_torch(tensor: DTensor) -> bool:
    return tensor.layout.mesh.device_type() == "GPU" and bool(importlib.util.find_spec("torch"))


def _run(
    function: Callable[..., Any], tensors: list[DTensor], suits_torch: bool, **options: Any
) -> DTensor:
    """The result has no pending reduction."""
    known = _REALS | {"bool"}
    in_torch = suits_torch and all(t.dtype in known and _prefers_torch(t) for t in tensors)
    result: DTensor = map_shards(
        function, *tensors, framework="torch" if in_torch else "numpy", **options
    )
    layout = result.layout
    return _core.relayout(result, Layout(layout.splits, layout.mesh)) if layout.partial else result
