"""The distributed iterator's Python side: nested batches, and arrays that are read in parts."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmesh._core import FlatIterator, Layout
from shardmesh._errors import ArgumentTypeError, InvalidArgumentError


def _map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Visits tuples and lists in order, and dicts by sorted key, as TensorFlow flattens them."""
    if isinstance(nest, Mapping):
        mapped = {key: _map_leaves(function, nest[key]) for key in sorted(nest)}
        return {key: mapped[key] for key in nest}
    if isinstance(nest, tuple | list):
        items = [_map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)


def _flatten(nest: Any) -> tuple[list[Any], Any]:
    """The leaves, and the nest with None in their places."""
    leaves: list[Any] = []
    return leaves, _map_leaves(leaves.append, nest)


def _read_part(array: Any, ranges: list[list[tuple[int, int]]], *index: slice) -> NDArray[Any]:
    if len(index) == len(ranges):
        return np.asarray(array[index])
    parts = [_read_part(array, ranges, *index, slice(*pair)) for pair in ranges[len(index)]]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=len(index))


def _as_element(leaf: Any) -> Any:
    sliced = all(hasattr(leaf, name) for name in ("shape", "dtype", "__getitem__"))
    if sliced and not isinstance(leaf, np.generic) and not hasattr(leaf, "__dlpack__"):
        return leaf.shape, leaf.dtype, functools.partial(_read_part, leaf)
    return leaf


class _Reader:
    """Flattens each batch, and holds all to one structure."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self.structure: Any = ...

    def expect(self, structure: Any, what: str) -> None:
        if self.structure is ...:
            self.structure = structure
        if structure != self.structure:
            raise InvalidArgumentError(
                f"DistributedIterator: {what} the structure {structure!r} in place of "
                f"{self.structure!r}; nest every batch and the layouts alike"
            )

    def __call__(self) -> list[Any] | None:
        try:
            batch = next(self._batches)
        except StopIteration:
            return None
        leaves, structure = _flatten(batch)
        self.expect(structure, "a batch has")
        return [_as_element(leaf) for leaf in leaves]


class DistributedIterator(Iterator[Any]):
    """Yields each batch with a DTensor in place of each array, and prefetches to the devices.

    A batch is an array, or tuples, lists and dicts of them, and batches may differ in shape. Every
    process iterates over the same whole batches, and reads only its own shards. An array without
    DLPack, such as an HDF5 dataset, is sliced for them. An error is raised in the turn of its
    batch, and the iterator then goes on.

    Args:
        batches: Runs on the caller's thread, once the previous batch is copied, so it may reuse its
            memory. Slow loading belongs in a loader with workers of its own.
        layouts: Nested as a batch is. Without them, the default mesh or layout applies.
        prefetch: How many batches are read ahead of the one that is returned.
    """

    def __init__(self, batches: Iterable[Any], layouts: Any = None, *, prefetch: int = 2) -> None:
        self._reader = _Reader(batches)
        self._flat = FlatIterator(self._reader, prefetch)
        self._turn = threading.Lock()
        if layouts is not None:
            leaves, structure = _flatten(layouts)
            self._reader.expect(structure, "the layouts have")
            self.set_element_layouts(leaves)

    def set_element_layouts(self, layouts: Iterable[Layout]) -> None:
        """Sets the layouts of a batch's arrays, flattened with dicts by sorted key."""
        layouts = list(layouts)
        for layout in layouts:
            if not isinstance(layout, Layout):
                raise ArgumentTypeError(
                    f"DistributedIterator: a layout must be a Layout, not {type(layout).__name__}"
                )
        with self._turn:
            self._flat.set_element_layouts(layouts)

    def __next__(self) -> Any:
        with self._turn:
            tensors = self._flat.next()
        if tensors is None:
            raise StopIteration
        tensors.reverse()
        return _map_leaves(lambda _: tensors.pop(), self._reader.structure)
