"""The PyTorch adapter on four ranks, which start once and run every `check_` function."""

import itertools
import runpy
from pathlib import Path

import pytest
from ranks import launched_rank, links_used, meet, run_ranks

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardmesh as sm
import shardmesh.torch as smt


def run_checks(device, link):
    global LINK, DEVICE, RANK, GRID, LINE, LOW, HIGH
    LINK, DEVICE, RANK = link, device, launched_rank()
    if device == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    GRID = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    LINE = init_device_mesh(device, (4,))
    LOW, HIGH = DeviceMesh(device, [0, 1]), DeviceMesh(device, [2, 3])
    passed = []
    for name in all_checks():
        globals()[name]()
        passed.append(name)
    sm.shutdown()
    dist.destroy_process_group()
    return passed


def all_checks():
    return [name for name in globals() if name.startswith("check_")]


@pytest.mark.parametrize(
    ("device", "link"),
    [
        ("cpu", "gloo"),
        ("cpu", "shared_memory"),
        pytest.param("cuda", "nccl", marks=pytest.mark.gpu),
    ],
)
def test_on_four_ranks(device, link):
    passed = run_ranks(run_checks, 4, device, link, launcher="torchrun", gpu=device == "cuda")
    assert passed == [all_checks()] * 4


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device=DEVICE).view(shape)


def place(whole, mesh, placements):
    """PyTorch's own answer, with no communication."""
    return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)


def assert_placed(tensor, whole, mesh, placements):
    placements = tuple(Shard(whole.ndim - 1) if p == Shard(-1) else p for p in placements)
    expected = place(whole, mesh, placements)
    assert (tensor.device_mesh, tensor.placements) == (mesh, placements)
    assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype)
    assert tensor.to_local().flatten().tolist() == expected.to_local().flatten().tolist()


def check_start_up():
    with pytest.raises(sm.InvalidArgumentError, match=r"call shardmesh\.torch\.initialize"):
        smt.from_device_mesh(GRID)
    smt.initialize(timeout=60, direct=LINK != "gloo")
    assert (sm.client_id(), sm.num_clients()) == (RANK, 4)


def check_meshes():
    mesh = smt.from_device_mesh(GRID)
    assert (mesh.dim_names, mesh.shape(), mesh.local_positions()) == (["dp", "tp"], [2, 2], [RANK])
    assert smt.to_device_mesh(mesh) == GRID
    assert smt.to_device_mesh(smt.from_device_mesh(HIGH)).device_type == DEVICE
    assert smt.from_device_mesh(HIGH).local_positions() == ([RANK - 2] if RANK >= 2 else [])
    with pytest.raises(sm.InvalidArgumentError, match="several devices"):
        smt.to_device_mesh(sm.create_mesh({"x": 8}))


def check_no_copy():
    whole = counting(5, 6)
    theirs = place(whole, GRID, [Shard(1), Shard(0)])
    ours = smt.from_dtensor(theirs)
    assert ours.numpy().tolist() == whole.tolist()
    back = smt.to_dtensor(ours, GRID)
    assert_placed(back, whole, GRID, theirs.placements)
    assert back.to_local().data_ptr() == theirs.to_local().data_ptr()
    with pytest.raises(sm.InvalidArgumentError, match="relayout it"):
        smt.to_dtensor(ours, LINE)

    mesh = sm.create_mesh({"a": 2}, "GPU" if DEVICE == "cuda" else "CPU", clients=[2, 3])
    moved = sm.relayout(ours, sm.Layout(["a", None], mesh))
    assert_placed(smt.to_dtensor(moved, HIGH), whole, HIGH, [Shard(0)])


def check_redistribute():
    places = [
        (GRID, [Shard(0), Shard(0)]),
        (GRID, [Replicate(), Shard(-1)]),
        (GRID, [_StridedShard(1, split_factor=2), Shard(1)]),
        (LINE, [Shard(0)]),
        (LOW, [Shard(-1)]),
        (HIGH, [Replicate()]),
    ]
    whole = counting(5, 8)
    for source, target in itertools.product(places, places):
        tensor = place(whole, source[0], [Shard(1) if p == Shard(-1) else p for p in source[1]])
        result = smt.redistribute(tensor, *target)
        assert_placed(result, whole, *target)


