"""Loading a package from a folder, writing its digest, and what is wrong with a bad one."""

import base64
import copy
import hashlib
import json
import os

import pytest
from example_packages import AFFINE, ROW_MAX

import shardmesh as sm
from shardmesh import kernels


@pytest.fixture
def folder(make_package):
    return make_package(*AFFINE)


def refused(folder, message, **options):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        kernels.get_kernel(folder, **options)


def edit_metadata(folder, edit):
    metadata = json.loads((folder / "metadata.json").read_text())
    edit(metadata)
    (folder / "metadata.json").write_text(json.dumps(metadata))


def hashes(folder, algorithm):
    paths = ["affine.cu", "lib/affine.cuh", "manifest.json"]
    digests = {p: hashlib.new(algorithm, (folder / p).read_bytes()).digest() for p in paths}
    return {
        "algorithm": algorithm,
        "files": {p: base64.b64encode(d).decode() for p, d in digests.items()},
    }


def test_the_digest_is_the_hubs_and_keeps_the_other_metadata(folder):
    edit_metadata(folder, lambda metadata: metadata.update(license="mit", version=4))
    (folder / ".notes").write_text("hidden")
    kernels.write_digest(folder)
    assert json.loads((folder / "metadata.json").read_text()) == {
        "name": "example.Affine",
        "version": 4,
        "backend": {"type": "cuda"},
        "digest": hashes(folder, "sha256"),
        "license": "mit",
    }


def test_sha512_is_read_and_weaker_hashes_are_not(folder):
    edit_metadata(folder, lambda metadata: metadata.update(digest=hashes(folder, "sha512")))
    assert kernels.get_kernel(folder).op_id == "example.Affine"
    edit_metadata(folder, lambda metadata: metadata.update(digest=hashes(folder, "md5")))
    refused(folder, "must be 'sha256' or 'sha512'")


def test_a_repositorys_root_and_a_relative_path_load(make_package, tmp_path, monkeypatch):
    make_package(*AFFINE, name="acme/affine/build/shardmesh")
    monkeypatch.chdir(tmp_path)
    assert kernels.get_kernel("./acme/affine", version=1).op_id == "example.Affine"
    refused("acme/affine", r"for the folder, give '\./acme/affine'")
    refused("./acme/affine", "it is version 1, not 2", version=2)
    refused("./acme/affine", "has no revisions", revision="main")
    refused("./acme/absent", "No such file or directory")
    refused("./acme/affine\0s", "has a zero byte")
    refused("./acme", "it has no metadata.json")


def test_a_package_of_the_most_files_loads(make_package):
    folder = make_package(AFFINE[0], AFFINE[1] | {f"more/{i}": "" for i in range(1024 - 3)})
    assert kernels.get_kernel(folder).op_id == "example.Affine"
    (folder / "another").write_text("")
    with pytest.raises(sm.InvalidArgumentError, match="more than 1024 files"):
        kernels.write_digest(folder)


def test_an_altered_missing_or_unlisted_file_is_refused(folder):
    (folder / "lib/more.cuh").write_text("")
    refused(folder, "'lib/more.cuh' is not in the digest")
    (folder / "affine.cu").write_bytes((folder / "affine.cu").read_bytes().replace(b"\n", b"\r\n"))
    refused(folder, "'affine.cu' does not have the hash.*line ends")
    assert kernels.get_kernel(folder, verify_hashes=False).op_id == "example.Affine"
    (folder / "affine.cu").unlink()
    refused(folder, "lists 'affine.cu', which is missing", verify_hashes=False)


@pytest.mark.parametrize("path", ["manifest.json", "affine.cu", "lib/affine.cuh"])
def test_a_file_that_is_used_must_be_listed(folder, path):
    edit_metadata(folder, lambda metadata: metadata["digest"]["files"].pop(path))
    refused(folder, f"uses '{path}', which the digest does not list", verify_hashes=False)


@pytest.mark.parametrize(
    "path", ["../a.cu", "/a.cu", "lib/../../a.cu", "..\\a.cu", "C:a.cu", "", "a\0b"]
)
def test_a_listed_path_may_not_leave_the_package(folder, path):
    edit_metadata(folder, lambda metadata: metadata["digest"]["files"].update({path: ""}))
    refused(folder, "may leave the package")


@pytest.mark.parametrize("line", ['#include "../a.h"', " #  include </a.h>", "#include <../a.h>"])
def test_an_include_may_not_leave_the_package(make_package, line):
    with pytest.raises(sm.InvalidArgumentError, match="may leave the package"):
        make_package(AFFINE[0], {"affine.cu": line})


def test_a_link_may_not_leave_the_package_and_a_pipe_is_not_read(folder, tmp_path):
    source = folder / "affine.cu"
    source.symlink_to(source.rename(tmp_path / "outside.cu"))
    refused(folder, "is a link that leaves the package")
    source.unlink()
    os.mkfifo(source)
    refused(folder, "must be an ordinary file")


