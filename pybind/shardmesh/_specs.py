"""TensorFlow's ways to name a device and an axis."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from shardmesh._errors import ArgumentTypeError


class MeshDimension(NamedTuple):
    """One axis of a mesh."""

    name: str
    size: int


def device_names(devices: Iterable[Any]) -> list[str]:
    """From names, or TensorFlow's `DeviceSpec`s or `LogicalDevice`s."""
    names = [
        device.to_string() if hasattr(device, "to_string") else getattr(device, "name", device)
        for device in devices
    ]
    if isinstance(devices, str) or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"devices must be a list of names or DeviceSpecs, not {devices!r}")
    return names
