"""What scripts/check-install runs in each environment. The argument is the way of installing."""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import shardmesh as sm


def command(*arguments):
    program = Path(sys.executable).with_name("shardmesh")
    return subprocess.check_output([program, *arguments], text=True)


def reshard(device_type):
    mesh = sm.create_mesh({"x": 2, "y": 4}, device_type)
    rows, tiles = sm.Layout([("x", "y"), None], mesh), sm.Layout(["x", "y"], mesh)
    array = np.arange(50 * 12, dtype="float32").reshape(50, 12)
    moved = sm.relayout(sm.distribute(array, rows), sm.Layout(tiles.as_proto()))
    np.testing.assert_array_equal(sm.unpack(moved)[7].numpy(), array[25:, 9:])
    with tempfile.TemporaryDirectory() as folder:
        sm.save(folder, {"w": moved})
        np.testing.assert_array_equal(sm.load(folder, {"w": rows})["w"].numpy(), array)


def refusal_of_a_gpu():
    try:
        sm.create_mesh({"x": 1}, "GPU")
    except sm.UnavailableError as error:
        return str(error)
    return None


def main(way):
    package = Path(sm.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert all((package / name).exists() for name in ["py.typed", "_core.pyi"])
    assert sm.__version__ == importlib.metadata.version("shardmesh")

    if way == "wheel":
        linked = subprocess.check_output(["ldd", sm._core.__file__], text=True)
        found = re.findall(r"lib([a-z_+]+)\S* => (\S+)", linked)
        outside = {name for name, path in found if not path.startswith(sys.prefix)}
        assert outside <= {"c", "dl", "gcc_s", "m", "pthread", "rt", "stdc++", "z"}, linked

    reshard("CPU")
    refusal = refusal_of_a_gpu()
    if refusal is None:
        sm.set_logical_gpus(8)
        reshard("GPU")
    assert way != "cpu-only" or "built without CUDA" in refusal
    assert "8 CPU devices" in command("show", "x=2,y=4:[x,y]", "--shape", "50,12")
    print(command("doctor") + (refusal or "The job also ran on a GPU."))


if __name__ == "__main__":
    main(sys.argv[1])
