import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _faulty_disk_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("faulty") / "faulty_disk.so"
    source = Path(__file__).with_name("faulty_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def faulty_disk(_faulty_disk_library, monkeypatch):
    """The processes that the test starts can use `checkpoints.disk_fault`."""
    monkeypatch.setenv("LD_PRELOAD", str(_faulty_disk_library), prepend=":")
