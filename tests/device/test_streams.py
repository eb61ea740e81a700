"""Stream order and lifetimes on a GPU, shown up by a stream that is made to lag."""

import gc
import threading
import weakref

import numpy as np
import pytest

import shardmesh as sm

pytestmark = pytest.mark.gpu
SHAPE = (512, 384)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def layouts():
    mesh = sm.create_mesh({"x": 8}, "GPU")
    return sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)


def lagging_stream(torch):
    """A stream that stays busy for about a third of a second."""
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(600_000_000)
    return stream


def joined(torch, tensor, dim):
    return torch.cat([torch.from_dlpack(c) for c in sm.unpack(tensor)], dim)


def test_a_warm_relayout_is_one_launch_and_does_not_block(torch, layouts):
    whole = torch.rand(SHAPE, device="cuda")
    source, out = sm.distribute(whole, layouts[0]), sm.empty(SHAPE, "float32", layouts[1])
    sm.relayout(source, out=out)
    stream = lagging_stream(torch)
    before = sm.stats()
    sm.relayout(source, out=out, stream=stream)
    assert not stream.query()
    assert sm.stats()["launches"] == before["launches"] + 1
    assert sm.stats()["allocations"] == before["allocations"]
    sm.synchronize()
    assert stream.query()


@pytest.mark.parametrize("reader", ["torch", "relayout", "numpy"])
def test_a_result_is_complete_when_read_on_another_stream(torch, layouts, reader):
    whole = torch.rand(SHAPE, device="cuda")
    source = sm.distribute(whole, layouts[0])
    out = sm.distribute(torch.zeros_like(whole), layouts[1])
    sm.relayout(source, out=out, stream=lagging_stream(torch).cuda_stream)
    other = torch.cuda.Stream()
    with torch.cuda.stream(other):
        if reader == "torch":
            seen = joined(torch, out, 1)
        elif reader == "relayout":
            seen = joined(torch, sm.relayout(out, layouts[0], stream=other), 0)
        else:
            seen = torch.from_numpy(out.numpy()).cuda()
        assert torch.equal(seen, whole)


def test_pack_waits_for_the_producers_stream(torch, layouts):
    whole = torch.zeros(SHAPE, device="cuda").add_(0)
    with torch.cuda.stream(lagging_stream(torch)):
        source = sm.pack(list(whole.add_(7).chunk(8)), layouts[0])
    assert (sm.relayout(source, layouts[1], stream=torch.cuda.Stream()).numpy() == 7).all()


def test_a_write_waits_for_an_earlier_read_on_another_stream(torch, layouts):
    ones, twos = [
        sm.distribute(torch.full(SHAPE, v, device="cuda"), layouts[0]) for v in (1.0, 2.0)
    ]
    out = sm.empty(SHAPE, "float32", layouts[1])
    sm.relayout(ones, out=out, stream=lagging_stream(torch))
    sm.relayout(twos, out=ones)
    assert (out.numpy() == 1).all()


@pytest.mark.parametrize("owner", ["torch", "shardmesh"])
def test_an_input_dropped_right_after_the_call_is_not_reused_early(torch, layouts, owner):
    def make(value):
        whole = torch.full(SHAPE, value, device="cuda")
        if owner == "torch":
            return sm.pack(list(whole.chunk(8)), layouts[0])
        return sm.distribute(whole, layouts[0])

    source, out = make(1.0), sm.empty(SHAPE, "float32", layouts[1])
    stream = lagging_stream(torch)
    sm.relayout(source, out=out, stream=stream)
    del source
    others = [make(2.0) for _ in range(4)]
    assert (out.numpy() == 1).all()
    assert (others[0].numpy() == 2).all()


def test_memory_lent_to_another_stream_is_not_reused_early(torch, layouts):
    ones, twos = [torch.full(SHAPE, value, device="cuda") for value in (1.0, 2.0)]
    sm.empty_cache()
    tensor = sm.distribute(ones, layouts[0])
    joined(torch, tensor, 0)
    with torch.cuda.stream(lagging_stream(torch)):
        seen = joined(torch, tensor, 0)
    del tensor
    sm.distribute(twos, layouts[0])
    torch.cuda.synchronize()
    assert torch.equal(seen, ones)


def test_memory_lent_to_the_default_stream_stays_lent_after_a_write_elsewhere(torch, layouts):
    own = torch.cuda.Stream()
    ones, twos = [sm.full(SHAPE, value, "float32", layouts[0]) for value in (1, 2)]
    sm.empty_cache()
    tensor = sm.relayout(ones, layouts[0], stream=own)
    view = torch.from_dlpack(sm.unpack(tensor)[0])
    seen = view.clone().zero_()
    sm.relayout(ones, out=tensor, stream=own)
    sm.relayout(twos, layouts[0], stream=own)
    torch.cuda.synchronize()
    torch.cuda._sleep(600_000_000)
    seen.copy_(view)
    del tensor, view
    sm.relayout(twos, layouts[0], stream=own)
    assert (seen.cpu() == 1).all()


def test_a_transfer_dropped_during_a_replay_keeps_its_memory_until_the_end(torch, layouts):
    ones = sm.ones(SHAPE, "float32", layouts[0])
    sm.empty_cache()
    out = sm.empty(SHAPE, "float32", layouts[1])
    transfer = sm.Transfer(sm.relayout(ones, layouts[0]), out)
    transfer.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        transfer.run(stream=torch.cuda.current_stream())
    with torch.cuda.stream(lagging_stream(torch)):
        graph.replay()
    del transfer
    sm.full(SHAPE, 2, "float32", layouts[0])
    torch.cuda.synchronize()
    assert (out.numpy() == 1).all()


