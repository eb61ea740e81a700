"""Rows to columns on 8 logical CPU devices: 4096x4096 float32, and many small tensors."""

import concurrent.futures
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from common import Row, host_seconds, take_turns

import shardmesh as sm

DEVICES = 8
WHOLE = np.random.default_rng(0).random((4096, 4096), np.float32)
# The work, and a function that makes the shards of its result into arrays.
Contender = tuple[Callable[[], Any], Callable[[Any], list[Any]]]


def with_shardmesh(allocating: bool) -> Contender:
    mesh = sm.create_mesh({"x": DEVICES})
    source = sm.distribute(WHOLE, sm.Layout(["x", None], mesh))
    out = sm.zeros(WHOLE.shape, "float32", sm.Layout([None, "x"], mesh))
    return lambda: sm.relayout(source, out.layout, out=None if allocating else out), sm.unpack


def with_numpy(allocating: bool) -> Contender:
    pieces = [np.hsplit(shard.copy(), DEVICES) for shard in np.vsplit(WHOLE, DEVICES)]
    outs = [np.zeros(shard.shape, shard.dtype) for shard in np.hsplit(WHOLE, DEVICES)]
    return lambda: [
        np.concatenate([p[k] for p in pieces], out=None if allocating else out)
        for k, out in enumerate(outs)
    ], list


def with_jax() -> Contender:
    import jax

    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    rows, columns = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in [("x", None), (None, "x")])
    source = jax.device_put(WHOLE, rows)
    move = jax.jit(lambda array: array, out_shardings=columns)
    return lambda: move(source).block_until_ready(), lambda array: [
        s.data for s in array.addressable_shards
    ]


def with_tensorflow() -> Contender:
    tf: Any = importlib.import_module("tensorflow")
    dtensor = tf.experimental.dtensor
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * DEVICES
    )
    mesh = dtensor.create_mesh([("x", DEVICES)], device_type="CPU")
    rows, columns = (
        dtensor.Layout(specs, mesh) for specs in [["x", "unsharded"], ["unsharded", "x"]]
    )
    source = dtensor.pack([tf.constant(shard) for shard in np.vsplit(WHOLE, DEVICES)], rows)

    # Unpacking waits for the result.
    return lambda: dtensor.unpack(dtensor.relayout(source, columns)), list


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "shardmesh": lambda: with_shardmesh(allocating=True),
    "shardmesh, out=": lambda: with_shardmesh(allocating=False),
    "numpy": lambda: with_numpy(allocating=True),
    "numpy, out=": lambda: with_numpy(allocating=False),
    "jax": with_jax,
    "tensorflow": with_tensorflow,
}


def seconds_of(name: str) -> float:
    work, shards = CONTENDERS[name]()
    seconds = host_seconds(work, 5, 15)
    if not np.array_equal(np.hstack([np.asarray(shard) for shard in shards(work())]), WHOLE):
        raise AssertionError(f"wrong values from {name}")
    return seconds


def memcpy_seconds(threads: int) -> float:
    """Each thread repeats its part, so that Python's cost of starting them counts for little."""
    repeats = 20

    def copy(out: Any, part: Any) -> None:
        for _ in range(repeats):
            np.copyto(out, part)

    parts = np.array_split(WHOLE, threads)
    outs = np.array_split(np.ones_like(WHOLE), threads)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        return host_seconds(lambda: list(pool.map(copy, outs, parts)), 1) / repeats


def peer_seconds(name: str) -> float:
    """A process for each, since they fix their devices at start-up and keep threads spinning."""
    quiet = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "3"}
    return float(subprocess.check_output([sys.executable, __file__, name], env=os.environ | quiet))


def many_small_tensors() -> Iterator[Row]:
    mesh = sm.create_mesh({"x": DEVICES})
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
    values = WHOLE.reshape(-1, 16, 16)[:18000]
    sources = {f"t{k}": sm.distribute(each, rows) for k, each in enumerate(values)}
    outs = {name: sm.zeros((16, 16), "float32", columns) for name in sources}
    transfer = sm.Transfer(sources, outs)

    def run_transfer() -> Any:
        transfer.run()
        return outs

    def check(way: str, result: Any) -> None:
        for tensor, expected in zip(result.values(), values, strict=True):
            for shard, part in zip(sm.unpack(tensor), np.hsplit(expected, DEVICES), strict=True):
                array = np.from_dlpack(shard)
                if not np.array_equal(array, part):
                    raise AssertionError(f"wrong values from {way}")
                array[...] = 0

    ways: dict[str, Callable[[], object]] = {
        "new results": lambda: sm.relayout(sources, columns),
        "out=": lambda: sm.relayout(sources, out=outs),
        "Transfer": run_transfer,
    }
    seconds = take_turns(ways, 3, int, check, repeats=5)
    for way in ways:
        goal = None if way == "Transfer" else 0.1
        worst = {"worst": seconds[f"{way}, worst"]}
        yield Row(f"18,000 tensors of 16x16, {way}", seconds[way], "s", goal, beside=worst)


def run(_slow_peers: bool) -> Iterator[Row]:
    threads = int(os.environ.get("SHARDMESH_NUM_THREADS", min(len(os.sched_getaffinity(0)), 16)))
    ours, limit = seconds_of("shardmesh, out="), memcpy_seconds(threads)
    beside = {"ms": ours * 1e3, "memcpy ms": limit * 1e3}
    yield Row(f"out=, over memcpy, {threads} threads", ours / limit, "x copy", 1.2, beside=beside)
    peer = peer_seconds("numpy, out=")
    yield Row("out=, over NumPy", peer / ours, "x faster", None, 1.5, {"numpy ms": peer * 1e3})

    ours, peers = seconds_of("shardmesh"), {}
    for name in ["numpy", "jax", "tensorflow"]:
        if importlib.util.find_spec(name) is None:
            print(f"{name}: skipped, it is not installed")
        else:
            peers[f"{name} ms"] = peer_seconds(name) * 1e3
    ratio = min(peers.values()) / 1e3 / ours
    yield Row(
        "new results, over the best peer", ratio, "x faster", None, 1.5, {"ms": ours * 1e3} | peers
    )
    yield from many_small_tensors()


if __name__ == "__main__":
    print(seconds_of(sys.argv[1]))
