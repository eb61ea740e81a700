"""The dtypes that are only moved, beside PyTorch and the `safetensors` package."""

import ml_dtypes
import numpy as np
import pytest

import shardmesh as sm

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

OPAQUE = ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]
BYTES = np.arange(256, dtype=np.uint8).reshape(16, 16)


def every_code(dtype):
    return torch.from_numpy(BYTES.copy()).view(getattr(torch, dtype))


def layout(text, device_type="CPU"):
    return sm.Layout(f"x=3@{device_type}:{text}")


@pytest.mark.parametrize("dtype", OPAQUE)
def test_every_code_moves_and_passes_through_dlpack(dtype, device_type):
    tensor = sm.distribute(every_code(dtype), layout("[x,_]", device_type))
    moved = sm.relayout(sm.transpose(tensor), layout("[x(cyclic),_]", device_type))
    assert (moved.dtype, moved.shape) == (dtype, (16, 16))
    assert moved.numpy().dtype == getattr(ml_dtypes, dtype, np.uint8)
    assert moved.numpy().tobytes() == BYTES.T.tobytes()
    back = torch.from_dlpack(sm.unpack(moved)[1])
    assert back.dtype == getattr(torch, dtype)
    assert back.view(torch.uint8).tolist() == BYTES.T[1::3].tolist()


@pytest.mark.parametrize("dtype", OPAQUE)
def test_a_file_lists_loads_reshards_and_exports_byte_for_byte(dtype, tmp_path, device_type):
    first = tmp_path / "first.safetensors"
    safetensors_torch.save_file({"odd": every_code(dtype), "plain": torch.ones(2)}, first)
    assert sm.inspect_checkpoint(first)["odd"] == ((16, 16), dtype)
    rules = sm.Rules({"odd": "[_,x]", "plain": "[x]"}, layout("[]", device_type).mesh)
    sm.save(tmp_path / "saved", sm.load(first, rules, dtype="float16"))
    sm.reshard_checkpoint(
        tmp_path / "saved", tmp_path / "cut", sm.Rules({"*": "[x,...]"}, sm.Mesh("x=2"))
    )
    sm.export_safetensors(tmp_path / "cut", tmp_path / "last.safetensors", dtype="float32")
    last = safetensors_torch.load_file(tmp_path / "last.safetensors")
    assert (last["odd"].dtype, last["plain"].tolist()) == (getattr(torch, dtype), [1, 1])
    assert last["odd"].view(torch.uint8).tolist() == BYTES.tolist()
    for shard in (tmp_path / "cut").glob("*.safetensors"):
        assert safetensors_torch.load_file(shard)["odd"].shape == (8, 16)


def test_scales_in_e8m0_dequantise(tmp_path):
    codes, scales = (
        torch.full((4, 64), 3.0).to(torch.float8_e4m3fn),
        every_code(OPAQUE[0])[7:11, 14:],
    )
    safetensors_torch.save_file(
        {"weight": codes, "weight_scale": scales.contiguous()}, tmp_path / "mx"
    )
    loaded = sm.load(tmp_path / "mx", {"weight": layout("[_,x]")}, dtype="float32")["weight"]
    assert loaded.numpy().tolist() == (3 * scales.float()).repeat_interleave(32, 1).tolist()


@pytest.mark.parametrize("dtype", OPAQUE)
def test_arithmetic_on_them_is_refused(dtype):
    tensor = sm.distribute(every_code(dtype), layout("[_,_]"))
    for call in (
        lambda: sm.relayout(tensor, tensor.layout, dtype="float32"),
        lambda: sm.distribute(np.ones(2, np.float32), layout("[x]"), dtype=dtype),
        lambda: sm.all_reduce(tensor, "x"),
        lambda: sm.ones([2], dtype, layout("[x]")),
        lambda: sm.pad(tensor, 1, 2),
    ):
        with pytest.raises(sm.InvalidArgumentError, match=f"{dtype} is only moved"):
            call()
    with pytest.raises(sm.InvalidArgumentError, match="no range to draw from"):
        sm.random_uniform([2], dtype, layout("[x]"), seed=1, high=2)


def test_zeros_exist_except_in_e8m0():
    assert sm.zeros([4], "float4_e2m1fn_x2", layout("[x]")).numpy().tolist() == [0] * 4
    with pytest.raises(sm.InvalidArgumentError, match="has no zero"):
        sm.zeros([4], "float8_e8m0fnu", layout("[x]"))
