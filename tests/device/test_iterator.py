import collections
import subprocess
import sys

import numpy as np
import pytest
from ranks import run_ranks

import shardmesh as sm
from shardmesh import dtensor_device as dd

Pair = collections.namedtuple("Pair", ["image", "label"])


class OnDisk:
    """An array that records which parts are read."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, index):
        self.reads.append([[part.start, part.stop] for part in index])
        return self._array[index]


@pytest.fixture
def rows(device_type):
    return sm.Layout(["x"], sm.create_mesh({"x": 4}, device_type))


def test_batches_keep_their_nesting_and_get_their_layouts(device_type):
    mesh = sm.create_mesh({"x": 2, "y": 2}, device_type)
    images, labels = sm.Layout(["x", "y"], mesh), sm.Layout([("x", "y")], mesh)
    scalar = sm.Layout([], mesh.host_mesh())
    batches = [
        {"z": Pair(np.full((n, 3), n, np.float32), np.arange(n)), "a": [n]} for n in (8, 8, 5)
    ]
    layouts = {"a": [scalar], "z": Pair(images, labels)}
    results = list(sm.DistributedIterator(batches, layouts))
    for batch, result in zip(batches, results, strict=True):
        assert result["a"][0].numpy() == batch["a"][0]
        assert (result["z"].image.layout, result["z"].label.layout) == (images, labels)
        np.testing.assert_array_equal(result["z"].image.numpy(), batch["z"].image)
        np.testing.assert_array_equal(result["z"].label.numpy(), batch["z"].label)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_it_reads_ahead_and_the_source_may_reuse_its_memory(rows, prefetch):
    pulled = []

    def source():
        reused = np.empty(300_001, np.int32)
        for step in range(8):
            pulled.append(step)
            reused[:] = step
            yield reused

    batches = []
    for batch in sm.DistributedIterator(source(), rows, prefetch=prefetch):
        batches.append(batch)
        assert len(pulled) == min(len(batches) + prefetch, 8)
    assert [np.unique(batch.numpy()).tolist() for batch in batches] == [[n] for n in range(8)]


def test_an_error_comes_in_its_turn_and_loses_no_batch(rows):
    def load(step):
        return [np.arange(4), np.ones((2, 2)), np.arange(5), None, np.arange(6)][step] + 0

    iterator = sm.DistributedIterator(map(load, range(5)), rows, prefetch=3)
    assert next(iterator).shape == (4,)
    with pytest.raises(sm.InvalidArgumentError, match="has rank 2"):
        next(iterator)
    assert next(iterator).shape == (5,)
    with pytest.raises(TypeError, match="NoneType"):
        next(iterator)
    assert [batch.shape for batch in iterator] == [(6,)]
    assert list(iterator) == []


def test_the_source_is_started_once():
    class Rewinding:
        def __iter__(self):
            self.left = 3
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return np.array(self.left)

    iterator = sm.DistributedIterator(Rewinding(), sm.Layout("x=1:[]"))
    assert [int(next(iterator).numpy()) for _ in range(3)] == [2, 1, 0]


def test_ctrl_c_is_not_put_off():
    def source():
        yield np.arange(4)
        raise KeyboardInterrupt

    iterator = sm.DistributedIterator(source(), sm.Layout(["x"], sm.create_mesh({"x": 2})))
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    assert next(iterator).numpy().tolist() == [0, 1, 2, 3]


def test_new_layouts_apply_to_prefetched_batches_too(rows):
    _, device = dd.Allocate("d", False, 0)
    copies = sm.Layout([None], rows.mesh)
    iterator = sm.DistributedIterator({"b": np.arange(n), "a": np.arange(3)} for n in (4, 5, 6))
    dd.SetIteratorElementLayouts(None, iterator, [copies.to_string(), rows.to_string()], device)
    assert {k: t.layout for k, t in next(iterator).items()} == {"a": copies, "b": rows}
    dd.SetIteratorElementLayouts(None, iterator, [rows, copies], device)
    batch = next(iterator)
    assert (batch["a"].layout, batch["b"].layout) == (rows, copies)
    assert batch["b"].numpy().tolist() == [0, 1, 2, 3, 4]


def test_the_default_applies_without_layouts(rows):
    with sm.default_layout(rows):
        assert next(sm.DistributedIterator([np.arange(4)])).layout == rows


def test_a_sliced_array_may_have_segments(device_type):
    mesh = sm.create_mesh({"x": 2, "y": 2}, device_type)
    layout = sm.Layout([sm.Split("x", segments=[4, 2]), sm.Split("y", segments=[2, 2])], mesh)
    array = np.arange(24).reshape(6, 4)
    [batch] = sm.DistributedIterator([OnDisk(array)], layout)
    np.testing.assert_array_equal(batch.numpy(), array)


def test_mismatches_are_refused():
    rows = sm.Layout(["x"], sm.create_mesh({"x": 2}))
    with pytest.raises(sm.InvalidArgumentError, match="structure"):
        next(sm.DistributedIterator([{"a": np.ones(2)}], {"b": rows}))
    with pytest.raises(sm.InvalidArgumentError, match="prefetch is -1"):
        sm.DistributedIterator([], rows, prefetch=-1)
    with pytest.raises(TypeError, match="must be a Layout"):
        sm.DistributedIterator([], {"a": "x"})
    iterator = sm.DistributedIterator([(np.ones(2), np.ones(2))])
    iterator.set_element_layouts([rows])
    with pytest.raises(sm.InvalidArgumentError, match="2 elements, but there are 1 layouts"):
        next(iterator)


def _iterate_on_ranks():
    sm.initialize()
    layout = sm.Layout(["x", None], sm.create_mesh({"x": 2, "y": 2}))
    array = np.arange(15).reshape(5, 3)
    lazy = OnDisk(array)
    [batch] = sm.DistributedIterator([(lazy, array)], (layout, layout))
    sent = sm.stats()["bytes_sent"]
    assert all(np.array_equal(tensor.numpy(), array) for tensor in batch)
    return [sent, lazy.reads]


def test_each_process_reads_only_its_part():
    results = run_ranks(_iterate_on_ranks, 2, launcher="directory")
    assert results == [[0, [[[0, 3], [0, 3]]]], [0, [[[3, 5], [0, 3]]]]]


def test_the_interpreter_exits_with_copies_in_flight():
    program = """
import numpy as np, shardmesh as sm
rows = sm.Layout(["x"], sm.create_mesh({"x": 2}))
iterator = sm.DistributedIterator((np.zeros(1 << 22) for _ in range(9)), rows)
next(iterator)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.gpu
def test_prefetching_does_not_wait_for_the_default_stream():
    torch = pytest.importorskip("torch")
    rows = sm.Layout(["x"], sm.create_mesh({"x": 4}, "GPU"))
    iterator = sm.DistributedIterator((np.full(4096, n) for n in range(20)), rows)
    assert len([next(iterator) for _ in range(8)]) == 8  # Leaves the allocator blocks to reuse.
    torch.cuda._sleep(2_000_000_000)
    step = torch.cuda.Event()
    step.record()
    batches = [next(iterator) for _ in range(4)]
    assert not step.query()
    sums = [sum(torch.from_dlpack(c).sum().item() for c in sm.unpack(b)) for b in batches]
    assert sums == [4096 * n for n in range(8, 12)]
