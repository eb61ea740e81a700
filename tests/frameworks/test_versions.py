"""A framework that is too old gets an error that says so."""

import re
import subprocess
import sys

import pytest
from manual import read

from shardmesh._versions import OLDEST


@pytest.mark.parametrize("name", OLDEST)
def test_an_old_framework_is_refused(name):
    script = f"""
import sys, types
old = sys.modules["{name}"] = types.ModuleType("{name}")
old.__version__ = "0.1.2+local"
import shardmesh.{name} as adapter
adapter.from_jit(print, grid=1, arguments=tuple)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    oldest = ".".join(map(str, OLDEST[name]))
    assert f"needs {name} {oldest} or later, and this is 0.1.2+local" in done.stderr
    assert f'{name} = ["{name}>={oldest}"]' in read("pyproject.toml")
    assert re.search(rf'oldest]="[^"]*\b{re.escape(oldest)}\b', read("scripts/check-versions"))
