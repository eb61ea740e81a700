"""Training runs are saved and resumed with one call each way."""

import copy
from pathlib import Path

import pytest
from checkpoints import bytes_read, warnings_of
from ranks import launched_rank, run_ranks

pytest.importorskip("torch")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler

import shardmesh as sm
import shardmesh.torch as smt

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    model[0].bias.requires_grad = False
    return model


def train(run, steps):
    losses = []
    for _ in range(steps):
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(run["step"]))
        batch = batch.to(next(run["model"].parameters()).device)

        def closure(batch=batch):
            run["optim"].zero_grad()
            loss = run["model"](batch).square().mean()
            loss.backward()
            return loss

        losses.append(run["optim"].step(closure).item())
        run["schedule"].step()
        run["step"] += 1
    return losses


def two_groups(model):
    return [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": 0.01}]


RECIPES = {
    "AdamW": (
        lambda m: torch.optim.AdamW(m.parameters(), 0.5),
        lambda o: lr_scheduler.StepLR(o, 1, 0.5),
    ),
    "SGD": (
        lambda m: torch.optim.SGD(two_groups(m), 0.1, momentum=0.9),
        lambda o: lr_scheduler.MultiStepLR(o, [2, 4]),
    ),
    "named": (
        lambda m: torch.optim.Adam(m.named_parameters(), torch.tensor(0.1), amsgrad=True),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 9)], [2]
        ),
    ),
    "Adafactor": (
        lambda m: torch.optim.Adafactor(m.parameters()),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20, cycle_momentum=False),
    ),
    "LBFGS": (
        lambda m: torch.optim.LBFGS(m.parameters(), 0.1, max_iter=2),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    ),
}


