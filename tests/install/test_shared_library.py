"""libshardmesh.so, as programs with dependencies of their own meet it."""

import os
import re
import shutil
from pathlib import Path

import pytest
from programs import build, run
from ranks import MPIRUN

import shardmesh as sm

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libshardmesh.so"))


def test_it_has_a_soname_and_finds_its_own_protobuf(library):
    major, minor, _ = sm.__version__.split(".")
    assert re.search(
        rf"SONAME +libshardmesh\.so\.{major}\.{minor}\n", run("objdump", "-p", library)
    )
    loaded = run("ldd", "-r", library)
    assert not re.search("libprotobuf|libcuda|libnccl|libmpi|not found|undefined", loaded)
    for file in library.parent.glob("libshardmesh*.so*"):
        assert "google::protobuf" not in run("nm", "--dynamic", "--demangle", file)


def test_it_exports_what_the_installed_headers_name_and_no_more(library, prefix):
    headers = {file: file.read_text() for file in (prefix / "include").rglob("*.h")}
    hidden = [f.name for f, text in headers.items() if "visibility push(default)" not in text]
    assert hidden == []

    # What is only declared ahead, such as `class Buffer;`, is private.
    text = re.sub(r"//.*|\b(class|struct) \w+;", "", "".join(headers.values()))
    public = set(re.findall(r"\w+", text)) - {"Buffer", "Engine", "Mosaic", "PackageContent"}
    symbols = run("nm", "-DC", "--defined-only", "--format=just-symbols", library).splitlines()
    assert "shardmesh::Device::synchronize()" in symbols
    for symbol in symbols:
        name = re.match(r"(?:[a-z ]+ )?(shardmesh::[\w:~]+)", symbol)
        assert name, symbol
        assert set(re.findall(r"\w+", name[1])) <= public, symbol


def test_a_program_with_another_protobuf_links_it(prefix, tmp_path):
    other = os.environ.get("OTHER_PROTOBUF")
    if not other:
        pytest.skip("OTHER_PROTOBUF does not give the prefix of a recent protobuf")
    build(HERE / "framework", tmp_path, CMAKE_PREFIX_PATH=f"{other};{prefix}")
    protobuf, versions, layout, error = run(tmp_path / "framework").splitlines()
    assert int(protobuf.split()[1]) > 3
    assert versions == f"headers {sm.__version__}, library {sm.__version__}"
    assert layout == "x=4:[x,_]"
    assert "not a serialized LayoutProto" in error


def test_each_borrowed_mpi_communicator_is_a_job(library, prefix, tmp_path):
    if shutil.which("mpicxx") is None:
        pytest.skip("Open MPI is not installed")
    program = tmp_path / "split_world"
    linking = [library, f"-Wl,-rpath,{library.parent}", "-o", program]
    run("mpicxx", "-std=c++20", "-I", prefix / "include", HERE / "split_world.cc", *linking)
    printed = run(*MPIRUN, "-n", 4, program, timeout=200)
    assert sorted(line for line in printed.splitlines() if line.startswith("world")) == [
        "world 0 is 1 of 2 over mpi: sum 1, last 115",
        "world 0 is 1 of 2 over mpi: sum 2, last 315",
        "world 1 is 0 of 2 over mpi: sum 1, last 115",
        "world 1 is 1 of 2 over mpi: sum 4, last 415",
        "world 2 is 0 of 2 over mpi: sum 2, last 315",
        "world 2 is 1 of 2 over mpi: sum 5, last 215",
        "world 3 is 0 of 2 over mpi: sum 4, last 415",
        "world 3 is 0 of 2 over mpi: sum 5, last 215",
    ]
    assert printed.count("then 4 ranks") == 4
    assert printed.count("has not been initialised; call MPI_Init_thread first") == 4
    assert printed.count("mpi_communicator is null") == 4
    assert printed.count("rank 1 of 2 in mpi_communicator, but rank and size say otherwise") == 2
