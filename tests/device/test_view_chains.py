"""Views by example: what they cost, and what they refuse."""

import numpy as np
import pytest
from ranks import on, run_ranks

import shardmesh as sm

WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


def layout(text, device_type="CPU"):
    return sm.Layout(f"x=2,y=2@{device_type}:{text}")


def tensor(text="[x,y]", values=WHOLE, device_type="CPU"):
    return sm.distribute(values, layout(text, device_type))


def change_in(counter, call):
    before = sm.stats()[counter]
    call()
    return sm.stats()[counter] - before


@pytest.mark.parametrize(
    "key",
    [
        *[3, -8, np.int64(2), (), ..., None, (1, 2), (..., -1), (None, 2, None)],
        *[np.s_[2:99:3], np.s_[-99:3], np.s_[5:2], np.s_[::-1, ::-4], np.s_[99:-99:-3]],
        *[np.s_[: 10**30 : 10**30], np.s_[:: -(10**30)], np.s_[-1:0:-1, 4:]],
    ],
)
def test_indexing_is_numpys(key):
    view = tensor()[key]
    assert (type(view), view.shape, view.dtype) == (sm.View, WHOLE[key].shape, "float32")
    np.testing.assert_array_equal(np.asarray(view), WHOLE[key])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[("reshape", [shape]) for shape in (-1, (3, -1, 2), [48])],
        *[("pad", [widths]) for widths in (1, (1, 2), [(0, 1), (2, 0)], np.eye(2, dtype=int))],
        *[("roll", arguments) for arguments in ([7], [(1, -2), (0, 1)], [3, (0, 1)])],
        *[("flip", arguments) for arguments in ([], [-1], [(0, 1)])],
    ],
)
def test_the_functions_take_numpys_arguments(name, arguments):
    expected = getattr(np, name)(WHOLE, *arguments)
    np.testing.assert_array_equal(getattr(sm, name)(tensor(), *arguments).numpy(), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("bool", True), ("uint8", 255), ("float16", -np.inf), ("complex128", 1 - 2j)],
)
def test_padding_has_any_dtype(dtype, value, device_type):
    values = WHOLE.astype(dtype)
    view = sm.pad(tensor("[x,y]", values, device_type), [(3, 0), (1, 300)], value)
    result = sm.relayout(view, layout("[_,y*x]", device_type)).numpy()
    np.testing.assert_array_equal(result, np.pad(values, [(3, 0), (1, 300)], constant_values=value))


@pytest.mark.parametrize("op", ["sum", "prod", "max", "avg"])
def test_padding_counts_once_under_a_pending_reduction(op, device_type):
    pending = f"[x,_]{{{op}:y}}"
    result = sm.relayout(
        sm.pad(tensor(pending, WHOLE, device_type), 1, 3), layout(pending, device_type)
    )
    np.testing.assert_array_equal(result.numpy(), np.pad(WHOLE, 1, constant_values=3))


def test_a_chain_moves_nothing_until_it_is_used_and_then_in_one_launch(device_type):
    a, b = tensor("[x,y]", WHOLE, device_type), tensor("[_,y*x]", -WHOLE, device_type)
    views, results = [], []

    def chain(xp, a, b):
        joined = xp.stack([xp.roll(a, 3, 0), xp.flip(b, 1)], 1)
        return xp.pad(xp.reshape(xp.transpose(joined[1:, :, ::2]), (7, 6)), 1)

    assert change_in("launches", lambda: views.append(chain(sm, a, b))) == 0
    target = layout("[y(cyclic),x]", device_type)
    assert change_in("launches", lambda: results.append(sm.relayout(views[0], target))) == 1
    np.testing.assert_array_equal(results[0].numpy(), chain(np, WHOLE, -WHOLE))
    assert change_in("plan_misses", lambda: sm.relayout(chain(sm, a, b), target)) == 0


def test_views_that_differ_only_in_their_offset_or_padding_get_their_own_plans():
    t = tensor()
    for row in range(8):
        np.testing.assert_array_equal(
            sm.pad(t[row], 1, row).numpy(), np.pad(WHOLE[row], 1, constant_values=row)
        )
        np.testing.assert_array_equal(
            sm.pad(t[0], 1, row).numpy(), np.pad(WHOLE[0], 1, constant_values=row)
        )


def test_parts_of_one_tensor_can_be_copied_to_other_parts(device_type):
    t, expected = tensor("[x,y]", WHOLE, device_type), WHOLE.copy()
    assert change_in("bytes_written", lambda: sm.relayout(t[::2], out=t[:0:-2])) == 4 * 24
    expected[:0:-2] = expected[::2]
    # A transposed DTensor is another tensor in the same memory.
    sm.relayout(sm.transpose(t)[:2, :2], out=t[6:, 4:])
    expected[6:, 4:] = expected.T[:2, :2]
    np.testing.assert_array_equal(t.numpy(), expected)


