"""Many tensors as one operation: relayout on lists and dicts, and Transfer.

How casts round is in test_interop.py, and CUDA graphs are in test_streams.py.
"""

import contextlib

import numpy as np
import pytest
import reference as ref
from arrays import assert_same_bits
from ranks import run_ranks

import shardmesh as sm

KIB = 1024


def layouts(device_type, size=4, **options):
    mesh = sm.create_mesh({"x": size}, device_type, **options)
    return sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def poisoned(shape, dtype, layout):
    return sm.distribute(np.full(shape, np.nan, ref.np_dtype(dtype)), layout)


@contextlib.contextmanager
def counting():
    """Gives a dict that is then filled with how much each counter grew."""
    sm.synchronize()
    sm.reset_peak_memory()
    before, growth = sm.stats(), {}
    yield growth
    growth.update({name: value - before[name] for name, value in sm.stats().items()})


def test_results_have_the_structure_of_the_sources(device_type):
    rows, columns = layouts(device_type)
    wholes = {"w": noise(5, 7), "b": np.arange(6).reshape(2, 3), "none": noise(0, 3)}
    sources = {name: sm.distribute(whole, rows) for name, whole in wholes.items()}
    targets = {"none": columns, "b": rows, "w": columns}
    moved = sm.relayout(sources, targets)
    assert list(moved) == list(wholes)
    for name, whole in wholes.items():
        assert moved[name].layout == targets[name]
        assert_same_bits(moved[name].numpy(), whole)
    for kind in (list, tuple):
        moved = sm.relayout(kind(sources.values()), columns)
        assert type(moved) is kind
        assert [t.numpy().tolist() for t in moved] == [w.tolist() for w in wholes.values()]
    assert (sm.relayout([], []), sm.relayout({}, columns)) == ([], {})


def test_unlike_tensors_take_one_launch_and_one_plan(device_type):
    rows, columns = layouts(device_type)
    pending = sm.Layout([None, None], rows.mesh, partial={"x": "sum"})
    wholes = [noise(3 + 37 * k, 200 - 9 * k, seed=k) for k in range(12)]
    sources = [sm.distribute(w, [rows, columns, pending][k % 3]) for k, w in enumerate(wholes)]
    dtypes = ["float32", "bfloat16", "float16", "float8_e4m3fn"] * 3
    outs = [poisoned(w.shape, dtype, columns) for w, dtype in zip(wholes, dtypes, strict=True)]
    sm.empty_cache()
    for misses in (1, 0):
        with counting() as counted:
            sm.relayout(sources, out=outs)
        assert (counted["launches"], counted["allocations"]) == (1, 0)
        assert (counted["plan_misses"], counted["plan_hits"]) == (misses, 1 - misses)
    for out, whole in zip(outs, wholes, strict=True):
        assert_same_bits(out.numpy(), ref.cast(whole, out.dtype))


def test_separate_q_k_and_v_fill_one_transposed_fused_weight(device_type):
    rows = layouts(device_type)[0]
    heads = sm.Split("tp", segments=[64, 16, 16], block=16, repeat=True)
    layout = sm.Layout([None, heads], sm.create_mesh({"tp": 2}, device_type))
    q, k, v = noise(64, 40, seed=1), noise(16, 40, seed=2), noise(16, 40, seed=3)
    fused = poisoned((40, 96), "bfloat16", layout)
    sync = sm.Transfer(
        [sm.distribute(w, rows) for w in (q, k, v)], sm.unfuse(sm.transpose(fused), 0)
    )
    with counting() as counted:
        sync.run()
    assert counted["launches"] == 1
    for half, component in zip(np.split(q, 2), sm.unpack(fused), strict=True):
        assert_same_bits(component.numpy(), ref.cast(np.concatenate([half, k, v]).T, "bfloat16"))


