"""Replays what TensorFlow 2.19.1's `_pywrap_dtensor_device` answered.

An answer that TensorFlow gets wrong is marked `tf_quirk`, and then its `want` binds instead.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import shardmesh as sm
from shardmesh import dtensor_device as dd
from shardmesh.proto import layout_pb2


def rows(name):
    lines = (Path(__file__).parents[1] / "data/tf_dtensor" / f"{name}.jsonl").read_text()
    return {row["id"]: row for row in map(json.loads, lines.splitlines())}


MESHES, LAYOUTS, ERRORS, PLACEMENTS = map(rows, ["meshes", "layouts", "errors", "placement"])


def build(kind, source):
    readers = {
        "mesh": lambda value: build(dd.Mesh, value),
        "layout": lambda value: build(dd.Layout, value),
        "mesh_proto": lambda value: layout_pb2.MeshProto.FromString(bytes.fromhex(value)),
        "layout_proto": lambda value: layout_pb2.LayoutProto.FromString(bytes.fromhex(value)),
        "type": lambda value: dd.LayoutType.__members__.get(value) or dd.LayoutType(value),
    }
    keywords = {key: readers.get(key, lambda v: v)(value) for key, value in source.items()}
    args = keywords.pop("args", [])
    if len(args) == 8:  # As TensorFlow's Python wrapper passes them.
        args = [*args[:2], tuple(args[2]), np.array(args[3], np.int64), *args[4:]]
    return kind(*args, **keywords)


def check(answer, ask, what):
    if isinstance(answer, dict) and "tf_quirk" in answer:
        answer = {"raises": "InvalidArgumentError"} if answer["want"] == "error" else answer["want"]
        if answer == "accept":
            return ask()
    if isinstance(answer, dict) and "raises" in answer:
        with pytest.raises(sm.Error) as caught:
            ask()
        assert answer["raises"] in [kind.__name__ for kind in caught.type.__mro__], what
    else:
        assert json.dumps(ask()) == json.dumps(answer), what


def check_fields(row, value, special):
    """Asks every field of a row: `special` has those that are not plain members."""
    kind = type(value)
    prefix = kind.__name__.lower()
    known = MESHES | LAYOUTS
    special |= {
        "proto_hex": lambda: value.as_proto().SerializeToString().hex(),
        "string_round_trip": lambda: kind(**{f"{prefix}_str": value.to_string()}) == value,
        "proto_round_trip": lambda: kind(**{f"{prefix}_proto": value.as_proto()}) == value,
    }
    tables = ["dim_size", "contains_dim", "__contains__", "device_location", "num_shards"]
    tables += ["local_shape_from_global_shape", "global_shape_from_local_shape"]
    for field in row.keys() - {"id", "input", "tags"}:
        if field == "equals":
            for other, answer in row[field]:
                if "tf_quirk" not in known[other]:
                    assert (value == build(kind, known[other]["input"])) is answer, other
        elif field in tables:
            for argument, answer in row[field]:
                method = getattr(value, field)
                check(answer, lambda m=method, a=argument: m(a), (field, argument))
        elif field in special:
            check(row[field], special[field], field)
        elif isinstance(getattr(kind, field), property):
            check(row[field], lambda f=field: getattr(value, f), field)
        else:
            check(row[field], getattr(value, field), field)


def test_every_row_is_here():
    assert list(map(len, [MESHES, LAYOUTS, ERRORS, PLACEMENTS])) == [150, 400, 119, 60]


@pytest.mark.parametrize("name", MESHES)
def test_mesh(name):
    row = MESHES[name]
    mesh = build(dd.Mesh, row["input"])
    fields = row.get("want", row)
    check_fields(fields, mesh, {"host_mesh": lambda: mesh.host_mesh().to_string()})
    if mesh.size or mesh.is_single_device():
        assert mesh.host_mesh().device_type() == ("CPU" if mesh.local_positions() else "")


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    row = LAYOUTS[name]
    if "tf_quirk" in row:
        assert row["tf_quirk"].startswith("Q9")
        with pytest.raises(sm.InvalidArgumentError, match="drop the specs"):
            build(dd.Layout, row["input"])
        return
    layout = build(dd.Layout, row["input"])
    special = {
        "mesh": lambda: layout.mesh.to_string(),
        "to_parted": lambda: layout.to_parted().to_string(),
        "type": lambda: layout.type.name,
        "type_value": lambda: int(layout.type),
    }
    check_fields(row, layout, special)


class Session:
    """Runs a row's steps on a fresh device."""

    def __init__(self):
        self.names = {"$context": None, "$device": dd.Allocate("/device:CUSTOM:0", False, 0)[1]}

    def decode(self, value):
        if isinstance(value, dict):
            [(dtype, values)] = value.items()
            return np.array(values, dtype)
        if isinstance(value, list):
            return list(map(self.decode, value))
        return self.names.get(value, value)

    def step(self, function, *args):
        args = self.decode(list(args))
        if function == "relayout":
            return sm.copy_to_mesh(args[0], dd.Layout(args[1]))
        self.names["$last"] = getattr(dd, function)(*args)
        return self.names["$last"]


