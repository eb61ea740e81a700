import runpy
from pathlib import Path

import pytest
from hub import skip_when_offline


@pytest.fixture(scope="session")
def gpt2_path():
    """The real weights' file."""
    download = runpy.run_path(Path(__file__).parents[2] / "examples" / "gpt2.py")["download"]
    with skip_when_offline("GPT-2"):
        return download()
