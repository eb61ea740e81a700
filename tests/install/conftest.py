import pytest
from programs import run


@pytest.fixture(scope="session")
def prefix(build_tree, tmp_path_factory):
    """An installation, moved since it was made."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_tree, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")
