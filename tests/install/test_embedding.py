"""The C++ library as another CMake project meets it."""

import os
import re
from pathlib import Path

import pytest
from programs import run

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "cpp"


def build_examples(prefix, folder, architecture):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CUDA_ARCHITECTURES={architecture}"]
    run("cmake", "-S", EXAMPLES, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder, "--parallel", os.cpu_count())


def test_examples_build_through_find_package(prefix, tmp_path):
    build_examples(prefix, tmp_path, "80-real")
    printed = run(tmp_path / "reshard")
    assert "CPU:3 holds columns 6 to 7\n0 elements are wrong" in printed

    config = next(prefix.rglob("shardmesh-config.cmake")).read_text()
    assert (tmp_path / "train_step" / "train_step").exists() == ("HAS_CUDA ON" in config)


@pytest.mark.gpu
def test_training_step_matches_unsharded_training(prefix, tmp_path):
    build_examples(prefix, tmp_path, "native")
    printed = run(tmp_path / "train_step" / "train_step", 3, timeout=120)
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)$", printed, re.MULTILINE)]
    assert len(losses) == 8
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
    blocks = re.findall(r"matches unsharded training; the pool lent (\d+) .* back (\d+)", printed)
    assert len(blocks) == 3
    assert all(int(lent) >= 8 and lent == returned for lent, returned in blocks)
