"""Processes that share a GPU, with no variable to tell them apart."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from link_suite import link_suite
from properties import check_relayout
from ranks import launched_rank, links_used, meet, run_ranks

import shardmesh as sm

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

ALLOCATORS = {
    "plain": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "stream-ordered": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}
MIB = 2**20
SECOND = 2_000_000_000  # In the GPU's cycles, roughly.


def on_one_gpu(function, size, *args, allocator="plain", launcher="directory", **options):
    options = {"sharing": size, "env": ALLOCATORS[allocator]} | options
    return run_ranks(function, size, *args, launcher=launcher, gpu=True, **options)


def gpu_links(results):
    """Results reach the host through shared memory in any case."""
    return links_used(results) - {"shared_memory", "in_place"}


@pytest.mark.parametrize("allocator", ["plain", "expandable"])
@pytest.mark.parametrize(("size", "seeds"), [(2, 150), (4, 120), (8, 60)])
def test_property_suite(size, seeds, allocator):
    results = on_one_gpu(link_suite, size, ["GPU"], seeds, allocator=allocator, launcher="torchrun")
    assert gpu_links(results) == {"cuda_ipc"}


def test_property_suite_with_memory_that_cannot_be_exported():
    results = on_one_gpu(link_suite, 4, ["GPU"], 120, allocator="stream-ordered")
    assert gpu_links(results) == {"cuda_ipc", "gpu_window"}


@pytest.mark.parametrize(
    ("launcher", "device_types", "allocator", "links"),
    [
        ("torchrun", ["GPU"], "plain", ["gloo"]),
        ("mpirun", ["CPU", "GPU"], "expandable", ["mpi"]),
        ("mpirun", ["GPU"], "stream-ordered", ["mpi", "gpu_window"]),
    ],
    ids=str,
)
def test_property_suite_on_two_hosts_of_two_processes(launcher, device_types, allocator, links):
    options = {"launcher": launcher, "allocator": allocator, "sharing": 2}
    results = on_one_gpu(link_suite, 4, device_types, 100, 2, **options)
    assert gpu_links(results) == {"cuda_ipc", "nccl", *links}


def test_processes_on_one_gpu_that_cannot_share_memory_go_by_the_host():
    results = on_one_gpu(
        link_suite, 2, ["GPU"], 60, launcher="mpirun", env={"SHARDMESH_DIRECT": "0"}
    )
    assert links_used(results) == {"mpi"}


@pytest.mark.parametrize("allocator", ["expandable", "stream-ordered"])
def test_property_suite_with_peer_access(allocator):
    """Each pair of ranks passes for a GPU of its own, and so has its own launcher."""
    env = ALLOCATORS[allocator] | {"SHARDMESH_PEER_ACCESS": "1"}
    results = on_one_gpu(link_suite, 4, ["GPU"], 80, sharing=2, env=env)
    assert "cuda_ipc" in gpu_links(results)
    results = on_one_gpu(replay, 4, sharing=2, env=env)
    assert links_used(results) - {"gpu_window"} == {"cuda_ipc"}  # And so no NCCL.
    assert min(results[0]["launches"], results[2]["launches"]) > 0


def test_peer_access_within_one_process_takes_the_place_of_nccl():
    sm.set_nccl_self_send(True)  # Each logical GPU passes for a physical one.
    sm.set_peer_access(True)
    try:
        before = sm.stats()["bytes_by_nccl"]
        mesh = sm.create_mesh({"x": 4}, "GPU")
        rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
        source = sm.ones((8, 8), "int8", rows)
        launches = sm.stats()["launches"]
        sm.relayout(source, columns)
        assert (sm.stats()["launches"] - launches, sm.stats()["bytes_by_nccl"]) == (4, before)
        for seed in range(60):
            check_relayout(seed, ["GPU"], ordered=True)
    finally:
        sm.set_peer_access(False)


class Sync:
    """Rows to columns between PyTorch's tensors."""

    def __init__(self, side=96):
        self.rank, self.size = sm.client_id(), sm.num_clients()
        mesh = sm.create_mesh({"x": self.size}, "GPU")
        self.whole = torch.arange(side * side, dtype=torch.int32).view(side, side)
        self.own = self.whole.chunk(self.size)[self.rank].cuda()
        self.result = torch.zeros((side, side // self.size), dtype=torch.int32, device="cuda")
        self.source = sm.pack([self.own], sm.Layout(["x", None], mesh), (side, side))
        self.out = sm.pack([self.result], sm.Layout([None, "x"], mesh), (side, side))

    def capture(self):
        """Keeps a Transfer, and returns its graph."""
        self.transfer = sm.Transfer(self.source, self.out)
        self.transfer.run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.transfer.run(stream=torch.cuda.current_stream())
        return graph

    def check(self, added=0):
        assert torch.equal(self.result.cpu(), self.whole.chunk(self.size, 1)[self.rank] + added)


def late_stream(late):
    sm.initialize(timeout=60)
    sync, stream = Sync(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for cycles in (0, SECOND):  # The first pass maps the memory and loads the kernels.
            torch.cuda._sleep(cycles if sync.rank == late else 0)
            sync.own += 1
            sm.relayout(sync.source, out=sync.out, stream=stream)
            sync.own += 1  # This must wait until the memory has been read.
            returned_first = not stream.query()
            stream.synchronize()
            meet(sync.size)
        sync.check(added=3)
    return returned_first, sm.stats()["launches"]


@pytest.mark.parametrize("late", [0, 2])
def test_streams_wait_for_each_other_and_one_process_launches(late):
    assert on_one_gpu(late_stream, 3, late) == [[True, 2], [True, 0], [True, 0]]


def replay():
    sm.initialize(timeout=60)
    sync, other = Sync(), Sync(192)
    transfer = sm.Transfer(sync.source, sync.out)
    transfer.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sync.own += 1
        transfer.run(stream=torch.cuda.current_stream())
    for step in range(1, 31):
        graph.replay()
        if step % 3 == 0:
            sm.relayout(other.source, out=other.out)
            transfer.run()
            sync.check(added=step)
    other.check()
    return sm.stats()


@pytest.mark.parametrize(
    ("allocator", "sharing", "links"),
    [
        ("plain", 4, ["cuda_ipc"]),
        ("stream-ordered", 4, ["cuda_ipc", "gpu_window"]),
        ("expandable", 2, ["cuda_ipc", "nccl"]),
    ],
    ids=str,
)
def test_a_captured_transfer_replays_among_ordinary_calls(allocator, sharing, links):
    assert links_used(on_one_gpu(replay, 4, allocator=allocator, sharing=sharing)) == set(links)


def large_and_rebuilt():
    sm.initialize(timeout=60)
    sync = Sync(8192)  # Several of the allocator's pieces, and several windows.
    transfer = sm.Transfer(sync.source, sync.out)
    for step in range(3):
        if sync.rank == 1:  # The launcher keeps its Transfer, and must follow.
            sync = Sync(8192)
            sync.own += step
            transfer = sm.Transfer(sync.source, sync.out)
        transfer.run()
        sync.check(added=step)
        sync.own += 1
    return transfer.scratch_bytes


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_peer_may_change_its_memory_between_runs(allocator):
    window = 64 * MIB if allocator == "stream-ordered" else 0
    assert on_one_gpu(large_and_rebuilt, 2, allocator=allocator) == [0, window]


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def free_memory():
    sm.initialize(timeout=60)
    for _ in range(2):  # The second time, new memory may have the same addresses.
        sync = Sync(8192)
        sm.relayout(sync.source, out=sync.out)
        sync.check()
        kept = sm.stats()["gpu_mappings"]
        time.sleep(0.3)
        sm.relayout(sync.source, out=sync.out)
        sm.synchronize()
        assert sm.stats()["gpu_mappings"] == kept
        meet(2)
        del sync
        torch.cuda.empty_cache()
        assert wait_for(lambda: sm.stats()["gpu_mappings"] == 0)  # With no further call.
        meet(2)
    return kept > 0


@pytest.mark.parametrize("allocator", ["plain", "expandable"])
def test_mappings_are_kept_until_their_owner_frees_the_memory(allocator):
    assert on_one_gpu(free_memory, 2, allocator=allocator) == [True, False]


def free_while_the_launcher_waits():
    """Rank 2 frees memory while rank 0 is in a call, and waits there for rank 1."""
    sm.initialize(timeout=60)
    rank, small, large = sm.client_id(), Sync(), Sync(8190)
    sm.relayout(small.source, out=small.out)
    sm.synchronize()
    before = sm.stats()["gpu_mappings"]
    sm.relayout(large.source, out=large.out)
    large.check()
    kept = sm.stats()["gpu_mappings"] - before
    small.result.zero_()
    meet(3)

    def watch():
        # Ranks 1 and 2 have lent as much as each other.
        returned = wait_for(lambda: sm.stats()["gpu_mappings"] == before + kept // 2)
        meet(3)
        return kept > 0 and returned

    if rank == 2:
        time.sleep(0.5)
        del large
        torch.cuda.empty_cache()
    with ThreadPoolExecutor(1) as pool:
        watched = pool.submit(watch) if rank == 0 else meet(3)
        sm.relayout(small.source, out=small.out)
    small.check()
    return watched and watched.result()


@pytest.mark.parametrize("allocator", ["plain", "expandable"])
def test_freed_memory_is_unmapped_while_the_launcher_waits_for_another_rank(allocator):
    assert on_one_gpu(free_while_the_launcher_waits, 3, allocator=allocator) == [True, None, None]


def many_allocations():
    sm.initialize(timeout=60)
    there, here = (sm.Layout([None], sm.create_mesh({"x": 1}, "GPU", clients=[c])) for c in (1, 0))
    sources = [sm.full((4,), k, "int32", there) for k in range(700)]
    most = 0
    for k in [*range(700), 0]:
        moved = sm.relayout(sources[k], here)
        assert [c.numpy().tolist() for c in sm.unpack(moved)] in ([], [[k] * 4])
        most = max(most, sm.stats()["gpu_mappings"])
    return most


def test_mappings_are_bounded_in_number():
    assert 500 < on_one_gpu(many_allocations, 2)[0] <= 513


def lose_a_peer(victim, fate):
    sm.initialize(timeout=8)
    sync = Sync()
    graph = sync.capture()
    sync.result.zero_()
    sm.synchronize()
    meet(3)
    if sync.rank == victim:
        os.kill(os.getpid(), getattr(signal, fate))
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()  # The library is not in this wait, and must end it all the same.
    with pytest.raises(sm.CommunicationError) as caught:
        sm.synchronize()
    return str(caught.value), bool(sync.result.any())


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_peer_leaves_no_stream_blocked_and_no_memory_written(victim, fate):
    results = on_one_gpu(lose_a_peer, 3, victim, fate, victim=victim, timeout=120)
    for error, written in filter(None, results):
        assert f"rank {victim} has been silent" in error
        assert not written
    left = [file.name for file in Path("/dev/shm").iterdir()]
    assert not [name for name in left if "cuda" in name or "shardmesh" in name]


def replay_after_a_peer_has_left(leaver):
    sm.initialize(timeout=60)
    sync = Sync()
    graph = sync.capture()
    graph.replay()
    if sync.rank == leaver:
        sm.shutdown()
    meet(3)
    sync.check()
    if sync.rank == leaver:
        return None
    sm.synchronize()  # Its leaving is no fault in itself.
    meet(2)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(sm.CommunicationError) as caught:
        sm.synchronize()
    return str(caught.value)


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_replay_that_needs_a_peer_which_has_left_is_an_error(leaver):
    errors = on_one_gpu(replay_after_a_peer_has_left, 3, leaver, timeout=90)
    assert [f"rank {leaver} has left" in error for error in errors if error] == [True] * 2


def from_pytorch():
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

    import shardmesh.torch as smt

    torch.cuda.set_device(0)
    dist.init_process_group("gloo")  # PyTorch's NCCL refuses ranks that share a GPU.
    smt.initialize()
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    whole = torch.arange(48.0, device="cuda").view(6, 8)
    pending = DTensor.from_local(whole * (1 + launched_rank()), mesh, [Partial()])
    columns = smt.redistribute(pending, placements=[Shard(1)])
    copies = smt.redistribute(columns, placements=[Replicate()], forward_dtype=torch.float16)
    np.testing.assert_array_equal(copies.to_local().cpu(), (3 * whole).half().cpu())
    return sm.stats()


def test_redistribute_of_pytorchs_dtensors():
    assert links_used(on_one_gpu(from_pytorch, 2, launcher="torchrun")) == {"cuda_ipc"}
