"""Mesh and Layout from Python: beside TensorFlow's own classes, and near the limits."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import Row, host_seconds

import shardmesh as sm
from shardmesh import dtensor_device


def cases(library: Any, side: int) -> dict[str, Callable[[], Any]]:
    """Each call on a square mesh, with one library's classes."""
    mesh_text = dtensor_device.Mesh(f"x={side},y={side}@GPU").to_string()
    layout_text = f"sharding_specs:x,unsharded,y, mesh:{mesh_text}"
    mesh, twin_mesh = (library.Mesh(mesh_str=mesh_text) for _ in range(2))
    layout, twin = (library.Layout(layout_str=layout_text) for _ in range(2))
    static, specs, proto = library.LayoutType.STATIC, layout.sharding_specs, layout.as_proto()
    shape = (4096, 3, 4096)
    return {
        "parse a mesh": lambda: library.Mesh(mesh_str=mesh_text),
        "parse a layout": lambda: library.Layout(layout_str=layout_text),
        "layout from specs": lambda: library.Layout(static, specs, mesh),
        "layout from a proto": lambda: library.Layout(layout_proto=proto),
        "layout to a proto": layout.as_proto,
        "print a mesh": mesh.to_string,
        "print a layout": layout.to_string,
        "compare equal meshes": lambda: mesh == twin_mesh,
        "compare equal layouts": lambda: layout == twin,
        "local shape": lambda: layout.local_shape_from_global_shape(shape),
        "global shape": lambda: layout.global_shape_from_local_shape(shape),
    }


def plain(result: Any) -> Any:
    """What is equal between the two libraries' results."""
    for method in ("to_string", "SerializeToString"):
        if hasattr(result, method):
            return getattr(result, method)()
    return result


def run(with_peers: bool) -> Iterator[Row]:
    tensorflow = None
    if with_peers and importlib.util.find_spec("tensorflow"):
        tensorflow = importlib.import_module("tensorflow.python._pywrap_dtensor_device")
    for side, calls in [(2, 2000), (32, 40)]:
        theirs = cases(tensorflow, side) if tensorflow else {}
        for name, call in cases(dtensor_device, side).items():
            case = f"{name}, {side * side} devices"
            if not theirs:
                yield Row(case, 1e6 * host_seconds(call, calls), "us")
                continue
            assert plain(call()) == plain(theirs[name]()), case
            # The two take turns, so that a busy spell on the machine slows both.
            turns = [[host_seconds(c, calls, 1) for c in (call, theirs[name])] for _ in range(9)]
            micros, peer = (1e6 * min(times) for times in zip(*turns, strict=True))
            beside = {"us": micros, "TensorFlow us": peer}
            yield Row(case, micros / peer, "x TF", at_most=1, beside=beside)


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def cost(call: Callable[[], object]) -> tuple[float, int]:
    """The median processor seconds of one call, and its peak memory."""
    samples = []
    for _ in range(3):
        ctypes.CDLL(None).malloc_trim(0)  # Small calls start on fresh pages, as large ones must.
        Path("/proc/self/clear_refs").write_text("5")
        before, start = resident_bytes("VmRSS"), time.process_time()
        call()
        samples.append((time.process_time() - start, resident_bytes("VmHWM") - before))
    return sorted(samples)[1]


def work_on(devices: int) -> dict[str, Callable[[], object]]:
    short = f"x={devices // 4},y=4:[x*y]"
    layout = sm.Layout(short)
    text, wire = layout.to_string(), layout.as_proto().SerializeToString()
    sizes = f"x={devices}:[x(sizes={'+'.join('3' * devices)})]"
    return {
        "short form": lambda: sm.Layout(short),
        "TensorFlow's text": lambda: sm.Layout(text),
        "proto": lambda: sm.Layout(wire),
        "explicit sizes": lambda: sm.Layout(sizes).shard_shape([3 * devices], 0),
        "printing": layout.to_string,
    }


def refuse(text: str | bytes) -> None:
    with contextlib.suppress(sm.InvalidArgumentError):
        raise AssertionError(f"{sm.Mesh(text)} was accepted")


def limits(with_peers: bool) -> Iterator[Row]:
    """Growth below the limits, and the cost of a refusal past them."""
    small, large = work_on(100_000), work_on(1_000_000)
    for name in small:
        (seconds, grown), (more_seconds, more_grown) = cost(small[name]), cost(large[name])
        beside = {"x memory": more_grown / grown, "s": more_seconds, "MB": more_grown / 1e6}
        case = f"{name}, 10^6 over 10^5 devices"
        yield Row(case, more_seconds / seconds, "x time", at_most=20, beside=beside)
    inputs: dict[str, str | bytes] = {
        "|x=-1|*CPU": "|x=-1|*CPU",
        "4 x 10^18 devices": "|x=2000000000,y=2000000000|*CPU",
        "10^8 ids as text": "|x=1048576|" + "0," * 10**8 + "0||",
        "10^8 axes as a proto": b"\x0a\x00" * 10**8,
        "300 MB of text": "x" * 300_000_000,
    }
    for name, text in inputs.items():
        seconds, grown = cost(functools.partial(refuse, text))
        yield Row(f"refuse {name}", seconds, "s", at_most=1, beside={"MB": grown / 1e6})
