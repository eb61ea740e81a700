import random

import numpy as np
import pytest
import reference as ref
from arrays import assert_same_bits
from properties import Side, draw_mesh
from ranks import run_ranks

import shardmesh as sm


def entries_of(array):
    indices = np.argwhere(array)
    return indices, np.atleast_1d(array)[np.atleast_1d(array) != 0], array.shape


def listed(tensor):
    return [(i.numpy().tolist(), v.numpy().tolist(), s) for i, v, s in sm.unpack(tensor)]


def check_components(tensor, side, whole):
    """Each holds just its shard's entries, in order; under a pending sum, only the first does."""
    coordinates = ref.coordinates(side.axes)
    positions = tensor.layout.mesh.local_positions()
    dense = sm.unpack(tensor.to_dense())
    for position, triple, filled in zip(positions, sm.unpack(tensor), dense, strict=True):
        shard = ref.shard(whole, side.splits, side.axes, coordinates[position])
        if any(coordinates[position][axis] for axis in side.pending):
            shard = np.zeros_like(shard)
        indices, values, shape = entries_of(shard)
        assert triple[0].numpy().tolist() == indices.tolist()
        assert_same_bits(triple[1].numpy(), values)
        assert triple[2] == shape
        assert triple[0].device == triple[1].device == filled.device
        assert_same_bits(filled.numpy(), shard)


def check_random_relayout(seed, device_types):
    rng = random.Random(seed)
    shape = [rng.choice([0, 1, 2, 5, 9, 12, 17]) for _ in range(rng.randint(0, 4))]
    dtype = rng.choice(ref.DTYPES)
    numbers = np.random.default_rng(seed)
    values = numbers.integers(1, 9, shape) * (numbers.random(shape) < 0.3)
    whole = np.asarray(values, np.float32).astype(ref.np_dtype(dtype))
    source, target = (
        Side(rng, shape, dtype, *draw_mesh(rng, kind), rng.choice([None, None, "sum"]))
        for kind in device_types
    )
    indices, values, _ = entries_of(whole)
    order = numbers.permutation(len(values))
    tensor = sm.distribute_sparse(indices[order], values[order], shape, source.layout)
    check_components(tensor, source, whole)
    moved = sm.relayout(
        sm.pack_sparse(sm.unpack(tensor), source.layout, shape, dtype=dtype), target.layout
    )
    assert (moved.shape, moved.dtype, moved.layout) == (tuple(shape), dtype, target.layout)
    check_components(moved, target, whole)
    if target.layout.mesh.local_positions():
        assert_same_bits(moved.numpy(), whole)


@pytest.mark.parametrize("seed", range(120))
def test_any_layout_to_any_layout(seed):
    check_random_relayout(seed, ["CPU", "CPU"])


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", [("GPU", "GPU"), ("CPU", "GPU"), ("GPU", "CPU")])
def test_any_layout_to_any_layout_with_gpus(kinds):
    for seed in range(20):
        check_random_relayout(seed, kinds)


def _relayouts_on_ranks(kind, count):
    sm.initialize(timeout=60)
    if kind == "GPU":
        sm.set_logical_gpus(2)
    for seed in range(count):
        check_random_relayout(seed, [kind, kind])
    return sm.stats()["bytes_sent"] > 0


def test_any_layout_to_any_layout_across_processes():
    assert run_ranks(_relayouts_on_ranks, 3, "CPU", 40) == [True] * 3


@pytest.mark.gpu
def test_any_layout_to_any_layout_across_nccl_ranks():
    results = run_ranks(_relayouts_on_ranks, 2, "GPU", 10, launcher="directory", gpu=True)
    assert results == [True] * 2


def _count_bytes_and_disagree():
    sm.initialize(timeout=20)
    mesh = sm.create_mesh({"x": 2})
    rows, columns, copies = (sm.Layout(s, mesh) for s in (["x", None], [None, "x"], [None, None]))
    far = 2**39
    indices = [[0, 0], [1, far], [2, far + 1], [far, far]]

    def bytes_sent(source, target):
        tensor = sm.distribute_sparse(indices, np.ones(4, np.float32), [2 * far] * 2, source)
        before = sm.stats()["bytes_sent"]
        sm.relayout(tensor, target)
        return sm.stats()["bytes_sent"] - before

    sent = [bytes_sent(rows, columns), bytes_sent(copies, rows)]
    with pytest.raises(sm.DisagreementError):
        bytes_sent(rows, [columns, copies][sm.client_id()])
    return sent


def test_only_the_missing_entries_travel_and_ranks_must_agree():
    entry = 8 + 8 + 4
    results = run_ranks(_count_bytes_and_disagree, 2, launcher="directory")
    assert results == [[2 * entry, 0], [0, 0]]


def test_changing_sizes_do_not_fill_the_plan_cache():
    mesh = sm.create_mesh({"x": 2})
    before = sm.stats()["plan_misses"]
    tensor = sm.distribute_sparse([[0], [3]], [1, 2], [4], sm.Layout(["x"], mesh))
    assert sm.relayout(tensor, sm.Layout([None], mesh)).numpy().tolist() == [1, 0, 0, 2]
    assert sm.stats()["plan_misses"] == before