def test_a_transfer_writes_the_present_values_and_keeps_its_tensors(device_type):
    rows, columns = layouts(device_type)
    source, out = poisoned((9, 6), "float32", rows), poisoned((9, 6), "float16", columns)
    sync = sm.Transfer({"a": source}, {"a": out})
    assert np.isnan(out.numpy()).all()
    for seed in range(3):
        sm.relayout(sm.distribute(noise(9, 6, seed=seed), columns), out=source)
        with counting() as counted:
            sync.run()
        assert counted["allocations"] == counted["plan_misses"] == counted["plan_hits"] == 0
        assert_same_bits(out.numpy(), noise(9, 6, seed=seed).astype(np.float16))
    del source
    others = [poisoned((9, 6), "float32", rows) for _ in range(4)]
    sync.run()
    assert_same_bits(out.numpy(), noise(9, 6, seed=2).astype(np.float16))
    assert np.isnan(others[0].numpy()).all()


def test_a_faulty_batch_names_the_tensor_and_writes_nothing(device_type):
    rows, columns = layouts(device_type)
    sources = {name: sm.distribute(noise(4, 4), rows) for name in ("a", "b")}
    out = poisoned((4, 4), "float32", columns)
    for outs, reason in [
        ({"a": out}, "the key 'b' is in only one"),
        ({"a": out, "b": poisoned((4, 5), "float32", columns)}, r"^'b': .* shape \(4, 5\)"),
        ({"a": out, "b": out}, "^'[ab]' and '[ab]': .*overlaps"),
        ({"a": out, "b": sources["a"]}, "^'b' and 'a': .*destination 1 overlaps .*source 0"),
        ([out, out], "must be a dict"),
    ]:
        with pytest.raises(sm.InvalidArgumentError, match=reason):
            sm.Transfer(sources, outs)
        with pytest.raises(sm.InvalidArgumentError, match=reason):
            sm.relayout(sources, out=outs)
    with pytest.raises(sm.InvalidArgumentError, match=r"^'b': .*rank.*tensor 1 of the batch"):
        sm.relayout(sources, {"a": columns, "b": sm.Layout(["x"], rows.mesh)})
    assert np.isnan(out.numpy()).all()


def many_tensors(device_type, count):
    """Experts of three shapes. They are slices of one array, which is quick to fill and check."""
    mesh = sm.create_mesh({"x": 4}, device_type)
    sizes, names = [1 + k % 3 for k in range(count)], [f"expert.{k}" for k in range(count)]
    whole = noise(sum(sizes), 4, 8)
    source = sm.distribute(whole, sm.Layout([None, "x", None], mesh))
    out = poisoned(whole.shape, "float32", sm.Layout([None, None, "x"], mesh))
    ends = [dict(zip(names, sm.unfuse(end, 0, sizes), strict=True)) for end in (source, out)]
    sync = sm.Transfer(*ends)
    with counting() as counted:
        sync.run()
    assert_same_bits(out.numpy(), whole)
    return counted


def test_eighteen_thousand_tensors_take_one_launch(device_type):
    assert many_tensors(device_type, 18_000)["launches"] == 1


def cast_between_ranks(device_type, source_dtype, target_dtype):
    here, there = (layouts(device_type, 2, clients=c)[k] for k, c in enumerate([[0, 1], [2, 3]]))
    whole = ref.cast(noise(64, 64), source_dtype)
    source = sm.distribute(whole, here)
    with counting() as counted:
        result = sm.relayout(source, there, dtype=target_dtype)
    for position, component in zip(there.mesh.local_positions(), sm.unpack(result), strict=True):
        assert_same_bits(component.numpy(), np.split(ref.cast(whole, target_dtype), 2, 1)[position])
    return counted


def capped(device_type, cap):
    rows, columns = layouts(device_type)
    pending = sm.Layout([None, None], rows.mesh, partial={"x": "sum"})
    wholes = [noise(1001, 1003), noise(3, 5), noise(300, 700), noise(64, 64)]
    sources = list(map(sm.distribute, wholes, [rows, rows, pending, rows]))
    figures = {}
    for way in ("relayout", "Transfer"):
        outs = [poisoned(whole.shape, "float32", columns) for whole in wholes]
        with counting() as figures[way]:
            if way == "relayout":
                sm.relayout(sources, out=outs, max_scratch=cap)
            else:
                sync = sm.Transfer(sources, outs, max_scratch=cap)
                sync.run()
        for out, whole in zip(outs, wholes, strict=True):
            assert_same_bits(out.numpy(), whole)
    with counting() as figures["run"]:
        sync.run()
    return figures | {"scratch_bytes": sync.scratch_bytes}


