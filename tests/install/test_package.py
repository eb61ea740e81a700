"""What the Python package shows of itself: types, docstrings and symbols."""

import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from programs import run

import shardmesh as sm

ROOT = Path(__file__).parents[2]
MODULES = [found.name for found in pkgutil.iter_modules(sm.__path__) if found.name[0] != "_"]


# stubtest looks for a name in the module whose stub defines it, so each of those stands for _core.
STUBTEST = """
import pathlib, sys, types
from mypy import stubtest
from shardmesh import _core
for file in pathlib.Path(_core.__file__).with_name("_stubs").glob("[a-z]*.pyi"):
    module = types.ModuleType(f"shardmesh._stubs.{file.stem}")
    module.__getattr__ = _core.__getattribute__
    sys.modules[module.__name__] = module
    sys.argv.append(module.__name__)
stubtest.main()
"""


def test_stubs_match_the_extension():
    pytest.importorskip("mypy")
    assert Path(sm.__file__).with_name("py.typed").exists()
    options = ["--concise", "--mypy-config-file", "pyproject.toml"]
    command = [sys.executable, "-c", STUBTEST, *options, "shardmesh._core"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    findings = (done.stdout + done.stderr).splitlines()
    # pybind11 gives each class a metaclass, and an __init__ that refuses if none was bound.
    artefact = re.compile(r"metaclass differs$|__init__ is .*, stub does not have \*args")
    assert any(map(artefact.search, findings)), findings
    assert [finding for finding in findings if not artefact.search(finding)] == []


def parameters(function):
    """The names, with "*" before those that are keyword-only and "=" after those with a default."""
    arguments = function.args
    names = [argument.arg for argument in arguments.args]
    required = len(names) - len(arguments.defaults)
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return {name + "=" * (index >= required) for index, name in enumerate(names)} | {
        f"*{keyword.arg}" + "=" * (default is not None) for keyword, default in keywords
    }


def bound_signatures(function):
    """stubtest cannot see the signatures that pybind11 writes into docstrings."""
    pattern = rf"^(?:\d+\. )?{function.__name__}(\(.*\)) -> "
    for signature in re.findall(pattern, function.__doc__, re.MULTILINE):
        signature = re.sub(r"<[^<>]*>|\w+(::\w+)+", "...", signature)  # Reprs, and types of C++.
        yield ast.parse(f"def f{signature}: ...").body[0]


def test_stubs_name_the_parameters_that_the_extension_takes():
    files = Path(sm.__file__).with_name("_stubs").glob("*.pyi")
    stubs = [stub for file in files for stub in ast.parse(file.read_text()).body]
    scopes = [(getattr(sm._core, c.name), c.body) for c in stubs if isinstance(c, ast.ClassDef)]
    declared = {}
    for owner, body in [(sm._core, stubs), *scopes]:
        for stub in body:
            if isinstance(stub, ast.FunctionDef) and re.match("__init__|__call__|[a-z]", stub.name):
                declared.setdefault((owner, stub.name), []).append(stub)
    assert len(declared) > 100
    differences = []
    for (owner, name), overloads in declared.items():
        function = getattr(owner, name)
        if isinstance(function, property):
            continue
        bound = {each for form in bound_signatures(function) for each in parameters(form)}
        bound = {each for each in bound if not re.fullmatch(r"self|arg\d+", each)}
        stated = {each for form in overloads for each in parameters(form)} - {"self"}
        # An overload may require what the function takes optionally.
        stated = {each for each in stated if each in bound or f"{each}=" not in bound & stated}
        if stated != bound:
            differences.append(f"{owner.__name__}.{name}: {sorted(stated ^ bound)}")
    assert "\n".join(differences) == ""


def has_prose(value):
    """pybind11 writes each signature into the docstring, where it does not count."""
    name = getattr(value, "__name__", "")
    lines = [line.strip() for line in (value.__doc__ or "").splitlines()]
    generated = (f"{name}(", "Overloaded function", *[f"{n}. {name}(" for n in range(1, 9)])
    return any(line and not line.startswith(generated) for line in lines)


def public_things(module):
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    for name in names:
        value = getattr(module, name)
        if not callable(value) or not getattr(value, "__module__", "").startswith("shardmesh"):
            continue
        yield name, value
        # The members of enums and named tuples are generated.
        if inspect.isclass(value) and not {"__members__", "_fields"} & set(dir(value)):
            for member, inner in vars(value).items():
                if member[0] != "_" and (inspect.isroutine(inner) or isinstance(inner, property)):
                    yield f"{name}.{member}", getattr(value, member)


@pytest.mark.parametrize("name", ["", *MODULES])
def test_everything_public_has_a_docstring(name):
    if framework := {"jax": "jax", "torch": "torch", "vllm": "torch"}.get(name):
        pytest.importorskip(framework)
    module = importlib.import_module(f"shardmesh.{name}".rstrip("."))
    things = {"the module": module, **dict(public_things(module))}
    assert ", ".join(label for label, value in things.items() if not has_prose(value)) == ""


def test_extension_exports_only_its_init_symbol():
    symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", sm._core.__file__)
    assert symbols.split() == ["PyInit__core"]


def test_extension_links_no_gpu_or_mpi_library():
    needed = [
        line for line in run("objdump", "-p", sm._core.__file__).splitlines() if "NEEDED" in line
    ]
    assert any("libstdc++" in line for line in needed)
    assert [line for line in needed if any(w in line for w in ("cuda", "nccl", "nv", "mpi"))] == []


ARRAYS = {
    "torch": "torch.arange(6.0)",
    "jax": "jax.numpy.arange(6.0)",
    "tensorflow": "tensorflow.range(6.0)",
}


@pytest.mark.parametrize("order", ["shardmesh, {}", "{}, shardmesh"])
@pytest.mark.parametrize("framework", ARRAYS)
def test_it_imports_before_or_after_a_framework(framework, order):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    program = f"""import {order.format(framework)}
layout = shardmesh.Layout(["x"], shardmesh.create_mesh({{"x": 4}}))
layout = shardmesh.Layout(layout.as_proto())
print(shardmesh.distribute({ARRAYS[framework]} * 2, layout).numpy().tolist())
"""
    assert run(sys.executable, "-c", program) == "[0.0, 2.0, 4.0, 6.0, 8.0, 10.0]\n"
