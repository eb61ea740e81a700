"""map_shards: against one-device results, and which layouts it picks."""

import random
import sys

import numpy as np
import properties
import pytest
import reference as ref
from ranks import run_ranks

import shardmesh as sm

# A function, its rule and options, and its inputs' dimensions, where "1" broadcasts.
CASES = [
    (np.matmul, {"rule": "mk,kn->mn"}, ["mk", "kn"]),
    (np.matmul, {"rule": "...mk,...kn->...mn"}, ["b1mk", "ckn"]),
    (np.subtract, {"rule": "...,...->..."}, ["m1k", "nk"]),
    (lambda x, y, z: x * y + z, {"rule": "mn,n,m1->mn"}, ["mn", "n", "m1"]),
    (np.transpose, {"rule": "abc->cba"}, ["mkn"]),
    (np.sum, {"rule": "...->"}, ["mk"]),
    (lambda x: (x.sum(1), x.sum(0)), {"rule": "mk->m,k"}, ["mk"]),
    (lambda x: x.max(1, initial=-99), {"rule": "mk->m", "reduce": "max"}, ["mk"]),
    (lambda x: x.min(0, keepdims=True, initial=99), {"rule": "mk->1k", "reduce": "min"}, ["mk"]),
    (lambda x: (x % 2 * 2 - 1).prod(1), {"rule": "mk->m", "reduce": "prod"}, ["mk"]),
    (lambda x: x.cumsum(1), {"rule": "rows time -> rows time", "whole": "time"}, ["mk"]),
    (lambda x: np.repeat(x, 2, 1), {"rule": "mk->mj", "whole": "k"}, ["mk"]),
    (np.diagonal, {"rule": "ii->i"}, ["mm"]),
]


def check_seed(seed, device_type):
    """Random shapes, and for each input a random layout, maybe pending or on its own mesh."""
    rng = random.Random(seed)
    function, options, operands = CASES[seed % len(CASES)]
    extents = {name: rng.choice([0, 1, 2, 3, 5, 8, 8, 13]) for name in "bcmkn"} | {"1": 1}
    dtype = rng.choice(["int64", "float64"])
    axes, mesh = properties.draw_mesh(rng, device_type)
    arrays, tensors = [], []
    for dims in operands:
        shape = tuple(extents[name] for name in dims)
        arrays.append(
            np.random.default_rng(rng.getrandbits(32)).integers(-9, 9, shape).astype(dtype)
        )
        if rng.random() < 0.15:
            axes, mesh = properties.draw_mesh(rng, device_type)
        op = rng.choice([None, None, "sum", "max"])
        layout = properties.Side(rng, shape, dtype, axes, mesh, op).layout
        whole = tensors and rng.random() < 0.15
        tensors.append(arrays[-1] if whole else sm.distribute(arrays[-1], layout))

    results = sm.map_shards(function, *tensors, **options, framework="numpy")
    expected = function(*arrays)
    if not isinstance(expected, tuple):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype.name), f"seed {seed}"
        # Every replica is checked, and not only the one that a gather would read.
        replicated = sm.Layout([None] * wanted.ndim, result.layout.mesh)
        for replica in sm.unpack(sm.relayout(result, replicated)):
            np.testing.assert_array_equal(replica.numpy(), wanted, f"seed {seed}: {tensors}")


def check_in_a_job(seeds):
    sm.initialize(timeout=60)
    for seed in range(seeds):
        check_seed(seed, "CPU")


@pytest.mark.parametrize("start", range(0, 1300, 260))
def test_random_layouts_give_the_one_device_result(start):
    for seed in range(start, start + 260):
        check_seed(seed, "CPU")


@pytest.mark.gpu
def test_random_layouts_on_gpus():
    for seed in range(130):
        check_seed(seed, "GPU")


def test_random_layouts_across_processes():
    run_ranks(check_in_a_job, 3, 78, launcher="directory")


MESH = sm.create_mesh({"x": 2, "y": 4})


def placed(shape, *splits, mesh=MESH, **partial):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7
    return sm.distribute(array, sm.Layout(splits, mesh, partial=partial))


def matmul(a, b):
    """The result's layout, and the bytes that were written to move the inputs."""
    before = sm.stats()["bytes_written"]
    result = sm.map_shards(np.matmul, a, b, rule="mk,kn->mn")
    moved = sm.stats()["bytes_written"] - before
    np.testing.assert_array_equal(result.numpy(), a.numpy() @ b.numpy())
    return result.layout, moved