def least_scratch(device_type):
    """The first tensor needs less than the second. On GPUs, half of the cap is the host's."""
    rows, columns = layouts(device_type)[0], layouts("CPU")[1]
    wholes = [np.ones((8, 8), np.int8), np.ones((64, 64), np.complex128)]
    sources = [sm.distribute(whole, rows) for whole in wholes]

    def least(batch, cap):
        with pytest.raises(sm.InvalidArgumentError, match=f"max_scratch is {cap} bytes") as caught:
            sm.relayout(batch, columns, max_scratch=cap)
        return int(str(caught.value).split("give at least ")[1])

    enough = least(sources, 1)
    for result, whole in zip(
        sm.relayout(sources, columns, max_scratch=enough), wholes, strict=True
    ):
        assert_same_bits(result.numpy(), whole)
    return least(sources[:1], 1), enough, least(sources, enough - 1)


def figures_of_a_rank(device_type):
    sm.initialize(timeout=120, direct=False)  # Direct links stage nothing.
    return {
        "least": least_scratch(device_type),
        "many": many_tensors(device_type, 18_000),
        "narrowing": cast_between_ranks(device_type, "float32", "float8_e5m2"),
        "widening": cast_between_ranks(device_type, "bfloat16", "float32"),
        **{str(cap): capped(device_type, cap) for cap in (None, 256 * KIB, 100_000)},
    }


@pytest.fixture(scope="module", params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def ranks(request):
    return run_ranks(figures_of_a_rank, 4, request.param, gpu=request.param == "GPU")


def test_small_tensors_share_one_message_for_each_peer(ranks):
    for rank in ranks:
        counted = rank["many"]
        assert (counted["exchanges"], counted["launches"]) == (1, 2)  # It packs, and it unpacks.
        assert counted["messages_sent"] <= 3


def test_a_cast_is_made_on_the_side_that_sends_fewer_bytes(ranks):
    assert [rank["narrowing"]["bytes_sent"] for rank in ranks] == [32 * 64, 32 * 64, 0, 0]
    assert [rank["widening"]["bytes_sent"] for rank in ranks] == [32 * 64 * 2, 32 * 64 * 2, 0, 0]
    assert all(rank[cast]["launches"] <= 1 for rank in ranks for cast in ("narrowing", "widening"))


@pytest.mark.parametrize("cap", [256 * KIB, 100_000])
@pytest.mark.parametrize("way", ["relayout", "Transfer"])
def test_max_scratch_caps_what_the_allocator_gives_out(ranks, cap, way):
    for rank in ranks:
        free, limited = rank["None"][way], rank[str(cap)][way]
        assert 0 < limited["peak_bytes_in_use"] <= cap < free["peak_bytes_in_use"]
        assert limited["exchanges"] > free["exchanges"]
        assert limited["bytes_sent"] == free["bytes_sent"]


def test_the_scratch_that_an_error_asks_for_is_just_enough_for_the_whole_batch(ranks):
    for for_the_first, for_all, asked_again in (rank["least"] for rank in ranks):
        assert for_the_first < for_all == asked_again


def test_a_transfer_between_ranks_allocates_nothing_to_run(ranks):
    for rank in ranks:
        figures = rank["100000"]
        assert 0 < figures["scratch_bytes"] <= figures["Transfer"]["peak_bytes_in_use"]
        assert figures["run"]["bytes_sent"] > 0
        assert figures["run"]["allocations"] == figures["run"]["system_allocations"] == 0


def test_the_plans_of_a_large_model_there_and_back_both_stay_cached():
    mesh = sm.create_mesh({"x": 8})
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
    values = np.arange(256, dtype=np.float32).reshape(16, 16)
    model = [sm.distribute(values + k, rows) for k in range(12_000)]
    model = sm.relayout(sm.relayout(model, columns), rows)
    misses = sm.stats()["plan_misses"]
    model = sm.relayout(sm.relayout(model, columns), rows)
    assert sm.stats()["plan_misses"] == misses
    for k in (0, 5_999, 11_999):
        np.testing.assert_array_equal(model[k].numpy(), values + k)
    sm.empty_cache()
