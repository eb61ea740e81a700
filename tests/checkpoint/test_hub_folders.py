"""What an export carries along from a Hugging Face folder, and the folders of diffusers."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from checkpoints import assert_holds

import shardmesh as sm

ARRAYS = {"a": np.arange(6, dtype=np.float32), "b": np.ones((2, 2), np.float32)}
METADATA = {"format": "flax", "licence": 'say "thanks" 😀'}


def make_model(folder, stem="model", **config):
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(ARRAYS, folder / f"{stem}.safetensors", METADATA)
    (folder / "config.json").write_text(json.dumps({"dtype": "float32", "name": "é"} | config))
    return folder


def metadata_of(file):
    with safetensors.safe_open(file, "np") as opened:
        return opened.metadata()


def test_metadata_and_model_files_go_along(tmp_path):
    source, out = make_model(tmp_path / "in"), tmp_path / "out"
    for name in (
        "tokenizer.json",
        "merges.txt",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ):
        (source / name).write_text(name)
    sm.export_safetensors(source, out, dtype="float16", max_file_bytes=1)
    weights = sorted(out.glob("*.safetensors"))
    assert [metadata_of(file) for file in weights] == [METADATA] * 2
    others = ["config.json", "merges.txt", "model.safetensors.index.json", "tokenizer.json"]
    assert sorted(f.name for f in set(out.iterdir()) - set(weights)) == others
    assert json.loads((out / "config.json").read_text()) == {"dtype": "float16", "name": "é"}

    (out / "tokenizer.json").write_text("mine")
    sm.export_safetensors(source, out)
    assert (out / "tokenizer.json").read_text() == "mine"
    sm.export_safetensors(
        source / "model.safetensors", source / "model.safetensors", dtype="float16"
    )
    assert metadata_of(source / "model.safetensors") == METADATA


def test_a_config_that_only_python_reads_is_copied_as_it_is(tmp_path):
    source = make_model(tmp_path / "in", limit=float("inf"))
    with pytest.warns(sm.CheckpointWarning, match="config.json' is not valid JSON"):
        sm.export_safetensors(source, tmp_path / "out", dtype="float16")
    assert (tmp_path / "out" / "config.json").read_text() == (source / "config.json").read_text()


def test_files_beside_weights_with_no_config_are_not_a_models(tmp_path):
    source = make_model(tmp_path / "in")
    (source / "config.json").rename(source / "secrets.json")
    sm.export_safetensors(source, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


def test_a_dequantised_model_loses_its_quantization_config(tmp_path):
    source = make_model(tmp_path / "in", quantization_config={"quant_method": "fp8"})
    codes = {"w": np.ones((2, 2), ml_dtypes.float8_e4m3fn), "w_scale": np.float32([3])}
    safetensors.numpy.save_file(codes, source / "model.safetensors")
    sm.export_safetensors(source, tmp_path / "kept")
    assert "quantization_config" in (tmp_path / "kept" / "config.json").read_text()
    for out in (tmp_path / "new", source):
        sm.export_safetensors(source, out, dtype="float32")
        assert_holds(out, {"w": np.full((2, 2), 3, np.float32)})
        assert "quantization_config" not in (out / "config.json").read_text()


def test_a_model_of_diffusers_keeps_its_file_names(tmp_path):
    source, out = make_model(tmp_path / "unet", "diffusion_pytorch_model"), tmp_path / "out"
    sm.export_safetensors(source, out, max_file_bytes=1)
    assert (out / "diffusion_pytorch_model-00002-of-00002.safetensors").exists()
    assert_holds(out, ARRAYS)
    sm.export_safetensors(out, out)
    assert sorted(os.listdir(out)) == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_a_pipeline_of_diffusers(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    make_model(source / "unet", "diffusion_pytorch_model")
    make_model(source / "text_encoder")
    (source / "scheduler").mkdir()
    (source / "scheduler" / "scheduler_config.json").write_text("{}")
    (source / "model_index.json").write_text("{}")
    sm.export_safetensors(source, out)
    assert {p.relative_to(out) for p in out.rglob("*")} == {
        p.relative_to(source) for p in source.rglob("*")
    }
    assert_holds(out, {f"{m}.{n}": a for m in ("unet", "text_encoder") for n, a in ARRAYS.items()})
    (out / "text_encoder" / "model.safetensors").rename(
        out / "text_encoder" / "model.fp16.safetensors"
    )
    with pytest.raises(sm.CheckpointError, match=r"text_encoder.*model\.fp16\.safetensors"):
        sm.inspect_checkpoint(out)