def test_inputs_that_agree_do_not_move():
    assert matmul(placed((8, 4), "x", None), placed((4, 8), None, "y")) == (
        sm.Layout(["x", "y"], MESH),
        0,
    )
    assert matmul(placed((64, 4), "x", "y"), placed((4, 64), "y", None)) == (
        sm.Layout(["x", None], MESH, partial={"y": "sum"}),
        0,
    )


def test_the_smaller_input_is_the_one_that_moves():
    assert matmul(placed((64, 8), "y", None), placed((8, 4), None, "y")) == (
        sm.Layout(["y", None], MESH),
        8 * (8 * 4 * 4),
    )
    assert matmul(placed((4, 8), "y", None), placed((8, 64), None, "y"))[0] == sm.Layout(
        [None, "y"], MESH
    )


def test_the_cost_counts_the_outputs_reduction():
    # Splitting k would move fewer bytes of the inputs, but would leave a large sum to do.
    assert matmul(placed((64, 64), "y", None), placed((64, 64), "y", None))[0] == sm.Layout(
        ["y", None], MESH
    )
    assert matmul(placed((4, 256), "y", None), placed((256, 4), "y", None))[0] == sm.Layout(
        [None, None], MESH, partial={"y": "sum"}
    )


def test_a_pending_input_is_scattered_as_it_is_reduced():
    x = placed((8, 6), None, None, y="sum")
    result = sm.map_shards(np.square, x, rule="mn->mn", whole="n")
    assert result.layout == sm.Layout(["y", None], MESH)
    np.testing.assert_array_equal(result.numpy(), x.numpy() ** 2)


def test_repeated_pieces_are_kept_unless_they_would_be_summed_twice():
    x = placed((2, 3), sm.Split("y", repeat=True), None)
    assert sm.map_shards(np.negative, x, rule="mn->mn").layout == x.layout
    assert sm.map_shards(np.sum, x, rule="mn->").numpy() == 15


@pytest.mark.parametrize("dtype", [d for d in ref.DTYPES if "complex" not in d])
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_an_empty_shard_is_skipped_and_changes_no_extreme(dtype, reduce):
    for value in (np.array(v).astype(ref.np_dtype(dtype)) for v in (-100, 0, 100)):
        x = sm.distribute(value.reshape(1), sm.Layout(["y"], MESH))
        assert sm.map_shards(getattr(np, reduce), x, rule="k->", reduce=reduce).numpy() == value


def test_results_are_joined_with_no_copy():
    x = placed((8,), "y")
    same = sm.map_shards(lambda shard: shard, x, rule="i->i")
    assert [c.data_ptr() for c in sm.unpack(same)] == [c.data_ptr() for c in sm.unpack(x)]


def test_a_function_that_overwrites_its_last_result_is_refused():
    out = np.zeros((2, 6), np.float32)
    with pytest.raises(sm.InvalidArgumentError, match="same memory as output 0 of two shards"):
        sm.map_shards(lambda t: np.negative(t, out=out), placed((4, 6), "x", None), rule="mn->mn")


def test_results_may_share_the_memory_that_their_inputs_share():
    torch = pytest.importorskip("torch")
    x = sm.pack([np.arange(6.0).reshape(2, 3)] * 8, sm.Layout([None, None], MESH))
    assert sm.map_shards(torch.t, x, rule="mn->nm").numpy().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_single_device_tensor_stays_on_its_device():
    layout = sm.Layout(mesh=sm.Mesh(single_device="CPU:0"))
    result = sm.map_shards(np.sum, sm.distribute(np.ones((2, 3)), layout), rule="mn->")
    assert (result.layout, result.numpy()) == (layout, 6)


def test_a_function_gets_the_arrays_of_its_own_framework(device_type):
    torch = pytest.importorskip("torch")
    mesh = sm.create_mesh({"x": 2, "y": 4}, device_type)
    a, b = placed((5, 3), "x", "y", mesh=mesh), placed((3, 6), None, "x", mesh=mesh)
    expected = a.numpy() @ b.numpy()
    for function, framework in [
        (torch.matmul, None),
        (np.matmul, None),
        (lambda a, b: a.mm(b), "torch"),
    ]:
        result = sm.map_shards(function, a, b, rule="mk,kn->mn", framework=framework)
        np.testing.assert_array_equal(result.numpy(), expected)
    relu = sm.map_shards(torch.nn.ReLU(), a, rule="...->...")
    np.testing.assert_array_equal(relu.numpy(), a.numpy())


def test_a_jax_function_gets_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    a, b = placed((5, 3), "x", None), placed((3, 6), None, "y")
    result = sm.map_shards(jnp.matmul, a, b, rule="mk,kn->mn")
    np.testing.assert_array_equal(result.numpy(), a.numpy() @ b.numpy())


