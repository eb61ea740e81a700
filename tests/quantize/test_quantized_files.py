"""`Quantized` in `save` and `load`, and quantising the folder of a model."""

import json
import random

import numpy as np
import pytest
import safetensors.numpy
from arrays import assert_same_bits
from checkpoints import read_whole
from every_link import run_on, start
from quantized import (
    Format,
    assert_planes,
    assert_values,
    draw_coded_layout,
    draw_format,
    draw_plain_layout,
    draw_shape,
    draw_weights,
)

import shardmesh as sm

ONE = sm.Layout("x=1:[_,_]")


def round_trip(seed, device_type, folder):
    rng = random.Random(seed)
    shape, form = draw_shape(rng, draw_format(rng))
    if 0 in shape:
        return
    values = draw_weights(seed, shape, rng.choice(["bfloat16", "float32"]))
    planes = form.planes(values)
    everywhere = sm.Layout([None] * len(shape), sm.create_mesh({"x": sm.num_clients()}))

    def empty():
        return form.empty(shape, draw_coded_layout(rng, form, shape, device_type))

    source = sm.distribute(values, everywhere)
    sm.save(folder, {"plain": source, "coded": sm.relayout(source, out=empty())})
    out = {"plain": empty(), "coded": empty()}
    for q in sm.load(folder, out=out).values():
        assert_planes(q, planes)
    layout = draw_plain_layout(rng, shape, device_type)
    assert_values(sm.load(folder, {"coded": layout}, dtype="float32")["coded"], form.values(planes))


def test_what_is_saved_loads_in_any_layouts(device_type, tmp_path):
    for seed in range(60):
        round_trip(seed, device_type, tmp_path)


def on_ranks(link, folder):
    start(link)
    for seed in range(12):
        round_trip(seed, "CPU", f"{folder}/{seed}")
        sm.barrier()


def test_between_ranks(tmp_path):
    run_on("shared_memory", on_ranks, 3, str(tmp_path))


def quantise(form, values):
    return sm.relayout(sm.distribute(values, ONE), out=form.empty(values.shape, ONE))


def test_scales_have_the_names_that_servers_read(tmp_path):
    values = draw_weights(0, (300, 64), "bfloat16")
    forms = {
        "a": Format("fp8"),
        "b": Format("fp8", block="channel"),
        "c": Format("nvfp4"),
        "d": Format("fp8", segments=([200, 100], None)),
    }
    sm.save(
        tmp_path, {name: quantise(form, values) for name, form in forms.items()}, dtype="float16"
    )
    stored = read_whole(tmp_path)
    scales = ["a_scale_inv", "b_scale", "c_scale", "c_scale_2", "d_scale_inv", "d_scale_edges"]
    assert stored.keys() == {*forms, *scales}
    assert stored["d_scale_edges"].tolist() == [0, 128, 200, 300, 0, 64]

    # The edges travel with the tensors, so the blocks survive a change of format.
    sm.export_safetensors(tmp_path, tmp_path / "one.safetensors")
    sm.export_safetensors(tmp_path / "one.safetensors", tmp_path / "wide", dtype="float32")
    wide = read_whole(tmp_path / "wide")
    assert wide.keys() == forms.keys()
    for name, form in forms.items():
        assert_same_bits(wide[name], form.values(form.planes(values)))

    with pytest.raises(
        sm.InvalidArgumentError, match="stored as 'a_scale_inv', which is also given"
    ):
        sm.save(
            tmp_path, {"a": quantise(forms["a"], values), "a_scale_inv": sm.distribute(values, ONE)}
        )


@pytest.mark.parametrize("coded", [False, True])
def test_views_fuse_the_parts_of_a_file(coded, device_type, tmp_path):
    form, sizes = Format("fp8"), [300, 100, 100]
    parts = {name: draw_weights(n, (sizes[n], 200), "bfloat16") for n, name in enumerate("qkv")}
    sm.save(
        tmp_path,
        {n: quantise(form, p) if coded else sm.distribute(p, ONE) for n, p in parts.items()},
    )
    split = sm.Split("x", segments=sizes, block=128)
    fused = form.empty((500, 200), sm.Layout([split, None], sm.create_mesh({"x": 2}, device_type)))
    sm.load(tmp_path, out={"q": fused[:300], "k": fused[300:400], "v": fused[400:]})
    planes = zip(*map(form.planes, parts.values()), strict=True)
    assert_planes(fused, [np.concatenate(plane) for plane in planes])


def test_a_view_of_a_quantised_tensor_is_saved_as_values(tmp_path):
    q = quantise(Format("mxfp4"), draw_weights(0, (8, 64), "float32"))
    sm.save(tmp_path, {"w": q[2:, 5:]})
    assert_same_bits(read_whole(tmp_path)["w"], q.numpy()[2:, 5:])


