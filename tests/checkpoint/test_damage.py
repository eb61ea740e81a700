"""Format 1: the fixture keeps loading, and no damage to it goes unnoticed."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    INDEX,
    assert_holds,
    crc32c,
    read_index,
    read_whole,
    shard_files,
    write_index,
)

import shardmesh as sm

FIXTURE = Path(__file__).parents[1] / "data" / "checkpoint-format-1"
ARRAYS = {
    "rows": np.arange(15, dtype=np.float32).reshape(5, 3),
    "qkv": np.arange(16).reshape(2, 8).astype(ml_dtypes.bfloat16),
    "phase": np.array([1 + 2j, 3 - 4j]),
    "step": np.array(1000),
    "empty": np.zeros((0, 2), np.uint8),
}
RULES = {"rows": "[x,_]", "qkv": "[_,x(segments=4+2+2)]", "phase": "[x]", "*": "replicated"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def refusal(folder):
    with pytest.raises(sm.CheckpointError) as caught:
        read_whole(folder)
    return str(caught.value)


def test_the_fixture_loads():
    assert_holds(FIXTURE, ARRAYS)
    assert sm.verify_checkpoint(FIXTURE) == []


def test_a_save_still_writes_the_fixture(tmp_path):
    layouts = sm.Rules(RULES, sm.create_mesh({"x": 2})).apply(ARRAYS)
    sm.save(tmp_path, {name: sm.distribute(a, layouts[name]) for name, a in ARRAYS.items()})
    for new, old in zip(shard_files(tmp_path), shard_files(FIXTURE), strict=True):
        assert new.read_bytes() == old.read_bytes()
    assert read_index(tmp_path)["tensors"] == read_index(FIXTURE)["tensors"]


def test_the_index_means_what_the_manual_says():
    index = read_index(FIXTURE)
    for file, path in zip(index["files"], shard_files(FIXTURE), strict=True):
        assert crc32c(path.read_bytes()[: file["header_bytes"]]) == file["header_checksum"]
    qkv = index["tensors"]["qkv"]
    assert qkv["pieces"] == [[[[0, 2]]], [[[0, 2], [4, 5], [6, 7]], [[2, 4], [5, 6], [7, 8]]]]
    file, offset, checksums = qkv["shards"][1]
    data = shard_files(FIXTURE)[file].read_bytes()[offset : offset + 16]
    assert (data, checksums) == (ARRAYS["qkv"][:, [2, 3, 5, 7]].tobytes(), crc32c(data))


def test_an_index_that_was_only_reformatted_still_loads(folder):
    index = dict(reversed(read_index(folder).items()))
    (folder / INDEX).write_text(json.dumps(index, indent=2), "utf-8-sig", newline="\r\n")
    assert_holds(folder, ARRAYS)


def test_every_altered_byte_of_a_shard_file_is_found(folder):
    index = read_index(folder)
    for number, file in enumerate(shard_files(folder)):
        intact = file.read_bytes()
        starts = sorted(
            (offset, name)
            for name, tensor in index["tensors"].items()
            for place, offset, checksums in tensor["shards"]
            if place == number and checksums
        )
        with open(file, "r+b", buffering=0) as stream:
            for at, byte in enumerate(intact):
                stream.seek(at)
                stream.write(bytes([byte ^ 1 << at % 8]))
                owners = [f"tensor '{name}'" for offset, name in starts if offset <= at]
                error = refusal(folder)
                assert f"{file.name}' is damaged" in error
                assert (owners or ["header"])[-1] in error
                stream.seek(at)
                stream.write(bytes([byte]))
    assert_holds(folder, ARRAYS)


def test_every_altered_byte_and_every_cut_of_the_index_is_found(folder):
    intact = (folder / INDEX).read_bytes().rstrip()
    with open(folder / INDEX, "r+b", buffering=0) as stream:
        for at, byte in enumerate(intact):
            for text in (intact[:at] + bytes([byte ^ 1]) + intact[at + 1 :], intact[:at]):
                stream.seek(0)
                stream.truncate(stream.write(text))
                assert INDEX in refusal(folder)


def test_a_damaged_chunk_stops_only_the_loads_that_need_it(tmp_path):
    whole = np.arange(1 << 18, dtype=np.int32)
    layout = sm.Layout([None], sm.create_mesh({"x": 1}))
    sm.save(tmp_path, {name: sm.distribute(whole, layout) for name in "ab"})
    with open(shard_files(tmp_path)[0], "r+b") as stream:
        stream.seek(-300_000, 2)
        stream.write(b"\xff" * 4)
    np.testing.assert_array_equal(sm.load(tmp_path, {"a": layout})["a"].numpy(), whole)
    out = sm.distribute(np.zeros_like(whole), layout)
    with pytest.raises(sm.CheckpointError, match=r"tensor 'b': .* do not match their checksum"):
        sm.load(tmp_path, out={"b": out})
    assert ((out.numpy() == whole) | (out.numpy() == 0)).all()


def test_a_truncated_file_is_named_with_the_first_tensor_that_it_cuts(folder):
    file = shard_files(folder)[1]
    offset = read_index(folder)["tensors"]["rows"]["shards"][1][1]
    file.write_bytes(file.read_bytes()[: offset + 5])
    assert f"tensor 'rows': '{file}' is truncated" in refusal(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file, other: file.unlink(), "No such file"),
        (lambda file, other: file.write_bytes(b""), "is truncated"),
        (lambda file, other: file.write_bytes(file.read_bytes() + b"\0"), "is damaged"),
        (lambda file, other: file.write_bytes(bytes(file.stat().st_size)), "is damaged"),
        (lambda file, other: shutil.copy(other, file), "bytes in place of"),
        (lambda file, other: file.unlink() or file.mkdir(), "not a regular file"),
    ],
)
def test_a_lost_or_replaced_file(folder, damage, message):
    file, other = shard_files(folder)
    damage(file, other)
    error = refusal(folder)
    assert all(part in error for part in (message, file.name, "tensor '"))
    assert [f"load: {fault}" for fault in sm.verify_checkpoint(folder)] == [error]


def test_a_lost_index(folder):
    (folder / INDEX).unlink()
    assert "no save to it has finished" in refusal(folder)


def rows(**fields):
    return lambda index: index["tensors"]["rows"].update(fields)


def row_pieces(*ranges):
    return rows(pieces=[[[r] for r in ranges], [[[0, 3]]]])


def second_shard(field, value):
    return lambda index: index["tensors"]["rows"]["shards"][1].__setitem__(field, value)


def first_file(**fields):
    return lambda index: index["files"][0].update(fields)


WRONG_INDEXES = {
    "'rows': its shards overlap at indices 2:3 of dimension 0": row_pieces([0, 3], [2, 5]),
    "'rows': no shard has indices 2:3 of dimension 0": row_pieces([0, 2], [3, 5]),
    "'rows': no shard has indices 5:6 of dimension 0": rows(shape=[6, 3]),
    "'rows': '[3,6]' is not a range of dimension 0": row_pieces([0, 3], [3, 6]),
    "'rows': the ranges of a piece": rows(pieces=[[[[3, 5], [0, 3]]], [[[0, 3]]]]),
    "'rows': its 2 shards are too few": row_pieces([0, 3], [3, 4], [4, 5]),
    "'rows': its 2 shards are too many": row_pieces([0, 5]),
    "'rows': shape (5,) has pieces for 2": rows(shape=[5]),
    "'rows': shape: ": rows(shape=[2**40, 2**40]),
    "'rows': unknown dtype 'float128'": rows(dtype="float128"),
    "'rows': a shard is in file 2": second_shard(0, 2),
    "'rows': a shard of 24 bytes at 0 is not within": second_shard(1, 0),
    f"'rows': a shard of 24 bytes at {2**63 - 1} is not": second_shard(1, 2**63 - 1),
    "'rows': 'shards' has 0 digits": second_shard(2, ""),
    "'empty': the file '../x' is outside the checkpoint's folder": first_file(name="../x"),
    "'empty': the file '/x' is outside the checkpoint's folder": first_file(name="/x"),
    "cannot have a header of": first_file(header_bytes=2**40, bytes=2**41),
    "version 3, and this shardmesh reads versions 1 to 2; upgrade": lambda i: i.update(
        version=3, files=0
    ),
}


@pytest.mark.parametrize("message", WRONG_INDEXES)
def test_a_wrong_index_is_refused_even_with_the_right_checksum(folder, message):
    index = read_index(folder)
    write_index(folder, index)
    assert_holds(folder, ARRAYS)
    WRONG_INDEXES[message](index)
    write_index(folder, index)
    error = refusal(folder)
    assert INDEX in error
    assert message in error


def test_an_index_past_the_limit_is_not_read(folder):
    with open(folder / INDEX, "r+b") as stream:
        stream.truncate(2**30 + 1)
    assert "longer than the limit of 1 GiB" in refusal(folder)


def test_a_save_replaces_a_damaged_checkpoint(folder):
    (folder / INDEX).write_text("{")
    layout = sm.Layout([], sm.create_mesh({"x": 1}))
    sm.save(folder, {"step": sm.distribute(ARRAYS["step"], layout)})
    assert_holds(folder, {"step": ARRAYS["step"]})
    assert len(list(folder.iterdir())) == 2
