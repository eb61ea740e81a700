import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks import run_ranks

import shardmesh as sm

FIVE = 642  # The token " 5", which follows the example's "1, 2, 3, 4,".


def example():
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    return importlib.import_module("gpt2_tensor_parallel")


@pytest.fixture(scope="module")
def model(gpt2_path):
    """The path of the real weights, and the unsharded model's logits."""
    return gpt2_path, example().unsharded_logits(gpt2_path)


def on_four_ranks(path):
    sm.initialize()
    return example().sharded_logits(path, sm.create_mesh({"tp": 4}))[-1].tolist()


def test_four_devices_give_the_unsharded_logits(model):
    path, expected = model
    logits = example().sharded_logits(path, sm.create_mesh({"tp": 4}))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert logits[-1].argmax() == FIVE


def test_four_ranks_load_the_hugging_face_folder(model):
    path, expected = model
    for last in run_ranks(on_four_ranks, 4, str(Path(path).parent)):
        np.testing.assert_allclose(last, expected[-1], rtol=0, atol=1e-3)