def test_a_shape_too_large_to_be_dense_relayouts():
    mesh, far = sm.create_mesh({"x": 2}), 2**49
    shape = [2 * far] * 3
    tensor = sm.distribute_sparse([[1, 2, far + 3]], [4], shape, sm.Layout(["x", None, None], mesh))
    moved = sm.relayout(tensor, sm.Layout([None, sm.MATCH, "x"], mesh))
    half = (2 * far, 2 * far, far)
    assert listed(moved) == [([], [], half), ([[1, 2, 3]], [4], half)]
    with pytest.raises(sm.InvalidArgumentError, match="overflows"):
        moved.numpy()


def test_repeated_entries_and_pending_sums_add_up_in_float32(device_type):
    mesh = sm.create_mesh({"x": 2}, device_type)
    pending = sm.Layout([None], mesh, partial={"x": "sum"})
    parts = [
        sm.unpack(sm.distribute_sparse(i, np.array(v, np.float16), [3], sm.Layout([None], mesh)))[c]
        for c, (i, v) in enumerate([([[2], [0], [2]], [2048, 5, 1]), ([[2]], [1])])
    ]
    tensor = sm.pack_sparse(parts, pending)
    assert tensor.numpy().tolist() == [5, 0, 2050]
    first, second = listed(sm.relayout(tensor, sm.Layout([None], mesh)))
    assert first == second
    assert first[0] == [[0], [2], [2], [2]]


def test_pack_aliases_strided_arrays_and_infers_an_uneven_shape():
    layout = sm.Layout(["x", None], sm.create_mesh({"x": 2}))
    coordinates, values = np.array([[0, 1], [2, 0]]), np.array([5.0, 0, 6, 0])
    tensor = sm.pack_sparse(
        [(coordinates.T, values[::2], (2, 3)), ([], np.zeros(0), (1, 3))], layout
    )
    values[0] = 7
    assert tensor.numpy().tolist() == [[0, 0, 7], [6, 0, 0], [0, 0, 0]]
    coordinates[0, 0] = 2
    with pytest.raises(sm.InvalidArgumentError, match=r"entry 0 at \(2, 2\), outside"):
        tensor.numpy()


@pytest.mark.parametrize(
    ("component", "message"),
    [
        (([[2]], [1.0], [2]), r"component 1 has entry 0 at \(2,\), outside"),
        (([[-1]], [1.0], [2]), "outside its shape"),
        (([[0], [1]], [1.0], [2]), r"indices of shape \(2, 1\) and values of shape \(1,\)"),
        (([[]], [1.0], [2]), r"indices of shape \(1, 0\)"),
        (([[0], [0, 1]], [1.0, 2.0], [2]), "not an array"),
        (([0], [1.0], [2]), r"give \(n, 1\)"),
        ((np.zeros((1, 1), np.int32), [1.0], [2]), "convert them to int64"),
        (([[0]], [1], [2]), "one dtype"),
        (([[0]], [1.0], [7]), "has shape"),
        (([[0]], [1.0], [-2]), "has shape"),
        (([[0, 0]], [1.0], [2, 1]), "has rank 2"),
        (([[0]], [1.0]), "indices, values, shape"),
    ],
)
def test_bad_components_are_refused(component, message):
    layout = sm.Layout(["x"], sm.create_mesh({"x": 2}))
    with pytest.raises(sm.InvalidArgumentError, match=message):
        sm.pack_sparse([([[0]], [1.0], [2]), component], layout)


def test_bad_relayouts_are_refused():
    mesh = sm.create_mesh({"x": 2})
    tensor = sm.distribute_sparse([[0]], [1.0], [2], sm.Layout(["x"], mesh))
    with pytest.raises(sm.InvalidArgumentError, match="only add up"):
        sm.relayout(tensor, sm.Layout([None], mesh, partial={"x": "max"}))
    with pytest.raises(sm.InvalidArgumentError, match="has rank 2"):
        sm.relayout(tensor, sm.Layout([None, None], mesh))
    with pytest.raises(sm.InvalidArgumentError, match="already distributed"):
        sm.distribute(tensor, tensor.layout)
    with pytest.raises(sm.InvalidArgumentError, match="takes no options"):
        sm.relayout(tensor, tensor.layout, dtype="float16")


def test_a_mesh_with_a_process_that_has_not_joined_is_refused_by_name():
    local = sm.Layout(["x"], sm.create_mesh({"x": 2}))
    tensor = sm.distribute_sparse([[1]], [5.0], (4,), local)
    half_remote = sm.Layout(["y"], sm.Mesh("|y=2|0,1|0|CPU:0"))
    with pytest.raises(
        sm.InvalidArgumentError, match=r"^sparse relayout: mesh y=2 .* has not joined"
    ):
        sm.relayout(tensor, half_remote)
