"""The packages that are part of the library."""

import numpy as np
import pytest
import reference as ref
from ranks import run_ranks

import shardmesh as sm
from shardmesh import kernels

FLOATS = ["float16", "bfloat16", "float32"]
# For each package, the shapes of inputs that reach each of its entries.
ENTRIES = {
    "add": {"add": {"a": (5, 8), "b": (5, 8)}, "add_broadcast": {"a": (2, 1, 8), "b": (5, 8)}},
    "reduce_sum": {"reduce_sum": {"data": (3, 100)}, "reduce_long_sum": {"data": (65536,)}},
    "relu": {"relu": {"x": (7,)}},
    "rms_norm": {"rms_norm": {"x": (3, 4096), "scale": (4096,)}},
    "softmax": {"softmax": {"x": (3, 7)}},
}


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.parametrize(("dtype", "capability"), [("bfloat16", 90), ("float32", 80)])
def test_every_entry_compiles(name, dtype, capability, nvrtc):
    assert kernels.builtin_kernels() == list(ENTRIES)
    for entry, shapes in ENTRIES[name].items():
        inputs = {key: np.zeros(shape, ref.np_dtype(dtype)) for key, shape in shapes.items()}
        [call] = kernels.get_builtin_kernel(name).compile(inputs, compute_capability=capability)
        assert call.kernel.kernel_name == entry
        assert b"\x7fELF" in call.to_proto("", b"")
        assert f".text.{entry}\0".encode() in call.to_proto("", b"")


def test_an_unknown_name_lists_the_packages():
    with pytest.raises(sm.InvalidArgumentError, match="rms_norm"):
        kernels.get_builtin_kernel("layer_norm")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def mesh():
    return sm.create_mesh({"x": 2, "y": 4}, "GPU")


def draw(torch, shape, dtype):
    generator = torch.Generator("cuda").manual_seed(len(shape) + sum(shape))
    values = torch.randn(shape, generator=generator, device="cuda")
    return (values if dtype in FLOATS else (values * 100).long()).to(getattr(torch, dtype))


def run(name, mesh, attrs=None, **inputs):
    """Each input is an array and its splits. Returns the one output."""
    placed = {
        k: sm.distribute(array, sm.Layout(splits, mesh)) for k, (array, splits) in inputs.items()
    }
    [result] = kernels.get_builtin_kernel(name)(placed, attrs=attrs, output="gpu").values()
    return result


def replicas(torch, result):
    layout = sm.Layout([None] * len(result.shape), result.layout.mesh)
    return [torch.from_dlpack(part) for part in sm.unpack(sm.relayout(result, layout))]


def assert_close(torch, result, expected, **tolerance):
    for replica in replicas(torch, result):
        torch.testing.assert_close(replica, expected, equal_nan=True, **tolerance)


EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int16", "int32", "int64", "uint8"])
def test_add(torch, mesh, dtype):
    a, b = draw(torch, (37, 1003), dtype), draw(torch, (1003, 37), dtype).T
    c = run("add", mesh, a=(a, ["x", "y"]), b=(b, ["x", "y"]))
    assert c.layout == sm.Layout(["x", "y"], mesh)
    assert_close(torch, c, a + b, **EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("left", "right"),
    [((10, 64), (64,)), ((10, 1, 5), (3, 1)), ((5,), ()), ((3, 2, 1, 2, 1, 8), (2, 3, 1, 2, 8))],
)
def test_add_broadcasts(torch, mesh, left, right):
    a, b = draw(torch, left, "bfloat16"), draw(torch, right, "bfloat16")
    c = run("add", mesh, a=(a, ["y"] + [None] * (a.ndim - 1)), b=(b, [None] * b.ndim))
    assert_close(torch, c, a + b, **EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64"])
def test_relu(torch, mesh, dtype):
    x = draw(torch, (5, 3001), dtype)
    if dtype in FLOATS:
        x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_close(torch, run("relu", mesh, x=(x, [("x", "y"), None])), x.relu(), **EXACT)


# Rows for one thread, part of a warp, a block, and more than a block keeps in registers.
ROWS = [("float32", 1), ("float16", 24), ("float32", 1001), ("bfloat16", 4096), ("float32", 20000)]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "width"), ROWS)
def test_rms_norm(torch, mesh, dtype, width):
    x, scale = draw(torch, (3, 67, width), dtype), draw(torch, (width,), dtype)
    y = run("rms_norm", mesh, {"epsilon": 0.25}, x=(x, ["x", "y", None]), scale=(scale, ["y"]))
    assert y.layout == sm.Layout(["x", "y", None], mesh)
    expected = torch.nn.functional.rms_norm(x.float(), (width,), scale.float(), 0.25)
    assert_close(torch, y, expected.to(x.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "width"), ROWS)
def test_softmax_gathers_its_rows(torch, mesh, dtype, width):
    x = draw(torch, (131, width), dtype) * 4 + 100
    x[0, 0] = -torch.inf
    y = run("softmax", mesh, x=(x, ["x", "y"]))
    assert y.layout == sm.Layout(["x", None], mesh)
    assert_close(
        torch,
        y,
        x.float().softmax(-1).to(x.dtype),
        rtol=1e-2 if x.itemsize == 2 else 1e-4,
        atol=1e-7,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (131, 1001)),
        ("bfloat16", (9, 24)),
        ("int32", (7, 5)),
        ("int64", (3, 400_001)),
        ("float32", (2, 1 << 21)),
        ("float32", (4, 0)),
    ],
)
def test_reduce_sum_leaves_a_split_row_pending(torch, mesh, dtype, shape):
    # Small whole numbers add up exactly in any order.
    data = draw(torch, shape, "float32").round().to(getattr(torch, dtype))
    reduced = run("reduce_sum", mesh, data=(data, ["x", "y"]))
    assert reduced.layout == sm.Layout(["x"], mesh, partial={"y": "sum"})
    assert_close(torch, reduced, data.double().sum(-1).to(data.dtype), **EXACT)


def sum_in_a_job():
    sm.initialize(timeout=60)
    mesh = sm.create_mesh({"x": sm.num_clients()}, "GPU")
    a = np.arange(15, dtype=np.int32).reshape(3, 5)
    add, reduce_sum = map(kernels.get_builtin_kernel, ["add", "reduce_sum"])
    if sm.client_id() == 1:  # With only host arrays, a call is this process's own affair.
        assert add({"a": a, "b": a})["c"].tolist() == (2 * a).tolist()
    placed = {"a": sm.distribute(a, sm.Layout([None, "x"], mesh)), "b": a[0]}
    return reduce_sum({"data": add(placed, output="gpu")["c"]})["reduced"].tolist()


@pytest.mark.gpu
def test_kernels_chain_and_reduce_across_processes():
    assert run_ranks(sum_in_a_job, 2, launcher="directory", gpu=True) == [[20, 45, 70]] * 2
