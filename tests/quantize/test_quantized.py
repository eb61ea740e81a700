"""What `Quantized` promises beyond its bits: stated results, fusing, traffic and errors."""

import os
import threading

import ml_dtypes
import numpy as np
import pytest
from arrays import assert_same_bits
from every_link import run_on, start
from quantized import Format, assert_planes, assert_values, draw_weights, gathered

import shardmesh as sm

FORMATS = [
    Format("fp8"),
    Format("fp8", recipe="transformers", scale_dtype="float8_e8m0fnu"),
    Format("fp8", block="channel"),
    Format("fp8", block="tensor"),
    Format("mxfp8"),
    Format("mxfp4"),
    Format("nvfp4"),
]
ONE = sm.Layout("x=1:[_,_]")


def layout(text, device_type="CPU", size=4):
    return sm.Layout(text, sm.create_mesh({"x": size}, device_type))


def quantise(form, values, to=ONE):
    source = sm.distribute(values, sm.Layout(["x", None], to.mesh))
    return sm.relayout(source, out=form.empty(values.shape, to))


@pytest.mark.parametrize("form", FORMATS, ids=repr)
def test_zeros_stay_zeros(form, device_type):
    q = quantise(form, np.zeros((130, 64), np.float32), layout([None, None], device_type))
    assert not gathered(q)[0].any()
    assert_same_bits(q.numpy(), np.zeros((130, 64), np.float32))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("form", FORMATS, ids=repr)
def test_a_value_that_is_not_finite_makes_all_that_share_its_scale_nan(form, bad, device_type):
    values = np.ones((256, 256), np.float32)
    values[200, 40] = bad
    expected = np.zeros(values.shape, bool)
    rows = {1: 200, 128: slice(128, 256), -1: slice(None)}[form.block[0]]
    columns = {32: slice(32, 64), 128: slice(128), -1: slice(None)}.get(form.block[1])
    expected[... if form.kind == "nvfp4" else (rows, columns)] = True
    back = quantise(form, values, layout([None, None], device_type)).numpy()
    np.testing.assert_array_equal(np.isnan(back), expected)
    np.testing.assert_allclose(back[~expected], 1, rtol=1e-6)


@pytest.mark.parametrize(("kind", "value", "clipped"), [("mxfp8", 511, 448), ("mxfp4", 7.9, 6)])
def test_overflow_saturates(kind, value, clipped, device_type):
    values = np.tile(np.float32([value, -value]), (4, 16))
    q = quantise(Format(kind, recipe="floor"), values, layout([None, None], device_type))
    assert_same_bits(q.numpy(), np.tile(np.float32([clipped, -clipped]), (4, 16)))


def test_the_precision_of_a_float32_source_is_a_choice():
    values = draw_weights(0, (256, 256), "float32")
    cast = gathered(quantise(Format("fp8"), values.astype(ml_dtypes.bfloat16)))
    assert_planes(quantise(Format("fp8", precision="bfloat16"), values), cast)
    assert (gathered(quantise(Format("fp8"), values))[0] != cast[0]).any()


@pytest.mark.parametrize("form", FORMATS, ids=repr)
def test_a_partial_source_is_summed_first(form, device_type):
    mesh = sm.create_mesh({"x": 2}, device_type)
    halves = [draw_weights(seed, (200, 96), "float32") for seed in (0, 1)]
    parts = [sm.unpack(sm.distribute(half, sm.Layout([None, None], mesh)))[0] for half in halves]
    source = sm.pack(parts, sm.Layout([None, None], mesh, partial={"x": "sum"}))
    q = form.empty(source.shape, sm.Layout([sm.Split("x", block=128), None], mesh))
    assert_planes(sm.relayout(source, out=q), form.planes(halves[0] + halves[1]))


@pytest.mark.parametrize("form", FORMATS[:6], ids=repr)
def test_fused_parts_keep_their_own_blocks(form, device_type):
    sizes = [300, 100, 100]
    parts = [draw_weights(seed, (n, 64), "bfloat16") for seed, n in enumerate(sizes)]
    rows = layout(["x", None], device_type, 7)
    sources = [sm.distribute(part, rows) for part in parts]
    target = layout([sm.Split("x", segments=sizes, block=128), None], device_type, 3)
    expected = [np.concatenate(planes) for planes in zip(*map(form.planes, parts), strict=True)]

    assert_planes(sm.relayout(sm.concat(sources), out=form.empty((500, 64), target)), expected)
    q = form.empty((500, 64), target)
    for source, view in zip(sources, [q[:300], q[300:400], q[400:]], strict=True):
        sm.relayout(source, out=view)
    assert_planes(q, expected)

    whole = layout([None, None], device_type)
    apart = [form.empty(part.shape, whole) for part in parts]
    sm.relayout(q, out=sm.concat(apart))
    for one, part in zip(apart, parts, strict=True):
        assert_planes(one, form.planes(part))
    assert_planes(sm.relayout(sm.concat(apart), out=form.empty((500, 64), target)), expected)


