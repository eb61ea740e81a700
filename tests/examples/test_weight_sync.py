import math
import runpy
import sys
from pathlib import Path

import pytest
from ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def sync_two_layers(device_type):
    sys.path.append(str(EXAMPLES))
    example = runpy.run_path(str(EXAMPLES / "weight_sync.py"))
    return example["run"](device_type, layers=2, steps=2)  # It checks every value.


@pytest.mark.parametrize(
    ("device_type", "sharing"),
    [("CPU", 6), *[pytest.param("GPU", sharing, marks=pytest.mark.gpu) for sharing in (1, 6)]],
)
def test_trainers_send_each_needed_byte_once(device_type, sharing):
    sent = run_ranks(sync_two_layers, 6, device_type, gpu=device_type == "GPU", sharing=sharing)
    width = 768
    split = 50257 * width + 2 * (12 * width * width + 7 * width)
    replicated = 1024 * width + 2 * width + 2 * 6 * width
    assert sum(sent) == 2 * (split + 2 * replicated)  # In bfloat16.
    assert sent[4:] == [0, 0]
    assert math.isclose(min(sent[:4]), max(sent[:4]), rel_tol=0.001)
