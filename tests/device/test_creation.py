import functools
import math
import random
import threading

import numpy as np
import pytest
import reference as ref
from arrays import assert_same_bits
from properties import Side
from ranks import run_ranks

import shardmesh as sm

AXES = {"x": 2, "y": 2, "z": 2}


def philox(counter, key):
    """Philox4x32-10 on Python's integers."""
    c, k = list(counter), [key % 2**32, key >> 32]
    for _ in range(10):
        a, b = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
        c = [b[0] ^ c[1] ^ k[0], b[1], a[0] ^ c[3] ^ k[1], a[1]]
        k = [(k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32]
    return c


def word(index, seed, stream, bits):
    group, lane = divmod(index, 128 // bits)
    block = philox([group % 2**32, group >> 32, stream, 0], seed)
    return block[lane] if bits == 32 else block[2 * lane] | block[2 * lane + 1] << 32


def expected_normal(index, seed, bits):
    radial, angular = (word(index // 2 * 2 + i, seed, 2, bits) for i in (0, 1))
    quarters, rest = divmod(angular, 2 ** (bits - 2))
    fraction = rest / 2 ** (bits - 2)
    angle = (quarters + fraction - (fraction >= 0.5)) * math.pi / 2
    radius = math.sqrt(-2 * math.log((radial + 0.5) / 2**bits))
    return radius * (math.sin(angle) if index % 2 else math.cos(angle))


def cut(whole, ranges):
    return whole[np.ix_(*[[i for pair in dim for i in range(*pair)] for dim in ranges])]


def whole_on_cpu():
    return sm.Layout(sm.Mesh("CPU:0"))


def rows_on(device_type):
    return sm.Layout(["x"], sm.create_mesh({"x": 3}, device_type))


def test_the_reference_generator_gives_the_published_answers():
    assert philox([0] * 4, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([2**32 - 1] * 4, 2**64 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize(("dtype", "bits", "digits"), [("float32", 32, 24), ("float64", 64, 53)])
def test_random_values_follow_the_documented_formulas(device_type, dtype, bits, digits):
    seed, layout = 0x0123456789ABCDEF, rows_on(device_type)
    uniform = [(word(i, seed, 1, bits) >> (bits - digits)) / 2**digits for i in range(101)]
    assert sm.random_uniform([101], dtype, layout, seed=seed).numpy().tolist() == uniform
    normal = [expected_normal(i, seed, bits) for i in range(1001)]
    actual = sm.random_normal([1001], dtype, layout, seed=seed).numpy()
    np.testing.assert_allclose(actual, normal, rtol=0, atol=2.0 ** (6 - digits))
    integers = [-5 + (word(i, seed, 1, 64) * 1005 >> 64) for i in range(101)]
    actual = sm.random_uniform([101], "int16", layout, seed=seed, low=-5, high=1000).numpy()
    assert actual.tolist() == integers


def test_random_values_past_2_to_the_34_use_the_whole_counter(device_type):
    mesh = sm.create_mesh({"x": 1}, device_type)
    far = sm.Mesh("", ["x"], [2], [0, 1], [], [1], mesh.local_devices(), False)
    layout = sm.Layout([sm.Split("x", sizes=[2**40 + 1, 9])], far)
    [shard] = sm.unpack(sm.random_uniform([2**40 + 10], "float32", layout, seed=3))
    assert shard.numpy().tolist() == [
        (word(2**40 + i, 3, 1, 32) >> 8) / 2**24 for i in range(1, 10)
    ]


@pytest.mark.parametrize("seed", range(60))
def test_every_layout_and_device_holds_the_same_values(device_type, seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 7, 8, 13]) for _ in range(rng.randint(0, 4))]
    dtype = rng.choice(ref.FLOATS + ref.INTEGERS)
    op = rng.choice([None, None, "sum", "prod", "max"])
    layout = Side(rng, shape, dtype, AXES, sm.create_mesh(AXES, device_type), op).layout
    makers = [lambda to: sm.random_uniform(shape, dtype, to, seed=seed, low=1, high=100)]
    if dtype in ref.FLOATS:
        makers.append(lambda to: sm.random_normal(shape, dtype, to, seed=seed, mean=1, stddev=3))
    for make in makers:
        whole = make(whole_on_cpu()).numpy()
        copies = sm.from_callback(functools.partial(cut, whole), shape, dtype, layout)
        tensor = make(layout)
        assert_same_bits(tensor.numpy(), whole)
        for made, copied in zip(sm.unpack(tensor), sm.unpack(copies), strict=True):
            assert_same_bits(made.numpy(), copied.numpy())
    assert_same_bits(
        sm.full(shape, 7, dtype, layout).numpy(), np.full(shape, 7, ref.np_dtype(dtype))
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_large_and_deeply_split_tensors_hold_the_same_values(device_type, dtype):
    mesh = sm.create_mesh(AXES, device_type)
    fused = [sm.Split(axis, segments=[3, 2]) for axis in AXES]
    cases = [
        ([701, 1003], ["x", ("y", "z")]),
        ([3, 5, 3, 5, 5, 2], [None, fused[0], None, fused[1], fused[2], None]),
    ]
    for shape, splits in cases:
        whole = sm.random_normal(shape, dtype, whole_on_cpu(), seed=5).numpy()
        tensor = sm.random_normal(shape, dtype, sm.Layout(splits, mesh), seed=5)
        assert_same_bits(tensor.numpy(), whole)


def test_a_box_with_more_dimensions_than_one_launch_takes():
    axes = dict.fromkeys("abcdef", 2)
    layout = sm.Layout(list(axes), sm.create_mesh(axes))
    whole = sm.random_uniform([4] * 6, "float32", whole_on_cpu(), seed=1).numpy()
    assert_same_bits(sm.random_uniform([4] * 6, "float32", layout, seed=1).numpy(), whole)


def test_random_numbers_have_their_distributions():
    count = 400_000
    uniform = sm.random_uniform([count], "float32", whole_on_cpu(), seed=1, low=-2, high=6).numpy()
    normal = sm.random_normal([count], "float32", whole_on_cpu(), seed=1, mean=3, stddev=2).numpy()
    other = sm.random_normal([count], "float32", whole_on_cpu(), seed=2).numpy()
    grid = np.arange(count) / count
    normal_cdf = (1 + np.vectorize(math.erf)((np.sort(normal) - 3) / 2 / math.sqrt(2))) / 2
    critical = 1.95 / math.sqrt(count)  # Kolmogorov and Smirnov's, at 0.1%.
    assert np.abs((np.sort(uniform) + 2) / 8 - grid).max() < critical
    assert np.abs(normal_cdf - grid).max() < critical
    correlations = np.corrcoef([uniform, normal, other, np.roll(normal, 1)])
    assert np.abs(correlations - np.eye(4)).max() < 4 / math.sqrt(count)


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 0), (0.3, 0.51), (-1.1, -0.9)])
def test_rounding_never_leaves_the_range(dtype, low, high):
    values = sm.random_uniform([20000], dtype, whole_on_cpu(), seed=0, low=low, high=high).numpy()
    assert low <= float(values.astype(float).min()) <= float(values.astype(float).max()) < high


def test_a_pair_of_seeds_is_one_seed():
    def draw(seed):
        return sm.random_uniform([4], "float32", whole_on_cpu(), seed=seed).numpy().tolist()

    assert draw([1, 2]) == draw(2**32 + 2) == draw(np.array([1, 2])) != draw([2, 1])


@pytest.mark.parametrize("dtype", ref.DTYPES)
def test_zeros_and_ones_in_every_dtype(device_type, dtype):
    layout = rows_on(device_type)
    assert_same_bits(sm.ones([53], dtype, layout).numpy(), np.ones(53, ref.np_dtype(dtype)))
    assert_same_bits(sm.zeros([53], dtype, layout).numpy(), np.zeros(53, ref.np_dtype(dtype)))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**64 - 1, "uint64"),
        (-(2**63), "int64"),
        (2**53 + 1, "int64"),
        (1 - 2j, "complex64"),
        (-math.inf, "float16"),
        (np.float32(0.1), "float64"),
        (True, "bool"),
        (3.0, "uint8"),
    ],
)
def test_full_keeps_the_value_exactly(value, dtype):
    assert_same_bits(sm.full([5], value, dtype, rows_on("CPU")).numpy(), np.full(5, value, dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda to: sm.full([3], 300, "uint8", to), "300, which uint8 cannot hold"),
        (lambda to: sm.full([3], 1.5, "int32", to), "no 64-bit integer"),
        (lambda to: sm.full([3], 1e6, "float16", to), "float16 cannot hold"),
        (lambda to: sm.full([3], math.inf, "float8_e4m3fn", to), "cannot hold"),
        (lambda to: sm.full([3], 1j, "float32", to), "not real"),
        (lambda to: sm.full([3], 2**70, "uint64", to), "no 64-bit integer"),
        (lambda to: sm.full([3], 10**400, "float64", to), "overflows every dtype"),
        (lambda to: sm.zeros([3], to), "not a dtype"),
        (lambda to: sm.full([3], [1, 2, 3], "int32", to), "must be a number"),
        (lambda to: sm.zeros([3, 3], "int32", to), "zeros: shape .* has rank 2"),
        (lambda to: sm.ones([-1], "int32", to), "ones: .*negative"),
        (lambda to: sm.random_normal([3], "int32", to, seed=0), "not a real float"),
        (lambda to: sm.random_normal([3], "float32", to, seed=0, stddev=-1), "stddev -1"),
        (lambda to: sm.random_normal([3], "float16", to, seed=0, mean=1e6), "cannot hold"),
        (lambda to: sm.random_uniform([3], "int32", to, seed=0), "give high"),
        (lambda to: sm.random_uniform([3], "int8", to, seed=0, high=129), "overflows int8"),
        (lambda to: sm.random_uniform([3], "float32", to, seed=0, low=1), "no float32 lies"),
        (lambda to: sm.random_uniform([3], "float16", to, seed=0, high=1e6), "overflows float16"),
        (lambda to: sm.random_uniform([3], "complex64", to, seed=0), "no range"),
        (lambda to: sm.random_uniform([3], "float32", to, seed=2**64), "64 bits"),
        (lambda to: sm.random_uniform([3], "float32", to, seed=0.5), "an integer or two"),
        (lambda to: sm.from_callback(lambda _: np.ones(2), [3], "float32", to), r"shape \(2,\)"),
        (lambda to: sm.from_callback(lambda _: [1], [3], "float32", to), "int64"),
        (lambda to: sm.from_callback(None, [3], "float32", to), "must be a function"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        call(rows_on("CPU"))


def test_the_callback_is_asked_once_for_each_distinct_shard(device_type):
    layout = sm.Layout(["x"], sm.create_mesh({"y": 2, "x": 4}, device_type))
    asked, reused = [], np.empty(2)

    def read(ranges):
        asked.append(ranges)
        [[(start, stop)]] = ranges
        reused[: stop - start] = range(start, stop)
        return reused[: stop - start]

    tensor = sm.from_callback(read, [5], "float32", layout)
    assert asked == [[[(0, 2)]], [[(2, 4)]], [[(4, 5)]]]
    assert [c.numpy().tolist() for c in sm.unpack(tensor)] == [[0, 1], [2, 3], [4], []] * 2


def test_a_callbacks_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        sm.from_callback(lambda _: 1 / 0, [3], "float32", rows_on("CPU"))


def test_creation_allocates_only_the_shards(device_type):
    mesh = sm.create_mesh(AXES, devices=[f"{device_type}:0"] * 8)
    layout = sm.Layout([("x", "y", "z"), None], mesh)
    sm.reset_peak_memory()
    before = sm.stats()
    sm.random_normal([1024, 256], "float32", layout, seed=0)
    assert sm.stats()["peak_bytes_in_use"] - before["bytes_in_use"] <= 2**20
    assert sm.stats()["launches"] - before["launches"] == 1


def test_the_innermost_default_places_new_tensors():
    mesh = sm.create_mesh({"x": 2})
    rows = sm.Layout(["x", None], mesh)
    makers = [
        lambda: sm.empty([4, 2], "int8"),
        lambda: sm.distribute(np.ones([4, 2])),
        lambda: sm.zeros([4, 2]),
        lambda: sm.ones([4, 2]),
        lambda: sm.full([4, 2], 3),
        lambda: sm.random_uniform([4, 2], seed=0),
        lambda: sm.random_normal([4, 2], seed=0),
        lambda: sm.from_callback(lambda r: np.ones([r[0][0][1] - r[0][0][0], 2]), [4, 2]),
    ]
    for make in makers:
        with sm.default_layout(rows):
            with sm.default_mesh(mesh):
                assert make().layout == sm.Layout([None, None], mesh)
            assert make().layout == rows
        with pytest.raises(sm.InvalidArgumentError, match="no default is set"):
            make()
    with sm.default_layout(rows), pytest.raises(sm.InvalidArgumentError, match="has rank 1"):
        sm.zeros([4])
    with pytest.raises(TypeError, match="takes a Mesh"), sm.default_mesh(rows):
        pass


def test_a_default_belongs_to_its_thread():
    refusals = []

    def elsewhere():
        with pytest.raises(sm.InvalidArgumentError) as caught:
            sm.zeros([2])
        refusals.append(caught)

    with sm.default_mesh(sm.Mesh("CPU:0")):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert sm.zeros([2]).layout.is_single_device()
    assert len(refusals) == 1


def _draw_on_ranks():
    sm.initialize()
    layout = sm.Layout(["y", "x"], sm.create_mesh({"x": 3, "y": 2}))
    tensor = sm.random_normal([5, 7], "float32", layout, seed=9)
    return [sm.stats()["bytes_sent"], tensor.numpy().tolist()]


def test_processes_draw_the_values_of_a_lone_one_and_send_nothing():
    whole = sm.random_normal([5, 7], "float32", whole_on_cpu(), seed=9).numpy().tolist()
    assert run_ranks(_draw_on_ranks, 3, launcher="directory") == [[0, whole]] * 3


@pytest.mark.gpu
def test_creation_is_ordered_on_its_stream():
    torch = pytest.importorskip("torch")
    stream, layout = torch.cuda.Stream(), rows_on("GPU")
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
    tensor = sm.random_uniform([9999], "float32", layout, seed=4, stream=stream)
    whole = sm.random_uniform([9999], "float32", whole_on_cpu(), seed=4).numpy()
    assert_same_bits(tensor.numpy(), whole)
