"""Calls built from @triton.jit functions. Triton compiles for a named GPU without having one."""

import re

import numpy as np
import pytest
import reference as ref

import shardmesh as sm
from shardmesh import kernels
from shardmesh import triton as st

triton = pytest.importorskip("triton")
tk = pytest.importorskip("jit_kernels")


def add_call():
    return st.from_jit(
        tk.add, lambda s: triton.cdiv(s[0].size, 256), n=lambda s: s[0].size, BLOCK=256
    )


def entry_of(call):
    """The bits in each parameter of the compiled entry; a tensor map counts as 8."""
    header = call.kernel.ptx.partition(".entry")[2].partition(")")[0]
    return [int(bits) for bits in re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)", header)]


def on_gpus(array, splits, **axes):
    return sm.distribute(array, sm.Layout(splits, sm.create_mesh(axes, "GPU")))


def small_integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(ref.np_dtype(dtype))


def test_a_call_is_built_for_arrays_without_a_gpu():
    x = np.zeros(1000, np.float32)
    call = add_call().for_arrays(x, x, x, compute_capability=90)
    assert (call.grid, call.kernel.kernel_name, call.kernel.num_warps) == ((4, 1, 1), "add", 4)
    assert entry_of(call) == [64, 64, 64, 32, 64, 64]
    assert st.from_proto(call.to_proto("add", b""))[0].to_proto("add", b"") == call.to_proto(
        "add", b""
    )


def test_an_integer_of_one_becomes_a_constant_as_in_triton():
    jit = st.from_jit(tk.number, 1, n=5, first=2**40, step=1, negate=True, scale=0.5, num_warps=2)
    call = jit.for_arrays(np.zeros(5, np.float32), compute_capability=90)
    assert entry_of(call) == [64, 32, 64, 8, 32, 64, 64]
    assert call.kernel.num_warps == 2


def test_a_constant_may_be_a_constexpr():
    block = triton.language.constexpr(64)
    jit = st.from_jit(tk.add, lambda s, known: 256 // known["BLOCK"], n=256, BLOCK=block)
    x = np.zeros(256, np.float32)
    assert jit.for_arrays(x, x, x, compute_capability=90).grid == (4, 1, 1)


def test_heuristics_see_the_arguments():
    jit = st.from_jit(tk.fill, lambda s, known: known["BLOCK"], n=lambda s: s[0].size)
    assert jit.for_arrays(np.zeros(100, np.int32), compute_capability=90).grid == (128, 1, 1)


def test_a_config_that_fails_an_assertion_is_left_out():
    x = np.zeros(64, np.int32)
    call = st.from_jit(tk.picky, 1, LEAST=64, extern_libs={}).for_arrays(x, compute_capability=90)
    assert re.findall(rb"BLOCK: (\d+)", call.to_proto("", b"")) == [b"64"]
    with pytest.raises(sm.InvalidArgumentError, match="static_assert"):
        st.from_jit(tk.picky, 1, LEAST=128).for_arrays(x, compute_capability=90)


FLAGS = [8] if triton.__version__.startswith("3.6.") else [8, 8]


@pytest.mark.parametrize(
    ("capability", "each"),
    [(90, [8, 32, 32, 64, 64]), (80, [64, 64, 64, 64, 64, *FLAGS, 32, 32, 64, 64])],
    ids=["tma", "no tma"],
)
def test_a_descriptor_becomes_the_parameters_of_the_compiled_entry(capability, each):
    x, tile = np.zeros((33, 40), np.float32), st.Descriptor([16, 32])
    jit = st.from_jit(tk.double_tiles, tk.tiles, source=tile, target=tile)
    call = jit.for_arrays(x, x, compute_capability=capability)
    assert entry_of(call) == [*each, *each, 64, 64]
    # The extents as i32 and the strides as i64 come last.
    assert call.to_proto("", b"").hex().endswith("2a0218212a0218282a0228282a022801")


def test_a_descriptor_of_padded_fp4_counts_half_bytes():
    a, b = np.zeros((128, 256), ref.np_dtype("float8_e4m3fn")), np.zeros((128, 128), np.uint8)
    jit = st.from_jit(tk.mixed_dot, 1, a=st.Descriptor([128, 128]), b=st.Descriptor([128, 64]))
    call = jit.for_arrays(a, b, b, np.zeros((128, 128), np.float32), compute_capability=100)
    expected = [st.create_tma_descriptor_parameter(14, 3, [128, 256], [256, 1], [128, 128], 0)]
    # The kernel itself is told the extents in halves, but the strides in bytes.
    for value, dtype in [(128, "i32"), (256, "i32"), (128, "i64"), (1, "i64")]:
        expected.append(st.create_scalar_parameter(value, dtype))
    expected += [st.create_array_parameter(0, 16)] * 2
    wanted = st.TritonKernelCall(call.kernel, 1, 1, 1, expected).to_proto("", b"")
    assert call.to_proto("", b"").endswith(wanted[-58:])  # The bytes of those parameters.


def test_a_compile_error_shows_the_compilers_message():
    with pytest.raises(sm.InvalidArgumentError, match=r"(?s)does not compile.*tl\.arange\(0, 3\)"):
        st.from_jit(tk.broken, 1).for_arrays(np.zeros(4, np.int32), compute_capability=90)


def test_wrong_arguments_are_refused():
    with pytest.raises(sm.ArgumentTypeError, match=r"not a @triton\.jit function"):
        st.from_jit(print, 1)
    with pytest.raises(sm.InvalidArgumentError, match="BLOK is neither one of"):
        st.from_jit(tk.add, 1, n=4, BLOK=4)
    with pytest.raises(sm.InvalidArgumentError, match="the constant BLOCK has no value"):
        st.from_jit(tk.add, 1, n=4)
    with pytest.raises(sm.InvalidArgumentError, match="BM is set by its decorators"):
        st.from_jit(tk.matmul, **tk.MATMUL, BM=16)
    x = np.zeros(4, np.float32)
    with pytest.raises(sm.InvalidArgumentError, match=r"\['x', 'y', 'out', 'n'\], but 3 are given"):
        st.from_jit(tk.add, 1, BLOCK=4).for_arrays(x, x, x, compute_capability=90)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        (0.5, {}, r"the grid is 0\.5; give 1 to 3 integers"),
        ((1, -1), {}, r"the grid is \(1, -1\)"),
        (lambda meta: meta["BLOCK"], {}, "for the argument 'BLOCK', take a second parameter"),
        (1, {"num_warps": 3}, "(?s)does not compile.*num_warps"),
        (1, {"num_ctas": 2}, "(?s)does not compile.*num_ctas"),
    ],
)
def test_a_wrong_grid_or_option_is_refused(grid, options, message):
    x = np.zeros(4, np.float32)
    with pytest.raises(sm.InvalidArgumentError, match=message):
        st.from_jit(tk.add, grid, n=4, BLOCK=4, **options).for_arrays(
            x, x, x, compute_capability=80
        )