def test_a_plan_of_views_counts_only_their_elements():
    t, rows = tensor("[x*y,_]"), layout("[x*y,_]")
    rolled = sm.roll(t, 1, 0)
    assert sm.plan(rolled, rows).bytes_received == [24] * 4
    assert sm.plan((8, 6), "float32", rolled, rows, hosts=2).bytes_between_hosts == 48
    assert sm.plan(rows, rolled).bytes_sent == [24] * 4
    assert sm.plan(t[:0], rows).bytes_received == [0] * 4
    assert sm.plan(sm.pad(t, [(0, 0), (5, 5)]), rows).bytes_received == [0] * 4
    assert "<svg" in sm.plan(t[2:, 0], layout("[x]")).to_svg()
    assert sm.plan(sm.concat([t, tensor()]), rows)._repr_svg_() is None


def test_a_load_into_a_view_reports_only_its_own_bytes(tmp_path, device_type):
    sm.save(tmp_path, {"w": tensor()})
    small, reports = sm.zeros((5, 6), layout=layout("[x,y]", device_type)), []
    sm.load(
        tmp_path, out={"w": sm.pad(small, [(1, 2), (0, 0)])}, progress=lambda *r: reports.append(r)
    )
    np.testing.assert_array_equal(small.numpy(), WHOLE[1:6])
    assert reports[-1] == (120, 120)


def test_a_dtensor_is_still_not_iterable():
    with pytest.raises(TypeError, match="not iterable"):
        iter(tensor())


def test_thousands_of_columns_are_checked_and_written():
    count, one = 6000, sm.Layout("x=1:[_,_]")
    weight, values = (
        np.zeros((3, count), np.int32),
        np.arange(3 * count, dtype=np.int32).reshape(3, -1),
    )
    source, whole = sm.pack([values], one), sm.pack([weight], one)
    sources = [source[:, c : c + 1] for c in range(count)]
    sm.relayout(sm.concat(sources, 1), out=sm.concat([whole[:, c, None] for c in range(count)], 1))
    np.testing.assert_array_equal(weight, values)
    for outs in (
        [sm.pack([weight[:, c : c + 1]], one) for c in range(count)],
        [whole[:, c : c + 1] for c in range(count)],
    ):
        weight[...] = 0
        sm.relayout(sources, out=outs)
        np.testing.assert_array_equal(weight, values)
        for twice in (0, 4321, count - 1):
            with pytest.raises(sm.InvalidArgumentError, match=rf"destination {twice}\b"):
                sm.Transfer([*sources, sources[0]], [*outs, outs[twice]])


def test_overlaps_among_many_arrays_are_those_that_numpy_finds():
    memory, one, rng = (
        np.zeros(12 * 70 + 70, np.int8),
        sm.Layout("x=1:[_,_]"),
        np.random.default_rng(0),
    )
    verdicts = []
    for _ in range(300):
        grid = memory[rng.integers(70) :][: 12 * 70].reshape(12, 70)
        arrays = [grid[r : r + 6, c : c + 2] for r in (0, 6) for c in range(0, 70, 2)]
        arrays = [array for array in arrays if rng.random() < 0.7]
        # These may run over the end of a row of the others.
        arrays.append(memory[rng.integers(700) :: rng.choice([69, 70])][:2, None])
        arrays.append(memory[rng.integers(900) :][None, :2][:, : rng.integers(1, 3)])
        del arrays[rng.choice([-1, -2])]
        verdicts.append(any(np.shares_memory(arrays[-1], other) for other in arrays[:-1]))
        sources, outs = (
            [sm.pack([make(a)], one) for a in arrays] for make in (np.copy, np.asarray)
        )
        if verdicts[-1]:
            with pytest.raises(sm.InvalidArgumentError, match="overlaps"):
                sm.Transfer(sources, outs)
        else:
            sm.Transfer(sources, outs)
    assert 30 < sum(verdicts) < 270


def in_tiny_rounds(device_type):
    sm.initialize()
    mesh = sm.create_mesh({"x": sm.num_clients()}, device_type)
    whole = np.arange({2: 32, 3: 512}[sm.num_clients()] * 200, dtype=np.int32).reshape(-1, 200)
    source = sm.distribute(whole, sm.Layout(["x", None], mesh))
    out = sm.zeros(whole.shape, "int32", sm.Layout([None, sm.Split("x", rule="cyclic")], mesh))
    with pytest.raises(sm.InvalidArgumentError, match="give at least") as refusal:
        sm.Transfer(sm.flip(source, 0), out, max_scratch=1)
    cap = int(str(refusal.value).split()[-1])
    transfer = sm.Transfer(sm.flip(source, 0), out, max_scratch=cap)
    transfer.run()
    np.testing.assert_array_equal(out.numpy(), whole[::-1])
    assert transfer.scratch_bytes <= cap
    return sm.plan(sm.flip(source, 0), out, max_scratch=cap).rounds


