import os

import numpy as np
import pytest
import reference as ref
from arrays import assert_same_bits
from properties import check_relayout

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
