from pathlib import Path

import pytest
from programs import run

from shardmesh import _core


@pytest.fixture(scope="session")
def build_tree():
    tree = Path(_core.__file__).parents[2]
    if not (tree / "CMakeCache.txt").exists():
        pytest.skip("the module is not that of a build tree")
    return tree


@pytest.fixture(scope="session")
def prefix(build_tree, tmp_path_factory):
    """An installation, moved since it was made."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_tree, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")
