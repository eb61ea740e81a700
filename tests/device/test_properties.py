import os

import numpy as np
import pytest
import reference as ref
from arrays import assert_same_bits
from properties import check_relayout
from ranks import on, run_ranks
from view_properties import check_views

import shardmesh as sm

SEEDS = int(os.environ.get("SHARDMESH_TEST_SEEDS", "2000"))


def test_random_relayouts_match_the_reference(device_type):
    for seed in range(SEEDS):
        check_relayout(seed, [device_type])


@pytest.mark.gpu
def test_random_relayouts_between_cpu_and_gpu():
    for seed in range(SEEDS // 4):
        check_relayout(seed, ["CPU", "GPU"])


@pytest.mark.gpu
def test_random_relayouts_through_nccl_self_sends():
    sm.set_nccl_self_send(True)
    before = sm.stats()["messages_sent"]
    for seed in range(SEEDS // 4):
        check_relayout(seed, ["GPU"])
    assert sm.stats()["messages_sent"] > before + SEEDS // 4


def test_random_views_match_numpy(device_type):
    assert sum(check_views(seed, [device_type])[2] > 0 for seed in range(SEEDS // 2)) > SEEDS // 8


def test_random_views_pass_through_checkpoints(device_type, tmp_path):
    for seed in range(SEEDS // 8):
        check_views(seed, [device_type], tmp_path)


@pytest.mark.gpu
def test_random_views_between_cpu_and_gpu():
    for seed in range(SEEDS // 8):
        check_views(seed, ["CPU", "GPU"])


@pytest.mark.gpu
def test_gpus_send_each_other_exactly_what_views_lack():
    sm.set_nccl_self_send(True)
    sent, _, lacking = zip(*(check_views(seed, ["GPU"]) for seed in range(SEEDS // 8)), strict=True)
    assert sent == lacking
    assert sum(sent) > 0


def views_on_ranks(device_type, folder):
    sm.set_logical_gpus(2)
    sm.initialize(timeout=120)
    for seed in range(20):
        check_views(seed, [device_type], f"{folder}/{seed}")
    return [check_views(seed, [device_type]) for seed in range(150)]


@pytest.mark.parametrize(
    "link",
    [
        "shared_memory",
        "mpi",
        *[pytest.param(k, marks=pytest.mark.gpu) for k in ("cuda_ipc", "nccl")],
    ],
)
def test_ranks_send_each_other_exactly_what_views_lack(link, tmp_path):
    options = on(link)
    counts = np.array(
        run_ranks(views_on_ranks, 3, "GPU" if options["gpu"] else "CPU", str(tmp_path), **options)
    )
    sent, lacking = counts[:, :, 0].sum(0), counts[0, :, 1]
    np.testing.assert_array_equal(sent, lacking)
    assert np.count_nonzero(sent) > 40


@pytest.mark.parametrize(
    "options", [{}, {"rule": "balanced", "block": 2}, {"rule": "flat", "block": 3, "repeat": True}]
)
def test_hundreds_of_segments_of_a_few_sizes(device_type, options):
    axes = {"x": 2, "y": 3}
    mesh = sm.create_mesh(axes, device_type)
    segments = np.random.default_rng(0).choice([0, 1, 5, 8, 13], 300).tolist()
    split = {"axes": ["y", "x"], "segments": segments, **options}
    whole = np.arange(sum(segments))
    fused = sm.relayout(
        sm.distribute(whole, sm.Layout(["x"], mesh)), sm.Layout([sm.Split(**split)], mesh)
    )
    for component, coordinate in zip(sm.unpack(fused), ref.coordinates(axes), strict=True):
        assert_same_bits(component.numpy(), ref.shard(whole, [split], axes, coordinate))
    assert_same_bits(fused.numpy(), whole)


def test_a_device_keeps_its_own_copy_of_what_it_has():
    mesh = sm.create_mesh({"x": 2})
    replicas = [np.full((3, 4), value, np.int32) for value in (7, 8)]
    moved = sm.relayout(
        sm.pack(replicas, sm.Layout([None, None], mesh)), sm.Layout([None, "x"], mesh)
    )
    assert moved.numpy().tolist() == [[7, 7, 8, 8]] * 3