def test_the_parts_of_nvfp4_share_one_global_scale_when_one_call_writes_them():
    values, form = draw_weights(0, (96, 64), "bfloat16"), Format("nvfp4")
    source = sm.distribute(values, layout(["x", None]))
    q = form.empty(values.shape, layout([None, "x"]))
    sm.relayout([source[:40], source[40:]], out=[q[:40], q[40:]])
    assert_planes(q, form.planes(values))
    with pytest.raises(sm.InvalidArgumentError, match="write all of a matrix in one call"):
        sm.relayout(source[:40], out=q[:40])
    top, bottom = (sm.relayout(q[s], out=form.empty((48, 64), ONE)) for s in np.s_[:48, 48:])
    assert_same_bits(top.numpy(), q.numpy()[:48])
    with pytest.raises(sm.InvalidArgumentError, match="one global scale"):
        sm.relayout(sm.concat([top, bottom]), out=q)


def test_views_move_codes_unchanged_where_the_blocks_line_up():
    form = Format("fp8", block=(16, 16))
    values = draw_weights(0, (3, 48, 70), "float32")
    stacked = sm.Layout("x=3:[x,_,_]")
    q = sm.relayout(sm.distribute(values, stacked), out=form.empty(values.shape, stacked))
    codes, scales = gathered(q)
    assert_planes(
        sm.relayout(q[1, 16:, 32:], out=form.empty((32, 38), ONE)),
        [codes[1, 16:, 32:], scales[1, 1:, 2:]],
    )
    assert_planes(
        sm.relayout(sm.transpose(q[2]), out=form.empty((70, 48), ONE)), [codes[2].T, scales[2].T]
    )
    flat = sm.relayout(sm.reshape(q, (144, 70)), out=form.empty((144, 70), ONE))
    assert_planes(flat, [codes.reshape(144, 70), scales.reshape(9, 5)])
    for view in (q[0, 8:40], q[0, ::-1][:32], q[0, 16:, ::-1]):
        with pytest.raises(sm.InvalidArgumentError, match="not a rectangle within one block"):
            sm.relayout(view, out=form.empty(view.shape, ONE))

    finer = sm.relayout(q[0], out=sm.empty_quantized((48, 70), ONE, "fp8", block=(8, 4)))
    assert_same_bits(finer.numpy(), q.numpy()[0])

    rows = Format("mxfp4")
    q = quantise(rows, values[0, :, :64])
    shuffled = sm.relayout(q[::-2, 32:], out=rows.empty((24, 32), ONE))
    assert_same_bits(shuffled.numpy(), q.numpy()[::-2, 32:])


def test_a_batch_may_mix_plain_and_quantised_tensors(device_type):
    values, form = draw_weights(0, (256, 512), "bfloat16"), Format("fp8")
    rows, columns = layout(["x", None], device_type), layout([None, "x"], device_type)
    source = sm.distribute(values, rows)
    outs = {
        "w": form.empty(values.shape, columns),
        "norm": sm.empty(values.shape, "float32", columns),
    }
    sm.relayout({"w": source, "norm": source}, out=outs)
    moved = sm.relayout(outs, sm.Rules({"*": [None, None]}, rows.mesh))
    assert (type(moved["w"]), moved["w"].layout) == (
        sm.Quantized,
        layout([None, None], device_type),
    )
    assert_planes(moved["w"], form.planes(values))
    assert_values(moved["norm"], values)
    back = sm.relayout([outs["w"], outs["norm"]], rows, dtype="float16")
    assert_values(back[0], form.values(form.planes(values)))
    assert_values(back[1], values)


