"""Runs a local function on every shard, with the arrays of the function's own framework."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal

from shardmesh import _core
from shardmesh._errors import ArgumentTypeError, InvalidArgumentError, UnavailableError

_FRAMEWORKS = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy", "cupy": "cupy"}


def map_shards(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    rule: str,
    reduce: Literal["sum", "prod", "min", "max", "mean"] = "sum",
    whole: str | Iterable[str] = (),
    framework: Literal["numpy", "torch", "jax", "cupy"] | None = None,
) -> Any:
    """Calls `function` on each device's shards, and returns a DTensor, or a tuple for several.

    The function gets views, which it must not change. Its results give the dtypes, and the extents
    of names that only outputs have. They are joined with no copy, so it may not return one array
    for several shards. A device whose shard is empty is skipped, and holds the reduction's
    identity. A process with only such devices calls the function once on zeros, to learn the
    dtypes.

    An input that is not a DTensor is a whole array that every process has. A Python number does not
    widen the arrays' dtypes.

    Args:
        rule: Names the dimensions, as in "mk,kn->mn": a letter each, or words with spaces between
            them. A number is a dimension of that extent, and "..." stands for any more, which
            broadcast.
        reduce: What is pending in an output that lacks a split dimension: "sum", "prod", "min" or
            "max". For "mean", each result is weighed by its shard's size, and their sum is pending.
        whole: The names that may not be split. Nor may one that an operand has twice.
        framework: Whose arrays the function gets: NumPy's, PyTorch's, JAX's or CuPy's. The default
            is the one that the function is from, or else NumPy on the CPU and PyTorch on a GPU.
    """
    if not callable(function):
        raise ArgumentTypeError(f"map_shards: the function comes first, not {function!r}")
    for name, text in {"rule": rule, "reduce": reduce}.items():
        if not isinstance(text, str):
            raise ArgumentTypeError(f"map_shards: {name} must be text, not {text!r}")
    if framework not in (None, *_FRAMEWORKS):
        raise InvalidArgumentError(
            f"map_shards: unknown framework {framework!r}; use {', '.join(_FRAMEWORKS)}"
        )
    chosen = framework or _framework_of(function)

    def on_shard(shards: list[_core.Tensor], shares: list[float]) -> tuple[Any, ...]:
        pairs = zip(shards, inputs, strict=True)
        results = function(*(_convert(shard, given, chosen) for shard, given in pairs))
        results = tuple(results) if isinstance(results, tuple | list) else (results,)
        if reduce == "mean" and len(results) == len(shares):
            return tuple(map(_weigh, results, shares))
        return results

    outputs = _core._map_shards(
        on_shard, inputs, rule, "sum" if reduce == "mean" else reduce, whole
    )
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _framework_of(function: Any) -> str | None:
    while isinstance(function, functools.partial):
        function = function.func
    owners = [function, getattr(function, "__objclass__", None), *type(function).__mro__]
    packages = (str(getattr(owner, "__module__", "")).partition(".")[0] for owner in owners)
    return next((package for package in packages if package in _FRAMEWORKS), None)


def _weigh(mean: Any, share: float) -> Any:
    weighed = mean * share
    # NumPy widens the floats that it has only from ml_dtypes.
    is_widened = getattr(getattr(mean, "dtype", None), "kind", None) == "V"
    return weighed.astype(mean.dtype) if is_widened else weighed


def _convert(shard: _core.Tensor, given: Any, framework: str | None) -> Any:
    if framework is None and shard.device.startswith("GPU"):
        framework = "cupy" if "cupy" in sys.modules and "torch" not in sys.modules else "torch"
    # PyTorch treats a tensor of no dimensions as the others treat a number.
    if type(given) in (int, float, complex) and framework != "torch":
        return given
    if framework is None or framework == "numpy":
        view = shard.numpy()
        view.setflags(write=False)
        return view
    try:
        module = importlib.import_module(_FRAMEWORKS[framework])
    except ImportError as error:
        raise UnavailableError(
            f"map_shards needs {framework} for the function's arrays ({error}); install it, or "
            "name another framework"
        ) from error
    return module.from_dlpack(shard)
