"""Very large tensors, long runs, and too little memory."""

import ctypes
import gc
from pathlib import Path

import numpy as np
import pytest
from arrays import assert_same_bits

import shardmesh as sm

MIB = 1 << 20
WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


@pytest.fixture(autouse=True)
def _empty_caches():
    gc.collect()
    sm.empty_cache()
    yield
    sm.empty_cache()


def layouts(device_type):
    mesh = sm.create_mesh({"x": 4}, device_type)
    return sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)


def test_shards_of_more_than_four_billion_elements_on_the_cpu():
    available = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    if available < 6 << 30:
        pytest.skip("this needs 6 GiB of memory")
    mesh = sm.create_mesh({"x": 2})
    height, width = 65544, 65541
    # Each row starts one byte after the last, so the source takes no memory.
    noise = np.random.default_rng(0).integers(1, 256, height + width - 1, np.uint8)
    whole = np.lib.stride_tricks.sliding_window_view(noise, width)
    lopsided = sm.Layout([sm.Split("x", sizes=[height - 3, 3]), None], mesh)
    large, small = (c.numpy() for c in sm.unpack(sm.distribute(whole, lopsided)))
    assert large.size > 2**32
    assert all(row.tobytes() == whole[i].tobytes() for i, row in enumerate(large))
    assert_same_bits(small, whole[-3:])

    # Reads from beyond 2^32.
    edge = sm.pack([large[:, -5:], small[:, -5:]], lopsided)
    assert_same_bits(sm.relayout(edge, sm.Layout([None, "x"], mesh)).numpy(), whole[:, -5:])

    # One row longer than 2^32. Zeros that are never written take no memory either.
    flat = np.zeros(large.size + small.size, np.uint8)
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, large.size - 1]
    flat[marks] = range(1, 7)
    source = sm.pack(
        [flat[:7], flat[7:]], sm.Layout([sm.Split("x", sizes=[7, flat.size - 7])], mesh)
    )
    halves = sm.Layout([sm.Split("x", sizes=[large.size, small.size])], mesh)
    sm.relayout(source, out=sm.pack([large.ravel(), small.ravel()], halves))
    assert large.ravel()[marks].tolist() == [1, 2, 3, 4, 5, 6]
    assert (np.count_nonzero(large), np.count_nonzero(small)) == (6, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("shift", [16, 7])
def test_a_row_of_more_than_four_billion_elements_on_a_gpu(shift):
    torch = pytest.importorskip("torch")
    mesh = sm.create_mesh({"x": 2}, devices=["GPU:0", "GPU:0"])
    size = 2**32 + 4096
    whole = torch.randint(-(2**31), 2**31, (size // 4,), dtype=torch.int32, device="cuda")
    whole = whole.view(torch.uint8)
    before, after = [shift, size - shift], [size - 5, 5]
    source = sm.pack(list(whole.split(before)), sm.Layout([sm.Split("x", sizes=before)], mesh))
    result = sm.relayout(source, sm.Layout([sm.Split("x", sizes=after)], mesh))
    for component, expected in zip(sm.unpack(result), whole.split(after), strict=True):
        pairs = zip(torch.from_dlpack(component).split(2**28), expected.split(2**28), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
    del whole, source, result, component, expected, pairs
    sm.empty_cache()
    torch.cuda.empty_cache()


def heap_bytes():
    """What malloc has handed out. Unlike the resident size, it shows the smallest leak."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Info
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # In blocks mapped on their own, and in arenas.


def test_a_soak_with_changing_shapes_holds_memory_flat(device_type):
    """100,000 relayouts of 5,000 shapes.

    Every block on a GPU, kernel tables included, has a record in the heap, so the heap shows
    leaks on both.
    """
    sides = layouts(device_type)
    noise = np.random.default_rng(0).random((128, 128), np.float32)
    whole = noise if device_type == "CPU" else pytest.importorskip("torch").from_numpy(noise).cuda()
    shapes = [(4 + k // 100, 4 + k % 100) for k in np.random.default_rng(1).permutation(5000)]
    start = sm.stats()

    def run(part):
        for height, width in part:
            tensor = sm.distribute(whole[:height, :width], sides[0])
            for step in range(20):
                tensor = sm.relayout(tensor, sides[1 - step % 2])
            # Reading waits for the GPU, which is slow on a card that is shared.
            if device_type == "CPU" or width == 103:
                assert_same_bits(tensor.numpy(), noise[:height, :width])
        del tensor
        sm.synchronize()
        stats = sm.stats()
        assert stats["bytes_in_use"] == start["bytes_in_use"]
        assert stats["plans_cached"] == 1024
        return heap_bytes(), stats["bytes_cached"]

    warm, last = run(shapes[:1500]), run(shapes[1500:])
    assert sm.stats()["plan_misses"] - start["plan_misses"] >= 15_000
    assert last[0] - warm[0] < MIB
    assert last[1] - warm[1] < MIB


def test_the_allocator_keeps_no_more_than_was_once_in_use(device_type):
    rows, _ = layouts(device_type)
    base = sm.stats()["bytes_in_use"]
    sm.empty((1024, MIB), "uint8", rows)
    sm.empty_cache()
    for size in range(4, 100, 4):
        sm.empty((size, MIB), "uint8", rows)
        # What is kept from before, and the block just dropped, which was rounded up.
        assert (
            size * MIB <= sm.stats()["bytes_cached"] <= base + (max(64, size) + size * 9 / 8) * MIB
        )
    sm.empty_cache()
    assert sm.stats()["bytes_cached"] == 0


@pytest.mark.parametrize("way", ["empty", "zeros", "distribute", "relayout", "batch"])
def test_running_out_of_memory_raises_and_leaves_the_device_usable(device_type, way):
    rows, columns = layouts(device_type)
    small = sm.distribute(WHOLE, rows)
    shape = (2**25, 2**25)
    if device_type == "CPU":
        vast = np.broadcast_to(np.float32(1), shape)
    else:
        vast = pytest.importorskip("torch").ones(1, device="cuda").expand(shape)
    source = sm.pack([vast[: 2**23]] * 4, rows)
    call = {
        "empty": lambda: sm.empty(shape, "float32", rows),
        "zeros": lambda: sm.zeros(shape, "float32", rows),
        "distribute": lambda: sm.distribute(vast, rows),
        "relayout": lambda: sm.relayout(source, columns),
        "batch": lambda: sm.relayout([small, source], columns),
    }[way]
    sm.synchronize()
    in_use = sm.stats()["bytes_in_use"]
    with pytest.raises(sm.OutOfMemoryError, match=f"{device_type}.*cannot allocate 4.* PiB.*drop"):
        call()
    assert sm.stats()["bytes_in_use"] == in_use
    assert_same_bits(sm.relayout(small, columns).numpy(), WHOLE)
