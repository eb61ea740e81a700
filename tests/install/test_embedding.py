"""The C++ library as another CMake project meets it."""

import re
from pathlib import Path

import pytest
from manual import ROOT, read
from programs import build, configure, run

EXAMPLES = ROOT / "examples" / "cpp"


def test_installed_headers_need_only_each_other_and_the_standard_library(prefix, tmp_path):
    folder = prefix / "include"
    headers = {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*.h")}
    named = re.findall(r"`(\w+/\w+\.h)`", read("docs/cpp.md"))
    assert {f"shardmesh/{name}" for name in named} <= set(headers)
    assert "shardmesh/device/exec/executable.h" not in headers
    for header, text in headers.items():
        for name in re.findall(r'^\s*#\s*include\s*["<](.*)[">]', text, re.MULTILINE):
            assert name in headers or re.fullmatch("[a-z_]+", name), f"{header} includes {name}"

    # The build has compiled a header on its own if its source file includes it first.
    def is_proven(header):
        source = (ROOT / header.removeprefix("shardmesh/")).with_suffix(".cc")
        first = source.exists() and re.search("^#include.*", source.read_text(), re.MULTILINE)
        return first and first[0] == f'#include "{header}"'

    others = [folder / header for header in headers if not is_proven(header)]
    run("c++", "-std=c++20", "-fsyntax-only", "-w", "-I", folder, "-x", "c++", *others)


def test_installed_command_runs(prefix):
    assert "2 CPU devices" in run(prefix / "bin" / "shardmesh", "show", "x=2:[x]", "--shape", "4")


def test_examples_build_through_find_package(prefix, tmp_path):
    build(EXAMPLES, tmp_path, CMAKE_PREFIX_PATH=prefix, CMAKE_CUDA_ARCHITECTURES="80-real")
    printed = run(tmp_path / "reshard")
    assert "CPU:3 holds columns 6 to 7\n0 elements are wrong" in printed

    config = next(prefix.rglob("shardmesh-config.cmake")).read_text()
    assert (tmp_path / "train_step" / "train_step").exists() == ("HAS_CUDA ON" in config)


@pytest.mark.gpu
def test_training_step_matches_unsharded_training(prefix, tmp_path):
    build(EXAMPLES, tmp_path, CMAKE_PREFIX_PATH=prefix, CMAKE_CUDA_ARCHITECTURES="native")
    printed = run(tmp_path / "train_step" / "train_step", 3, timeout=120)
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)$", printed, re.MULTILINE)]
    assert len(losses) == 8
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2
    blocks = re.findall(r"matches unsharded training; the pool lent (\d+) .* back (\d+)", printed)
    assert len(blocks) == 3
    assert all(int(lent) >= 8 and lent == returned for lent, returned in blocks)


def test_subproject_without_cuda_or_mpi_adds_only_the_library(tmp_path):
    settings = {"SHARDMESH_SOURCE": ROOT, "SHARDMESH_CUDA": "OFF", "SHARDMESH_MPI": "OFF"}
    assert "CUDA and NCCL OFF, MPI OFF" in configure(EXAMPLES, tmp_path, **settings)
    commands = run("ninja", "-C", tmp_path, "-t", "commands", "all").splitlines()
    made = {
        re.search(r" (?:-o|qc) (\S+)", command)[1]
        for command in commands
        if "--cpp_out" not in command
    }
    assert {file for file in made if not file.endswith(".o")} == {
        "reshard",
        "shardmesh/libshardmesh.a",
    }
    [own] = [command for command in commands if command.endswith("reshard.cc")]
    assert "++20" in own
    assert " -W" not in own


def test_subproject_compiles_for_sm_80_and_later_and_leaves_its_parent_alone(
    build_settings, tmp_path, monkeypatch
):
    if not Path(build_settings.get("SHARDMESH_NCCL_INCLUDE_DIR", "missing")).exists():
        pytest.skip("the build has no CUDA")
    monkeypatch.delenv("CUDAARCHS", raising=False)

    def targets(source, **settings):
        configure(EXAMPLES, tmp_path, SHARDMESH_SOURCE=ROOT, **settings)
        commands = run("ninja", "-C", tmp_path, "-t", "commands", "all").splitlines()
        [command] = [command for command in commands if f"{source} -o" in command]
        return ",".join(re.findall(r"code=\[(.*?)\]", command))

    # Toolkits before 12.8 do not know sm_100.
    assert targets("box_kernel.cu") in ("sm_80,sm_90,compute_100,sm_100", "sm_80,compute_90,sm_90")
    assert "sm_80" not in targets("model.cu")
    assert targets("box_kernel.cu", CMAKE_CUDA_ARCHITECTURES="75;86-real") == "sm_86"