def test_files_that_others_wrote_load_unchanged(tmp_path):
    values = draw_weights(0, (6, 64), "float32")
    codes, scales = Format("mxfp4").planes(values)
    narrow, by_row = Format("fp8", block="channel").planes(values)
    arrays = {"a.weight_packed": codes, "a.weight_scale": scales}
    arrays |= {
        "b.weight": narrow.view("float8_e4m3fn"),
        "b.weight_scale": by_row[:, 0].astype("bfloat16"),
    }
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    rows = sm.Layout("x=2:[x,_]")
    out = {"a.weight": sm.empty_quantized((6, 64), rows, "mxfp4")}
    out["b.weight"] = sm.empty_quantized((6, 64), rows, "fp8", block="channel")
    sm.load(tmp_path, out=out)
    assert_planes(out["a.weight"], [codes, scales])
    assert_planes(out["b.weight"], [narrow, by_row.astype("bfloat16").astype(np.float32)])


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (Format("fp8", block=(100, 128)), r"other blocks, of up to \(128, 64\)"),
        (Format("fp8", segments=([200, 100], None)), "other blocks"),
        (Format("fp8", scale_dtype="float8_e8m0fnu"), "its scales are float32"),
        (Format("mxfp4"), "its codes are float8_e4m3fn"),
    ],
    ids=repr,
)
def test_codes_load_only_into_their_own_format(form, reason, tmp_path):
    sm.save(tmp_path, {"w": quantise(Format("fp8"), draw_weights(0, (300, 64), "float32"))})
    with pytest.raises(sm.InvalidArgumentError, match=f"tensor 'w' cannot go into.*{reason}"):
        sm.load(tmp_path, out={"w": form.empty((300, 64), ONE)})


SHAPES = {
    "model.embed_tokens.weight": (256, 192),
    "model.layers.0.self_attn.q_proj.weight": (192, 192),
    "model.layers.0.mlp.gate.weight": (64, 192),
    "model.layers.0.mlp.experts.0.w1.weight": (256, 384),
    "model.norm.weight": (1, 192),
}
LINEAR = [name for name in sorted(SHAPES) if "q_proj" in name or "w1" in name]


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    arrays = {name: draw_weights(0, shape, "bfloat16") for name, shape in SHAPES.items()}
    arrays["model.norm.weight"] = arrays["model.norm.weight"][0]
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama", "name": "Zoë"}', "utf-8-sig")
    (folder / "tokenizer.json").write_text("{}")
    return folder, arrays


def assert_quantised(folder, arrays, names, form):
    stored = read_whole(folder)
    assert stored.keys() == {*arrays, *(f"{name}_scale_inv" for name in names)}
    for name, array in arrays.items():
        if name not in names:
            assert_same_bits(stored[name], array)
            continue
        codes, scales = form.planes(array)
        assert_same_bits(stored[name].view(np.uint8), codes)
        assert_same_bits(stored[f"{name}_scale_inv"], scales)
    config = json.loads((folder / "config.json").read_text("utf-8"))
    assert (config["name"], config["quantization_config"]["weight_block_size"]) == (
        "Zoë",
        [*form.block],
    )
    return config["quantization_config"]["modules_to_not_convert"]


def test_a_folder_is_quantised_in_the_largest_block_that_fits(model, tmp_path, cli):
    folder, arrays = model
    cli.run("reshard", folder, tmp_path / "fp8", "--quantize", "fp8", "--max-file-size", "100KB")
    kept = assert_quantised(tmp_path / "fp8", arrays, LINEAR, Format("fp8", block=(64, 64)))
    assert kept == ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate"]
    assert (tmp_path / "fp8" / "tokenizer.json").read_text() == "{}"


def test_a_block_that_is_given_leaves_the_weights_that_it_does_not_divide(model, tmp_path):
    folder, arrays = model
    options = {"block": (128, 128), "recipe": "transformers"}
    names = sm.export_quantized(folder, tmp_path / "fp8", "fp8", **options)
    assert names == LINEAR[:1]
    kept = assert_quantised(tmp_path / "fp8", arrays, names, Format("fp8", **options))
    assert "model.layers.0.self_attn.q_proj" in kept


def test_a_saved_checkpoint_takes_the_config_in_the_destination(model, tmp_path):
    folder, arrays = model
    sm.reshard_checkpoint(folder, tmp_path / "cut", sm.Rules({"*": ["x", ...]}, sm.Mesh("x=5")))
    with pytest.raises(sm.InvalidArgumentError, match=r"needs its config\.json"):
        sm.export_quantized(tmp_path / "cut", tmp_path / "fp8", "fp8")
    (tmp_path / "fp8").mkdir()
    (folder / "config.json").rename(tmp_path / "fp8" / "config.json")
    sm.export_quantized(tmp_path / "cut", tmp_path / "fp8", "fp8")
    assert_quantised(tmp_path / "fp8", arrays, LINEAR, Format("fp8", block=(64, 64)))


def test_an_export_that_would_not_load_or_would_lose_weights_is_refused(model, tmp_path):
    folder, arrays = model
    sm.export_quantized(folder, tmp_path / "fp8", "fp8")
    for source, out, kind, options, message in [
        (folder, folder, "fp8", {}, "would erase the weights"),
        (folder, tmp_path / "out.safetensors", "fp8", {}, "give a folder"),
        (folder, tmp_path / "out", "mxfp4", {}, "can only be fp8"),
        (folder, tmp_path / "out", "fp8", {"block": "channel"}, "can only be fp8"),
        (folder, tmp_path / "out", "fp8", {"block": (100, 100)}, "no weight to quantise"),
        (tmp_path / "fp8", tmp_path / "out", "fp8", {}, "quantised already"),
    ]:
        with pytest.raises(sm.InvalidArgumentError, match=message):
            sm.export_quantized(source, out, kind, **options)
    (folder / "config.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(sm.InvalidArgumentError, match=r"config\.json' is not valid JSON.*line 3"):
        sm.export_quantized(folder, tmp_path / "out", "fp8")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fp8", "model"]
    assert read_whole(folder).keys() == arrays.keys()
