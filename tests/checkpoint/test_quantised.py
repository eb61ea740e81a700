"""Quantised weights and their scales under a cast. The values are worked out with NumPy."""

import json
import random

import ml_dtypes
import numpy as np
import pytest
import reference as ref
import safetensors.numpy
from arrays import assert_same_bits
from checkpoints import assert_holds, read_whole
from properties import Side, draw_mesh

import shardmesh as sm

FP8, BF16 = ref.np_dtype("float8_e4m3fn"), ref.np_dtype("bfloat16")
WHOLE = sm.Rules({"*": [...]}, sm.Mesh("x=1"))
TWO_ROWS = sm.Layout("x=2:[x,_]")


def codes_for(shape, dtype=FP8):
    return np.random.default_rng(1).uniform(-448, 448, shape).astype(np.float32).astype(dtype)


def scales_for(shape, dtype="float32"):
    return np.asarray(np.random.default_rng(2).uniform(1e-4, 1e-2, shape)).astype(
        ref.np_dtype(dtype)
    )


def dequantised(codes, scales, block, dtype=BF16):
    counts = [-(-size // b) for size, b in zip(codes.shape, block, strict=True)]
    places = np.ix_(*(np.arange(size) // b for size, b in zip(codes.shape, block, strict=True)))
    factors = scales.astype(np.float32).reshape(counts)[places]
    return (codes.astype(np.float32) * factors).astype(dtype)


def unpacked(codes):
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return nibbles.view(ml_dtypes.float4_e2m1fn)


def write(folder, arrays):
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder


def whole(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("shape", "scale_shape", "block"),
    [
        ((576, 1000), (5, 8), (128, 128)),
        ((192, 256), (2, 2), (128, 128)),
        ((30, 20), (10, 4), (3, 5)),
        ((7, 7), (7,), (1, 7)),
        ((7, 9), (7, 1), (1, 9)),
        ((7, 9), (), (7, 9)),
        ((7, 9), (1,), (7, 9)),
        ((3, 200, 130), (3, 2, 2), (1, 128, 128)),
        ((3, 4, 5), (3,), (1, 4, 5)),
    ],
)
def test_widening_dequantises_in_any_layouts(shape, scale_shape, block, tmp_path, device_type):
    for seed in range(8):
        rng = random.Random(seed)
        codes = codes_for(shape, rng.choice([FP8, ref.np_dtype("float8_e5m2")]))
        scales, dtype = (
            scales_for(scale_shape, rng.choice(["float32", "bfloat16"])),
            rng.choice(ref.FLOATS[2:5]),
        )
        stored, target = (
            Side(rng, shape, dtype, *draw_mesh(rng, kind), None).layout
            for kind in ("CPU", device_type)
        )
        path = write(
            tmp_path,
            {"l.weight": codes, rng.choice(["l.weight_scale", "l.weight_scale_inv"]): scales},
        )
        if seed % 2:
            path = tmp_path / "cut"
            sm.reshard_checkpoint(
                tmp_path, path, sm.Rules({"l.weight": stored, "*": [...]}, stored.mesh)
            )
        loaded = sm.load(path, {"l.weight": target}, dtype=dtype)["l.weight"]
        assert_same_bits(loaded.numpy(), dequantised(codes, scales, block, ref.np_dtype(dtype)))


def test_mxfp8_has_exponents_for_scales(tmp_path):
    codes, exponents = codes_for((3, 70)), np.uint8([[127, 120, 0], [130, 255, 127], [1, 2, 3]])
    write(tmp_path, {"weight": codes, "weight_scale": exponents})
    expected = dequantised(
        codes, exponents.view(ref.np_dtype("float8_e8m0fnu")), (1, 32), np.float32
    )
    np.testing.assert_array_equal(
        sm.load(tmp_path, WHOLE, dtype="float32")["weight"].numpy(), expected
    )


def test_the_config_settles_a_block_that_the_shapes_leave_open(tmp_path):
    codes, scales = codes_for((192, 256)), scales_for((2, 2))
    write(tmp_path, {"weight": codes, "weight_scale_inv": scales})
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"quantization_config": {"weight_block_size": [96, 128]}}))
    loaded = sm.load(tmp_path, WHOLE, dtype="bfloat16")["weight"]
    assert_same_bits(loaded.numpy(), dequantised(codes, scales, (96, 128)))
    config.write_text(json.dumps({"quantization_config": {"weight_block_size": [64, 128]}}))
    with pytest.raises(sm.InvalidArgumentError, match="no known block"):
        sm.load(tmp_path, WHOLE, dtype="bfloat16")


MODEL = {
    "fp8.weight": codes_for((130, 8)),
    "fp8.weight_scale_inv": scales_for((2, 1)),
    "fp8.input_scale": scales_for(()),
    "fp4.weight_packed": np.arange(16, dtype=np.uint8).reshape(2, 8),
    "fp4.weight_scale": codes_for((2, 1)),
    "fp4.weight_global_scale": scales_for((1,)),
    "plain.weight": scales_for((2, 2)),
    "plain.weight_scale": scales_for((2,)),
    "lone": codes_for((4,)),
}
ORDINARY = {
    name: MODEL[name].astype(BF16) for name in ("plain.weight", "plain.weight_scale", "lone")
}
WIDENED = {"fp8.input_scale": MODEL["fp8.input_scale"]} | ORDINARY
WIDENED["fp4.weight"] = dequantised(
    unpacked(MODEL["fp4.weight_packed"]),
    MODEL["fp4.weight_scale"].astype(np.float32) / MODEL["fp4.weight_global_scale"],
    (1, 16),
)
WIDENED["fp8.weight"] = dequantised(MODEL["fp8.weight"], MODEL["fp8.weight_scale_inv"], (128, 8))


def test_a_cast_spends_the_scales_that_it_uses_and_rounds_no_others(tmp_path, cli):
    write(tmp_path, MODEL)
    assert_holds(tmp_path, MODEL)
    sm.save(tmp_path / "loaded", sm.load(tmp_path, WHOLE, dtype="bfloat16"))
    sm.export_safetensors(tmp_path, tmp_path / "exported", dtype="bfloat16")
    sm.reshard_checkpoint(tmp_path, tmp_path / "cut", WHOLE, dtype="bfloat16")
    cli.out("reshard", tmp_path, tmp_path / "merged", "--merge", "--dtype", "bf16")
    for folder in ("loaded", "exported", "cut", "merged"):
        assert_holds(tmp_path / folder, WIDENED)


def test_a_save_keeps_codes_and_scales_together(tmp_path):
    sm.save(tmp_path / "saved", sm.load(write(tmp_path, MODEL), WHOLE), dtype="bfloat16")
    assert_holds(tmp_path / "saved", MODEL | ORDINARY)


def test_a_view_takes_the_scales_of_its_own_elements(tmp_path, device_type):
    out = sm.zeros((8, 5), "bfloat16", sm.Layout(f"x=2@{device_type}:[x,_]"))
    sm.load(
        write(tmp_path, MODEL), out={"fp8.weight": sm.pad(sm.transpose(out), [(125, 0), (0, 0)])}
    )
    assert_same_bits(out.numpy(), WIDENED["fp8.weight"][125:].T.copy())


def test_scales_are_neither_rounded_nor_applied_twice(tmp_path):
    write(tmp_path, MODEL)
    both = {"fp8.weight": TWO_ROWS, "fp8.weight_scale_inv": TWO_ROWS}
    with pytest.raises(sm.InvalidArgumentError, match="weight_scale_inv' no longer applies"):
        sm.load(tmp_path, both, dtype="bfloat16")
    with pytest.raises(sm.InvalidArgumentError, match="bfloat16 would round them"):
        sm.load(tmp_path, out={"fp8.weight_scale_inv": sm.empty((2, 1), "bfloat16", TWO_ROWS)})
    for name, array in whole(sm.load(tmp_path, both, dtype="float8_e4m3fn")).items():
        assert_same_bits(array, MODEL[name])


@pytest.mark.parametrize(
    ("scales", "dtype", "reason"),
    [
        ({"_scale": scales_for((3,))}, "bfloat16", r"shape \(300, 8\) scales of shape \(3,\)"),
        ({"_scale": scales_for((7, 1))}, "bfloat16", "no known block"),
        ({"_scale": scales_for((3, 1, 1))}, "bfloat16", "no known block"),
        ({"_scale": np.ones((3, 1), np.int32)}, "bfloat16", "the scales are int32"),
        ({"_scale": scales_for(()), "_scale_2": scales_for(())}, "bfloat16", "just one"),
        ({"_global_scale": scales_for(())}, "float32", "just one"),
        ({"_scale": scales_for(())}, "float8_e5m2", "no wider"),
    ],
)
def test_a_pair_that_cannot_be_interpreted_is_refused_by_name(scales, dtype, reason, tmp_path):
    arrays = {"l.weight": codes_for((300, 8))} | {f"l.weight{end}": s for end, s in scales.items()}
    write(tmp_path, arrays)
    message = f"dequantise tensor 'l.weight' to {dtype} with 'l.weight_.*{reason}"
    with pytest.raises(sm.InvalidArgumentError, match=message):
        sm.load(tmp_path, WHOLE, dtype=dtype)
    with pytest.raises(sm.InvalidArgumentError, match=message):
        sm.export_safetensors(tmp_path, tmp_path / "out", dtype=dtype)
    assert not (tmp_path / "out").exists()
    assert read_whole(tmp_path).keys() == arrays.keys()


def _fp4_codes(shape):
    return np.random.default_rng(3).integers(0, 256, shape, np.uint8)


def _fp4_file(kind, shape):
    """The tensors of a file, and the weight that they stand for."""
    codes = _fp4_codes((*shape[:-1], shape[-1] // 2))
    block = (*[1] * (len(shape) - 1), 32 if kind == "mxfp4" else 16)
    counts = (*shape[:-1], -(-shape[-1] // block[-1]))
    if kind == "mxfp4":
        exponents = _fp4_codes(counts) % 20 + 115
        arrays = {"w.weight_packed": codes, "w.weight_scale": exponents}
        return arrays, dequantised(unpacked(codes), 2.0 ** (exponents - 127.0), block)
    scales, g = np.abs(codes_for(counts)), scales_for(shape[:-2])
    wide, by_matrix = scales.astype(np.float32), g[..., None, None]
    if kind == "modelopt":
        arrays = {"w.weight": codes, "w.weight_scale": scales, "w.weight_scale_2": g}
        return arrays, dequantised(unpacked(codes), wide * by_matrix, block)
    arrays = {"w.weight_packed": codes, "w.weight_scale": scales, "w.weight_global_scale": g}
    return arrays, dequantised(unpacked(codes), wide / by_matrix, block)


@pytest.mark.parametrize("shape", [(9, 70), (2, 5, 64), (700, 1024)], ids=str)
@pytest.mark.parametrize("kind", ["mxfp4", "modelopt", "compressed-tensors"])
def test_widening_unpacks_fp4(kind, shape, tmp_path, device_type):
    arrays, expected = _fp4_file(kind, shape)
    write(tmp_path, arrays)
    by_columns = [*[None] * (len(shape) - 1), "x"]
    cut = sm.Rules({"*_2": [...], "*global*": [...], "*": by_columns}, sm.Mesh("x=3"))
    sm.reshard_checkpoint(tmp_path, tmp_path / "cut", cut)
    for seed, path in enumerate([tmp_path, tmp_path / "cut"] * 3):
        rng = random.Random(seed)
        layout = Side(rng, shape, "bfloat16", *draw_mesh(rng, device_type), None).layout
        loaded = sm.load(path, {"w.weight": layout}, dtype="bfloat16")
        assert_same_bits(loaded["w.weight"].numpy(), expected)
    sm.export_safetensors(tmp_path / "cut", tmp_path / "wide", dtype="bfloat16")
    assert_holds(tmp_path / "wide", {"w.weight": expected})


def test_packed_codes_that_are_asked_for_by_their_own_name_stay_codes(tmp_path):
    arrays, _ = _fp4_file("mxfp4", (4, 64))
    loaded = sm.load(write(tmp_path, arrays), dict.fromkeys(arrays, TWO_ROWS), dtype="bfloat16")
    for name, array in whole(loaded).items():
        assert_same_bits(array, arrays[name])
    with pytest.raises(sm.InvalidArgumentError, match=r"stored packed, as 'w\.weight_packed'"):
        sm.load(tmp_path, {"w.weight": TWO_ROWS})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"w.weight_scale_2": None}, "also needs a weight_scale_2"),
        ({"w.weight_scale_2": scales_for((4,))}, "one float, or one for each matrix"),
        ({"w.weight_global_scale": scales_for(())}, "also one global scale"),
        ({"w.weight_scale": codes_for((4, 2))}, r"no known block gives shape \(4, 64\)"),
        ({"w.weight_scale_edges": np.array([0, 1, 2, 3, 4, 0, 16, 8, 48, 64])}, "no block in"),
    ],
)
def test_fp4_that_cannot_be_interpreted_is_refused_by_name(changes, reason, tmp_path):
    arrays = _fp4_file("modelopt", (4, 64))[0] | changes
    write(tmp_path, {name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(sm.InvalidArgumentError, match=f"tensor 'w.weight' to bfloat16.*{reason}"):
        sm.load(tmp_path, WHOLE, dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_widening_reads_every_fnuz_code(dtype, tmp_path):
    codes = np.arange(256, dtype=np.uint8).view(ref.np_dtype(dtype)).reshape(4, 64)
    arrays = {"weight": codes, "weight_scale": scales_for((4, 1))}
    sm.save(tmp_path, {name: sm.distribute(array, TWO_ROWS) for name, array in arrays.items()})
    expected = dequantised(codes, arrays["weight_scale"], (1, 64), np.float32)
    loaded = whole(sm.load(tmp_path, WHOLE, dtype="float32"))
    assert loaded.keys() == {"weight"}
    np.testing.assert_array_equal(loaded["weight"], expected)