@pytest.mark.parametrize("form", FORMATS, ids=repr)
def test_a_plain_end_of_very_many_pieces_or_a_partial_one(form, device_type):
    values = draw_weights(0, (5, 6000), "float32")
    scattered = layout([None, sm.Split("x", rule="cyclic")], device_type, 3)
    q = form.empty(values.shape, layout([None, sm.Split("x", block=128)], device_type))
    assert_planes(sm.relayout(sm.distribute(values, scattered), out=q), form.planes(values))
    expected = form.values(form.planes(values))
    assert_values(sm.relayout(q[1:, 3:], scattered), expected[1:, 3:])
    partial = sm.Layout([None, None], scattered.mesh, partial={"x": "sum"})
    np.testing.assert_array_equal(sm.relayout(q, partial, dtype="float32").numpy(), expected)


def test_padding_is_quantised_with_the_values():
    values, form = draw_weights(0, (100, 250), "bfloat16"), Format("fp8")
    padded = sm.pad(sm.distribute(values, layout(["x", None])), [(0, 156), (3, 3)], 40)
    q = sm.relayout(padded, out=form.empty(padded.shape, layout(["x", None], size=2)))
    assert_planes(q, form.planes(np.pad(values, [(0, 156), (3, 3)], constant_values=40)))


def test_a_value_may_be_read_twice():
    q = quantise(Format("mxfp8"), draw_weights(0, (8, 64), "float32"))
    twice = sm.relayout(sm.concat([q, q[2:6]]), layout(["x", None]))
    assert_same_bits(twice.numpy(), np.concatenate([q.numpy(), q.numpy()[2:6]]))


def test_wrapping_shares_memory_and_takes_the_forms_that_frameworks_store():
    values, rows = draw_weights(0, (64, 128), "float32"), layout(["x", None])
    form = Format("mxfp4")
    codes, scales = (sm.zeros(plane.shape, "uint8", rows) for plane in form.planes(values))
    q = sm.Quantized(codes, scales, "mxfp4")
    assert (q.shape, q.format, q.block, q.codes.dtype) == (
        (64, 128),
        "mxfp4",
        (1, 32),
        "float4_e2m1fn_x2",
    )
    sm.relayout(sm.distribute(values, layout([None, "x"])), out=q)
    for tensor, plane in zip((codes, scales), form.planes(values), strict=True):
        assert_same_bits(tensor.numpy(), plane)

    for block, shape in [("channel", (64,)), ("tensor", ()), ("tensor", (1,))]:
        scales = sm.zeros(shape, "float32", layout([None] * len(shape)))
        q = sm.Quantized(sm.zeros((64, 128), "float8_e4m3fn", rows), scales, "fp8", block=block)
        sm.relayout(sm.distribute(values, rows), out=q)
        expected = Format("fp8", block=block).planes(values)
        assert_same_bits(scales.numpy(), expected[1].reshape(shape))
        assert_planes(sm.relayout(q, ONE), expected)


def test_narrow_scales_can_be_read_but_not_written():
    codes = sm.ones((4, 8), "float8_e4m3fn", ONE)
    q = sm.Quantized(
        codes, sm.distribute(np.full((4, 1), 0.5), ONE, dtype="bfloat16"), "fp8", block="channel"
    )
    assert_same_bits(q.numpy(), np.full((4, 8), 0.5, np.float32))
    with pytest.raises(sm.InvalidArgumentError, match="would round them"):
        sm.relayout(sm.ones((4, 8), "float32", ONE), out=q)


def test_devices_share_the_scale_of_a_block_that_holds_all_of_theirs():
    q = sm.empty_quantized((256, 64), layout(["x", None]), "fp8")
    assert [c.shape for c in sm.unpack(q.scales)] == [(1, 1)] * 4
    values = draw_weights(0, q.shape, "bfloat16")
    sm.relayout(sm.distribute(values, layout([None, "x"])), out=q)
    assert_planes(q, Format("fp8").planes(values))


def test_a_cut_inside_a_block_names_what_would_fit():
    three = layout(["x", None], size=3)
    message = (
        r'dimension 0 is cut at 192, inside a block of 128.*"x\(block=128\)".*block=\(64, 128\)'
    )
    with pytest.raises(sm.InvalidArgumentError, match=message):
        sm.empty_quantized((576, 128), three, "fp8")
    sm.empty_quantized((576, 128), three, "fp8", block=(64, 128))
    sm.empty_quantized((576, 128), sm.Layout("x=3:[x(block=128),_]"), "fp8")
    with pytest.raises(sm.InvalidArgumentError, match=r'cut at 17, .*"x\(block=32\)"$'):
        sm.empty_quantized((2, 68), layout([None, "x"]), "mxfp4")
    two = layout(["x", None], size=2)
    with pytest.raises(sm.InvalidArgumentError, match=r"cut at 100, inside a block of 128"):
        sm.Quantized(
            sm.zeros((200, 8), "float8_e4m3fn", two), sm.zeros((2, 1), "float32", two), "fp8"
        )


