"""redistribute inside torch.compile, with no graph break."""

import pytest
from ranks import launched_rank, run_ranks

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Partial, Replicate, Shard, distribute_tensor

import shardmesh as sm
import shardmesh.torch as smt


def train(device, mesh, wrap):
    torch.manual_seed(0)
    x, y = (distribute_tensor(torch.randn(7, 6, device=device), mesh, [Shard(0)]) for _ in "xy")
    up = distribute_tensor(torch.randn(6, 8, device=device) / 3, mesh, [Shard(1)]).requires_grad_()
    down = distribute_tensor(
        torch.randn(8, 6, device=device) / 3, mesh, [Shard(0)]
    ).requires_grad_()
    x.requires_grad_()

    def loss_of(x, up, down):
        hidden = (smt.redistribute(x, mesh, [Replicate()]) @ up).relu()
        error = smt.redistribute(hidden @ down, mesh, [Shard(0)]) - y
        return smt.redistribute((error * error).sum(), placements=[Replicate()]).to_local()

    step, losses = wrap(loss_of), []
    for _ in range(4):
        (loss := step(x, up, down)).backward()
        losses.append(loss.item())
        with torch.no_grad():
            for tensor in (x, up, down):
                tensor -= 0.01 * tensor.grad
                tensor.grad = None
    return losses


def there_and_back(device, mesh, wrap):
    """In another dtype and through a pending sum. With no gradient, by a mesh that lacks a rank."""
    x = distribute_tensor(torch.arange(15.0, device=device).view(5, 3), mesh, [Shard(0)])

    def move(x, by):
        narrow = smt.redistribute(x, by, [Shard(-1)], forward_dtype=torch.bfloat16)
        pending = smt.redistribute(narrow, mesh, [Partial()], forward_dtype=torch.float32)
        return smt.redistribute(pending, mesh, [Replicate()]).to_local()

    forward = wrap(move)(x, last := DeviceMesh(device, [1]))
    (result := wrap(move)(x.requires_grad_(), mesh)).square().sum().backward()
    assert torch.equal(forward, result)
    with pytest.raises(Exception, match="cannot compile the gradient"):
        torch.compile(move, fullgraph=True, backend="eager")(x, last)
    return result.tolist(), x.grad.full_tensor().tolist()


def eager_and_compiled(device, backend):
    if device == "cuda":
        torch.cuda.set_device(launched_rank() % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    smt.initialize(timeout=200)
    mesh = DeviceMesh(device, [0, 1])
    wraps = [
        lambda f: f,
        lambda f: torch.compile(f, fullgraph=True, backend=backend),
    ]
    results = [[check(device, mesh, wrap) for wrap in wraps] for check in (train, there_and_back)]
    sm.shutdown()
    dist.destroy_process_group()
    return results


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)]
)
def test_a_compiled_tensor_parallel_mlp_has_the_eager_losses(device_type, backend):
    gpu = device_type == "GPU"
    arguments = "cuda" if gpu else "cpu", backend
    whole = torch.arange(15.0).view(5, 3)
    for losses, moves in run_ranks(eager_and_compiled, 2, *arguments, launcher="torchrun", gpu=gpu):
        assert losses[1] == pytest.approx(losses[0], rel=1e-5)
        assert losses[0][-1] < 0.9 * losses[0][0]
        assert moves == [[whole.tolist(), (2 * whole).tolist()]] * 2
