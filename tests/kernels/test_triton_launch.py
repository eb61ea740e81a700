"""Kernel calls on a GPU, from PTX."""

import threading

import numpy as np
import pytest
from ptx_kernels import BUMP, CLUSTER_RANKS, bump

import shardmesh as sm
from shardmesh import kernels
from shardmesh import triton as st

pytestmark = pytest.mark.gpu


def spread(values, devices=4):
    layout = sm.Layout(["x"], sm.create_mesh({"x": devices}, "GPU"))
    return sm.distribute(np.asarray(values, np.int32), layout)


def test_the_compute_capability_is_pytorchs():
    torch = pytest.importorskip("torch")
    major, minor = torch.cuda.get_device_capability(0)
    assert st.get_compute_capability(0) == 10 * major + minor
    with pytest.raises(sm.UnavailableError, match="GPU 63 is needed"):
        st.get_compute_capability(63)


def test_one_call_runs_on_every_shard_and_skips_empty_ones():
    t = spread(range(6))  # 2, 2, 2 and 0.
    before = kernels.runtime_stats()["launches"]
    bump(2, 10).launch(t)
    assert t.numpy().tolist() == [10, 11, 12, 13, 14, 15]
    assert kernels.runtime_stats()["launches"] == before + 3


def test_a_call_may_depend_on_the_shards_shape_and_offset():
    t = spread([0] * 7)
    asked = []

    def build(shard):
        asked.append(shard.position)
        return None if shard.position == 1 else bump(shard[0].size, 100 + shard[0].offset[0])

    call = st.ShardedCall(build)
    call.launch(t)
    call.launch(t)
    assert t.numpy().tolist() == [200, 200, 0, 0, 208, 208, 212]
    assert asked == [0, 1, 2, 3]


def test_buffers_are_cleared_at_every_launch_even_with_an_empty_grid():
    t = spread([5] * 12)
    for _ in range(2):
        bump(3, 1, zero=8).launch(t)
    assert t.numpy().tolist() == [1, 1, 7] * 4
    bump(0, 1, zero=4).launch(t)
    assert t.numpy().tolist() == [0, 1, 7] * 4


def test_a_call_read_back_from_its_bytes_runs():
    t = spread([1] * 4)
    call, _, _ = st.from_proto(bump(1, 2).to_proto("bump", b""))
    call.launch(t)
    assert t.numpy().tolist() == [3] * 4


@pytest.mark.parametrize("size", [2, 16])
def test_clusters_multiply_the_grid(size):
    if st.get_compute_capability(0) // 10 not in (9, 10):
        pytest.skip("the GPU has no clusters of 16")
    t = spread([0] * 3 * size, devices=1)
    kernel = st.TritonKernel("cluster_ranks", 1, size, 0, CLUSTER_RANKS, "", 90)
    st.TritonKernelCall(kernel, 3, 1, 1, [st.create_array_parameter(0, 16)]).launch(t)
    assert t.numpy().tolist() == [100 * size + rank for rank in range(size)] * 3


def test_a_block_may_have_more_than_the_default_shared_memory():
    t = spread([0] * 4)
    bump(1, 1, shared=90_000).launch(t)
    assert t.numpy().tolist() == [1] * 4


def test_tuning_restores_what_the_candidates_overwrite():
    t = spread(range(8))
    configs = [(bump(2, 7, warps=w, shared=s), "") for w, s in [(1, 0), (2, 1 << 20), (4, 0)]]
    call = st.TritonAutotunedKernelCall("bump", configs, [(0, 0, 8)])
    kernels.dispose_shared_kernel_runtime()
    call.launch(t)
    call.launch(t)
    assert t.numpy().tolist() == list(range(14, 22))
    assert kernels.runtime_stats()["tunings"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (bump(2, 1, zero=9), "clears 9 bytes, but its buffer has 8"),
        (bump(2, 1, align=512), r"parameter 0 \(0x\w+\) is not divisible by 512"),
        (bump(2, 1, shared=1 << 20), "needs 1048576 bytes of shared memory"),
        (
            bump(2, 1, dtype="i64"),
            r"takes parameters of \(8, 4\) bytes, but the call gives \(8, 8\)",
        ),
        (bump(2, 1, ptx=BUMP.replace("red.global", "blue.global")), "(?s)does not load.*blue"),
        (bump(2, 1, ptx=BUMP.replace("entry bump", "entry other")), "has no entry 'bump'"),
        (bump(2, 1, ptx="not code"), "is not PTX"),
        (st.TritonAutotunedKernelCall("none", [], []), "No launchable configs"),
    ],
    ids=["zeroing", "alignment", "shared", "signature", "syntax", "entry", "text", "untunable"],
)
def test_a_bad_call_is_refused_before_any_shard_is_written(call, message):
    t = spread(range(8))
    with pytest.raises(sm.InvalidArgumentError, match=message):
        call.launch(t)
    assert t.numpy().tolist() == list(range(8))


def test_tensors_that_do_not_fit_the_call_are_refused():
    with pytest.raises(sm.InvalidArgumentError, match="takes 1 buffers, but 2 tensors"):
        bump(1, 1).launch(spread([0] * 4), spread([0] * 4))
    with pytest.raises(sm.InvalidArgumentError, match=r"shapes \(2,\) and \(1,\).*ShardedCall"):
        bump(2, 1).launch(spread([0] * 7))
    with pytest.raises(sm.InvalidArgumentError, match="relayout them to one mesh"):
        bump(1, 1).launch(spread([0] * 4), spread([0] * 4, devices=2))
    with pytest.raises(sm.ArgumentTypeError, match="a kernel call or None"):
        st.ShardedCall(lambda shard: 3).launch(spread([0] * 4))


def test_a_launch_takes_plain_arrays_and_refuses_strided_ones():
    torch = pytest.importorskip("torch")
    array = torch.zeros(6, dtype=torch.int32, device="cuda")
    bump(2, 3).launch(array[1:])
    assert array.tolist() == [0, 3, 3, 0, 0, 0]
    with pytest.raises(sm.InvalidArgumentError, match="not dense"):
        bump(2, 3).launch(array[::2])


def test_launches_on_two_streams_are_ordered():
    torch = pytest.importorskip("torch")
    t = spread([5] * 4)
    slow, fast = torch.cuda.Stream(), torch.cuda.Stream()
    clear, add = bump(1, 1, zero=4), bump(1, 10)
    add.launch(t)  # Loading code waits for the GPU.
    with torch.cuda.stream(slow):
        torch.cuda._sleep(100_000_000)
    clear.launch(t, stream=slow)
    add.launch(t, stream=fast)
    assert t.numpy().tolist() == [11] * 4


def test_a_captured_launch_outlives_the_runtime():
    torch = pytest.importorskip("torch")
    t = spread([0] * 4)
    call, graph, stream = bump(1, 3), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    call.launch(t)
    with torch.cuda.graph(graph, stream=stream):
        call.launch(t, stream=stream)
    kernels.dispose_shared_kernel_runtime()
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert t.numpy().tolist() == [9] * 4


def test_threads_share_a_call_while_the_runtime_is_disposed():
    call, tensors = bump(1, 1), [spread([0] * 4) for _ in range(3)]
    threads = [
        threading.Thread(target=lambda t=t: [call.launch(t) for _ in range(200)]) for t in tensors
    ]
    for thread in threads:
        thread.start()
    for _ in range(5):
        kernels.dispose_shared_kernel_runtime()
    for thread in threads:
        thread.join()
    assert [t.numpy().tolist() for t in tensors] == [[200] * 4] * 3