@pytest.mark.parametrize("name", ERRORS)
def test_error(name):
    row = ERRORS[name]
    session = Session()
    for step in row.get("steps", [])[:-1]:
        session.step(*step)

    def ask():
        if "steps" in row:
            return session.step(*row["steps"][-1])
        value = build(dd.Mesh, row["mesh"]) if "mesh" in row else build(dd.Layout, row["layout"])
        method, *args = row.get("call", ["to_string"])
        return getattr(value, method)(*args)

    if row["want"] == "accept":
        answer = ask()
        if "accepted" in row["tf"]:
            assert answer == row["tf"]["accepted"]
        return
    check({"raises": "InvalidArgumentError"}, ask, "it is the caller's mistake")
    # Pack keeps the names of TensorFlow's classes, even the odd ones.
    if "tf_quirk" not in row or row["tf"] == {"raises": "InternalError"}:
        session = Session()
        for step in row.get("steps", [])[:-1]:
            session.step(*step)
        check(row["tf"], ask, "TensorFlow's class")


def dense_record(array):
    return {"shape": list(array.shape), "values": array.numpy().ravel().tolist()}


def place(row, device):
    layout = dd.Layout(row["layout"])
    dtype = row["dtype"]
    if row["op"] == "relayout":
        whole = np.arange(np.prod(row["global_shape"]), dtype=dtype).reshape(row["global_shape"])
        if "from_layout" not in row:
            return sm.distribute(whole, layout, device=device)
        return sm.relayout(
            sm.distribute(whole, dd.Layout(row["from_layout"]), device=device), layout
        )
    inputs = row["inputs"]
    if row["op"] == "pack":
        arrays = [np.array(part["values"], dtype).reshape(part["shape"]) for part in inputs]
    else:
        arrays = [part["indices"] for part in inputs]
        arrays += [np.array(part["values"], dtype) for part in inputs]
        arrays += [part["dense_shape"] for part in inputs]
    return dd.Pack(None, arrays, row["layout"], device, row["op"] == "sparse_pack")


@pytest.mark.parametrize("name", PLACEMENTS)
def test_placement(name):
    row = PLACEMENTS[name]
    _, device = dd.Allocate("/device:CUSTOM:0", False, 0)
    dd.AddMesh(device, row["mesh"], False)
    tensor = place(row, device)
    parts = dd.Unpack(None, tensor, device)
    sparse = dd.IsSparseDTensor(None, tensor, device)
    count = len(parts) // 3 if sparse else len(parts)
    components = list(map(dense_record, parts))
    if sparse:
        keys = ["indices", "values", "dense_shape"]
        arrays = [part.numpy().tolist() for part in parts]
        components = [dict(zip(keys, arrays[c::count], strict=True)) for c in range(count)]
    actual = {
        "shape": list(tensor.shape),
        "fetch_layout": dd.FetchLayout(None, tensor, device),
        "is_sparse": sparse,
        "devices": [part.device for part in parts[:count]],
        "components": components,
    }
    expected = row["result"] | row.get("want", {})
    if row["gather"]:
        replicated = dd.Layout.replicated(tensor.layout.mesh, len(tensor.shape))
        gathered = sm.relayout(tensor, replicated)
        copies = sm.unpack(gathered.to_dense() if sparse else gathered)
        actual["gathered"] = dense_record(tensor)
        assert all(dense_record(copy) == actual["gathered"] for copy in copies)
        expected["gathered"] = expected["gathered"].get("want", expected["gathered"])
        if "want" in row:
            values = list(range(np.prod(tensor.shape)))
            expected["gathered"] = {"shape": row["global_shape"], "values": values}
    assert tensor.dtype == row["dtype"]
    assert actual == expected
