"""JAX's meshes, shardings and arrays, to and from shardmesh's."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shardmesh._versions import check_version

check_version(jax)  # Before the imports that an older one lacks.

# ruff: noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec, SingleDeviceSharding

import shardmesh as sm
from shardmesh import _arrays, _core, _names
from shardmesh._jax_checkpoint import load, save, save_async

__all__ = [
    "from_array",
    "from_mesh",
    "from_sharding",
    "load",
    "save",
    "save_async",
    "to_array",
    "to_mesh",
    "to_sharding",
]


def from_mesh(mesh: jax.sharding.Mesh) -> sm.Mesh:
    """The same devices on the same axes."""
    if not isinstance(mesh, jax.sharding.Mesh) or mesh.empty:
        raise sm.InvalidArgumentError(f"from_mesh: {mesh!r} has no devices; give a concrete Mesh")
    _check_job()
    return sm.create_mesh(mesh.shape, devices=_device_names(list(mesh.devices.flat)))


def to_mesh(mesh: sm.Mesh, *, explicit: bool = False) -> jax.sharding.Mesh:
    """The same devices on the same axes, whose type is Auto or Explicit."""
    devices = _find_devices(mesh.device_type(), _names.locate_all(mesh, "to_mesh"))
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(mesh.dim_names)
    grid = np.array(devices, dtype=object).reshape(mesh.shape())
    return jax.sharding.Mesh(grid, tuple(mesh.dim_names), axis_types=types)


def from_sharding(sharding: jax.sharding.Sharding, shape: Sequence[int]) -> sm.Layout:
    """The layout that places an array of this shape as the sharding does."""
    if isinstance(sharding, SingleDeviceSharding):
        _check_job()
        return sm.Layout(sm.Mesh(single_device=_device_names(list(sharding.device_set))[0]))
    if not isinstance(sharding, NamedSharding):
        raise sm.InvalidArgumentError(
            f"from_sharding: a {type(sharding).__name__} names no axes; use jax.device_put with a "
            "NamedSharding first"
        )
    # Since JAX 0.10.2, a spec with unreduced axes cannot be iterated.
    dims = [_axes(entry) for entry in getattr(sharding.spec, "partitions", sharding.spec)]
    return _core.from_jax(from_mesh(sharding.mesh), dims, list(sharding.spec.unreduced), shape)


def to_sharding(
    layout: sm.Layout, shape: Sequence[int], mesh: jax.sharding.Mesh | None = None
) -> jax.sharding.Sharding:
    """A NamedSharding, or a SingleDeviceSharding. Raises, saying why, if there is none that agrees.

    `mesh` is JAX's view of the layout's mesh; give it to keep its axis types.
    """
    own = layout.mesh
    if layout.is_single_device():
        place = _names.locate(own.single_device, "to_sharding")
        return SingleDeviceSharding(_find_devices(own.device_type(), [place])[0])
    dims, unreduced = _core.to_jax(layout, shape)
    made = to_mesh(own, explicit=bool(unreduced))
    if mesh is not None and (
        mesh.axis_names != made.axis_names or not np.array_equal(mesh.devices, made.devices)
    ):
        raise sm.InvalidArgumentError(
            f"to_sharding: {mesh} has other axes or devices than {own!r}; relayout to "
            "from_mesh(mesh) first"
        )
    entries = [
        PartitionSpec.UNCONSTRAINED if axes is None else tuple(axes) or None for axes in dims
    ]
    spec = PartitionSpec(*entries, unreduced=frozenset(unreduced))
    return NamedSharding(made if mesh is None else mesh, spec)


def from_array(array: jax.Array) -> sm.DTensor:
    """A read-only view of the same memory."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise sm.ArgumentTypeError(
            f"from_array: expected a concrete jax.Array, not {type(array).__name__}; call it "
            "outside jit, or use shardmesh.distribute"
        )
    layout = from_sharding(array.sharding, array.shape)
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    components = [shards[device] for device in _local_devices(array.sharding)]
    return sm.pack(components, layout, array.shape, dtype=array.dtype)


