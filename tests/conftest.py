import collections
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from command import find_command
from programs import run

import shardmesh as sm
from shardmesh import kernels

# Publishers, in this process and in those that it starts, listen on loopback alone.
os.environ["SHARDMESH_ADDRESS"] = "127.0.0.1"


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the tests marked large too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("large"):
        pytest.skip("it runs only with --large")
    if item.get_closest_marker("gpu") and sm.num_gpus() == 0:
        pytest.skip("there is no GPU")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(each.longrepr[2].removeprefix("Skipped: ") for each in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:>5} skipped: {reason}")


@pytest.fixture(autouse=True)
def _eight_logical_gpus(request):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    sm.set_logical_gpus(8)
    yield
    sm.set_nccl_self_send(False)
    sm.set_logical_gpus(0)


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture(scope="session")
def recorded():
    """Reads the rows of a file under tests/data."""

    def read(name):
        lines = (Path(__file__).parent / "data" / name).read_text().splitlines()
        return [json.loads(line) for line in lines]

    return read


@pytest.fixture(scope="session")
def build_tree():
    tree = Path(sm._core.__file__).parents[2]
    if not (tree / "CMakeCache.txt").exists():
        pytest.skip("the module is not that of a build tree")
    return tree


@pytest.fixture(scope="session")
def build_settings(build_tree):
    """CMake's cached variables."""
    cache = (build_tree / "CMakeCache.txt").read_text()
    return dict(re.findall(r"^(\w+):\w+=(.*)$", cache, re.MULTILINE))


@pytest.fixture(scope="session")
def prefix(build_tree, tmp_path_factory):
    """An installation, moved since it was made."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_tree, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")


@pytest.fixture(scope="session")
def cli():
    return find_command()


@pytest.fixture(scope="session")
def nvrtc():
    try:
        kernels.get_builtin_kernel("relu").compile({"x": np.zeros(1, np.float32)})
    except sm.UnavailableError as error:
        pytest.skip(str(error))
