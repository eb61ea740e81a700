"""Plain safetensors files and Hugging Face folders, against the `safetensors` package."""

import json
import os
import struct

import numpy as np
import pytest
import reference as ref
import safetensors
import safetensors.numpy
from checkpoints import assert_holds, shard_files

import shardmesh as sm

MAP = "model.safetensors.index.json"
ARRAYS = {
    "a": np.arange(24, dtype=np.float32).reshape(4, 6),
    "b": np.arange(25, dtype=np.int16),
    "c": np.zeros((0, 3), np.float16),
    "d": np.array(True),
}


def write_hub(folder):
    files = {"model-00001-of-00002.safetensors": "ac", "model-00002-of-00002.safetensors": "bd"}
    for file, names in files.items():
        safetensors.numpy.save_file({name: ARRAYS[name] for name in names}, folder / file)
    weight_map = {name: file for file, names in files.items() for name in names}
    (folder / MAP).write_text(
        json.dumps({"metadata": {"total_size": 1.5}, "weight_map": weight_map})
    )
    return weight_map


def read_hub(folder):
    """As Transformers does."""
    if (folder / "model.safetensors").exists():
        return safetensors.numpy.load_file(folder / "model.safetensors")
    weight_map = json.loads((folder / MAP).read_text())["weight_map"]
    return {n: safetensors.numpy.load_file(folder / file)[n] for n, file in weight_map.items()}


@pytest.fixture
def saved(tmp_path):
    rules = sm.Rules({"d": [], "*": ["x", ...]}, sm.create_mesh({"x": 3}))
    layouts = rules.apply(ARRAYS)
    sm.save(tmp_path / "saved", {n: sm.distribute(a, layouts[n]) for n, a in ARRAYS.items()})
    return tmp_path / "saved"


def test_a_plain_file_loads_by_its_path_or_its_folder(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "blob", metadata={"format": "np"})
    (tmp_path / "model.safetensors").symlink_to("blob")  # As in Hugging Face's cache.
    for path in (tmp_path / "blob", tmp_path):
        assert_holds(path, ARRAYS)


def test_a_hugging_face_folder_loads(tmp_path):
    write_hub(tmp_path)
    assert_holds(tmp_path, ARRAYS)
    assert_holds(tmp_path / MAP, ARRAYS)


