"""Kernel calls inside jax.jit. They run in a process of their own, where JAX may take the GPU."""

import ctypes
import json
import os
import subprocess
import sys
import traceback
import zlib
from pathlib import Path

import numpy as np
import pytest

import shardmesh as sm
from shardmesh import kernels
from shardmesh import triton as st

FFI = "shardmesh_triton_kernel_call_ffi"
LEGACY = "shardmesh_triton_kernel_call"


def custom_call(target, call, result, aliases=None, opaque=None):
    import jax

    opaque = opaque or zlib.compress(call.to_proto("test", b""))
    if target == LEGACY:
        return jax.ffi.ffi_call(
            target,
            result,
            custom_call_api_version=2,
            legacy_backend_config=opaque,
            input_output_aliases=aliases,
        )
    run = jax.ffi.ffi_call(target, result, input_output_aliases=aliases)
    return lambda *operands: run(*operands, opaque=opaque)


def adds_with_a_triton_kernel(target):
    import jax
    import jit_kernels

    x = np.arange(1000, dtype=np.float32)
    call = st.from_jit(jit_kernels.add, 4, n=1000, BLOCK=256).for_arrays(x, x, x)
    add = custom_call(target, call, jax.ShapeDtypeStruct(x.shape, x.dtype))
    chain = jax.jit(lambda a: add(add(a * 2, a) + 1, a) - 3)
    for step in range(3):  # Later runs may replay a CUDA graph.
        np.testing.assert_array_equal(chain(x + step), 4 * (x + step) - 2)


def tunes_a_call_that_updates_its_operand(target):
    import jax
    from ptx_kernels import bump

    amount = 5 if target == FFI else 6
    configs = [(bump(8, amount, warps=warps), "") for warps in (1, 2)]
    # The second index is the result's own ordinal, as jax-triton writes it.
    call = st.TritonAutotunedKernelCall("bump", configs, [(0, 0, 32)])
    run = custom_call(target, call, jax.ShapeDtypeStruct((8,), np.int32), {0: 0})
    before = kernels.runtime_stats()["tunings"]
    twice = jax.jit(lambda a: run(run(a) * 2), donate_argnums=0)
    for _ in range(2):
        result = twice(jax.numpy.arange(8, dtype=np.int32))
        np.testing.assert_array_equal(result, (np.arange(8) + amount) * 2 + amount)
    assert kernels.runtime_stats()["tunings"] == before + 1


def reports_a_failure(target):
    import jax

    run = custom_call(target, None, jax.ShapeDtypeStruct((8,), np.int32), opaque=b"not zlib")
    with pytest.raises(Exception, match="Failed to uncompress opaque data"):
        jax.jit(run)(np.zeros(8, np.int32)).block_until_ready()


def checks_the_buffers_sizes(target):
    import jax
    from ptx_kernels import bump

    run = custom_call(target, bump(8, 1, zero=64), jax.ShapeDtypeStruct((8,), np.int32), {0: 0})
    with pytest.raises(Exception, match="clears 64 bytes, but its buffer has 32"):
        jax.jit(run)(np.zeros(8, np.int32)).block_until_ready()


BOTH = [adds_with_a_triton_kernel, tunes_a_call_that_updates_its_operand, reports_a_failure]
CASES = {
    f"{case.__name__}-{'ffi' if target == FFI else 'legacy'}": (case, target)
    for target, cases in [(FFI, [*BOTH, checks_the_buffers_sizes]), (LEGACY, BOTH)]
    for case in cases
}


def run_cases():
    import jax

    jax.devices("cuda")
    jax.ffi.register_ffi_target(FFI, st.registrations()[FFI], "CUDA", api_version=1)
    jax.ffi.register_ffi_target(LEGACY, st.get_custom_call(), "CUDA", api_version=0)
    for name, (case, target) in CASES.items():
        try:
            case(target)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        print("\n" + json.dumps([name, outcome]), flush=True)


@pytest.fixture(scope="module")
def outcomes():
    pytest.importorskip("jax")
    pytest.importorskip("triton")
    paths = [str(Path(__file__).parents[1] / "support"), *sys.path]
    env = {"PYTHONPATH": os.pathsep.join(paths), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env["JAX_PLATFORMS"] = "cuda"
    child = subprocess.run(
        [sys.executable, __file__],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=200,
    )
    lines = [json.loads(line) for line in child.stdout.splitlines() if line.startswith('["')]
    missing = f"not reached; exit code {child.returncode}:\n{child.stderr[-3000:]}"
    assert child.returncode == 0 or len(lines) < len(CASES), missing
    return dict.fromkeys(CASES, missing) | dict(lines)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_inside_jit(outcomes, case):
    assert outcomes[case] == "passed", outcomes[case]


def test_the_legacy_capsule_has_the_name_that_xla_expects():
    is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_IsValid", ctypes.pythonapi)
    )
    assert is_named(st.get_custom_call(), b"xla._CUSTOM_CALL_TARGET")


def test_the_ffi_target_has_a_handler_for_each_stage():
    pytest.importorskip("jaxlib", reason="without it, the handlers are not built")
    assert {name: list(stages) for name, stages in st.registrations().items()} == {
        FFI: ["initialize", "execute"]
    }


def test_there_are_no_rocm_details():
    with pytest.raises(sm.UnavailableError, match="Not a HIP GPU"):
        st.get_arch_details(0)


if __name__ == "__main__":
    run_cases()
