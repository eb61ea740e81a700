"""The order and precision of reductions, and the named collectives, in one process."""

import numpy as np
import pytest
import reference as ref
from arrays import assert_same_bits
from named_collectives import check_collectives

import shardmesh as sm


@pytest.fixture(
    params=[
        "CPU",
        pytest.param("GPU", marks=pytest.mark.gpu),
        pytest.param("NCCL", marks=pytest.mark.gpu),
    ]
)
def mesh(request):
    sm.set_nccl_self_send(request.param == "NCCL")
    return sm.create_mesh({"x": 2, "y": 4}, "CPU" if request.param == "CPU" else "GPU")


def pending(mesh, operands, op):
    """A tensor that is the reduction of `operands`, one at each position."""
    rank = operands[0].ndim
    stack = sm.distribute(
        np.concatenate(operands), sm.Layout([("x", "y"), *[None] * (rank - 1)], mesh)
    )
    return sm.pack(sm.unpack(stack), sm.Layout([None] * rank, mesh, partial={"y": op, "x": op}))


@pytest.mark.parametrize("rows", [8, 5, 1])
@pytest.mark.parametrize("dtype", ["int32", "float32", "bfloat16"])
def test_named_collectives(mesh, rows, dtype):
    check_collectives(mesh, rows, dtype)


@pytest.mark.parametrize(
    ("dtype", "operands", "total"),
    [
        # 2^24 + 1 rounds to 2^24, so only the ones after the cancellation count.
        ("float32", [2**24, 1, 1, -(2**24), 1, 1, 1, 0], 3),
        ("float64", [2**53, 1, 1, -(2**53), 1, 1, 1, 0], 3),
        # In the dtype itself, every 1 would be lost, or the sum would overflow on the way.
        ("bfloat16", [256, 1, 1, 1, 1, 1, 1, 0], 262),
        ("float16", [60000, 60000, 1, 1, -60000, -60000, 1, 1], 4),
        ("float8_e4m3fn", [16, 1, 1, 1, 1, 1, 1, 0], 22),
        ("float8_e5m2", [8, 1, 1, 1, 1, 1, 1, 0], 14),
    ],
)
def test_a_sum_is_made_in_position_order_and_at_least_float32(mesh, dtype, operands, total):
    tensor = pending(
        mesh, [np.full(37, v, np.float64).astype(ref.np_dtype(dtype)) for v in operands], "sum"
    )
    for component in sm.unpack(sm.all_reduce(tensor, ["y", "x"])):
        assert component.numpy().astype(np.float64).tolist() == [total] * 37


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize("to", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_aligned_sums_round_once_and_keep_the_sign_of_zero(mesh, dtype, to, op):
    operands = np.random.default_rng(0).normal(size=(8, 50, 256))
    operands[:, :2] = -0.0
    operands[7, 1] = 0.0
    operands[3, 2] = np.inf
    operands = list(operands.astype(ref.np_dtype(dtype)))
    expected = ref.cast(ref.reduce(operands, op), to)
    assert np.signbit(expected[:2, 0].astype(np.float32)).tolist() == [True, False]
    halves = sm.relayout(pending(mesh, operands, op), sm.Layout([None, "x"], mesh), dtype=to)
    assert_same_bits(halves.numpy(), expected)


@pytest.mark.parametrize("op", ["sum", "avg", "prod"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_replica_has_the_bits_of_one_reduction_in_order(mesh, dtype, op):
    rng = np.random.default_rng(0)
    operands = list(rng.normal(size=(8, 67, 129)).astype(ref.np_dtype(dtype)))
    expected = ref.cast(ref.reduce(operands, op), dtype)
    tensor = pending(mesh, operands, op)
    for cap in (None, 1 << 16):
        replicated = sm.relayout(tensor, sm.Layout([None, None], mesh), max_scratch=cap)
        for component in sm.unpack(replicated):
            assert_same_bits(component.numpy(), expected)
        halves = sm.relayout(tensor, sm.Layout([None, "x"], mesh), max_scratch=cap)
        for position, component in enumerate(sm.unpack(halves)):
            assert_same_bits(component.numpy(), np.array_split(expected, 2, 1)[position // 4])


@pytest.mark.parametrize("op", ["min", "max"])
def test_a_nan_at_any_position_wins_a_minimum_or_maximum(mesh, op):
    operands = np.where(np.eye(8, 9), np.nan, np.arange(8)[:, None]).astype(np.float32)
    expected = [np.nan] * 8 + [0 if op == "min" else 7]
    np.testing.assert_array_equal(pending(mesh, list(operands), op).numpy(), expected)


def test_components_of_the_highest_rank_are_broadcast_and_permuted():
    layout = sm.Layout([None] * 32, sm.Mesh("x=2"))
    tensor = sm.pack([np.full((1,) * 31 + (2,), k) for k in (3, 4)], layout)
    for result, expected in [
        (sm.broadcast(tensor, "x", 1), [4, 4]),
        (sm.permute(tensor, "x", [1, 0]), [4, 3]),
    ]:
        assert (result.shape, result.layout) == (tensor.shape, layout)
        assert [c.numpy().ravel().tolist() for c in sm.unpack(result)] == [[k, k] for k in expected]