def test_a_webgpu_package_says_why_it_cannot_run(tmp_path):
    build = tmp_path / "build/webgpu"
    build.mkdir(parents=True)
    (build / "metadata.json").write_text('{"name": "ai.onnx.Add", "backend": {"type": "webgpu"}}')
    refused(tmp_path, "WebGPU package. Its code is WGSL")
    refused(build, "WebGPU package. Its code is WGSL")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", 2, "it is 2, and this shardmesh reads 1"),
        ("op", None, "it has no 'op'"),
        ("varients", [], "did you mean 'variants'"),
        ("variants", [], "it must list an implementation"),
        ("types.T", ["half precision"], r"types\.T\[0\]: .*'half precision'"),
        ("types.U", ["float32"], "no tensor has this type"),
        ("inputs.x.dims", "rows", r"inputs\.x\.dims: it must be a list"),
        ("inputs.x.dims", ["rows", "n + 1"], "must be a name, a number or"),
        ("inputs.x.dims", ["...", "rows", "..."], "use '...' once at most"),
        ("inputs.x.dtype", "V", r"inputs\.x: .*'V'"),
        ("outputs", {}, "have an output"),
        ("outputs.y.dims", ["n"], "'rows' is parallel, but output 'y' .* lacks it"),
        ("sharding.row", "parallel", "'row' is not the name of any dimension"),
        ("sharding.rows", "avg", r"sharding\.rows: .*'avg'"),
        ("attrs.n", {"type": "i32"}, "the name 'n' is already in use"),
        ("attrs.factor.default", "two", "must be a number"),
        ("attrs.mode.values", None, "it has no 'values'"),
        ("args.shift.default", 0, "args are required"),
        ("extents", {"n": "4"}, "a dimension that only outputs have"),
        ("variants.0.kind", "triton", "publish a Triton kernel as its PTX"),
        ("variants.0.file", "../affine.cu", "may leave the package"),
        ("variants.0.when", "__import__('os')", r"variants\[0\]\.when: unknown function"),
        ("variants.0.when", "mode == 'fancy'", "mode is one of plain, index, size"),
        ("variants.0.when", "factor > 1", "'factor' is not a signed 64-bit integer"),
        ("variants.0.constants", {"A": "B", "B": "A + 1"}, "depend on each other in a circle"),
        ("variants.0.grid", [], "give 1 to 3 extents"),
        ("variants.0.grid", [-1], "must be a whole number"),
        ("variants.0.params", ["x", "rows"], "'rows' must be a tensor, a scalar"),
        ("variants.0.params", ["zeroed:x", "y"], "'zeroed:x' must be"),
        ("variants.0.params", ["x"], "nothing would write output 'y'"),
        ("variants.0.workspace_bytes", 8, "give both"),
    ],
)
def test_a_malformed_manifest_is_refused_with_the_place(folder, path, value, message):
    manifest = node = copy.deepcopy(AFFINE[0])
    *parents, key = (int(step) if step.isdigit() else step for step in path.split("."))
    for step in parents:
        node = node[step]
    node[key] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))
    refused(folder, message, verify_hashes=False)
    before = (folder / "metadata.json").read_bytes()
    with pytest.raises(sm.InvalidArgumentError, match=message):
        kernels.write_digest(folder)
    assert (folder / "metadata.json").read_bytes() == before


def test_candidates_must_take_the_same_buffers(make_package):
    manifest = copy.deepcopy(ROW_MAX[0])
    manifest["variants"][1]["params"] = ["x", "peak"]
    with pytest.raises(sm.InvalidArgumentError, match="the same tensors in the same order"):
        make_package(manifest, ROW_MAX[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"format": 1,\n}', "not JSON: parse error at line 2"),
        (b'{"format": 1e999}', "not JSON"),
        (b'{"format": 1, "format": 1}', "'format' is given twice"),
        (b"[" * 100_000, "more deeply nested"),
        (b'{"%s": 1}' % (b"k" * 513), "longer than 512 bytes"),
        (b"[]", "it must be an object"),
        ('{"format": 1}'.encode("utf-16")[:-1], "half a character at byte 26; save it as UTF-8"),
    ],
    ids=["comma", "huge", "twice", "deep", "long", "list", "utf-16"],
)
def test_text_that_is_no_manifest_is_refused(folder, text, message):
    (folder / "manifest.json").write_bytes(text)
    refused(folder, message, verify_hashes=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_as_an_editor_on_windows_saves_them(folder, encoding):
    edit_metadata(folder, lambda metadata: metadata.update(author="Zoë", share=1e-05))
    for name in ("affine.cu", "manifest.json", "metadata.json"):
        text = (folder / name).read_text()
        (folder / name).write_text(text, encoding, newline="\r\n")
    kernels.write_digest(folder)
    assert kernels.get_kernel(folder).op_id == "example.Affine"
    assert '  "author": "Zoë",\n  "share": 1e-05\n}\n' in (folder / "metadata.json").read_text()