def check_submeshes():
    whole = counting(4, 6) + RANK // 2
    result = smt.redistribute(place(whole, GRID["tp"], [Shard(0)]), placements=[Shard(1)])
    assert_placed(result, whole, GRID["tp"], [Shard(1)])


def check_reductions():
    values = {"sum": 10, "avg": 2.5, "min": 1, "max": 4, "product": 24}
    for op, value in values.items():
        local = torch.full((6,), RANK + 1.0, device=DEVICE)
        pending = DTensor.from_local(local, LINE, [Partial(op)])
        result = smt.redistribute(pending, GRID, [Shard(0), Replicate()])
        assert result.to_local().tolist() == [value] * 3


def check_gradients():
    whole, weights = counting(5, 6), counting(5, 6) + 1
    for source, target in [(GRID, LINE), (LOW, HIGH)]:
        x = place(whole, source, [Shard(0)] * source.ndim).requires_grad_()
        dtypes = {"forward_dtype": torch.bfloat16, "backward_dtype": torch.float16}
        y = smt.redistribute(x, target, [Shard(1)], **dtypes)
        assert_placed(y, whole.bfloat16(), target, [Shard(1)])
        y.backward(place(weights.bfloat16(), target, [Shard(1)]))
        assert_placed(x.grad, weights, source, x.placements)

    gradients = []
    for redistribute in (smt.redistribute, DTensor.redistribute):
        local = (whole * RANK).requires_grad_()
        y = redistribute(DTensor.from_local(local, LINE, [Partial()]), LINE, [Shard(1)])
        (y.to_local() ** 2).sum().backward()
        gradients.append(local.grad.tolist())
    assert gradients[0] == gradients[1] == (12 * whole).tolist()


def check_fsdp_with_tensor_parallelism():
    for rows in (8, 5, 10):
        layer = torch.nn.Linear(3, rows, bias=False, device=DEVICE)
        layer.weight.data.copy_(counting(rows, 3))
        parallelize_module(layer, GRID["tp"], ColwiseParallel(), src_data_rank=None)
        fully_shard(layer, mesh=GRID["dp"])
        assert layer.weight.placements == (_StridedShard(0, split_factor=2), Shard(0))
        ours = smt.from_state_dict(layer.state_dict(), order="fully_shard")["weight"]
        assert ours.numpy().tolist() == counting(rows, 3).tolist()


def check_fsdp_over_fused_tensor_parallelism():
    for parts, rows in [(2, 12), (3, 12), (3, 18), (2, 4), (5, 10)]:
        whole, layer = counting(rows, 3), torch.nn.Linear(3, rows, bias=False, device=DEVICE)
        own = torch.cat([part.chunk(2)[RANK % 2] for part in whole.chunk(parts)])
        fused = [_StridedShard(0, split_factor=parts)]
        layer.weight = torch.nn.Parameter(
            DTensor.from_local(own, GRID["tp"], fused, shape=whole.shape, stride=whole.stride())
        )
        fully_shard(layer, mesh=GRID["dp"])
        ours = smt.from_state_dict(layer.state_dict(), order="fully_shard")["weight"]
        assert ours.numpy().tolist() == whole.tolist()
        placements = smt.to_placements(ours.layout, whole.shape, order="fully_shard")
        again = smt.from_placements(placements, GRID, whole.shape, order="fully_shard")
        assert again.shard_ranges(whole.shape, RANK) == ours.layout.shard_ranges(whole.shape, RANK)


