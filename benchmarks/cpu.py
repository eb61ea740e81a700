"""4096x4096 float32, rows to columns on 8 logical CPU devices."""

import concurrent.futures
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from common import Row, host_seconds

import shardmesh as sm

DEVICES = 8
WHOLE = np.random.default_rng(0).random((4096, 4096), np.float32)
# The work, and a function that makes the shards of its result into arrays.
Contender = tuple[Callable[[], Any], Callable[[Any], list[Any]]]


def with_shardmesh() -> Contender:
    mesh = sm.create_mesh({"x": DEVICES})
    source = sm.distribute(WHOLE, sm.Layout(["x", None], mesh))
    out = sm.zeros(WHOLE.shape, "float32", sm.Layout([None, "x"], mesh))
    return lambda: sm.relayout(source, out=out), sm.unpack


def with_numpy() -> Contender:
    pieces = [np.hsplit(shard.copy(), DEVICES) for shard in np.vsplit(WHOLE, DEVICES)]
    outs = [np.zeros(shard.shape, shard.dtype) for shard in np.hsplit(WHOLE, DEVICES)]
    return lambda: [
        np.concatenate([p[k] for p in pieces], out=out) for k, out in enumerate(outs)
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


CONTENDERS = {
    "shardmesh": with_shardmesh,
    "numpy": with_numpy,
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


def run(_slow_peers: bool) -> Iterator[Row]:
    threads = int(os.environ.get("SHARDMESH_NUM_THREADS", min(len(os.sched_getaffinity(0)), 16)))
    ours, limit = seconds_of("shardmesh"), memcpy_seconds(threads)
    yield Row(
        f"over memcpy, {threads} threads", ours / limit, "x copy", 1.2, beside={"ms": ours * 1e3}
    )
    peers = {}
    for name in ["numpy", "jax", "tensorflow"]:
        if importlib.util.find_spec(name) is None:
            print(f"{name}: skipped, it is not installed")
            continue
        # A process for each, since they fix their devices at start-up and keep threads spinning.
        command = [sys.executable, __file__, name]
        env = os.environ | {
            "CUDA_VISIBLE_DEVICES": "",
            "JAX_PLATFORMS": "cpu",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }
        peers[f"{name} ms"] = float(subprocess.check_output(command, env=env)) * 1e3
    yield Row("over the best peer", min(peers.values()) / 1e3 / ours, "x faster", None, 1.5, peers)


if __name__ == "__main__":
    print(seconds_of(sys.argv[1]))
