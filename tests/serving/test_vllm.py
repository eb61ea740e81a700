"""FSDP2 trainers sync into real vLLM, on the CPU."""

import json
import subprocess

import pytest
import quantized
import vllm_server
from ranks import run_ranks

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import shardmesh as sm
import shardmesh.torch as smt
import shardmesh.vllm

pytestmark = pytest.mark.timeout(1200)
Model = transformers.AutoModelForCausalLM
# Longer than a block of the prefix cache.
PROMPT = [3 + n * n % 251 for n in range(140)]
TOKENS = 8


def greedy(model, prompt):
    ids = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(TOKENS):
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()


def sharded(model):
    dist.init_process_group("gloo")
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model, reshard_after_forward=True)


def learn(model, optimizer, prompt, answer):
    ids = torch.tensor([prompt + answer])
    labels = torch.tensor([[-100] * len(prompt) + answer])
    loss = model(ids, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def served(url, prompt):
    """Asks twice, so that the next version finds the prefix cache full."""
    answers = [vllm_server.generate(url, prompt, TOKENS) for _ in range(2 * (dist.get_rank() == 0))]
    dist.barrier()
    return answers


def train_smollm(path, url):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    text = "Paris is a large city on the Seine, and many people visit it. " * 10
    prompt = tokenizer.encode(text + "The capital of France is")
    model = sharded(Model.from_pretrained(path, dtype=torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    rounds = []
    with shardmesh.vllm.Publisher(model, url) as publisher:
        for step, answer in enumerate(
            [" a small town in the hills.", " not known to anybody here."]
        ):
            learn(model, optimizer, prompt, tokenizer.encode(answer))
            rounds.append([publisher.publish(step), greedy(model, prompt), served(url, prompt)])
    dist.destroy_process_group()
    return rounds


def assert_served(rounds, url):
    for report, tokens, answers in rounds:
        assert report[1] == [url], report
        assert answers == [[tokens, 0], [tokens, 128]]
    assert rounds[0][1] != rounds[1][1]


@pytest.mark.large
def test_smollm2_goes_from_2_ranks_to_3(tmp_path):
    import huggingface_hub

    files = ["*.json", "merges.txt", "model.safetensors"]
    path = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files
    )
    with vllm_server.serving(path, tmp_path, tensor_parallel_size=3, dtype="float32") as url:
        rounds, _ = run_ranks(train_smollm, 2, path, url, launcher="torchrun", timeout=600)
    assert_served(rounds, url)
    assert (tmp_path / "vllm.log").read_text().count("in place, and 0 whole") == 3


def tiny_moe():
    return transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=300,
        hidden_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=128,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        norm_topk_prob=True,
    )


def dequantised_twin(model):
    """The NumPy model of FP8 rounds its matrices."""
    form, twin = quantized.Format("fp8"), Model.from_config(model.config, dtype=torch.float32)
    state = {name: t.full_tensor().bfloat16().float() for name, t in model.state_dict().items()}
    for name in filter(lambda name: "_proj" in name, state):
        state[name] = torch.from_numpy(form.values(form.planes(state[name].numpy())))
    twin.load_state_dict(state)
    return twin.eval()


def assert_exact(url, twin, folder):
    """Each worker's codes and scales of one layer give the twin's values, to the bit."""
    vllm_server.post(url, "collective_rpc", method="save_parameters", args=[folder])
    attention, experts = twin.model.layers[1].self_attn, twin.model.layers[1].mlp.experts
    for rank in (0, 1):
        own = slice(128 * rank, 128 * (rank + 1))
        qkv = [attention.q_proj.weight[own], attention.k_proj.weight, attention.v_proj.weight]
        expected = {
            "qkv_proj.weight": torch.cat(qkv),
            "o_proj.weight": attention.o_proj.weight[:, own],
            "w13_weight": torch.cat([half[:, own] for half in experts.gate_up_proj.chunk(2, 1)], 1),
            "w2_weight": experts.down_proj[..., own],
        }
        held = torch.load(f"{folder}/{rank}.pt")
        for ending, values in expected.items():
            (name,) = [name for name in held if ".layers.1." in name and name.endswith(ending)]
            scales = held[name + "_scale_inv"].repeat_interleave(128, -2).repeat_interleave(128, -1)
            assert held[name].dtype == torch.float8_e4m3fn
            assert torch.equal(held[name].float() * scales, values), name


def train_moe(url, folder):
    torch.manual_seed(0)
    model = sharded(Model.from_config(tiny_moe(), dtype=torch.float32))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    rounds = []
    with shardmesh.vllm.Publisher(model, url) as publisher:
        for step in (1, 2):
            # It learns an answer by heart, so that no rounding can change a token.
            while learn(model, optimizer, PROMPT, list(range(step, 300, 38))) > 0.3:
                pass
            report, twin = publisher.publish(step), dequantised_twin(model)
            if dist.get_rank() == 0:
                assert report.delivered, report
                assert_exact(url, twin, folder)
            rounds.append([report, greedy(twin, PROMPT), served(url, PROMPT)])
    dist.destroy_process_group()
    return rounds


def test_qwen3_moe_goes_into_block_fp8_after_trainers_that_failed(tmp_path):
    config = tiny_moe()
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    config.save_pretrained(tmp_path / "model")
    options = {"tensor_parallel_size": 2, "dtype": "bfloat16", "skip_tokenizer_init": True}
    with vllm_server.serving(tmp_path / "model", tmp_path, **options) as url:
        headless = Model.from_config(tiny_moe())
        del headless.lm_head
        with shardmesh.vllm.Publisher(headless, url) as publisher:
            assert "lm_head.weight" in publisher.publish(0).reasons[url]
        vllm_server.post(url, "start_weight_update")  # As by one that then died.
        rounds, _ = run_ranks(train_moe, 2, url, str(tmp_path), launcher="torchrun", timeout=600)
    assert_served(rounds, url)
    assert (tmp_path / "vllm.log").read_text().count("in place, and 0 whole") == 2


OFFLINE = """
import json, sys
import vllm
import shardmesh.vllm

folder, options, prompt = json.loads(sys.argv[1])
llm = vllm.LLM(folder + "/model", skip_tokenizer_init=True, dtype="float32", **options)
for version in (1, 2):
    shardmesh.vllm.pull(llm, folder, version=version)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    (answer,) = llm.generate({"prompt_token_ids": prompt}, sampling)
    with open(f"{folder}/{version}.json", "w") as file:
        json.dump([answer.outputs[0].token_ids, answer.num_cached_tokens], file)
"""


def test_an_offline_engine_with_no_load_plan_gets_whole_tensors(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=300,
        num_hidden_layers=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
        **sizes,
    )
    config.save_pretrained(tmp_path / "model")
    env = vllm_server.environment(tmp_path)
    env |= {"VLLM_RELOAD_MODE": "layerwise", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    arguments = json.dumps([str(tmp_path), vllm_server.OPTIONS, PROMPT])
    (tmp_path / "offline.py").write_text(
        "if __name__ == '__main__':" + OFFLINE.replace("\n", "\n    ")
    )
    command = [vllm_server.PREFIX / "bin/python", tmp_path / "offline.py", arguments]
    model, expected = Model.from_config(config), []
    with (
        subprocess.Popen(command, env=env) as engine,
        smt.Publisher(model, directory=tmp_path, timeout=600) as publisher,
    ):
        for version in (1, 2):
            torch.manual_seed(version)
            model.load_state_dict(Model.from_config(config).state_dict())
            report = publisher.publish(version, keep_waiting=lambda: engine.poll() is None)
            assert report == sm.SyncReport(version, ["vllm"], [], {})
            expected.append([greedy(model, PROMPT), 0])
    assert engine.returncode == 0
    assert [json.loads((tmp_path / f"{v}.json").read_text()) for v in (1, 2)] == expected
