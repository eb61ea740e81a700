"""A drop-in for TensorFlow's `_pywrap_dtensor_device`.

`context` is ignored, and may be None. `device` is either handle from `Allocate`. Meshes and layouts
may be text, bytes of text, or objects.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shardmesh import _core
from shardmesh._arrays import as_plain_numpy
from shardmesh._core import DTensorDevice, Layout, LayoutType, Mesh, SparseDTensor
from shardmesh._errors import (
    ArgumentTypeError,
    InternalError,
    InvalidArgumentError,
    UnimplementedError,
)
from shardmesh._everyday import is_dtensor
from shardmesh._iterator import DistributedIterator

__all__ = [
    "AddMesh",
    "Allocate",
    "ClearTPUCoreIDs",
    "DTensorDevice",
    "ExperimentalClearDefaultLayout",
    "ExperimentalClearDefaultMesh",
    "ExperimentalSetDefaultLayout",
    "ExperimentalSetDefaultMesh",
    "FetchLayout",
    "GetStats",
    "GetTPUCoreIDs",
    "InternalError",
    "InvalidArgumentError",
    "IsDTensor",
    "IsSparseDTensor",
    "Layout",
    "LayoutType",
    "Mesh",
    "Pack",
    "SetIteratorElementLayouts",
    "SetTPUCoreIDs",
    "SetTPUTopology",
    "TPUCoreIDsToLocations",
    "TPUCoreLocationsToIDs",
    "UnimplementedError",
    "Unpack",
]


def _text(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _checked(device: object) -> DTensorDevice:
    if not isinstance(device, DTensorDevice):
        raise ArgumentTypeError(f"the device must come from Allocate, not be {device!r}")
    return device


def _is_on(value: object, device: object) -> bool:
    own = _checked(device)
    return is_dtensor(value) and getattr(value, "device", own) is own


def _is_tensor(operation: str, value: object, device: object) -> bool:
    """Whether `value` is a tensor at all. Raises for one that is not on the device."""
    if _is_on(value, device):
        return True
    if is_dtensor(value):
        raise InvalidArgumentError(f"{operation}: the tensor is on another device; pass that one")
    if hasattr(value, "__dlpack__") or hasattr(value, "__array__"):
        raise InvalidArgumentError(
            f"{operation}: a {type(value).__name__} is not a DTensor; Pack or distribute it first"
        )
    return False


def _as_tensorflow_would(value: Any) -> Any:
    """Python's own numbers become int32, if they fit, and float32."""
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if type(first) not in (int, float, list, tuple):
        return value
    array = as_plain_numpy(value, "Pack")
    if array.dtype == np.float64:
        return array.astype(np.float32)
    narrow = array.astype(np.int32) if array.dtype == np.int64 else array
    return narrow if np.array_equal(narrow, array) else array


def Allocate(
    name: str, is_async: bool, in_flight_limit: int, /
) -> tuple[DTensorDevice, DTensorDevice]:
    """A new device, twice, where TensorFlow gives two capsules.

    `relayout` runs its tensors on it. If it is asynchronous, that returns a `PendingDTensor`, and
    waits only while `in_flight_limit` operations are unfinished (0: never).
    """
    device = DTensorDevice(name, is_async, in_flight_limit)
    return device, device


def AddMesh(device: DTensorDevice, mesh: str | bytes | Mesh, is_host_mesh: bool, /) -> None:
    """Registers a mesh, and with `is_host_mesh` its CPU twin. The first is the default mesh."""
    _checked(device).add_mesh(Mesh(_text(mesh)), is_host_mesh)


def Pack(
    context: object,
    components: Iterable[Any],
    layout: str | bytes | Layout,
    device: DTensorDevice,
    is_sparse: bool,
    /,
) -> Any:
    """Joins equally shaped components, one for each local device.

    Sparse ones come as all the indices, then all the values, then all the dense shapes.
    """
    arrays = list(components)
    third = len(arrays) // 3
    for i in range(third, 2 * third) if is_sparse else range(len(arrays)):
        arrays[i] = _as_tensorflow_would(arrays[i])
    if is_sparse:
        arrays[2 * third :] = [np.asarray(shape) for shape in arrays[2 * third :]]
    return _checked(device).pack(arrays, Layout(_text(layout)), is_sparse)


def Unpack(context: object, tensor: Any, device: DTensorDevice, /) -> list[Any]:
    """Views of the local components, in the order that `Pack` takes."""
    if not _is_tensor("Unpack", tensor, device):
        raise ArgumentTypeError(
            f"Unpack: a {type(tensor).__name__} is not a tensor; give a DTensor"
        )
    if not isinstance(tensor, SparseDTensor):
        return list(_core.unpack(tensor))
    parts = _core.unpack(tensor)
    shapes = [np.array(shape, np.int64) for _, _, shape in parts]
    return [part[0] for part in parts] + [part[1] for part in parts] + [_view(s) for s in shapes]


