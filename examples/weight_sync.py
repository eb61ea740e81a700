"""Syncs GPT-2-shaped weights from 4 trainer ranks to 2 inference ranks, as RL does at every step.

    mpirun -n 6 python examples/weight_sync.py [--device GPU]

|           | Ranks | Layout          | Dtype    | Q, K, V  | Matrices          |
|-----------|-------|-----------------|----------|----------|-------------------|
| Trainer   | 0-3   | FSDP            | float32  | Separate | (outputs, inputs) |
| Inference | 4-5   | Tensor parallel | bfloat16 | Fused    | (inputs, outputs) |

One Transfer bridges all these differences, and writes into the memory that inference reads.
"""

import argparse
import functools
import time
import zlib
from typing import Any

import gpt2
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import shardmesh as sm

TRAINERS, SERVERS = [0, 1, 2, 3], [4, 5]


def trainer_names(name: str) -> list[str]:
    """The trainer's parameters that make up one of inference's."""
    if "c_attn" not in name:
        return [name]
    return [name.replace("c_attn", f"{part}_proj") for part in "qkv"]


def as_the_trainer_sees(weights: dict[str, sm.DTensor]) -> dict[str, sm.DTensor]:
    """Views of inference's memory, with the trainer's names and shapes."""
    views: dict[str, sm.DTensor] = {}
    for name, weight in weights.items():
        view = sm.transpose(weight) if name.startswith("h.") else weight
        parts = sm.unfuse(view, 0) if "c_attn" in name else [view]
        views.update(zip(trainer_names(name), parts, strict=True))
    return views


def trained(name: str, shape: tuple[int, ...], step: int) -> NDArray[Any]:
    """Stands in for training: values that inference can work out too, to check them."""
    random = np.random.default_rng([zlib.crc32(name.encode()), step])
    factors = [random.standard_normal(size, np.float32) for size in shape]
    return functools.reduce(np.multiply.outer, factors)


def check(weights: dict[str, sm.DTensor], shapes: dict[str, tuple[int, ...]], step: int) -> None:
    for name, weight in weights.items():
        expected = np.concatenate([trained(n, shapes[n], step) for n in trainer_names(name)])
        expected = expected.T if name.startswith("h.") else expected
        if weight.numpy().tobytes() != expected.astype(ml_dtypes.bfloat16).tobytes():
            raise AssertionError(f"{name} is wrong after step {step}")


def run(device_type: str, layers: int, steps: int) -> int:
    """Returns the bytes that this rank sent in one sync."""
    sm.initialize()
    if sm.num_clients() != len(TRAINERS + SERVERS):
        raise SystemExit(f"there are {sm.num_clients()} ranks; launch with mpirun -n 6")
    trainers = sm.create_mesh({"fsdp": 4}, device_type, clients=TRAINERS)
    servers = sm.create_mesh({"tp": 2}, device_type, clients=SERVERS)

    # Every rank describes both sides. It gets memory only for the shards that it holds.
    layouts = gpt2.tensor_parallel(servers)
    weights = {
        name: sm.empty(shape, "bfloat16", layouts[name])
        for name, shape in gpt2.shapes().items()
        if not name.startswith("h.") or int(name.split(".")[1]) < layers
    }
    views = as_the_trainer_sees(weights)
    shapes = {name: view.shape for name, view in views.items()}
    parameters = {
        name: sm.empty(shape, "float32", sm.Layout.batch_sharded(trainers, "fsdp", len(shape)))
        for name, shape in shapes.items()
    }
    sync = sm.Transfer(parameters, views)

    everyone, sent = sm.create_mesh({"all": 6}, device_type), 0
    for step in range(steps):
        if sm.client_id() in TRAINERS:
            for name, parameter in parameters.items():
                values = sm.distribute(trained(name, shapes[name], step), parameter.layout)
                sm.relayout(values, out=parameter)

        sm.barrier(everyone)
        start, before = time.perf_counter(), sm.stats()["bytes_sent"]
        sync.run()
        sm.synchronize()
        seconds, sent = time.perf_counter() - start, sm.stats()["bytes_sent"] - before

        if sm.client_id() in SERVERS:
            check(weights, shapes, step)
        if sm.client_id() == SERVERS[0]:
            print(f"step {step}: {len(views)} tensors arrived in {seconds:.3f} s, bit for bit")
    return sent


def main() -> None:
    parser = argparse.ArgumentParser(description="Syncs weights from a trainer to inference.")
    parser.add_argument("--device", choices=["CPU", "GPU"], type=str.upper, default="CPU")
    parser.add_argument("--layers", type=int, default=gpt2.LAYERS)
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    run(arguments.device, arguments.layers, arguments.steps)


if __name__ == "__main__":
    main()
