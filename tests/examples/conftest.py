import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def gpt2_path():
    """The real weights' file."""
    pytest.importorskip("huggingface_hub")
    download = runpy.run_path(Path(__file__).parents[2] / "examples" / "gpt2.py")["download"]
    try:
        return download()
    except Exception as error:  # Which one depends on the hub's HTTP library.
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
