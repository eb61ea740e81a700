"""Reshards GPT-2 from 8-way FSDP to 2x4 tensor parallelism and back, and checks every bit.

python examples/reshard_gpt2.py [--device GPU] [--real]
"""

import argparse
import time
from typing import Any

import gpt2
import numpy as np
from numpy.typing import NDArray

import shardmesh as sm

Arrays = dict[str, NDArray[Any]]


def random_weights() -> Arrays:
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in gpt2.shapes().items()}


def real_weights() -> Arrays:
    from safetensors.numpy import load_file

    stored = load_file(gpt2.download())
    return {name: stored[name] for name in gpt2.shapes()}


def check(tensors: dict[str, sm.DTensor], weights: Arrays) -> None:
    """Compares each device's shard with the same indices of the whole weight."""
    for name, tensor in tensors.items():
        for position, shard in enumerate(sm.unpack(tensor)):
            expected = weights[name]
            for dim, ranges in enumerate(tensor.layout.shard_ranges(tensor.shape, position)):
                parts = [expected[(slice(None),) * dim + (slice(*r),)] for r in ranges]
                expected = np.concatenate(parts, dim)
            if not np.array_equal(shard.numpy().view(np.uint32), expected.view(np.uint32)):
                raise AssertionError(f"{name} is wrong on {shard.device}")


def reshard(
    title: str, tensors: dict[str, sm.DTensor], layouts: dict[str, sm.Layout], weights: Arrays
) -> dict[str, sm.DTensor]:
    result = sm.relayout(tensors, layouts)
    check(result, weights)

    sm.relayout(tensors, out=result)  # Plans, so that the next call is warm.
    sm.synchronize()
    start = time.perf_counter()
    sm.relayout(tensors, out=result)
    sm.synchronize()
    seconds = time.perf_counter() - start
    check(result, weights)

    plans = [sm.plan(t.shape, t.dtype, t.layout, layouts[name]) for name, t in tensors.items()]
    moved = sum(sum(plan.bytes_received) for plan in plans)
    written = sum(shard.nbytes for tensor in result.values() for shard in sm.unpack(tensor))
    print(
        f"{title}: {moved / 1e6:.1f} MB moved between devices, {written / 1e6:.1f} MB written,"
        f" {seconds * 1e3:.2f} ms; every bit is right"
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["CPU", "GPU"], help="the default is GPU if any")
    parser.add_argument("--real", action="store_true", help="download the real weights (548 MB)")
    arguments = parser.parse_args()
    device_type = arguments.device or ("GPU" if sm.num_gpus() > 0 else "CPU")
    if device_type == "GPU" and 0 < sm.num_gpus() < 8:
        sm.set_logical_gpus(8)

    fsdp = gpt2.fsdp(sm.create_mesh({"fsdp": 8}, device_type))
    tensor_parallel = gpt2.tensor_parallel(sm.create_mesh({"dp": 2, "tp": 4}, device_type))
    weights = real_weights() if arguments.real else random_weights()
    size = sum(weight.nbytes for weight in weights.values())
    kind = "real" if arguments.real else "random"
    print(f"GPT-2, {len(weights)} {kind} tensors, {size / 1e6:.1f} MB, on 8 {device_type} devices")

    tensors = {name: sm.distribute(weight, fsdp[name]) for name, weight in weights.items()}
    tensors = reshard("FSDP to tensor parallel", tensors, tensor_parallel, weights)
    reshard("and back", tensors, fsdp, weights)


if __name__ == "__main__":
    main()
