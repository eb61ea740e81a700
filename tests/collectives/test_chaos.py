"""A short run of tests/support/chaos.py."""

import pytest
from chaos import run_case


@pytest.mark.parametrize("seed", range(12))
def test_a_fault_at_a_random_moment_is_survived(seed):
    assert run_case(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_a_fault_at_a_random_moment_is_survived_on_gpus(seed):
    assert run_case(seed, on_gpu=True)
