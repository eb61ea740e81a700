"""Memory that PyTorch frees or moves while the library has borrowed it."""

import numpy as np
import pytest
from every_link import Group, run_on, run_to_the_end, start
from ranks import meet, run_ranks

import shardmesh as sm

torch = pytest.importorskip("torch")


def free(tensor):
    tensor.untyped_storage().resize_(0)


def move(tensor):
    tensor.untyped_storage().resize_(1 << 22)


def borrowed(device_type):
    own = torch.arange(64.0, device="cuda" if device_type == "GPU" else "cpu")
    layout = sm.Layout([None], sm.create_mesh({"x": 1}, device_type))
    return own, sm.pack([own], layout)


USES = {
    "relayout": lambda t, _: sm.relayout(t, t.layout),
    "destination": lambda t, _: sm.relayout(sm.ones(t.shape, t.dtype, t.layout), out=t),
    "new Transfer": lambda t, _: sm.Transfer(t, sm.empty(t.shape, t.dtype, t.layout)).run(),
    "numpy": lambda t, _: t.numpy(),
    "component": lambda t, _: sm.unpack(t)[0].numpy(),
    "dlpack": lambda t, _: torch.from_dlpack(sm.unpack(t)[0]),
    "pointer": lambda t, _: sm.unpack(t)[0].data_ptr(),
    "view": lambda t, _: sm.transpose(t).numpy(),
    "save": lambda t, folder: sm.save(folder / "new", {"w": t}),
    "load": lambda t, folder: sm.load(folder / "old", out={"w": t}),
}


@pytest.mark.parametrize("change", [free, move])
@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_storage_that_has_gone_raises(tmp_path, device_type, use, change):
    own, tensor = borrowed(device_type)
    sm.save(tmp_path / "old", {"w": tensor})
    USES[use](tensor, tmp_path)
    sm.synchronize()
    change(own)
    with pytest.raises(sm.InvalidArgumentError, match="freed or moved by its owner"):
        USES[use](tensor, tmp_path)


@pytest.mark.parametrize("side", ["source", "destination"])
def test_a_transfer_names_the_tensor_that_has_gone_and_writes_nothing(device_type, side):
    owns, sources = zip(*[borrowed(device_type) for _ in "ab"], strict=True)
    outs, destinations = zip(*[borrowed(device_type) for _ in "ab"], strict=True)
    transfer = sm.Transfer(*[dict(zip("ab", t, strict=True)) for t in (sources, destinations)])
    transfer.run()
    sm.synchronize()
    outs[0].zero_()
    free((owns if side == "source" else outs)[1])
    with pytest.raises(sm.InvalidArgumentError, match=f"the {side} of 'b' has been freed"):
        transfer.run()
    assert not outs[0].any()


def test_a_storage_that_is_too_small_for_its_tensor_is_refused():
    own = torch.arange(64.0)
    own.untyped_storage().resize_(8)
    with pytest.raises(sm.InvalidArgumentError, match="has been freed"):
        sm.pack([own], sm.Layout([None], sm.create_mesh({"x": 1})))


def test_a_numpy_array_that_is_resized_in_place_is_refused_too():
    own = np.arange(64.0)
    tensor = sm.pack([own], sm.Layout([None], sm.create_mesh({"x": 1})))
    own.resize(1 << 24, refcheck=False)
    with pytest.raises(sm.InvalidArgumentError, match="freed or moved"):
        tensor.numpy()


class Weights:
    def __init__(self, device_type, mark, side=24):
        self.group = Group(device_type, side=side)
        rows = np.split(self.group.whole, 2)[sm.client_id()]
        self.own = torch.tensor(rows + mark, device="cuda" if device_type == "GPU" else "cpu")
        self.out = sm.empty((side, side), "int32", self.group.columns)
        self.transfer = sm.Transfer(sm.pack([self.own], self.group.rows, (side, side)), self.out)
        self.transfer.run()
        self.group.check(self.out, mark)


def freed_in_a_job(link):
    device_type = start(link, timeout=120)
    weights = Weights(device_type, 1)
    free(weights.own)
    with pytest.raises(sm.InvalidArgumentError, match="has been freed"):
        weights.transfer.run()
    weights = Weights(device_type, 2)  # All ranks refused alike, which does no harm.
    meet(2)
    if sm.client_id() == 1:
        free(weights.own)
    with pytest.raises(sm.Error) as caught:
        run_to_the_end(weights.transfer)
    with pytest.raises(sm.DisagreementError):
        Weights(device_type, 3)
    return f"{caught.type.__name__}: {caught.value}"


@pytest.mark.parametrize(
    "link",
    [
        "shared_memory",
        *[pytest.param(link, marks=pytest.mark.gpu) for link in ("cuda_ipc", "nccl")],
    ],
)
def test_a_rank_whose_memory_has_gone_does_not_leave_its_peers_waiting(link):
    peer, culprit = run_on(link, freed_in_a_job, 2, timeout=90)
    assert culprit.startswith("InvalidArgumentError")
    assert peer.startswith("DisagreementError")
    assert "was refused (the source of the tensor has been freed" in peer


def freed_and_allocated_again(link):
    weights = Weights(start(link, timeout=120), 0, side=4096)
    storage, values = weights.own.untyped_storage(), weights.own.cpu()
    address, size, followed = storage.data_ptr(), storage.nbytes(), 0
    for mark in range(1, 6):
        if sm.client_id() == 1:
            storage.resize_(0)
            torch.cuda.empty_cache()
            storage.resize_(size)
            assert storage.data_ptr() == address
        weights.own.copy_(values + mark)
        weights.transfer.run()
        weights.group.check(weights.out, mark)
        followed += 1
    return followed


@pytest.mark.gpu
def test_a_transfer_follows_new_gpu_memory_at_the_same_address():
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # It reuses addresses.
    options = {"launcher": "directory", "gpu": True, "sharing": 2, "env": env, "timeout": 90}
    assert run_ranks(freed_and_allocated_again, 2, "cuda_ipc", **options) == [5, 5]
