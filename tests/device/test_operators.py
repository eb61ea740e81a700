"""A DTensor behaves like an array, and NumPy's own calls on it behave as they did."""

import copy
import operator
import os
import pickle
import random
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from properties import Side, draw_mesh
from ranks import run_ranks

import shardmesh as sm
from shardmesh import _shardwise

SEEDS = int(os.environ.get("SHARDMESH_TEST_SEEDS", "2000")) // 4
WHOLE = np.arange(12, dtype=np.float32).reshape(4, 3)
DTYPES = ["bool", "int8", "uint8", "int32", "uint32", "int64", "float16", "float32", "float64"]
DTYPES += ["complex64", ml_dtypes.bfloat16]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]


def rows(array=WHOLE):
    return sm.distribute(array, sm.Layout("x=2:[x,_]"))


class Case:
    def __init__(self, seed, device_type):
        self.rng, self.generator = random.Random(seed), np.random.default_rng(seed)
        self.mesh = draw_mesh(self.rng, device_type)

    def shape(self, rank):
        return tuple(self.rng.randint(1, 6) for _ in range(rank))

    def tensor(self, shape):
        """The array, and a DTensor or a View of it."""
        array = self.generator.integers(0, 4, shape).astype(self.rng.choice(DTYPES))
        name = array.dtype.name
        pending = "sum" if name in ("int32", "float32") and self.rng.random() < 0.3 else None
        tensor = sm.distribute(array, Side(self.rng, shape, name, *self.mesh, pending).layout)
        return array, tensor[...] if self.rng.random() < 0.15 else tensor

    def draw(self):
        """A function, and pairs of its NumPy arguments and ours."""
        rng, shape = self.rng, self.shape(self.rng.randint(0, 3))
        kind = rng.choice(["tensors", "number", "unary", "reduce", "matmul"])
        if kind == "tensors":
            other = [rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :]]
            pairs = [self.tensor(shape), self.tensor(tuple(other))]
            return getattr(operator, rng.choice(BINARY)), rng.sample(pairs, 2)
        if kind == "number":
            pairs = [self.tensor(shape), [rng.choice([2, 0.5, True, -1, 300, 1j])] * 2]
            return getattr(operator, rng.choice([*BINARY, "eq", "ne"])), rng.sample(pairs, 2)
        if kind == "unary":
            cast = operator.methodcaller("astype", rng.choice([d for d in DTYPES if d != "bool"]))
            choices = [operator.neg, operator.pos, abs, cast, operator.attrgetter("T")]
            return rng.choice(choices), [self.tensor(shape)]
        if kind == "reduce":
            some = tuple(rng.sample(range(-len(shape), 0), rng.randint(0, len(shape))))
            name, axis = rng.choice(["sum", "mean", "min", "max"]), rng.choice([None, some, *some])
            call = operator.methodcaller(name, axis, keepdims=rng.random() < 0.3)
            return call, [self.tensor(shape)]
        m, k, n, batch = self.shape(4)
        left = rng.choice([(k,), (m, k), (batch, m, k)])
        right = rng.choice([(k,), (k, n), (batch, k, n), (1, k, n)])
        return operator.matmul, [self.tensor(left), self.tensor(right)]


def check_case(seed, device_type):
    function, pairs = Case(seed, device_type).draw()
    arrays, tensors = zip(*pairs, strict=True)
    try:
        expected = np.asarray(function(*arrays))
    except (TypeError, OverflowError, ValueError) as error:
        with pytest.raises(type(error)):
            function(*tensors)
        return
    actual = function(*tensors).numpy()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), seed
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, f"seed {seed}")
    else:
        tolerance = {2: 0.04, 4: 1e-6}.get(
            expected.itemsize, 1e-6 if expected.dtype.kind == "c" else 1e-14
        )
        np.testing.assert_allclose(
            actual.astype(complex), expected.astype(complex), tolerance, err_msg=f"seed {seed}"
        )


@pytest.mark.filterwarnings("ignore")
def test_random_operations_match_numpy(device_type):
    for seed in range(SEEDS):
        check_case(seed, device_type)


