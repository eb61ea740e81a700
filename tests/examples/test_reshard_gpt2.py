import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "reshard_gpt2.py"


def lines(*arguments):
    return subprocess.check_output([sys.executable, EXAMPLE, *arguments], text=True).splitlines()


@pytest.mark.usefixtures("gpt2_path")
def test_real_weights_go_there_and_back_bit_for_bit():
    title, *moves = lines("--real", "--device", "CPU")
    assert title == "GPT-2, 148 real tensors, 497.8 MB, on 8 CPU devices"
    assert [move.endswith("every bit is right") for move in moves] == [True, True]


@pytest.mark.gpu
def test_the_same_shapes_go_there_and_back_on_the_gpu():
    title, *moves = lines()
    assert title == "GPT-2, 148 random tensors, 497.8 MB, on 8 GPU devices"
    assert [move.endswith("every bit is right") for move in moves] == [True, True]