def test_every_dtype_means_what_it_does_to_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    names = ref.DTYPES[:-1]
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in names}
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors")
    assert_holds(
        tmp_path / "in.safetensors", {n: np.arange(3).astype(ref.np_dtype(n)) for n in names}
    )
    sm.export_safetensors(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    back = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert {n: (t.dtype, t.tolist()) for n, t in back.items()} == {
        n: (t.dtype, t.tolist()) for n, t in tensors.items()
    }


def test_export_to_one_file_casts_only_floats(saved, tmp_path):
    file = tmp_path / "new" / "all.safetensors"
    sm.export_safetensors(saved, file, dtype="float64")
    merged = safetensors.numpy.load_file(file)
    np.testing.assert_equal(merged, ARRAYS)
    assert [merged[name].dtype.name for name in "abcd"] == ["float64", "int16", "float64", "bool"]
    assert safetensors.safe_open(file, "numpy").metadata() == {"format": "pt"}
    assert os.listdir(file.parent) == [file.name]


def test_exported_elements_are_aligned_for_readers_that_map_the_file(tmp_path):
    arrays = {f"{k}": np.ones(3, dtype) for k, dtype in enumerate(["u1", "f2", "f4", "c8"])}
    layout = sm.Layout("x=1:[_]")
    sm.save(tmp_path, {name: sm.distribute(array, layout) for name, array in arrays.items()})
    sm.export_safetensors(tmp_path, tmp_path / "all.safetensors")
    content = (tmp_path / "all.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for name, array in arrays.items():
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_export_to_a_folder_replaces_the_weights_and_keeps_the_rest(saved, tmp_path):
    hub = tmp_path / "hub"
    hub.mkdir()
    others = ["config.json", "model-00001-of-00002.fp16.safetensors", "model.fp16.safetensors"]
    for other in others:
        (hub / other).write_text("mine")
    sm.export_safetensors(saved, hub, max_file_bytes=96)
    files = [f"model-0000{k}-of-00002.safetensors" for k in (1, 2)]
    assert json.loads((hub / MAP).read_text()) == {
        "metadata": {"total_size": 96 + 50 + 0 + 1},
        "weight_map": {"a": files[0], "b": files[1], "c": files[1], "d": files[1]},
    }
    for limit, count in [(96, 2 + 1), (10**6, 1), (50, 3 + 1)]:
        sm.export_safetensors(hub, hub, max_file_bytes=limit)
        np.testing.assert_equal(read_hub(hub), ARRAYS)
        assert len(os.listdir(hub)) == count + len(others)
    assert all((hub / other).read_text() == "mine" for other in others)


def test_what_cannot_be_exported(saved, tmp_path):
    with pytest.raises(sm.InvalidArgumentError, match="would hide the export"):
        sm.export_safetensors(saved, saved)
    with pytest.raises(sm.InvalidArgumentError, match="max_file_bytes is 0"):
        sm.export_safetensors(saved, tmp_path / "hub", max_file_bytes=0)
    layout = sm.Layout([None], sm.create_mesh({"x": 1}))
    sm.save(saved, {"z": sm.distribute(np.zeros(2, np.complex128), layout)})
    with pytest.raises(sm.InvalidArgumentError, match="'z' is complex128"):
        sm.export_safetensors(saved, tmp_path / "hub")
    assert os.listdir(tmp_path) == ["saved"]


def refusal(path):
    with pytest.raises(sm.CheckpointError) as caught:
        assert_holds(path, ARRAYS)
    return str(caught.value)


def test_a_shard_file_is_not_taken_for_whole_tensors(saved):
    assert "only one device's shards" in refusal(shard_files(saved)[0])


def entry(start, stop, shape=(2,), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def plain(header, data=4):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data)


BAD_FILES = {
    "has only 0 bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "torch.save": b"PK\3\4\0\0\x08\x08" + bytes(60),
    "past the limit of 100000000": struct.pack("<Q", 100_000_001) + b"{}",
    "18446744073709551615 bytes": b"\xff" * 8 + b"{}",
    "truncated within its header": plain({"w": entry(0, 2)})[:20],
    "truncated, and lacks the end of tensor 'v'": plain({"w": entry(0, 2), "v": entry(2, 4)}, 3),
    "tensor 'v' overlaps tensor 'w'": plain({"w": entry(0, 2), "v": entry(1, 3)}, 3),
    "2 bytes before tensor 'w' belong to no tensor": plain({"w": entry(2, 4)}),
    "last 2 bytes belong to no tensor": plain({"w": entry(0, 2)}),
    "tensor 'w': float32 of shape (2,) takes 8 bytes": plain({"w": entry(0, 4, dtype="F32")}),
    "tensor 'w': unknown dtype 'u8'": plain({"w": entry(0, 2, dtype="u8")}, 2),
    "tensor 'w': 'shape' has '-4'": plain({"w": entry(0, 4, [-4])}),
    "tensor 'w': 'shape' has '4.0'": plain({"w": entry(0, 4, [4.0])}),
    "tensor 'w': shape: ": plain({"w": entry(0, 0, [2**32, 2**32])}, 0),
    "tensor 'w': 'data_offsets' is missing": plain({"w": {"dtype": "U8", "shape": [4]}}),
    "tensor 'z' overlaps tensor 'w'": plain({"w": entry(0, 2), "z": entry(1, 1, [0])}, 2),
    "its metadata has '1' for 'step'": plain({"__metadata__": {"step": 1}}, 0),
    "'__metadata__' has '[]' in place of an object": plain({"__metadata__": []}, 0),
    "byte-order mark": plain(b"\xef\xbb\xbf{}", 0),
    "'w' is given twice": plain(b'{"w": {}, "w": {}}'),
    "in place of an object": plain([]),
    "nests more than 16 deep": plain(b'{"__metadata__":' + b"[" * 100_000),
    "a zero byte is not JSON": plain(b'{}\0"w"', 0),
    "header is damaged at byte 10": plain(b'{"\xff": {}}'),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, message):
    (tmp_path / "bad.safetensors").write_bytes(BAD_FILES[message])
    error = refusal(tmp_path / "bad.safetensors")
    assert "bad.safetensors" in error
    assert message in error
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(tmp_path / "bad.safetensors", "numpy")


WHOLE = {"w": entry(0, 4, [4])}
ODD_HEADERS = {
    "null metadata": WHOLE | {"__metadata__": None},
    "metadata that names this library": WHOLE | {"__metadata__": {"shardmesh": "1.0"}},
    "an unknown field": {"w": entry(0, 4, [4]) | {"note": [1]}},
    "empty tensors at both ends": {"z": entry(4, 4, [0]), **WHOLE, "y": entry(0, 0, [3, 0])},
    "an unaligned scalar": {
        "v": entry(1, 3, [], "I16"),
        "w": entry(0, 1, [1]),
        "u": entry(3, 4, []),
    },
    "padding to a length that looks like a pickle": json.dumps(WHOLE).encode().center(0x280),
}


@pytest.mark.parametrize("oddity", ODD_HEADERS)
def test_an_odd_but_valid_file_means_what_it_does_to_the_package(tmp_path, oddity):
    content = plain(ODD_HEADERS[oddity], 0) + bytes([1, 2, 3, 4])
    (tmp_path / "odd.safetensors").write_bytes(content)
    assert_holds(tmp_path / "odd.safetensors", safetensors.numpy.load(content))


@pytest.mark.parametrize(
    ("dtype", "shape", "problem"),
    [
        ("F6_E2M3", [4], "shardmesh has no dtype for F6_E2M3;"),
        ("F6_E3M2", [4], "shardmesh has no dtype for F6_E3M2;"),
        ("F3_NEW", [8], "unknown dtype 'F3_NEW'"),
        ("F4", [2, 3], r"the rows of F4 of shape \(2, 3\) cut through a packed byte"),
    ],
)
def test_a_dtype_that_cannot_be_read_stops_only_its_tensor(tmp_path, cli, dtype, shape, problem):
    path = tmp_path / "new.safetensors"
    header = {"w": entry(0, 3, shape, dtype), "v": entry(3, 5, [2])}
    path.write_bytes(plain(header, 0) + bytes([1, 2, 3, 4, 5]))
    assert sm.inspect_checkpoint(path) == {"w": (tuple(shape), dtype), "v": ((2,), "uint8")}
    assert cli.json("inspect", path)["tensors"][1]["bytes"] == 3
    mesh = sm.Mesh("x=2")
    sm.reshard_checkpoint(path, tmp_path / "rest", sm.Rules({"w": "skip", "*": ["x"]}, mesh))
    assert_holds(tmp_path / "rest", {"v": np.uint8([4, 5])})
    for read in (
        lambda: sm.load(path, sm.Rules({"*": [...]}, mesh)),
        lambda: sm.export_safetensors(path, tmp_path / "all.safetensors"),
    ):
        with pytest.raises(sm.CheckpointError, match=f"new.safetensors': tensor 'w': {problem}"):
            read()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../outside.safetensors", "outside the checkpoint's folder"),
        ("sub/../../outside.safetensors", "outside the checkpoint's folder"),
        ("{outside}", "outside the checkpoint's folder"),
        ("gone.safetensors", "No such file"),
        ("pipe.safetensors", "not a regular file"),
        ("model-00002-of-00002.safetensors", "lacks tensor 'a'"),
    ],
)
def test_a_bad_weight_map_is_refused_with_the_file_and_the_tensor(tmp_path, file, message):
    hub = tmp_path / "hub"
    (hub / "sub").mkdir(parents=True)
    os.mkfifo(hub / "pipe.safetensors")
    safetensors.numpy.save_file(ARRAYS, tmp_path / "outside.safetensors")
    file = file.format(outside=tmp_path / "outside.safetensors")
    (hub / MAP).write_text(json.dumps({"weight_map": write_hub(hub) | {"a": file}}))
    error = refusal(hub)
    assert all(part in error for part in (message, file, "tensor 'a'"))


def test_a_folder_with_no_checkpoint_says_what_it_has(tmp_path):
    assert "No such file" in refusal(tmp_path / "gone")
    assert "holds no checkpoint" in refusal(tmp_path)
    safetensors.numpy.save_file(ARRAYS, tmp_path / "adapter_model.safetensors")
    assert "to read 'adapter_model.safetensors', give its path" in refusal(tmp_path)


def test_a_file_that_is_rewritten_during_a_load_is_an_error(tmp_path):
    file = tmp_path / "big.safetensors"
    safetensors.numpy.save_file({"w": np.zeros(65 << 20, np.uint8)}, file)
    os.utime(file, (0, 0))

    def overwrite(done, total):
        with open(file, "r+b") as stream:
            stream.seek(-1, os.SEEK_END)
            stream.write(b"\1")

    layout = sm.Layout([None], sm.create_mesh({"x": 1}))
    with pytest.raises(sm.CheckpointError, match="changed while it was being read"):
        sm.load(file, {"w": layout}, progress=overwrite)
