"""The manual's Python, and the files that it reads. A page's snippets are one program."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest
from checkpoints import assert_holds, read_index
from manual import ROOT, blocks
from programs import run
from ranks import launched_rank, run_ranks

import shardmesh as sm


def execute(page, *numbers):
    """Runs those of a page's snippets, or all of them, and returns the names that they define."""
    snippets, names = blocks(page, "python"), {}
    exec("\n".join(snippets[n] for n in numbers or range(len(snippets))), names)
    return names


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "docs/concepts.md",
        "docs/creation.md",
        "docs/models.md",
        "docs/porting-tensorflow.md",
        "docs/python.md",
        "docs/quantized.md",
        "docs/recipes.md",
        "docs/sparse.md",
        "docs/text-forms.md",
        "docs/views.md",
    ],
)
def test_the_snippets_run(page):
    execute(page)


def test_the_readme():
    execute("README.md", 1)


def test_weight_sync():
    execute("docs/weight-sync.md", 1)["publisher"].close()
    pytest.importorskip("torch")
    execute("docs/weight-sync.md", 2)["publisher"].close()


def test_checkpoints():
    weight = execute("docs/checkpoints.md")["weight"]
    assert_holds("model.safetensors", {"h.0.qkv": weight})


def test_the_tutorial(capsys):
    execute("docs/tutorial.md", *range(5))
    printed = capsys.readouterr().out
    assert [block for block in blocks("docs/tutorial.md", "text") if block not in printed] == []


def the_tutorials_job():
    return execute("docs/tutorial.md", 5)["total"]


def test_the_tutorials_job():
    assert run_ranks(the_tutorials_job, 2, launcher="directory") == [276, 276]


def test_training_state():
    execute("docs/training-state.md", 1)
    pytest.importorskip("torch")
    execute("docs/training-state.md", 0)


def test_the_sample_index_is_part_of_the_stored_one():
    index = read_index(ROOT / "tests/data/checkpoint-format-1")
    index |= {"files": index["files"][:1], "tensors": {"rows": index["tensors"]["rows"]}}
    assert json.loads(blocks("docs/checkpoints.md", "json")[0].replace(", ...", "")) == index


def one_job():
    return execute("docs/distributed.md", 0, 2)["columns"].shape


def links():
    return execute("docs/links.md", 0)["peer"]["rank"]


def test_links():
    assert run_ranks(links, 2) == [1, 0]


def test_a_distributed_run():
    assert run_ranks(one_job, 4) == [[8, 4]] * 4


def threads():
    return sorted(execute("docs/distributed.md", 3)["results"])


def test_threads():
    assert run_ranks(threads, 2) == [["eval", "train"]] * 2


def faults():
    if launched_rank() == 2:
        sm.initialize()
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    return str(execute("docs/faults.md")["weights"].numpy())


def test_a_rescue():
    run_ranks(faults, 3, launcher="directory", victim=2)
    assert_holds("rescue", {"w": np.arange(8.0)})


def two_jobs():
    job, rank = divmod(launched_rank(), 4)
    os.environ["JOB"] = ["trainer", "server"][job]
    os.environ |= {"SHARDMESH_RANK": str(rank), "SHARDMESH_SIZE": str([4, 2][job])}
    names = execute("docs/distributed.md", 1)
    return [names[mesh].local_positions() for mesh in ("trainers", "servers")]


def test_jobs_launched_apart():
    expected = [[[k], []] for k in range(4)] + [[[], [k]] for k in range(2)]
    assert run_ranks(two_jobs, 6, launcher="directory") == expected


def pytorch():
    return execute("docs/frameworks.md", 0)["y"].to_local().numel()


def test_pytorch():
    assert run_ranks(pytorch, 4, launcher="torchrun") == [0, 0, 30, 30]


def test_jax():
    pytest.importorskip("jax")
    run(sys.executable, "-c", blocks("docs/frameworks.md", "python")[1])


def test_map_shards():
    assert execute("docs/kernels.md", 0)["sums"].numpy().tolist() == [list(range(1, 9))] * 6


@pytest.mark.gpu
def test_kernels(tmp_path):
    pytest.importorskip("triton")
    pytest.importorskip("jax")
    # Triton reads a kernel's source from its file.
    (tmp_path / "page.py").write_text("\n".join(blocks("docs/kernels.md", "python")))
    settings = {"SHARDMESH_LOGICAL_GPUS": "8", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    run(sys.executable, "page.py", env=os.environ | settings)


@pytest.mark.usefixtures("nvrtc")
def test_a_kernel_package(tmp_path):
    page = "docs/kernel-packages.md"
    (tmp_path / "scale").mkdir()
    (tmp_path / "scale/manifest.json").write_text(blocks(page, "json")[0])
    (tmp_path / "scale/scale.cu").write_text(blocks(page, "cuda")[0])
    assert execute(page)["call"].kernel.kernel_name == "scale"
