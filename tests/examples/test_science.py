"""The examples check themselves against NumPy, and end with an error if they differ."""

import shutil
import sys
from pathlib import Path

import pytest
from programs import run
from ranks import MPIRUN

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="Open MPI is not installed")
@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize("example", ["pencil_fft.py", "heat.py"])
def test_an_example_matches_numpy(example, ranks):
    output = run(*MPIRUN, "-n", str(ranks), sys.executable, EXAMPLES / example)
    assert f"{ranks} ranks match" in output