def _empty(kind="fp8", shape=(256, 256), **options):
    return sm.empty_quantized(shape, sm.Layout([None] * len(shape), ONE.mesh), kind, **options)


def _zeros(shape=(256, 256), dtype="float32"):
    return sm.zeros(shape, dtype, ONE)


def _write_twice():
    q = _empty()
    sm.relayout([_zeros(), _zeros()[:128]], out=[q, q[:128]])


def _write_over_the_source():
    q = _empty(block=(1, 1))
    sm.relayout(q.scales, out=q)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _empty("int4"), "no quantised format 'int4'; give one of fp8, mxfp8"),
        (lambda: _empty(block=(0, 4)), "sizes of 1 or more"),
        (lambda: _empty(block="row"), "block is 'row'"),
        (lambda: _empty("mxfp8", block=(1, 16)), r"always \(1, 32\)"),
        (lambda: _empty(recipe="floor"), "give vllm or transformers"),
        (lambda: _empty(recipe="best"), "no recipe 'best'"),
        (lambda: _empty(precision="float16"), "give float32 or bfloat16"),
        (lambda: _empty("nvfp4", power_of_two=True), "not powers of two"),
        (lambda: _empty(shape=(256,)), "two or more"),
        (lambda: _empty("mxfp4", (2, 33)), "would end inside one"),
        (lambda: _empty(segments=([200, 50], None)), "add up to 256"),
        (lambda: _empty(segments=[200, 56]), "a pair of lists"),
        (
            lambda: sm.empty_quantized(
                (4, 4), sm.Layout([None, None], ONE.mesh, partial={"x": "sum"}), "fp8"
            ),
            "cannot be summed",
        ),
        (lambda: sm.Quantized(_zeros(), _zeros((2, 2)), "fp8"), "must be float8_e4m3fn"),
        (
            lambda: sm.Quantized(_empty().codes, _zeros((4, 2)), "fp8"),
            r"shape \(2, 2\), not \(4, 2\)",
        ),
        (
            lambda: sm.Quantized(_empty("nvfp4").codes, _empty("nvfp4").scales, "nvfp4"),
            "as global_scale",
        ),
        (lambda: sm.relayout(_zeros(dtype="int32"), out=_empty()), "source has dtype int32"),
        (lambda: sm.relayout(_empty(), ONE, dtype="int8"), "destination has dtype int8"),
        (lambda: sm.relayout(_zeros(), out=_empty(), dtype="float32"), "leave dtype out"),
        (lambda: sm.relayout(_zeros((100, 256)), out=_empty()[:100]), "leaves out row 100"),
        (lambda: sm.relayout(_empty(), out=_empty("mxfp8")), "dequantise the source first"),
        (lambda: sm.relayout(_empty(), out=_empty(power_of_two=True)), "only move unchanged"),
        (lambda: sm.relayout(_empty(block=(64, 64)), out=_empty()), "within one block"),
        (lambda: sm.concat([_empty(), _zeros()]), "is quantised and the other is not"),
        (lambda: sm.plan(_empty(), ONE), "takes no quantised tensor"),
        (_write_twice, "twice"),
        (_write_over_the_source, "overlaps"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        call()


def test_one_memory_needs_no_scratch_and_one_launch(device_type):
    source = sm.ones((512, 512), "bfloat16", layout(["x", None], device_type))
    for form in (FORMATS[0], FORMATS[2], FORMATS[5]):
        transfer = sm.Transfer(source, form.empty(source.shape, layout([None, "x"], device_type)))
        before = sm.stats()["launches"]
        transfer.run()
        assert (transfer.scratch_bytes, sm.stats()["launches"] - before) == (0, 1)


def test_a_repeated_call_is_planned_once():
    values = draw_weights(0, (300, 256), "bfloat16")
    quantise(FORMATS[0], values)
    before = sm.stats()["plan_misses"]
    q = quantise(FORMATS[0], values[::-1].copy())
    assert sm.stats()["plan_misses"] <= before
    assert_planes(q, FORMATS[0].planes(values[::-1]))
    assert_planes(quantise(FORMATS[1], values), FORMATS[1].planes(values))


@pytest.mark.gpu
def test_a_transfer_can_be_captured_in_a_cuda_graph():
    torch = pytest.importorskip("torch")
    values, form = draw_weights(0, (700, 512), "float32"), Format("nvfp4")
    source = sm.zeros(values.shape, "float32", layout([None, "x"], "GPU", 3))
    q = form.empty(values.shape, layout(["x", None], "GPU"))
    transfer, graph = sm.Transfer(source, q), torch.cuda.CUDAGraph()
    transfer.run()
    sm.synchronize()
    with torch.cuda.graph(graph):
        transfer.run(torch.cuda.current_stream())
    sm.relayout(sm.distribute(values, source.layout), out=source)
    sm.synchronize()
    graph.replay()
    torch.cuda.synchronize()
    assert_planes(q, form.planes(values))


def bytes_sent(link):
    start(link)
    mesh = sm.create_mesh({"x": 2})
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)

    def sent(source, out):
        before = sm.stats()["bytes_sent"]
        sm.relayout(source, out=out)
        return sm.stats()["bytes_sent"] - before

    def blocks(height, **options):
        return sm.empty_quantized((height, 1024), columns, "fp8", **options)

    return {
        "aligned": sent(sm.ones((1024, 1024), "bfloat16", rows), blocks(1024)),
        "straddling": sent(sm.ones((1152, 1024), "bfloat16", rows), blocks(1152)),
        "measured": sent(sm.ones((128, 1024), "bfloat16", rows), blocks(128)),
        "back": sent(blocks(1024), sm.ones((1024, 1024), "bfloat16", rows)),
    }