@pytest.mark.parametrize(
    ("link", "ranks"),
    [
        ("shared_memory", 2),
        ("mpi", 2),
        pytest.param("nccl", 2, marks=pytest.mark.gpu),
        pytest.param("cuda_ipc and nccl", 3, marks=pytest.mark.gpu),
    ],
)
def test_thousands_of_tiny_rounds_keep_to_the_least_cap(link, ranks):
    device_type = "GPU" if on(link)["gpu"] else "CPU"
    assert min(run_ranks(in_tiny_rounds, ranks, device_type, **on(link))) > 1024


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda t: t[8], r"index 8 is out of range for dimension 0 of shape \(8, 6\)"),
        (lambda t: t[1:][0, -7], "index -7 is out of range for dimension 1"),
        (lambda t: t[0, 0, 0], "3 indices"),
        (lambda t: t[..., ...], "2 ellipses"),
    ],
)
def test_an_index_out_of_range_is_an_index_error(call, reason):
    with pytest.raises(IndexError, match=reason) as caught:
        call(tensor())
    assert isinstance(caught.value, sm.InvalidArgumentError)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda t: t[[0, 2]], r"no fancy indexing, so the index \[0, 2\]"),
        (lambda t: t[:, np.array([1])], "no fancy indexing"),
        (lambda t: t[WHOLE > 0], "no fancy indexing"),
        (lambda t: t[True], "no fancy indexing"),
        (lambda t: t[t], "no fancy indexing"),
        (lambda t: t[1.5], "not float"),
        (lambda t: t[:1.5], "the stop of a slice must be an integer"),
        (lambda t: t[::0], "step of a slice is 0"),
        (lambda t: t[(None,) * 40], "rank"),
        (
            lambda t: sm.reshape(t, (5, -1)),
            r"48 elements of shape \(8, 6\) do not fit shape \(5, -1\)",
        ),
        (lambda t: sm.reshape(t, (-1, -1)), "-1 twice"),
        (lambda t: sm.reshape(t, (-2, -24)), "-2"),
        (lambda t: sm.reshape(t[:0], (0, -1)), "do not fit"),
        (lambda _: sm.concat([]), "no parts"),
        (lambda t: sm.concat([t, t[:, 1:]]), r"part 1 has shape \(8, 5\)"),
        (lambda t: sm.concat([t, t[0]]), r"part 1 has shape \(6,\)"),
        (lambda t: sm.concat([t, WHOLE]), "part 1 must be a DTensor"),
        (lambda t: sm.concat([t, tensor(values=np.int8(WHOLE))]), "part 1 has dtype int8"),
        (lambda t: sm.stack([t, t[1:]]), r"part 1 has shape \(7, 6\)"),
        (lambda t: sm.stack([t], 3), "dimension 3 is out of range"),
        (lambda t: sm.pad(t, [(1, 1)] * 3), "3 pairs of widths"),
        (lambda t: sm.pad(t, [(0, -1), (0, 0)]), r"widths \(0, -1\)"),
        (lambda t: sm.pad(t, 2**59), "overflow|limit"),
        (lambda t: sm.pad(t, 1, 1e99), "float32 cannot hold"),
        (lambda t: sm.roll(t, 1, 2), "no dimension 2"),
        (lambda t: sm.flip(t, (0, -2)), "given twice"),
        (lambda t: sm.plan(t.layout, t.layout), "give a shape and a dtype"),
        (lambda t: sm.distribute(t[:], t.layout), "a View is already distributed"),
        (lambda t: sm.flip(t, -3), "no dimension -3"),
        (lambda t: sm.relayout(t[1:], layout("[match,_]")), "'match'"),
        (lambda t: sm.relayout(t[0], layout("[x,y]")), r"shape \(6,\) has rank 1"),
        (lambda t: sm.relayout(tensor(), out=t[1:]), r"destination has shape \(7, 6\)"),
        (lambda t: sm.relayout(tensor(), t.layout, out=t[:]), "out is a view"),
        (
            lambda t: sm.relayout(sm.roll(t, 1, 0), out=t),
            "destination overlaps the source in element",
        ),
        (lambda t: sm.relayout(t[:4], out=t[3:7]), r"in element \(3, 0\)"),
        (lambda t: sm.relayout(sm.transpose(t)[:2, :2], out=t[1:3, :2]), "overlaps component 0"),
        (
            lambda t: sm.relayout(tensor(), out=sm.concat([t[:5], t[4:7]])),
            r"names element \(4, 0\) of a tensor of shape \(8, 6\) twice",
        ),
        (
            lambda t: sm.Transfer(
                {"a": tensor()[0], "b": tensor()[:6, 0]}, {"a": t[1], "b": t[:6, 2]}
            ),
            r"'.' and '.': .* in element \(1, 2\)",
        ),
        (
            lambda t: sm.relayout([sm.stack([t[0], t[1]]), t[0]], layout("[x,_]")),
            r"tensor 1 of the batch",
        ),
        (lambda t: sm.plan((8, 6), "int8", t[:], t.layout), "the view is float32"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(call, reason):
    t = tensor(values=-WHOLE)
    with pytest.raises(sm.InvalidArgumentError, match=reason):
        call(t)
    np.testing.assert_array_equal(t.numpy(), -WHOLE)