@pytest.mark.gpu
def test_vector_add_on_uneven_and_empty_shards():
    split = sm.Split("x", sizes=[1000, 0, 1, 257, 512, 0, 3, 300])
    x, y = (small_integers(2073, "float32", seed) for seed in (1, 2))
    out = on_gpus(np.full(2073, np.nan, np.float32), [split], x=8)
    add_call().launch(on_gpus(x, [split], x=8), on_gpus(y, [split], x=8), out)
    np.testing.assert_array_equal(out.numpy(), x + y)


@pytest.mark.gpu
def test_scalars_follow_the_offset_and_strides_of_unaligned_shards():
    torch = pytest.importorskip("torch")
    memory = torch.zeros(2, 200, device="cuda")
    layout = sm.Layout(["x"], sm.create_mesh({"x": 2}, "GPU"))
    out = sm.pack([memory[0, 1:141:2], memory[1, 1:141:2]], layout)
    st.from_jit(
        tk.number,
        2,
        strided=True,
        n=lambda s: s[0].size,
        first=lambda s: s[0].offset[0],
        step=lambda s: s[0].strides[0],
        negate=True,
        scale=0.5,
    ).launch(out)
    np.testing.assert_array_equal(out.numpy(), np.arange(140) * -0.5)
    assert not memory[:, ::2].any()


@pytest.mark.gpu
def test_an_autotuned_matmul_accumulates_once():
    a, b = small_integers((296, 128), "float16", 1), small_integers((128, 192), "float16", 2)
    c = small_integers((296, 192), "float32", 3)
    rows = sm.Split("x", sizes=[192, 104])
    out = on_gpus(c, [rows, "y"], x=2, y=2)
    kernels.dispose_shared_kernel_runtime()
    st.from_jit(tk.matmul, **tk.MATMUL).launch(
        on_gpus(a, [rows, None], x=2, y=2), on_gpus(b, [None, "y"], x=2, y=2), out
    )
    np.testing.assert_array_equal(out.numpy(), c + a.astype(np.float32) @ b.astype(np.float32))
    assert kernels.runtime_stats()["tunings"] == 2  # One for each shape of shard.


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tma_descriptors_cover_each_shard(dtype):
    x = small_integers((70, 80), dtype)
    splits = [sm.Split("x", sizes=[33, 0, 37]), "y"]
    out = on_gpus(np.zeros_like(x), splits, x=3, y=2)
    tile = st.Descriptor([16, 32])
    call = st.from_jit(tk.double_tiles, tk.tiles, source=tile, target=tile)
    call.launch(on_gpus(x, splits, x=3, y=2), out)
    np.testing.assert_array_equal(out.numpy().astype(np.float32), x.astype(np.float32) * 2)


@pytest.mark.gpu
def test_a_descriptor_made_on_the_device_gets_global_scratch():
    x = small_integers((96, 64), "float32")
    out = on_gpus(np.zeros_like(x), ["x", None], x=2)
    call = st.from_jit(tk.double_tiles_on_device, tk.tiles, rows=48, columns=64)
    call.launch(on_gpus(x, ["x", None], x=2), out)
    np.testing.assert_array_equal(out.numpy(), x * 2)
