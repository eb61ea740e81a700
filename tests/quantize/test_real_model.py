"""SmolLM2-135M, from the Hugging Face hub."""

import json
from pathlib import Path

import numpy as np
import pytest
from arrays import assert_same_bits
from hub import skip_when_offline
from quantized import Format, assert_planes, assert_values, gathered
from ranks import run_ranks

import shardmesh as sm

BY_ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")


@pytest.fixture(scope="module")
def folder():
    hub = pytest.importorskip("huggingface_hub")
    with skip_when_offline("SmolLM2"):
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            path = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return Path(path).parent


def there_and_back(folder, kinds, device_type):
    """From 7-way FSDP into 3-way tensor parallelism and back. Returns the weights compared."""
    seven, three = (
        sm.create_mesh({"x": n}, device_type, clients=range(min(n, sm.num_clients())))
        for n in (7, 3)
    )
    fsdp = sm.Layout(["x", None], seven)
    own = sm.create_mesh({"x": 1}, clients=[sm.client_id()])
    names = [name for name in sm.inspect_checkpoint(folder) if "_proj" in name]
    weights = sm.load(folder, dict.fromkeys(names, fsdp))
    for kind in kinds:
        form = Format(kind)
        served = {}
        for name in names:
            dim = 0 if name.split(".")[-2] in BY_ROWS else 1
            splits = [None, None]
            splits[dim] = sm.Split("x", block=form.block[dim])
            served[name] = form.empty(weights[name].shape, sm.Layout(splits, three))
        sm.Transfer(weights, served).run()
        back = sm.relayout(served, fsdp, dtype="bfloat16")

        for name in names:
            whole = sm.load(folder, {name: sm.Layout([None, None], own)})[name]
            alone = sm.relayout(whole, out=form.empty(whole.shape, whole.layout))
            assert_planes(served[name], gathered(alone))
            assert_values(back[name], alone.numpy())
            if ".layers.0." in name:
                assert_planes(alone, form.planes(whole.numpy()))
    return len(names)


def on_a_rank(folder):
    sm.initialize()
    return there_and_back(folder, ["fp8"], "CPU")


def test_from_fsdp_to_tensor_parallelism_and_back_on_seven_ranks(folder):
    counts = run_ranks(on_a_rank, 7, str(folder), launcher="directory")
    assert counts == [210] * 7


def test_the_other_formats_in_one_process(folder, device_type):
    assert there_and_back(folder, ["nvfp4"], device_type) == 210


def test_transformers_loads_a_folder_that_the_command_quantised(folder, tmp_path, cli):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    cli.out("reshard", folder, tmp_path / "fp8", "--quantize", "fp8")
    config = json.loads((tmp_path / "fp8" / "config.json").read_text())
    assert config["quantization_config"]["weight_block_size"] == [64, 64]

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(tmp_path / "fp8", dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values()), report
    ours = sm.load(tmp_path / "fp8", sm.Rules({"*": [...]}, sm.Mesh("x=1")), dtype="bfloat16")
    for name, parameter in model.named_parameters():
        assert_same_bits(parameter.detach().float().numpy(), ours[name].numpy().astype(np.float32))

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=1, do_sample=False)
    assert tokenizer.decode(answer[0, -1]) == " Paris"
