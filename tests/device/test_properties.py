import os

import pytest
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
