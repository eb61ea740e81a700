"""The Python types of checkpoints, and how a load hands back arrays and containers."""

import dataclasses
import os
import warnings
from collections.abc import MutableMapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from shardmesh._arrays import numpy_dtype

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Ranks: TypeAlias = Literal["all"] | Sequence[int]
_Value = TypeVar("_Value")
_NUMPY, _NUMPY_SCALAR, _TORCH = range(3)


class TensorInfo(NamedTuple):
    """A stored tensor's whole shape, and the name of its dtype."""

    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class PerRank(Generic[_Value]):
    """In a checkpoint, a `value` that each rank has its own of, such as random state.

    It may hold arrays, of NumPy or PyTorch, as well as plain values.
    """

    value: _Value = None  # type: ignore[assignment]


class CheckpointWarning(UserWarning):
    """A save or a load succeeded, but perhaps not with the values that were meant."""


class Loaded(dict[str, Any]):
    """The state from a load with `strict=False`.

    `missing` has the names that the checkpoint lacks, and `unexpected` the stored names that this
    rank's state has no place for.
    """

    missing: list[str]
    unexpected: list[str]


def warn(text: str) -> None:
    warnings.warn(text, CheckpointWarning, stacklevel=2)


def report(state: Any, missing: list[str], unexpected: list[str]) -> Any:
    found = [
        f"{len(names)} {kind}: {', '.join(map(repr, names[:5]))}{', ...' * (len(names) > 5)}"
        for kind, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    if found:
        warnings.warn(f"load: {'; '.join(found)}", CheckpointWarning, stacklevel=2)
    if isinstance(state, list | tuple):
        return state
    loaded = Loaded(state)
    loaded.missing, loaded.unexpected = missing, unexpected
    return loaded


def origin_of(array: Any) -> int:
    if any(kind.__module__ == "torch" for kind in type(array).__mro__):
        return _TORCH
    return _NUMPY_SCALAR if isinstance(array, np.generic) else _NUMPY


def make_array(origin: int, dtype: str, shape: tuple[int, ...], data: bytearray) -> Any:
    if origin == _TORCH:
        import torch

        kind = getattr(torch, dtype)
        flat = torch.frombuffer(data, dtype=kind) if data else torch.empty(0, dtype=kind)
        return flat.view(shape).clone()
    array = np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)
    return array[()] if origin == _NUMPY_SCALAR else array


def like(given: Any, loaded: Any, updated: dict[int, object] | None) -> Any:
    """A loaded dict, list or tuple, as the container that was given for it.

    With `updated`, it changes that container, and notes it there. One that stands in several
    places is changed only for the first.
    """
    if hasattr(given, "_make") and len(given) == len(loaded):
        return given._make(loaded)
    if updated is None or isinstance(loaded, tuple) or isinstance(given, tuple):
        return loaded
    if id(given) in updated and isinstance(given, list | MutableMapping):
        given = given.copy() if hasattr(given, "copy") else dict(given)
    updated[id(given)] = given
    if isinstance(given, list):
        given[:] = loaded
        return given
    changed = {k: v for k, v in loaded.items() if k not in given.keys() or given[k] is not v}  # noqa: SIM118
    gone = set(given.keys()) - loaded.keys()
    if (changed or gone) and not isinstance(given, MutableMapping):
        return loaded
    for key in gone:
        del given[key]
    for key, value in changed.items():
        given[key] = value
    return given
