"""Loads real GPT-2 from its Hugging Face file straight into 4-way tensor parallelism, and runs it.

    python examples/gpt2_tensor_parallel.py               # One process with four devices.
    mpirun -n 4 python examples/gpt2_tensor_parallel.py   # Each rank reads only its own shards.

The arithmetic is NumPy's. The logits are compared with those of the unsharded model.
"""

from collections.abc import Callable
from typing import Any

import gpt2
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import shardmesh as sm

Array = NDArray[Any]
Weights = dict[str, Array]

PROMPT = [16, 11, 362, 11, 513, 11, 604, 11]  # "1, 2, 3, 4,"
HEAD = gpt2.WIDTH // gpt2.HEADS


def normalize(x: Array, w: Weights, name: str) -> Array:
    scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return np.asarray(scaled * w[f"{name}.weight"] + w[f"{name}.bias"])


def attention(x: Array, w: Weights, name: str) -> Array:
    """The contribution of the heads in `w`, be they all twelve or one device's three."""
    fused = x @ w[f"{name}.c_attn.weight"] + w[f"{name}.c_attn.bias"]
    q, k, v = fused.reshape(len(x), 3, -1, HEAD).transpose(1, 2, 0, 3)
    scores = np.where(np.tri(len(x), dtype=bool), q @ k.transpose(0, 2, 1) / HEAD**0.5, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = shares / shares.sum(-1, keepdims=True) @ v
    return np.asarray(mixed.transpose(1, 0, 2).reshape(len(x), -1) @ w[f"{name}.c_proj.weight"])


def mlp(x: Array, w: Weights, name: str) -> Array:
    """The contribution of the hidden units in `w`."""
    h = x @ w[f"{name}.c_fc.weight"] + w[f"{name}.c_fc.bias"]
    h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
    return np.asarray(h @ w[f"{name}.c_proj.weight"])


def transformer(x: Array, devices: list[Weights], add: Callable[[list[Array]], Array]) -> Array:
    """From token embeddings to the last hidden state. `add` sums the devices' contributions."""
    replicated = devices[0]
    x = x + replicated["wpe.weight"][: len(x)]
    for layer in range(gpt2.LAYERS):
        for norm, name, block in [("ln_1", "attn", attention), ("ln_2", "mlp", mlp)]:
            given = normalize(x, replicated, f"h.{layer}.{norm}")
            x = x + add([block(given, w, f"h.{layer}.{name}") for w in devices])
            x = x + replicated[f"h.{layer}.{name}.c_proj.bias"]
    return normalize(x, replicated, "ln_f")


def sharded_logits(path: str, mesh: sm.Mesh) -> Array:
    model = sm.load(path, gpt2.tensor_parallel(mesh))
    devices = [
        {name: sm.unpack(tensor)[i].numpy() for name, tensor in model.items()}
        for i in range(mesh.num_local_devices())
    ]

    def add(parts: list[Array]) -> Array:
        return sm.pack(parts, sm.Layout([None, None], mesh, partial={"tp": "sum"})).numpy()

    # The vocabulary is split too: a device embeds the tokens that it has, and scores them.
    table, embedded = model["wte.weight"], []
    for w, position in zip(devices, mesh.local_positions(), strict=True):
        [(start, stop)] = table.layout.shard_ranges(table.shape, position)[0]
        chosen = np.equal.outer(PROMPT, np.arange(start, stop)).astype(np.float32)
        embedded.append(chosen @ w["wte.weight"])
    hidden = transformer(add(embedded), devices, add)
    scores = [hidden @ w["wte.weight"].T for w in devices]
    return sm.pack(scores, sm.Layout([None, "tp"], mesh), (len(PROMPT), gpt2.VOCABULARY)).numpy()


def unsharded_logits(path: str) -> Array:
    w = safetensors.numpy.load_file(path)
    hidden = transformer(w["wte.weight"][PROMPT], [w], lambda parts: parts[0])
    return np.asarray(hidden @ w["wte.weight"].T)


def main() -> None:
    path = gpt2.download()
    sm.initialize()
    logits = sharded_logits(path, sm.create_mesh({"tp": 4}))
    if sm.client_id() == 0:
        expected = unsharded_logits(path)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        print(f"next token {logits[-1].argmax()}, which is ' 5' if it is 642")
        print(f"the logits differ by at most {np.abs(logits - expected).max():.1e}")


if __name__ == "__main__":
    main()
