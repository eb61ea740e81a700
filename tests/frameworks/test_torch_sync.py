"""smt.Publisher and smt.Subscriber, on plain, FSDP2 and tensor-parallel modules."""

import gc
import os
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from ranks import launched_rank, meet, pid_of, run_ranks

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardmesh as sm
import shardmesh.torch as smt

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def network(seed, device="cpu"):
    """Uneven on any ranks, with tied weights, a buffer, a scalar, and shards that are empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(37, 12),
        nn.Linear(12, 18),
        nn.Linear(18, 12),
        nn.Linear(12, 37),
        nn.Linear(37, 1),
    )
    model[3].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(seed))
    model.register_buffer("seen", torch.rand(5) < 0.5)
    return model.to(device)


def assert_same(model, expected):
    for name, tensor in model.state_dict().items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert torch.equal(whole.cpu(), expected.state_dict()[name].to("cpu", whole.dtype)), name


def sync(publisher, subscriber, version=1):
    publisher.publish(version, snapshot=True)
    assert subscriber.pull(timeout=30) == subscriber.version == version


@pytest.mark.parametrize("device", DEVICES)
def test_storage_is_looked_up_for_every_sync(device, tmp_path):
    trainer, server = network(1, device), network(2, device).bfloat16()
    with (
        smt.Publisher(trainer, directory=tmp_path) as publisher,
        smt.Subscriber(server, directory=tmp_path, verify=True) as subscriber,
    ):
        for version in (1, 2):
            sync(publisher, subscriber, version)
            assert_same(server, trainer)
        assert subscriber.stats()["plans"] == 1
        changes = [
            lambda: trainer.to("cpu", torch.float64),
            lambda: server.to("cpu", torch.float16),
            lambda: trainer.load_state_dict(network(3, device).state_dict(), assign=True),
            lambda: server.to_empty(device=device),
            lambda: setattr(server[1].weight, "data", torch.zeros(12, 18, device=device).T),
        ]
        for version, change in enumerate(changes, 3):
            change()
            with torch.no_grad():
                trainer[1].weight += 1
                trainer[3].weight.copy_(trainer[0].weight)
            sync(publisher, subscriber, version)
            assert_same(server, trainer)


def test_offloading_frees_the_memory_and_freed_storage_is_refused(tmp_path):
    trainer, server = network(1), network(2)
    publisher = smt.Publisher(trainer, directory=tmp_path)
    subscriber = smt.Subscriber(server, directory=tmp_path)
    sync(publisher, subscriber)
    for model in (trainer, server):
        storage = weakref.ref(model[1].weight.untyped_storage())
        model[1].weight.data = model[1].weight.data.clone()
        gc.collect()
        assert storage() is None
        model[2].bias.untyped_storage().resize_(0)
    with pytest.raises(sm.InvalidArgumentError, match=r"2\.bias"):
        publisher.publish(2)
    with pytest.raises(sm.InvalidArgumentError, match=r"2\.bias"):
        subscriber.pull()


def test_a_function_renames_and_views(tmp_path):
    q, k = torch.rand(8, 6), torch.rand(4, 6)
    fused = {"qk": torch.zeros(6, 12)}

    def renamed(tensors):
        return {f"attention.{name}": tensor for name, tensor in tensors.items()}

    def cut(tensors):
        qk = sm.transpose(tensors["qk"], (1, 0))
        return {"attention.q": qk[:8], "attention.k": qk[8:]}

    publisher = smt.Publisher({"q": q, "k": k}, directory=tmp_path, transform=renamed)
    sync(publisher, smt.Subscriber(fused, directory=tmp_path, transform=cut))
    assert torch.equal(fused["qk"], torch.cat([q, k]).T)


def test_a_compiled_module_has_its_own_names(tmp_path):
    trainer, server = network(1), network(2)
    trainer[1] = torch.compile(trainer[1])
    publisher = smt.Publisher(torch.compile(trainer), directory=tmp_path)
    sync(publisher, smt.Subscriber(server, directory=tmp_path))
    assert_same(server, network(1))


def test_a_state_dict_of_copies_is_refused(tmp_path):
    server = network(1)
    server.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"1.bias": state["1.bias"].clone()})
    )
    with pytest.raises(sm.InvalidArgumentError, match=r"copies of \['1.bias'\]"):
        smt.Subscriber(server, directory=tmp_path).pull()


def join(device):
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if device == "cuda" else "gloo")


def leave(*sides):
    dist.barrier()
    for side in sides:
        side.close()
    dist.destroy_process_group()


STYLES = {"1": ColwiseParallel(), "2": RowwiseParallel()}


def train(folder, device):
    join(device)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(network(1, device), mesh["tp"], STYLES)
    fully_shard(model, mesh=mesh["dp"])
    publisher = smt.Publisher(model, directory=folder, timeout=120)
    reports = [publisher.publish(1)]
    # The root keeps its gathered parameters after a forward pass.
    model(torch.arange(4, device=device))
    reports.append(publisher.publish(2))
    unsummed = DTensor.from_local(torch.ones(2, device=device), mesh["dp"], [Partial()])
    with pytest.raises(sm.InvalidArgumentError, match="'grad'"):
        smt.Publisher({"grad": unsummed}, directory=f"{folder}/other").publish(1)
    leave(publisher)
    return [report.delivered for report in reports]


def serve(folder, device):
    join(device)
    model = parallelize_module(
        network(2, device).bfloat16(), init_device_mesh(device, (3,)), STYLES
    )
    subscriber = smt.Subscriber(model, directory=folder, timeout=120, verify=True)
    for version in (1, 2):
        assert subscriber.pull() == version
        assert_same(model, network(1))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
    leave(subscriber)
    return subscriber.name


def both(trainer, trainers, server, servers, *args, gpu=False):
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(run_ranks, function, size, *args, launcher="torchrun", gpu=gpu)
            for function, size in ((trainer, trainers), (server, servers))
        ]
        return [job.result() for job in jobs]


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp_with_tensor_parallelism_syncs_to_another_job(device, tmp_path):
    delivered, names = both(train, 4, serve, 3, str(tmp_path), device, gpu=device == "cuda")
    assert names == names[:1] * 3
    assert delivered == [[names[:1]] * 2] * 4


def train_and_serve_transformers():
    import transformers
    from transformers.distributed import DistributedConfig

    join("cpu")
    folder = os.environ["RANKS_FOLDER"]
    sizes = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes, **heads
    )
    load = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    stale, trainer = load.from_config(config), load.from_config(config)
    if launched_rank() == 0:
        stale.save_pretrained(f"{folder}/model", is_main_process=True)
    else:
        stale.save_pretrained(f"{folder}/model", is_main_process=False)
    dist.barrier()
    server = load.from_pretrained(
        f"{folder}/model", distributed_config=DistributedConfig(tp_size=2)
    )
    assert any(isinstance(parameter, DTensor) for parameter in server.parameters())
    ids = torch.arange(9)[None]
    expected = trainer(ids).logits.detach()
    saved = set(sm.inspect_checkpoint(f"{folder}/model"))

    fully_shard(trainer)
    for names in (lambda _: None, smt.checkpoint_names):
        with torch.no_grad():
            for parameter in server.parameters():
                parameter.zero_()
        with (
            smt.Publisher(trainer, directory=folder, transform=names(trainer)) as publisher,
            smt.Subscriber(server, directory=folder, transform=names(server)) as subscriber,
        ):
            sync(publisher, subscriber)
            published = set(subscriber.published())
            torch.testing.assert_close(server(ids).logits, expected)
            dist.barrier()
        dist.barrier()
    assert published == saved
    leave()


def test_a_transformers_model_syncs_under_its_own_names_or_its_checkpoints():
    pytest.importorskip("transformers.distributed")
    assert run_ranks(train_and_serve_transformers, 2, launcher="torchrun") == [None] * 2


def await_free_memory(least):
    """The figure is the whole GPU's, so nothing else may be using that."""
    deadline = time.monotonic() + 20
    while torch.cuda.mem_get_info()[0] < least:
        assert time.monotonic() < deadline, "the subscriber keeps the memory"
        time.sleep(0.05)


