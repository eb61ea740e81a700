"""Tensors large enough to cross the bus in several trips."""

import threading

import numpy as np
import properties
import pytest

import shardmesh as sm

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def on(device_type, *specs):
    return sm.Layout(specs, sm.create_mesh({"x": 8}, device_type))


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def test_random_large_relayouts_between_cpu_and_gpu(monkeypatch):
    shapes = [(1031, 1024), (131101, 12), (2, 3, 400009), (37, 211, 180)]
    monkeypatch.setattr(properties, "draw_shape", lambda rng, _: rng.choice(shapes))
    for seed in range(40):
        properties.check_relayout(seed, ["CPU", "GPU"])


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("specs", [("x", None), (None, "x"), (None, None)])
@pytest.mark.parametrize("shape", [(2051, 4099), (400009, 24)])
def test_there_and_back_from_either_kind_of_memory(shape, specs, pinned):
    torch = pytest.importorskip("torch")
    values = counting(*shape)
    host, back = (torch.zeros(shape, dtype=torch.int32, pin_memory=pinned) for _ in range(2))
    host.numpy()[:] = values
    layout = on("GPU", *specs)
    tensor = sm.distribute(host, layout)
    host.zero_()  # The call has finished with it.
    for position, component in enumerate(sm.unpack(tensor)):
        index = tuple(slice(*ranges[0]) for ranges in layout.shard_ranges(shape, position))
        assert np.array_equal(torch.from_dlpack(component).cpu(), values[index])
    sm.relayout(tensor, out=sm.pack([back], sm.Layout([None, None], sm.create_mesh({"x": 1}))))
    assert np.array_equal(back, values)


def test_each_byte_crosses_once_and_max_scratch_holds():
    values = counting(4096, 2048)
    source = sm.distribute(values, on("CPU", "x", None))
    out = sm.empty(values.shape, "int32", on("GPU", None, "x"))
    transfer = sm.Transfer(source, out, max_scratch=3 * MIB)
    before = sm.stats()["bytes_sent"]
    transfer.run()
    assert sm.stats()["bytes_sent"] - before == values.nbytes
    assert 0 < transfer.scratch_bytes <= 3 * MIB
    assert np.array_equal(out.numpy(), values)


def test_one_batch_goes_up_down_and_nowhere():
    values = counting(1024, 1024)
    kinds = [(a, b) for a in ("CPU", "GPU") for b in ("CPU", "GPU")]
    sources = [sm.distribute(values + k, on(a, "x", None)) for k, (a, _) in enumerate(kinds)]
    results = sm.relayout(sources, [on(b, None, "x") for _, b in kinds])
    for k, result in enumerate(results):
        assert np.array_equal(result.numpy(), values + k)


def test_threads_cross_at_once():
    layout, right = on("GPU", None, "x"), []

    def there_and_back(number):
        values = counting(2048, 2048) + number
        for _ in range(5):
            right.append(np.array_equal(sm.distribute(values, layout).numpy(), values))

    threads = [threading.Thread(target=there_and_back, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 20