@pytest.mark.gpu
def test_a_lambda_on_gpus_gets_pytorch_tensors():
    pytest.importorskip("torch")
    x = placed((3, 5), "x", "y", mesh=sm.create_mesh({"x": 2, "y": 4}, "GPU"))
    result = sm.map_shards(lambda t: (-1 - t).amax(1), x, rule="mk->m", reduce="max")
    np.testing.assert_array_equal(result.numpy(), (-1 - x.numpy()).max(1))


def write_to(shard):
    shard[...] = 0


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (np.negative, {"rule": "mn"}, "expected '->'"),
        (np.negative, {"rule": None}, "rule must be text"),
        (np.negative, {"rule": "mn->", "reduce": np.max}, "reduce must be text"),
        (np.negative, {"rule": "," * 10**7}, "past the limit of 65536"),
        (np.negative, {"rule": "m+n->mn"}, "expected '->'"),
        (np.negative, {"rule": "mn,n->mn"}, "the rule has 2 inputs, but 1 are given"),
        (np.negative, {"rule": "m->m"}, r"input 0 \(m\) has shape \(4, 6\); give it 1 dimensions"),
        (np.negative, {"rule": "mm->m"}, "but 'm' is 4"),
        (np.negative, {"rule": "mn->..."}, "an output has '...', but no input"),
        (np.negative, {"rule": "mn->nm"}, r"returned shape \(2, 6\).*gives this shard \(6, 2\)"),
        (np.negative, {"rule": "mn->mnj"}, "gives this shard 3 dimensions"),
        (np.negative, {"rule": "mn->mn,m"}, "returned 1 arrays, but the rule has 2"),
        (np.negative, {"rule": "mn->mn", "whole": "k"}, "'k' is not the name of any dimension"),
        (np.mean, {"rule": "mn->", "reduce": "avg"}, "reduce by sum, and divide"),
        (np.negative, {"rule": "mn->mn", "framework": "keras"}, "unknown framework"),
        (lambda x: None, {"rule": "mn->"}, "not an array of numbers"),
        (lambda x: x.astype("f4" if x[0, 0] else "f8"), {"rule": "mn->mn"}, "return one dtype"),
        (write_to, {"rule": "mn->mn"}, "read-only"),
    ],
)
def test_a_wrong_rule_or_function_is_refused(function, options, message):
    with pytest.raises(ValueError, match=message):
        sm.map_shards(function, placed((4, 6), "x", None), **options)


def test_shapes_must_broadcast_and_some_input_must_have_a_mesh():
    with pytest.raises(sm.InvalidArgumentError, match=r"whose 5 does not broadcast with .* 6"):
        sm.map_shards(np.add, placed((4, 6), "x", None), np.ones(5), rule="...,...->...")
    with pytest.raises(sm.InvalidArgumentError, match="no input is a DTensor"):
        sm.map_shards(np.negative, np.ones(5), rule="i->i")


def test_a_missing_framework_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(sm.UnavailableError, match="needs cupy"):
        sm.map_shards(np.negative, placed((4,), "x"), rule="i->i", framework="cupy")


def test_a_split_moves_off_a_dimension_that_must_be_whole():
    whole = np.arange(16.0 * 16).reshape(16, 16)
    for before, after in [("x=8:[x,_]", "x=8:[_,x]"), ("x=2,y=4:[x,y]", "x=2,y=4:[_,y*x]")]:
        tensor = sm.distribute(whole, sm.Layout(before))
        sums = sm.map_shards(lambda t: t.cumsum(0), tensor, rule="ij->ij", whole="i")
        assert sums.layout == sm.Layout(after)
        np.testing.assert_array_equal(sums.numpy(), whole.cumsum(0))


def test_a_python_number_keeps_the_dtype():
    tensor = sm.distribute(np.ones(4, np.float32), sm.Layout("x=2:[x]"))
    for number in (2.0, 2):
        doubled = sm.map_shards(np.multiply, tensor, number, rule="i,->i")
        assert (doubled.dtype, doubled.numpy().tolist()) == ("float32", [2] * 4)


def test_a_mean_over_uneven_and_empty_shards():
    whole = np.arange(5 * 3, dtype=np.float32).reshape(5, 3) ** 2
    tensor = sm.distribute(whole, sm.Layout("x=4,y=2:[x,y]"))
    rows, every = sm.map_shards(
        lambda t: (t.mean(1), t.mean()), tensor, rule="ij->i,", reduce="mean"
    )
    assert every.dtype == "float32"
    np.testing.assert_allclose(rows.numpy(), whole.mean(1), 1e-6)
    np.testing.assert_allclose(every.numpy(), whole.mean(), 1e-6)
