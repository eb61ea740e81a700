import re

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardmesh as sm
import shardmesh.torch as smt

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def placements_of(row):
    def read(text):
        numbers = [int(number) for number in re.findall(r"\d+", text)]
        if len(numbers) == 2:
            return _StridedShard(numbers[0], split_factor=numbers[1])
        return Shard(*numbers) if numbers else Replicate()

    placements = tuple(map(read, row["placements"]))
    assert list(map(repr, placements)) == row["placements"]
    return placements


def test_recorded_placements_convert_exactly_or_raise(recorded):
    rows, refused = recorded("peers/torch_shards.jsonl"), set()
    for row in rows:
        mesh, shape, placements = sm.create_mesh(row["mesh"]), row["shape"], placements_of(row)
        try:
            layout = smt.from_placements(placements, mesh, shape)
        except sm.InvalidArgumentError:
            refused.add(row["id"])
            continue
        for position, device in enumerate(row["devices"]):
            ranges = layout.shard_ranges(shape, position)
            assert [[list(span) for span in dim] for dim in ranges] == device["ranges"]
        assert smt.to_placements(layout, shape) == placements
    assert len(rows) == 300
    assert refused == {1, 37, 181, 182, 202, 255}


def test_the_order_can_be_stated():
    layout = sm.Layout("x=4,y=2:[y*x,_]")
    placements = (_StridedShard(0, split_factor=2), Shard(0))
    assert smt.from_placements(placements, layout.mesh, (9, 3), order="fully_shard") == layout
    assert smt.to_placements(layout, (9, 3), order="fully_shard") == placements
    with pytest.raises(sm.InvalidArgumentError, match="state the order"):
        smt.to_placements(layout, (9, 3))
    with pytest.raises(sm.InvalidArgumentError, match="use 'fully_shard'"):
        smt.to_placements(layout, (9, 3), order="fsdp")


def test_distribute_tensors_meaning_can_be_stated(recorded):
    rows = recorded("peers/torch_shards.jsonl")
    for row in (rows[number] for number in (1, 37, 181, 182, 202, 255)):
        mesh, shape = sm.create_mesh(row["mesh"]), row["shape"]
        layout = smt.from_placements(placements_of(row), mesh, shape, order="distribute_tensor")
        for position, device in enumerate(row["devices"]):
            ranges = layout.shard_ranges(shape, position)
            assert [[list(span) for span in dim] for dim in ranges] == device["ranges"]


def test_a_cut_of_a_cut_has_two_meanings():
    mesh, placements = sm.create_mesh({"dp": 3, "tp": 2}), (_StridedShard(0, split_factor=2),) * 2
    layout = smt.from_placements(placements, mesh, [12], order="fully_shard")
    on_tp_0 = [layout.shard_ranges([12], 2 * dp)[0] for dp in range(3)]
    assert on_tp_0 == [[(0, 2)], [(2, 3), (6, 7)], [(7, 9)]]
    assert smt.to_placements(layout, [12], order="fully_shard") == placements
    newer = (Shard(0), placements[1])  # As PyTorch 2.10 writes it.
    assert smt.from_placements(newer, mesh, [12], order="fully_shard") == layout
    with pytest.raises(sm.InvalidArgumentError, match="state the order"):
        smt.from_placements(newer, mesh, [12])
    with pytest.warns(UserWarning, match="state the order 'fully_shard' if FSDP2 made the tensor"):
        unstated = smt.from_placements(placements, mesh, [12])
    assert unstated == smt.from_placements(placements, mesh, [12], order="distribute_tensor")
    assert unstated == sm.Layout([sm.Split(("dp", "tp"), segments=[6, 6])], mesh)


def test_an_even_cyclic_split_is_a_strided_shard():
    layout = sm.Layout("x=2:[x(cyclic,block=2)]")
    assert smt.to_placements(layout, [12]) == (_StridedShard(0, split_factor=3),)
    with pytest.raises(sm.InvalidArgumentError, match="cannot express"):
        smt.to_placements(sm.Layout("x=2:[x(zigzag)]"), [12])


def test_pending_reductions():
    layout = sm.Layout("x=2,y=2:[y]{prod:x}")
    assert smt.to_placements(layout, (4,)) == (Partial("product"), Shard(0))
    assert smt.from_placements([Partial("product"), Shard(0)], layout.mesh, (4,)) == layout

    class Masked(Partial):
        pass

    with pytest.raises(sm.InvalidArgumentError, match="no layout means"):
        smt.from_placements([Masked(), Shard(0)], layout.mesh, (4,))


