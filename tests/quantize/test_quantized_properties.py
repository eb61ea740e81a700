"""Random formats, layouts, views and scratch caps give the bits of the NumPy model."""

import pytest
from every_link import LINKS, run_on, start
from quantized import check_quantized
from ranks import links_used

import shardmesh as sm


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_in_one_process(first, device_type):
    for seed in range(first, first + 100):
        check_quantized(seed, [device_type])


@pytest.mark.gpu
def test_between_the_host_and_the_gpu():
    for seed in range(400, 550):
        check_quantized(seed, ["CPU", "GPU"])


def suite(link, seeds):
    sm.set_logical_gpus(2)
    device_type = start(link, timeout=120)
    for seed in range(seeds):
        check_quantized(seed, [device_type])
    return sm.stats()


@pytest.mark.parametrize("link", LINKS)
def test_between_ranks(link):
    seeds = {"shared_memory": 100, "cuda_ipc": 60}.get(link, 20)
    results = run_on(link, suite, 4 if "and" in link else 3, seeds)
    assert links_used(results) >= set(link.split(" and "))