def test_codes_travel_and_only_straddling_blocks_go_wide():
    for sent in run_on("store", bytes_sent, 2):
        whole_blocks = 512 * 512 + 4 * 4 * 4
        # Parts of a message are padded to align them.
        assert 0 <= sent["aligned"] - whole_blocks < 64
        assert 0 <= sent["back"] - whole_blocks < 64
        assert 0 <= sent["straddling"] - (whole_blocks + 64 * 512 * 2) < 64
        assert 0 < sent["measured"] - 64 * 512 < 128


def caps_that_fit(link):
    start(link)
    mesh = sm.create_mesh({"x": 3})
    out = sm.zeros((65, 264), "float64", sm.Layout([None, "x"], mesh))
    q = sm.empty_quantized(out.shape, sm.Layout(["x", None], mesh), "fp8", block=(1, 128))
    fits = []
    for cap in np.geomspace(100, 100_000, 50).astype(int).tolist():
        try:
            fits.append(sm.Transfer(q, out, max_scratch=cap).scratch_bytes <= cap)
        except sm.InvalidArgumentError:
            fits.append(False)
    return fits


def test_more_scratch_is_never_too_little():
    fits = run_on("store", caps_that_fit, 3)[0]
    assert fits == sorted(fits)
    assert set(fits) == {False, True}


def lose_a_rank(link):
    start(link, timeout=20)
    mesh = sm.create_mesh({"x": 3})
    source = sm.ones((700, 384), "bfloat16", sm.Layout(["x", None], mesh))
    q = sm.empty_quantized(source.shape, sm.Layout([None, "x"], mesh), "nvfp4")
    transfer = sm.Transfer(source, q, max_scratch=20_000)
    transfer.run()
    if sm.client_id() == 1:
        threading.Timer(0.05, os._exit, [0]).start()
    try:
        while True:
            transfer.run()
    except sm.CommunicationError as error:
        return str(error)


def test_a_rank_that_dies_between_the_rounds_is_named():
    for message in run_on("shared_memory", lose_a_rank, 3, victim=1)[::2]:
        assert "rank 1" in message


def disagree(link):
    start(link, timeout=20)
    rows = sm.Layout(["x", None], sm.create_mesh({"x": 2}))
    q = sm.empty_quantized((256, 128), rows, "fp8", recipe=["vllm", "transformers"][sm.client_id()])
    source = sm.ones(q.shape, "float32", rows)
    with pytest.raises(sm.DisagreementError):
        sm.relayout(source, out=q).numpy()


def test_ranks_that_disagree_on_the_recipe_are_told():
    run_on("shared_memory", disagree, 2)