@pytest.fixture
def lone_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("lone_group")
@pytest.mark.parametrize("device", DEVICES)
def test_a_lone_process_needs_no_start_up_and_differentiates_twice(device):
    mesh = init_device_mesh(device, (1,))
    x = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
    y = smt.redistribute(DTensor.from_local(x.t(), mesh, [Shard(0)]), placements=[Replicate()])
    assert y.to_local().tolist() == x.t().tolist()
    source = DTensor.from_local(x.detach(), mesh, [Shard(0)]).requires_grad_()
    cubes = smt.redistribute(source, placements=[Replicate()]) ** 3
    (first,) = torch.autograd.grad(cubes, source, torch.ones_like(cubes), create_graph=True)
    (second,) = torch.autograd.grad(first, source, torch.ones_like(first))
    assert second.to_local().tolist() == (6 * x).tolist()
    with pytest.raises(sm.ArgumentTypeError, match="use shardmesh"):
        smt.from_dtensor(x)


@pytest.mark.usefixtures("lone_group")
@pytest.mark.parametrize("device", DEVICES)
def test_lazy_signs_and_strides_do_not_change_values(device):
    mesh = init_device_mesh(device, (1,))
    whole = torch.arange(24.0, device=device).view(4, 6) * 1j
    for view in (whole.conj(), whole.conj().imag, whole[1:, ::2], whole[:1].expand(3, 6)):
        result = smt.redistribute(DTensor.from_local(view, mesh, [Shard(0)]), mesh, [Shard(1)])
        assert result.to_local().tolist() == view.tolist()


@pytest.mark.usefixtures("lone_group")
def test_a_shard_with_a_lazy_sign_is_read_but_not_written():
    mesh, whole = init_device_mesh("cpu", (1,)), torch.tensor([1j, 2j])
    for local in (whole.conj(), whole.conj().imag):
        view = smt.from_dtensor(DTensor.from_local(local, mesh, [Shard(0)]))
        assert view.numpy().tolist() == local.tolist()
        with pytest.raises(sm.InvalidArgumentError, match="read-only"):
            sm.relayout(sm.zeros(view.shape, view.dtype, view.layout), out=view)


@pytest.mark.usefixtures("lone_group")
def test_a_conversion_in_the_wrong_direction_says_what_it_expects():
    mesh = init_device_mesh("cpu", (1,))
    with pytest.raises(sm.ArgumentTypeError, match="expected a DeviceMesh, not shardmesh"):
        smt.from_device_mesh(sm.Mesh("x=1"))
    with pytest.raises(sm.ArgumentTypeError, match="expected shardmesh's Mesh, not torch"):
        smt.to_device_mesh(mesh)
    with pytest.raises(sm.ArgumentTypeError, match="expected shardmesh's DTensor, not torch"):
        smt.to_dtensor(DTensor.from_local(torch.ones(2), mesh), mesh)


def test_a_tpu_mesh_does_not_become_a_cuda_one():
    with pytest.raises(sm.InvalidArgumentError, match="not on CPUs or GPUs"):
        smt.to_device_mesh(sm.Mesh("x=1@TPU"))


@pytest.mark.usefixtures("lone_group")
def test_a_shard_with_no_memory_is_refused():
    hollow = DTensor.from_local(torch.empty(4, device="meta"), init_device_mesh("cpu", (1,)))
    with pytest.raises(sm.InvalidArgumentError, match=r"^w: .* on meta"):
        smt.from_state_dict({"w": hollow})
    freed = DTensor.from_local(torch.ones(8)[4:], hollow.device_mesh)
    freed.to_local().untyped_storage().resize_(0)
    with pytest.raises(sm.InvalidArgumentError, match=r"^w: .* has been freed"):
        smt.from_state_dict({"w": freed})


@pytest.mark.gpu
@pytest.mark.usefixtures("lone_group")
def test_work_follows_the_current_stream_and_holds_no_memory_back():
    mesh = init_device_mesh("cuda", (1,))

    def total(value):
        local = torch.full((1024, 1024), value, device="cuda")
        moved = smt.redistribute(DTensor.from_local(local, mesh, [Shard(0)]), mesh, [Shard(1)])
        return moved.to_local().sum()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        total(0.0).item()  # Plans, loads the kernels, and fills the stream's pool.
        before = torch.cuda.memory_allocated()
        torch.cuda._sleep(600_000_000)
        totals = [total(value) for value in (1.0, 2.0)]
        assert not stream.query()
        assert torch.cuda.memory_allocated() - before < 2**20
        assert [t.item() for t in totals] == [2**20, 2**21]