def check_state_dicts():
    whole, steps = counting(6, 4), torch.tensor(7, device=DEVICE)
    items = [("w", place(whole, LINE, [Shard(0)])), ("v", place(-whole, LINE, [Shard(0)]))]
    state = dict(items[:: 1 if RANK % 2 else -1], steps=steps)
    moved = smt.redistribute_state_dict(state, HIGH, {"w": [Shard(1)]}, dtype=torch.bfloat16)
    assert list(moved) == list(state)
    assert_placed(moved["w"], whole.bfloat16(), HIGH, [Shard(1)])
    assert_placed(moved["v"], -whole.bfloat16(), HIGH, [Replicate()])
    assert (moved["steps"].shape, moved["steps"].dtype) == ((), torch.int64)
    assert moved["steps"].to_local().flatten().tolist() == ([7] if RANK >= 2 else [])

    # A Transfer writes into PyTorch's own memory.
    sync = sm.Transfer(smt.from_state_dict(state), smt.from_state_dict(moved))
    state["w"].to_local().mul_(2)
    sync.run()
    assert_placed(moved["w"], 2 * whole.bfloat16(), HIGH, [Shard(1)])
    back = smt.to_state_dict(smt.from_state_dict(state), LINE)
    assert back["steps"].to_local().data_ptr() == steps.data_ptr()

    with pytest.raises(sm.InvalidArgumentError, match=r"has no \['u'\]"):
        smt.redistribute_state_dict(state, HIGH, {"u": [Shard(0)]})
    with pytest.raises(sm.InvalidArgumentError, match=r"^w: .*has rank 2"):
        smt.redistribute_state_dict(state, HIGH, {"w": [Shard(2)]})
    with pytest.raises(sm.ArgumentTypeError, match="note: str is no tensor"):
        smt.from_state_dict(state | {"note": "text"})


def check_all_memory_is_pytorchs():
    whole = counting(64, 64)
    source = place(whole, LINE, [Shard(0)])
    before, staged, empty = sm.stats()["allocations"], [], torch.empty

    def spy(*args, **options):
        block = empty(*args, **options)
        if block.dtype == torch.uint8:
            staged.append(block.numel())
        return block

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", spy)
        result = smt.redistribute(source, placements=[Shard(1)], max_scratch=2048)
    assert_placed(result, whole, LINE, [Shard(1)])
    assert sum(staged) == 0 if LINK == "shared_memory" else 0 < sum(staged) <= 2048
    assert links_used([sm.stats()]) == {LINK}
    assert sm.stats()["allocations"] == before


def check_the_mlp_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/torch_mlp.py"))
    losses = example["train"](LINE)  # It compares every step with one device's.
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2


def check_shards_on_a_mesh_whose_ranks_descend_are_refused():
    backwards = DeviceMesh(DEVICE, [[1, 0], [3, 2]])
    whole = counting(4, 4)
    # PyTorch slices this by place in the mesh, and gathers it by rank.
    confused = place(whole, backwards, [Replicate(), Shard(0)])
    assert not torch.equal(confused.full_tensor(), whole)
    sound = place(whole, backwards, [Shard(0), Replicate()])
    for tensor, placements in [(confused, [Replicate()] * 2), (sound, [Shard(0), Shard(1)])]:
        with pytest.raises(sm.InvalidArgumentError, match="do not ascend along mesh dimension 1"):
            smt.redistribute(tensor, placements=placements)
    with pytest.raises(sm.InvalidArgumentError, match="disagrees with itself"):
        smt.from_dtensor(confused)
    assert torch.equal(smt.redistribute(sound, placements=[Replicate()] * 2).to_local(), whole)


def check_async_op_returns_before_the_other_ranks_have_called():
    x = place(counting(8, 4), LINE, [Shard(0)]).requires_grad_()
    smt.redistribute(x, LINE, [Shard(1)])  # The first call of a group connects it.
    if RANK != 0 and DEVICE == "cpu":
        meet(4)
    first = smt.redistribute(x, LINE, [Shard(1)], async_op=True)
    second = smt.redistribute(x, LINE, [Replicate()], async_op=RANK != 1)
    if RANK == 0 and DEVICE == "cpu":
        meet(4)
    third = smt.redistribute(first, LINE, [Replicate()])
    assert torch.equal(first.to_local(), counting(8, 4)[:, RANK : RANK + 1])
    assert torch.equal(second.to_local() + third.to_local(), 2 * counting(8, 4))
    (first * 3).sum().backward()
    assert torch.equal(x.grad.full_tensor(), torch.full((8, 4), 3.0, device=DEVICE))
