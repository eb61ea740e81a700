"""The documents' examples that need no GPU."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_map_shards_example():
    names = {}
    exec(blocks("kernels.md", "python")[0], names)
    assert names["peaks"].numpy().tolist() == [1] * 6
    assert names["sums"].numpy().tolist() == [list(range(1, 9))] * 6


@pytest.mark.usefixtures("nvrtc")
def test_the_package_example(tmp_path, monkeypatch):
    page, names = "kernel-packages.md", {}
    (tmp_path / "scale").mkdir()
    (tmp_path / "scale/manifest.json").write_text(blocks(page, "json")[0])
    (tmp_path / "scale/scale.cu").write_text(blocks(page, "cuda")[0])
    monkeypatch.chdir(tmp_path)
    exec(blocks(page, "python")[0], names)
    assert names["call"].kernel.kernel_name == "scale"