def test_a_first_call_on_another_stream_leaves_a_capture_intact(torch, layouts):
    other, counter = torch.cuda.Stream(), torch.zeros(1, device="cuda").add_(0)
    ones = sm.relayout(sm.ones(SHAPE, "float32", layouts[0]), layouts[0], stream=other)
    gc.collect()
    sm.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        counter.add_(1)
        result = sm.relayout(ones, layouts[1], stream=other)
    graph.replay()
    assert counter.item() == 1
    assert (result.numpy() == 1).all()


def test_a_tensor_dropped_during_a_blocking_streams_capture_spoils_nothing(torch, layouts):
    cupy = pytest.importorskip("cupy")
    whole, counter = cupy.ones(SHAPE, dtype="float32"), cupy.zeros(1)
    counter += 0
    alive = weakref.ref(whole)
    borrowed = sm.pack(cupy.split(whole, 8), layouts[0])
    sm.relayout(borrowed, layouts[1])
    stream = cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        counter += 1
        del whole, borrowed
        with pytest.raises(sm.DeviceError, match="after the graph's capture"):
            sm.synchronize()
        graph = stream.end_capture()
        graph.launch()
    assert counter.item() == 1
    sm.empty_cache()
    assert alive() is None


def test_emptying_the_cache_waits_for_work_on_its_blocks(torch, layouts):
    stream = torch.cuda.Stream()
    out = sm.empty(SHAPE, "float32", layouts[1])
    source = sm.ones(SHAPE, "float32", layouts[0], stream=stream)
    sm.relayout(source, out=out, stream=stream)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(600_000_000)
    sm.relayout(source, out=out, stream=stream)
    del source
    sm.empty_cache()
    assert stream.query()
    assert (out.numpy() == 1).all()


def test_a_borrowed_array_is_let_go_once_the_work_is_done(torch, layouts):
    cupy = pytest.importorskip("cupy")
    whole = cupy.ones(SHAPE, dtype="float32")
    alive = weakref.ref(whole)
    sm.distribute(whole, layouts[0], stream=lagging_stream(torch))
    del whole
    assert alive() is not None
    sm.synchronize()
    sm.synchronize()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("through_nccl", [False, True])
def test_a_transfer_replays_in_a_cuda_graph(torch, layouts, through_nccl):
    sm.set_nccl_self_send(through_nccl)
    whole = torch.rand(4096, 4096, device="cuda")
    out = sm.empty(whole.shape, "bfloat16", layouts[1])
    source = sm.pack(list(whole.chunk(8)), layouts[0])
    transfer = sm.Transfer(source, out, max_scratch=4 << 20)
    transfer.run()
    assert torch.equal(joined(torch, out, 1), whole.bfloat16())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        transfer.run(stream=torch.cuda.current_stream())
        with pytest.raises(sm.InvalidArgumentError, match="bind a Transfer"):
            sm.relayout(source, out=out, stream=torch.cuda.current_stream())
    for _ in range(2):
        whole.uniform_()
        graph.replay()
        assert torch.equal(joined(torch, out, 1), whole.bfloat16())


def test_tiny_rounds_replay_in_a_cuda_graph(torch):
    sm.set_nccl_self_send(True)
    mesh = sm.create_mesh({"x": 2}, "GPU")
    whole, result = torch.rand(256, 200, device="cuda"), torch.zeros(256, 200, device="cuda")
    source = sm.flip(sm.pack(list(whole.chunk(2)), sm.Layout(["x", None], mesh)), 0)
    out = sm.pack(list(result.chunk(2, 1)), sm.Layout([None, "x"], mesh))
    assert sm.plan(source, out, max_scratch=160).rounds > 1024
    transfer = sm.Transfer(source, out, max_scratch=160)
    transfer.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        transfer.run(stream=torch.cuda.current_stream())
    transfer.run()  # It would reuse the graph's tables, if they had been freed.
    whole.uniform_()
    graph.replay()
    assert torch.equal(result, whole.flip(0))


def test_threads_share_the_device_on_their_own_streams(torch, layouts):
    results = {}

    def work(value):
        stream = torch.cuda.Stream()
        tensor = sm.distribute(np.full(SHAPE, value, np.float32), layouts[0], stream=stream)
        for step in range(200):
            tensor = sm.relayout(tensor, layouts[step % 2], stream=stream)
        results[value] = np.unique(tensor.numpy()).tolist()

    threads = [threading.Thread(target=work, args=(value,)) for value in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {value: [value] for value in range(8)}


def test_a_tensor_of_more_than_four_billion_elements(torch, layouts):
    whole = torch.randint(0, 256, (65544, 65541), dtype=torch.uint8, device="cuda")
    result = sm.relayout(sm.pack(list(whole.chunk(8)), layouts[0]), layouts[1])
    for component, expected in zip(sm.unpack(result), whole.chunk(8, 1), strict=True):
        assert torch.equal(torch.from_dlpack(component), expected)
    del whole, result, component, expected
    sm.empty_cache()
    torch.cuda.empty_cache()
