"""Each format gives the bits of the library that defines it, between random uneven layouts.

vLLM is too large to install for a test, so `tests/data/peers/vllm_fp8.jsonl` has the digests of
what its `per_block_cast_to_fp8` gave on the CPU for `recorded_weights`.
"""

import hashlib
import random
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from quantized import (
    Format,
    assert_planes,
    assert_values,
    draw_coded_layout,
    draw_plain_layout,
    draw_weights,
    gathered,
)

import shardmesh as sm

torch = pytest.importorskip("torch")
DTYPES = ["bfloat16", "float32"]


def to_torch(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).numpy()


def weights(dtype, shape=(384, 640)):
    values = draw_weights(7, shape, dtype)
    values[128:256, :128] = 0
    values[5] = 0
    return values


def quantised(form, values, device_type, count=6):
    for seed in range(count):
        rng = random.Random(seed)
        source = sm.distribute(values, draw_plain_layout(rng, values.shape, device_type))
        layout = draw_coded_layout(rng, form, values.shape, device_type)
        yield sm.relayout(source, out=form.empty(values.shape, layout))


def check(form, values, device_type, *planes, dequantised=None):
    for seed, q in enumerate(quantised(form, values, device_type)):
        assert_planes(q, [to_numpy(plane) for plane in planes])
        if dequantised is not None:
            layout = draw_plain_layout(random.Random(-seed), values.shape, device_type)
            assert_values(sm.relayout(q, layout, dtype="float32"), dequantised.numpy())


def recorded_weights(shape, dtype):
    """Exact arithmetic on a hash, so that no release of NumPy changes them."""
    bits = np.frombuffer(hashlib.shake_128(b"weights").digest(4 * shape[0] * shape[1]), "<i4")
    powers = np.add.outer(np.arange(shape[0]) // 50, np.arange(shape[1]) // 70) % 9 * 3 - 50
    values = np.ldexp(bits.reshape(shape).astype(np.float32), powers)
    values[:128, :128] = 0
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else np.float32)


def test_blocks_as_in_vllm(recorded, device_type):
    rows = recorded("peers/vllm_fp8.jsonl")
    assert len(rows) == 12
    for row in rows:
        form = Format("fp8", block=tuple(row["block"]), power_of_two=row["ue8m0"])
        for q in quantised(form, recorded_weights(row["shape"], row["dtype"]), device_type, 3):
            digests = [hashlib.sha256(plane.tobytes()).hexdigest() for plane in gathered(q)]
            assert digests == [row["codes"], row["scales"]], row


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale_dtype", ["float32", "float8_e8m0fnu"])
def test_blocks_as_in_transformers(scale_dtype, dtype, device_type):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(
        scale_fmt="float" if scale_dtype == "float32" else "ue8m0"
    )
    values = weights(dtype)
    oracle = Fp8Quantize(SimpleNamespace(quantization_config=config))
    made = oracle.convert({"a.weight": to_torch(values)})
    form = Format("fp8", recipe="transformers", scale_dtype=scale_dtype)
    check(form, values, device_type, made["a.weight"], made["a.weight_scale_inv"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("strategy", ["channel", "tensor"])
def test_channels_and_tensors_as_in_compressed_tensors(strategy, dtype, device_type):
    oracle = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams

    values = draw_weights(7, (301, 640), dtype)  # vLLM alone has a floor under a row's scale.
    w = to_torch(values).float()
    arguments = oracle.QuantizationArgs(num_bits=8, type="float", strategy=strategy)
    dims = 1 if strategy == "channel" else (0, 1)
    scales, zero = calculate_qparams(w.amin(dims, True), w.amax(dims, True), arguments)
    codes = oracle.quantize(w, scales, zero, arguments, dtype=torch.float8_e4m3fn)
    back = oracle.dequantize(codes, scales, None, arguments, dtype=torch.float32)
    check(Format("fp8", block=strategy), values, device_type, codes, scales, dequantised=back)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", ["floor", "ceil", "even"])
@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4"])
def test_microscaling_as_in_torchao(kind, recipe, dtype, device_type):
    oracle = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    mode = oracle.ScaleCalculationMode[{"ceil": "RCEIL"}.get(recipe, recipe.upper())]
    element = torch.float8_e4m3fn if kind == "mxfp8" else torch.float4_e2m1fn_x2
    values = weights(dtype)
    scales, codes = oracle.to_mx(to_torch(values), element, 32, mode)
    back = oracle.to_dtype(codes, scales, element, 32, torch.float32)
    check(Format(kind, recipe=recipe), values, device_type, codes, scales, dequantised=back)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvfp4_as_in_torchao(dtype, device_type):
    oracle = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    values = weights(dtype)
    w = to_torch(values)
    g = oracle.per_tensor_amax_to_scale(w.abs().max())
    scales, codes = oracle.nvfp4_quantize(w, 16, g)
    back = oracle.NVFP4Tensor.to_nvfp4(w, per_tensor_scale=g).dequantize(torch.float32)
    check(Format("nvfp4"), values, device_type, codes, scales, g, dequantised=back)
