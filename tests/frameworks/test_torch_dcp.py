"""Reads the folders that torch.distributed.checkpoint really writes."""

import collections
import dataclasses
import os
import pickle
import re
from pathlib import Path

import pytest
from ranks import run_ranks

pytest.importorskip("torch")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import shardmesh as sm

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
WHOLE = torch.arange(7 * 10.0).view(7, 10)
VALUES = {
    "numbers": [0, -1, 255, 70000, -(2**40), 2**63, -(2**64), 0.1, 1j, True, None],
    "texts": ("é" * 300, b"", b"\0\xff\x80", torch.Size([2]), collections.OrderedDict(a=1)),
    "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}, {"lr": 0.25}],
    "counts": (collections.Counter({30: 1}), collections.defaultdict(list, a=[1])),
}


def read(folder, splits=(), **options):
    """Each tensor, cut three ways along the first dimension that `splits` leaves."""
    mesh = sm.create_mesh({"x": 3})
    layouts = {}
    for name, info in sm.inspect_checkpoint(folder, **options).items():
        rank = len(info.shape)
        layouts[name] = sm.Layout([*splits, "x", *[None] * rank][:rank], mesh)
    return {name: tensor.numpy() for name, tensor in sm.load(folder, layouts, **options).items()}


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert f"torch.{actual[name].dtype}" == str(tensor.dtype)
        assert actual[name].tolist() == tensor.tolist(), name


def test_dtypes_strides_and_values(tmp_path, cli):
    kinds = ["bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint64", "float16"]
    kinds += ["bfloat16", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]
    tensors = {kind: WHOLE.to(getattr(torch, kind)) for kind in kinds} | {
        "transposed": WHOLE.t(),
        "large": torch.arange(1100 * 1000.0).view(1100, -1).t(),
        "channels_last": WHOLE.view(1, 7, 5, 2).contiguous(memory_format=torch.channels_last),
        "sliced": WHOLE[2:, 1::3],
        "expanded": WHOLE[0].expand(7, 10),
        "parameter": torch.nn.Parameter(WHOLE),
        "scalar": torch.tensor(3.0),
        "empty": torch.zeros(0, 3),
    }
    dcp.save(tensors | {"state": VALUES}, checkpoint_id=tmp_path / "dcp")
    assert_equal(read(tmp_path / "dcp"), tensors)
    assert_equal(read(tmp_path / "dcp", [None]), tensors)
    assert cli.json("inspect", tmp_path / "dcp")["format"] == "dcp"
    cli.out(
        "reshard",
        tmp_path / "dcp",
        tmp_path / "ours",
        "--mesh",
        "x=2",
        "--rules",
        '{"*": "replicated"}',
    )
    assert_equal(read(tmp_path / "ours"), tensors)
    for name in ("dcp", "ours"):
        assert sm.load(tmp_path / name, out={"state": None}) == {"state": VALUES}


def write_every_variant(root):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2))
    cuts = {"grid": [Shard(1), Shard(0)], "rows": [Replicate(), Shard(0)], "all": [Replicate()] * 2}
    state = {n: distribute_tensor(WHOLE, mesh, p, src_data_rank=None) for n, p in cuts.items()}
    state["short"] = distribute_tensor(WHOLE[:3], mesh, [Shard(0)] * 2, src_data_rank=None)
    safe = dcp.FileSystemWriter(
        f"{root}/safe", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(state | {"step": 3}, storage_writer=safe)
    many = dcp.FileSystemWriter(f"{root}/many", single_file_per_rank=False)
    dcp.save(state | {"step": 3}, storage_writer=many)
    dcp.save(state | {"step": 3}, checkpoint_id=f"{root}/by-rank", use_collectives=False)
    dcp.save(
        state, storage_writer=dcp.HuggingFaceStorageWriter(f"{root}/hub", save_distributed=True)
    )
    dist.destroy_process_group()


def test_every_variant_from_four_ranks(tmp_path):
    run_ranks(write_every_variant, 4, str(tmp_path), launcher="torchrun")
    expected = dict.fromkeys(["grid", "rows", "all"], WHOLE) | {"short": WHOLE[:3]}
    for name in ("safe", "many", "by-rank", "hub"):
        assert_equal(read(tmp_path / name, [None]), expected)
        assert name == "hub" or sm.load(tmp_path / name, out={"step": 0}) == {"step": 3}
    (tmp_path / "by-rank" / "__1.metadata").unlink()
    with pytest.raises(sm.CheckpointError, match="tensor 'grid': its chunks do not cover it"):
        read(tmp_path / "by-rank", select="grid")


@dataclasses.dataclass
class Touches:
    """Unpickling it would make a folder."""

    path: str

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_and_what_cannot_be_read_is_refused_by_name(tmp_path):
    folder, trace = tmp_path / "dcp", Touches(str(tmp_path / "ran"))
    dcp.save({"w": WHOLE, "hook": trace, "lazy": (WHOLE * 1j).conj()}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = trace
    (folder / ".metadata").write_bytes(pickle.dumps(metadata, protocol=2))
    assert_equal(read(folder, select="w"), {"w": WHOLE})
    with pytest.raises(sm.CheckpointError, match=r"value 'hook': .* pickled 'posix\.mkdir'"):
        sm.load(folder, out={"hook": None})
    with pytest.raises(sm.CheckpointError, match=r"tensor 'lazy': .* lazily conjugated"):
        read(folder)
    assert not Path(trace.path).exists()


class Unchanged(StreamTransformExtension):
    registry_name = staticmethod(lambda: "stream.test")
    from_descriptor = staticmethod(lambda _: Unchanged())

    def get_descriptor(self):
        return "stream.test/1"

    def transform_to(self, output):
        return output

    transform_from = transform_to


def test_a_transform_is_refused_by_name(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, _extensions=[Unchanged()])
    dcp.save({"w": WHOLE, "step": 1}, storage_writer=writer)
    for call in (lambda: read(tmp_path), lambda: sm.load(tmp_path, out={"step": 0})):
        with pytest.raises(sm.CheckpointError, match=re.escape("transform 'stream.test/1'")):
            call()


def test_damage_to_the_structure_is_an_error(tmp_path):
    dcp.save({"w": WHOLE}, checkpoint_id=tmp_path)
    for file in (tmp_path / ".metadata", tmp_path / "__0_0.distcp"):
        intact = file.read_bytes()
        for length in range(len(intact)):
            file.write_bytes(intact[:length])
            with pytest.raises(sm.CheckpointError, match=file.name):
                read(tmp_path)
        file.write_bytes(intact)
    file.write_bytes(bytes(len(intact)))
    with pytest.raises(sm.CheckpointError, match=r"tensor 'w': .* its archive is damaged"):
        read(tmp_path)
    (tmp_path / ".metadata").unlink()
    with pytest.raises(
        sm.CheckpointError, match=r"the \.metadata of its \.distcp files is missing"
    ):
        read(tmp_path)
