"""Trains a tensor-parallel MLP through shardmesh's redistribute, beside a one-device copy.

    torchrun --nproc-per-node 4 examples/torch_mlp.py [--device cuda]

Activations are split by batch between the layers and by feature inside them, so each step gathers
and reduce-scatters on the way forward, and does the reverse on the way back.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.nn.functional import gelu

import shardmesh as sm
import shardmesh.torch as smt

# Neither the batch nor the hidden size needs to divide among the ranks.
BATCH, FEATURES, HIDDEN, STEPS = 30, 16, 70, 20

# The two runs add in different orders, in float32.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def shard(tensor: torch.Tensor, mesh: DeviceMesh, placement: Placement) -> DTensor:
    return distribute_tensor(tensor.detach().clone(), mesh, [placement], src_data_rank=None)


def replicate(tensor: DTensor) -> DTensor:
    return smt.redistribute(tensor, placements=[Replicate()])


def parallel_loss(x: DTensor, y: DTensor, embed: DTensor, up: DTensor, down: DTensor) -> DTensor:
    hidden = gelu(replicate(x @ embed) @ up)  # Split by feature.
    output = smt.redistribute(hidden @ down, placements=[Shard(0)])  # From a pending sum.
    return replicate((output - y).square().sum()) / BATCH


def train(mesh: DeviceMesh) -> list[float]:
    """The loss at each step. Raises if a loss or a gradient differs from one device's."""
    torch.manual_seed(0)  # The same data on every rank.
    x, y = torch.randn(2, BATCH, FEATURES).to(mesh.device_type)
    shapes = [(FEATURES, FEATURES), (FEATURES, HIDDEN), (HIDDEN, FEATURES)]
    whole = [(torch.randn(s) / s[0] ** 0.5).to(mesh.device_type).requires_grad_() for s in shapes]
    placements = [Replicate(), Shard(1), Shard(0)]
    split = [shard(w, mesh, p).requires_grad_() for w, p in zip(whole, placements, strict=True)]
    batch = shard(x, mesh, Shard(0)), shard(y, mesh, Shard(0))
    optimizers = [torch.optim.SGD(weights, lr=0.05, foreach=False) for weights in (whole, split)]

    losses = []
    for _ in range(STEPS):
        expected = (gelu(x @ whole[0] @ whole[1]) @ whole[2] - y).square().sum() / BATCH
        loss = parallel_loss(*batch, *split)
        expected.backward()
        loss.backward()
        split[0].grad = replicate(split[0].grad)  # Each rank saw only its part of the batch.

        assert_close(loss.to_local(), expected)
        for ours, theirs in zip(split, whole, strict=True):
            assert_close(replicate(ours.grad).to_local(), theirs.grad)
        losses.append(loss.to_local().item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tensor-parallel MLP.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    smt.initialize()

    losses = train(init_device_mesh(device, (dist.get_world_size(),)))
    if dist.get_rank() == 0:
        print(f"the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}")
        print(f"losses and gradients match one device's on all {STEPS} steps")
    sm.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
