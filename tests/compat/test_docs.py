import re
from pathlib import Path

from shardmesh import dtensor, dtensor_device

ROOT = Path(__file__).parents[2]


def test_the_porting_page_has_every_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/porting-tensorflow.md").read_text()))
    assert {*dtensor.__all__, *dtensor_device.__all__} <= words


def test_the_limits_page_has_every_limit():
    constants = re.findall(r"constexpr \S+ (k\w+)", (ROOT / "core/limits.h").read_text())
    assert set(constants) == set(
        re.findall(r"`(k[A-Z]\w+)`", (ROOT / "docs/limits.md").read_text())
    )