@pytest.mark.filterwarnings("ignore")
def test_pytorch_gives_the_same_where_it_would_be_used_on_a_gpu(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(_shardwise, "_prefers_torch", lambda tensor: True)
    for seed in range(SEEDS):
        check_case(seed, "CPU")


def test_results_keep_the_layout_and_have_nothing_pending():
    t = rows()
    assert (t * 2 + t).layout == t.layout
    assert t.sum(1).layout == sm.Layout("x=2:[x]")
    assert (t.T @ t).layout.is_fully_replicated()
    assert t.reshape(2, -1).mean().item() == t.reshape((12,)).mean().item() == 5.5


def test_truth_numbers_and_length():
    t = rows()
    assert (len(t), t.ndim, t.size, len(t[1:]), t[0].ndim) == (4, 2, 12, 3, 1)
    assert not t.min()
    assert t.max() == 11
    assert (float(t[1, 1]), int(t.sum()), complex(t[0, 1:2])) == (4.0, 66, 1 + 0j)
    assert (sm.zeros_like(t) == 0).min()
    with pytest.raises(ValueError, match=r"shape \(4, 3\), and not one element"):
        bool(t > 0)
    assert (t or None) is t
    for call in (lambda: float(t), lambda: len(t.sum()), lambda: t + "1", lambda: t.sum(axes=1)):
        with pytest.raises(TypeError):
            call()
    for call in (lambda: t @ t, lambda: t + t.T, lambda: t.sum((0, -2)), lambda: t[:0].min()):
        with pytest.raises(sm.InvalidArgumentError):
            call()


def test_numpy_still_gathers_and_tensors_still_compare_by_identity():
    t, other = rows(), rows()
    functions = [np.sum, np.mean, np.min, np.max, np.transpose, np.sqrt, np.cumsum, np.ndim]
    functions += [lambda a: np.reshape(a, -1), lambda a: np.sum(a, 0, keepdims=True), np.size]
    functions += [lambda a: a * WHOLE, lambda a: WHOLE - a, lambda a: a == WHOLE, np.std]
    functions += [lambda a: a * np.float64(2), lambda a: a @ WHOLE.T, lambda a: np.array([a, a])]
    for function in functions:
        assert type(function(t)) is type(function(WHOLE))
        np.testing.assert_array_equal(function(t), function(WHOLE))
    assert (t == t, t == other, t != other, t in [None, other], {t: 1}[t]) == (
        True,
        False,
        True,
        False,
        1,
    )


def test_copies_and_pickles_have_their_own_memory(device_type):
    mesh = sm.create_mesh({"x": 2, "y": 2}, device_type)
    for layout in (sm.Layout(["x", None], mesh, {"y": "sum"}), sm.Layout([None, ("x", "y")], mesh)):
        t = sm.distribute(WHOLE.astype(ml_dtypes.bfloat16), layout).T
        copies = [copy.copy(t), copy.deepcopy({"t": t})["t"], pickle.loads(pickle.dumps(t))]
        sm.relayout(sm.zeros_like(t), out=t)
        for each in copies:
            assert (each.layout, each.dtype) == (t.layout, "bfloat16")
            np.testing.assert_array_equal(each.numpy(), WHOLE.T)


def test_a_stored_pickle_loads():
    stored = pickle.loads((Path(__file__).parents[1] / "data" / "dtensor.pickle").read_bytes())
    assert (stored.layout, stored.numpy().tolist()) == (rows().layout, WHOLE.tolist())


def test_tensors_like_another():
    t, columns = rows(), sm.Layout("x=2:[_,x]")
    assert (sm.empty_like(t).layout, sm.empty_like(t).shape) == (t.layout, (4, 3))
    assert sm.ones_like(t, "int8").numpy().sum(dtype=int) == 12
    full = sm.full_like(t, 7, layout=columns)
    assert (full.layout, full.dtype, full.numpy()[3, 2]) == (columns, "float32", 7)


def test_repr_shows_the_values():
    assert repr(rows(WHOLE[:2])) == f"<DTensor float32 (2, 3) as x=2:[x,_]>\n{WHOLE[:2]}"
    pending = sm.distribute(np.int32([5]), sm.Layout("x=2:[_]{sum:x}"))
    assert repr(pending).endswith("CPU:0 has a term of [0:1]\n[5]\nCPU:1 has a term of [0:1]\n[0]")
    large = repr(sm.zeros((6000, 1000), "int8", sm.Layout("x=6:[x,_]")))
    assert large.endswith("and 2 more local shards")
    assert len(large) < 1000
    assert sm.read_layout(rows()) == rows().layout


def in_a_job():
    sm.initialize(timeout=60)
    t = sm.distribute(WHOLE, sm.Layout(["x", None], sm.create_mesh({"x": 2})))
    total = (t * t).sum()
    alone = (repr(t), float(total), copy.copy(t).shape) if sm.client_id() == 1 else None
    with pytest.raises(TypeError, match="other processes have parts"):
        pickle.dumps(t)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        t.numpy()
        assert not caught
        assert np.mean(t) == np.mean(t) == 5.5
    return alone, [str(warning.message) for warning in caught]


def test_in_a_job_only_numpy_gathers_unasked_and_it_warns_once():
    (_, first), ((text, total, _), second) = run_ranks(in_a_job, 2, launcher="directory")
    assert text.splitlines()[1:] == ["CPU:0 has [2:4, 0:3]", *str(WHOLE[2:]).splitlines()]
    assert total == 506
    assert first == second
    assert ["NumPy is gathering" in message for message in first] == [True]