def share_and_free():
    """Rank 1 maps rank 0's weights. It must not keep them when rank 0 frees them.

    It waits in `pull` when version 1 is freed, and outside the library when version 2 is.
    """
    folder, options = os.environ["RANKS_FOLDER"], {"rank": 0, "size": 1, "timeout": 60}
    state = {"w": torch.zeros(1 << 28, device="cuda")}
    if launched_rank() == 1:
        subscriber = smt.Subscriber(state, directory=folder, **options)
        for version in (1, 2):
            assert subscriber.pull() == version
            assert bool((state["w"] == version).all())
            meet(2)
        meet(2)
        return subscriber.stats()
    publisher = smt.Publisher(state, directory=folder, **options)
    for version in (1, 2):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            state["w"] = torch.full((1 << 28,), float(version), device="cuda")
            assert publisher.publish(version).delivered
        meet(2)
        time.sleep(0.5)
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        state.clear()
        torch.cuda.empty_cache()
        await_free_memory(free + (1 << 29))
    meet(2)


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_gpu_memory_is_read_in_place_and_given_back(expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    _, stats = run_ranks(share_and_free, 2, launcher="directory", gpu=True, sharing=2, env=env)
    assert stats["bytes_by_cuda_ipc"] == 2 << 30


def share_and_die():
    """Rank 0 is killed while rank 1 waits in `pull`. Its successor needs the memory."""
    options = {"directory": os.environ["RANKS_FOLDER"], "rank": 0, "size": 1, "timeout": 60}
    # Far more than the CUDA context, which is freed in any case.
    state = {"w": torch.full((1 << 30,), float(launched_rank()), device="cuda")}
    if launched_rank() == 0:
        publisher = smt.Publisher(state, **options)
        publisher.publish(1)
        signal.pause()
    with smt.Subscriber(state, **options) as subscriber, ThreadPoolExecutor(1) as pool:
        assert subscriber.pull() == 1
        assert subscriber.stats()["bytes_by_cuda_ipc"] == 4 << 30
        pulling = pool.submit(subscriber.pull)
        time.sleep(0.5)
        free = torch.cuda.mem_get_info()[0]
        os.kill(pid_of(0), signal.SIGKILL)
        await_free_memory(free + (3 << 30))
        with smt.Publisher({"w": torch.full_like(state["w"], 2)}, **options) as successor:
            successor.publish(2)
        assert pulling.result() == 2
    return bool((state["w"] == 2).all())


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_a_waiting_subscriber_gives_back_a_dead_trainers_gpu_memory(expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    options = {"launcher": "directory", "gpu": True, "sharing": 2, "victim": 0, "timeout": 120}
    assert run_ranks(share_and_die, 2, env=env, **options) == [None, True]