def _view(array: Any) -> _core.Tensor:
    return _core.unpack(_core.pack([array], Layout(Mesh(single_device="CPU:0"))))[0]


def FetchLayout(context: object, tensor: Any, device: DTensorDevice, /) -> str | None:
    """The layout's text, or None for what is not a tensor."""
    return str(tensor.layout.to_string()) if _is_tensor("FetchLayout", tensor, device) else None


def IsDTensor(context: object, value: object, device: DTensorDevice, /) -> bool:
    """Whether `value` is a DTensor of this device, or one that belongs to no device."""
    return _is_on(value, device)


def IsSparseDTensor(context: object, value: object, device: DTensorDevice, /) -> bool:
    """Whether `value` is a sparse DTensor. Raises for a tensor that is not on the device."""
    return _is_tensor("IsSparseDTensor", value, device) and isinstance(value, SparseDTensor)


def GetStats(context: object, device: DTensorDevice, /) -> dict[str, int]:
    """The device's counters: TensorFlow's for its caches, and those of `shardmesh.stats`.

    `function_manager.hit` and `.miss` count the calls that found a plan, and that made one.
    `function_manager.size` and `kernel_cache.size` count cached plans, and `device_cache.size`
    registered meshes. `in_flight` and `peak_in_flight` count unfinished asynchronous operations.
    """
    return _checked(device).stats()


def SetIteratorElementLayouts(
    context: object,
    iterator: DistributedIterator,
    layouts: Iterable[str | bytes | Layout],
    device: DTensorDevice,
    /,
) -> None:
    """Sets the layouts of the flattened elements of a `DistributedIterator`'s later batches."""
    _checked(device)
    if not isinstance(iterator, DistributedIterator):
        raise ArgumentTypeError(
            f"SetIteratorElementLayouts: a {type(iterator).__name__} has no elements; give a "
            "DistributedIterator"
        )
    iterator.set_element_layouts([Layout(_text(layout)) for layout in layouts])


def ExperimentalSetDefaultMesh(device: DTensorDevice, mesh: str | bytes | Mesh, /) -> None:
    """New tensors of the device that name no layout are replicated on `mesh`."""
    _checked(device).set_default_mesh(Mesh(_text(mesh)))


def ExperimentalClearDefaultMesh(device: DTensorDevice, /) -> None:
    """Goes back to the first mesh that was added."""
    _checked(device).set_default_mesh(None)


def ExperimentalSetDefaultLayout(device: DTensorDevice, layout: str | bytes | Layout, /) -> None:
    """New tensors of the device that name no layout get `layout`."""
    _checked(device).set_default_layout(Layout(_text(layout)))


def ExperimentalClearDefaultLayout(device: DTensorDevice, /) -> None:
    """Goes back to the default mesh."""
    _checked(device).set_default_layout(None)


def SetTPUTopology(device: DTensorDevice, bounds: Sequence[int], /) -> None:
    """Declares a torus: the chips along x, y and z, and the cores on a chip. Not in TensorFlow."""
    _checked(device).tpu_cores.set_topology(bounds)


def SetTPUCoreIDs(device: DTensorDevice, mesh_name: str, ids: Sequence[int], /) -> None:
    """Stores a mesh's core ids, once. The empty name is the default, and may be set again."""
    _checked(device).tpu_cores.set_ids(mesh_name, ids)


def GetTPUCoreIDs(device: DTensorDevice, mesh_name: str, /) -> list[int]:
    """A mesh's core ids, or else the default ones. Not in TensorFlow."""
    return _checked(device).tpu_cores.ids(mesh_name)


def ClearTPUCoreIDs(device: DTensorDevice, /) -> None:
    """Forgets the core ids of every mesh."""
    _checked(device).tpu_cores.clear_ids()


def TPUCoreIDsToLocations(
    context: object, device: DTensorDevice, ids: Sequence[int], /
) -> list[list[int]]:
    """[x, y, z, core] of each id. Ids count the cores of a chip first, then x, y and z."""
    return _checked(device).tpu_cores.locations_of(ids)


def TPUCoreLocationsToIDs(
    context: object, device: DTensorDevice, locations: Sequence[Sequence[int]], /
) -> list[int]:
    """The inverse of `TPUCoreIDsToLocations`."""
    return _checked(device).tpu_cores.ids_at(locations)