def make_run(recipe, seed, device="cpu"):
    model = small_model(seed).to(device)
    optimizer = RECIPES[recipe][0](model)
    return {
        "model": model,
        "optim": optimizer,
        "schedule": RECIPES[recipe][1](optimizer),
        "step": 0,
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fresh_or_a_used_run_resumes_bit_for_bit(tmp_path, recipe, device_type):
    device = "cuda" if device_type == "GPU" else "cpu"
    run = make_run(recipe, 0, device)
    train(run, 3)
    pending = smt.save_async(tmp_path, run)
    expected = train(run, 3)
    pending.wait()
    for resumed in (make_run(recipe, 1, device), run):
        assert smt.load(tmp_path, resumed) is resumed
        assert resumed["step"] == 3
        assert recipe != "AdamW" or resumed["optim"].param_groups[0]["lr"] == 0.0625
        assert train(resumed, 3) == expected


def test_a_run_that_was_saved_before_its_first_step(tmp_path):
    run, resumed = make_run("AdamW", 0), make_run("AdamW", 1)
    smt.save(tmp_path, run)
    train(resumed, 1)
    smt.load(tmp_path, resumed)
    assert train(resumed, 2) == train(run, 2)


def test_random_state_and_a_models_extra_state(tmp_path):
    class Counting(nn.Linear):
        calls = None

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    saved, loaded = Counting(2, 2), Counting(2, 2)
    saved.calls = [1, 2]
    smt.save(tmp_path, [torch.compile(saved), sm.PerRank(torch.get_rng_state())])
    expected = torch.rand(3)
    _, random = smt.load(tmp_path, (loaded, sm.PerRank()))
    torch.set_rng_state(random.value)
    assert torch.equal(torch.rand(3), expected)
    assert loaded.calls == [1, 2]
    assert torch.equal(loaded.weight, saved.weight)


def test_what_is_not_selected_or_not_stored_stays_as_it_is(tmp_path):
    run, other = make_run("AdamW", 0), make_run("AdamW", 1)
    train(run, 1)
    train(other, 2)
    smt.save(tmp_path / "run", run)
    smt.save(tmp_path / "model", {"model": run["model"]})
    smt.load(tmp_path / "run", other, select="model.*")
    with pytest.warns(sm.CheckpointWarning):
        assert "step" in smt.load(tmp_path / "model", other, strict=False).missing
    assert torch.equal(other["model"][0].weight, run["model"][0].weight)
    assert (other["step"], other["optim"].state[other["model"][0].weight]["step"]) == (2, 2)


def test_an_optimizer_with_other_groups_is_refused(tmp_path):
    smt.save(tmp_path, make_run("SGD", 0))
    model = small_model(0)
    for groups, message in [
        (model.parameters(), "has 1 parameter groups, and was saved with 2"),
        (two_groups(model)[::-1], "has parameter '2.weight' in group 0"),
    ]:
        with pytest.raises(sm.InvalidArgumentError, match=message):
            smt.load(tmp_path, {"model": model, "optim": torch.optim.SGD(groups)})


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_folder_of_dcp_whose_optimizer_has_numbered_parameters(tmp_path):
    run, resumed = make_run("SGD", 0), make_run("SGD", 1)
    train(run, 3)
    dcp.save(run, checkpoint_id=tmp_path)
    smt.load(tmp_path, resumed)
    assert train(resumed, 3) == train(run, 3)


def data_and_pipeline_parallel(root):
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def replicated(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(4, 700), nn.BatchNorm1d(700), nn.Linear(700, 1500))
        model = nn.parallel.DistributedDataParallel(layers)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    run, resumed = replicated(0), replicated(1)
    run["model"](torch.randn(8, 4) + rank).sum().backward()
    run["optim"].step()
    [heard] = warnings_of(smt.save, f"{root}/ddp", run)
    _, count = bytes_read(lambda: smt.load(f"{root}/ddp", resumed))
    expected = copy.deepcopy(run["model"].state_dict())
    for tensor in expected.values():
        dist.broadcast(tensor, 0)
    torch.testing.assert_close(resumed["model"].state_dict(), expected, rtol=0, atol=0)
    torch.testing.assert_close(*(r["optim"].state_dict() for r in (run, resumed)), rtol=0, atol=0)

    if rank == 1:
        smt.save(f"{root}/alone", run, ranks=[1])
        smt.load(f"{root}/alone", resumed, ranks=[1])
        torch.testing.assert_close(*(r["model"].state_dict() for r in (run, resumed)))

    def stages(numbers):
        model = nn.ModuleDict({f"stage{n}": nn.Linear(2, 2) for n in numbers})
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    own, whole = stages([rank]), stages([0, 1])
    own["model"][f"stage{rank}"](torch.ones(2) + rank).sum().backward()
    own["optim"].step()
    assert not warnings_of(smt.save, f"{root}/stages", own)
    smt.load(f"{root}/stages", whole)
    means = [
        whole["optim"].state[s.weight]["exp_avg"][0, 0].item() for s in whole["model"].values()
    ]
    assert means == pytest.approx([0.1, 0.2])
    dist.destroy_process_group()
    return heard, count


def test_data_parallel_replicas_and_pipeline_stages(tmp_path):
    results = run_ranks(data_and_pipeline_parallel, 2, str(tmp_path), launcher="torchrun")
    size = sum(file.stat().st_size for file in (tmp_path / "ddp").iterdir())
    assert all("'model.1.running_mean' and 'model.1.running_var' differ" in h for h, _ in results)
    assert sum(count or 0 for _, count in results) < 1.1 * size


def language_run(source, device, seed):
    from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    with torch.no_grad():
        for parameter in model.parameters() if seed else ():
            parameter.zero_()
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    schedule = get_cosine_schedule_with_warmup(optimizer, 1, 10)
    return {"model": model, "optim": optimizer, "schedule": schedule, "step": 0}


def train_language(run, device, steps):
    """Every rank has the same batch, so the number of ranks changes only the rounding."""
    losses = []
    for _ in range(steps):
        generator = torch.Generator().manual_seed(run["step"])
        tokens = torch.randint(90, (1, 16), generator=generator).to(device)
        loss = run["model"](tokens, labels=tokens).loss
        loss.backward()
        run["optim"].step()
        run["optim"].zero_grad()
        run["schedule"].step()
        run["step"] += 1
        losses.append(loss.item())
    return losses


def fsdp(source, root, device, resumes):
    if device == "cuda":
        torch.cuda.set_device(launched_rank() % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    losses = []
    if not resumes:
        run = language_run(source, device, 0)
        train_language(run, device, 2)
        smt.save(f"{root}/ours", run)
        model, optimizer = get_state_dict(run["model"], run["optim"])
        dcp.save(run | {"model": model, "optim": optimizer}, checkpoint_id=f"{root}/dcp")
        losses.append(train_language(run, device, 3))
    for name in ("ours", "dcp") if resumes else ():
        run = smt.load(f"{root}/{name}", language_run(source, device, 1))
        assert all(isinstance(s["exp_avg"], DTensor) for s in run["optim"].state.values())
        losses.append(train_language(run, device, 3))
        del run
    sm.shutdown()
    dist.destroy_process_group()
    return losses


@pytest.mark.parametrize("source", ["tiny", pytest.param(SMOL, marks=pytest.mark.large)])
def test_a_language_model_under_fsdp_resumes_on_two_ranks_and_on_three(
    tmp_path, source, device_type
):
    transformers = pytest.importorskip("transformers")
    if source == "tiny":
        config = transformers.LlamaConfig(
            vocab_size=101,
            hidden_size=32,
            intermediate_size=40,
            num_hidden_layers=2,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(source := str(tmp_path / source))
    gpu = device_type == "GPU"
    arguments = source, str(tmp_path), "cuda" if gpu else "cpu"
    options = {"launcher": "torchrun", "gpu": gpu, "timeout": 600}
    [expected], _ = run_ranks(fsdp, 2, *arguments, False, **options)
    assert run_ranks(fsdp, 2, *arguments, True, **options) == [[expected] * 2] * 2
    for ours, theirs in run_ranks(fsdp, 3, *arguments, True, **options):
        assert ours == theirs == pytest.approx(expected, rel=1e-5)
        assert ours[0] == expected[0]


def tiny_models(transformers):
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    experts = {"num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
    return [
        (transformers.GPT2LMHeadModel, transformers.GPT2Config(**sizes)),
        (transformers.BertForMaskedLM, transformers.BertConfig(intermediate_size=8, **sizes)),
        (
            transformers.Qwen3MoeForCausalLM,
            transformers.Qwen3MoeConfig(num_key_value_heads=1, **sizes, **experts),
        ),
    ]


def test_a_model_of_transformers_loads_from_its_own_folder_and_from_an_export(tmp_path, cli):
    transformers = pytest.importorskip("transformers")
    for kind, config in tiny_models(transformers):
        folder, saved, loaded = tmp_path / kind.__name__, kind(config), kind(config)
        saved.save_pretrained(folder)
        assert smt.load(folder, loaded) is loaded
        cli.out("reshard", folder, f"{folder}-out", "--merge", "--max-file-size", "1KB")
        for model in (loaded, kind.from_pretrained(f"{folder}-out")):
            torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SMOL, "CausalLM"),
        ("openai-community/gpt2", "CausalLM"),
        ("google-t5/t5-small", "Seq2SeqLM"),
        ("google-bert/bert-base-uncased", "MaskedLM"),
    ],
)
def test_real_models_load_into_themselves(name, kind):
    transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
    auto = getattr(transformers, f"AutoModelFor{kind}")
    expected = auto.from_pretrained(name, dtype=torch.float32)
    model = auto.from_config(transformers.AutoConfig.from_pretrained(name), dtype=torch.float32)
    smt.load(Path(hub.hf_hub_download(name, "model.safetensors")).parent, model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_snapshots_follow_tensors_that_change_move_and_are_freed(tmp_path):
    state = {"a": torch.zeros(1 << 20, device="cuda"), "b": torch.zeros(4, 6, device="cuda")}
    changes = [
        lambda: state["a"].add_(1),
        lambda: state["a"].add_(1),
        lambda: state.update(b=torch.arange(24.0, device="cuda").view(6, 4).T),
        lambda: state.update(b=state["b"].T, a=state["a"].view(torch.int32)),
    ]
    for number, change in enumerate(changes):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            change()
            expected = {name: tensor.clone() for name, tensor in state.items()}
            pending = smt.save_async(tmp_path / str(number), state)
            state["a"].sub_(7)
        pending.wait()
        torch.cuda.synchronize()
        blank = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        torch.testing.assert_close(smt.load(tmp_path / str(number), blank), expected)
    state["a"].untyped_storage().resize_(0)
    with pytest.raises(sm.InvalidArgumentError, match="has been freed"):
        smt.save_async(tmp_path / "freed", state)