def to_array(tensor: sm.DTensor, mesh: jax.sharding.Mesh | None = None) -> jax.Array:
    """An array on the same memory where JAX allows it, so do not write to the tensor afterwards.

    Components that are not dense, or not aligned as JAX needs, are copied.
    """
    if not isinstance(tensor, sm.DTensor):
        raise sm.ArgumentTypeError(
            f"to_array: expected shardmesh's DTensor, not {type(tensor).__name__}"
        )
    dtype = _arrays.numpy_dtype(tensor.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise sm.InvalidArgumentError(
            f"to_array: JAX would narrow {dtype} silently; set jax_enable_x64, or cast it first"
        )
    sharding = to_sharding(tensor.layout, tensor.shape, mesh)
    places = tensor.layout.mesh.local_positions()
    components = dict(zip(places, sm.unpack(tensor), strict=True))
    shards = [
        _to_shard(components[position], device)
        for position, device in zip(sorted(places), _local_devices(sharding), strict=True)
    ]
    return jax.make_array_from_single_device_arrays(tensor.shape, sharding, shards, dtype=dtype)


class _DenseCopy:
    """Exports a copy of a component."""

    def __init__(self, component: sm.Tensor) -> None:
        self._component = component
        self.__dlpack_device__ = component.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        options["copy"] = True
        return self._component.__dlpack__(**options)


def _to_shard(component: sm.Tensor, device: jax.Device) -> jax.Array:
    if device.platform == "cpu" or component.nbytes == 0:
        # DLPack cannot say which of JAX's CPU devices is meant.
        return jax.device_put(component.numpy(), device, may_alias=True)
    dense, step = component.data_ptr() % 256 == 0, 1
    for size, stride in zip(component.shape[::-1], component.strides[::-1], strict=True):
        dense, step = dense and stride == step, step * size
    return jax.dlpack.from_dlpack(component if dense else _DenseCopy(component), device=device)


def _axes(entry: Any) -> list[str] | None:
    if entry is PartitionSpec.UNCONSTRAINED:
        return None
    return [entry] if isinstance(entry, str) else list(entry or ())


def _check_job() -> None:
    if jax.process_count() > 1:
        advice = "call shardmesh.initialize with JAX's process index and count"
        _names.check_job("shardmesh.jax", jax.process_index(), jax.process_count(), advice)


def _local_devices(sharding: jax.sharding.Sharding) -> list[jax.Device]:
    """In the order of their positions."""
    devices = (
        sharding.mesh.devices.flat if isinstance(sharding, NamedSharding) else sharding.device_set
    )
    return [device for device in devices if device.process_index == jax.process_index()]


def _places(platform: str) -> dict[jax.Device, tuple[int, int]]:
    """The process and the index that shardmesh has for each of JAX's devices."""
    alone = jax.process_count() == 1
    return {
        device: (
            sm.client_id() if alone else process,
            # A lone process numbers its GPUs as CUDA does.
            device.local_hardware_id if platform == "gpu" and sm.num_clients() == 1 else index,
        )
        for process in range(jax.process_count())
        for index, device in enumerate(jax.local_devices(process, platform))
    }


def _device_names(devices: Sequence[jax.Device]) -> list[str]:
    platform = devices[0].platform
    if platform not in ("cpu", "gpu"):
        raise sm.InvalidArgumentError(f"JAX: the devices are {platform}; use CPUs or CUDA GPUs")
    places = _places(platform)
    return [_names.device_name(places[d][0], platform.upper(), places[d][1]) for d in devices]


def _find_devices(device_type: str, wanted: Sequence[tuple[int, int]]) -> list[jax.Device]:
    _check_job()
    try:
        known = {place: device for device, place in _places(device_type.lower()).items()}
    except RuntimeError as error:
        raise sm.UnavailableError(f"JAX: there are no {device_type} devices: {error}") from None
    for process, index in wanted:
        if (process, index) not in known:
            raise sm.InvalidArgumentError(
                f"JAX: there is no {device_type}:{index} in process {process}; use the devices of "
                "jax.devices(), or for more CPUs set jax_num_cpu_devices"
            )
    if len(set(wanted)) < len(wanted):
        raise sm.InvalidArgumentError("JAX: the mesh lists a device twice; list each once")
    return [known[place] for place in wanted]
