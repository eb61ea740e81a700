"""Mesh and Layout as values: their forms, their refusals and their limits."""

import copy
import json
import pickle
import random
import subprocess
import sys

import pytest
from properties import Side, draw_op, draw_shape

import shardmesh as sm
from shardmesh.proto import layout_pb2

ODD_NAMES = ["x", "_", "a*b", '"', "\\", "é", "2", "x(y)", "[", "single", "parted:", "a.b", "{:}"]


def draw_mesh(rng):
    names = rng.sample(ODD_NAMES, rng.randint(0, 3))
    axes = {name: rng.randint(1, 3) for name in names}
    size = sm.create_mesh(axes).size
    if names and rng.random() < 0.3:
        devices = [f"CPU:{index}" for index in rng.sample(range(30), size)]
        return axes, sm.create_mesh(axes, devices=devices)
    ids = rng.sample(range(rng.choice([size, 100, 2**62])), size)
    spelling = rng.choice(["GPU:{}", "/gpu:{}", "/task:{}/job:w/device:tpu:0", "/device:X:{}"])
    devices = [spelling.format(index) for index in range(size)]
    count = rng.choice([n for n in range(size + 1) if n == 0 or size % n == 0])
    return axes, sm.Mesh(
        rng.choice(["", *ODD_NAMES, "a=b,c"]),
        names,
        list(axes.values()),
        ids,
        rng.choice([[], devices]),
        ids[:count],
        devices[:count],
        rng.random() < 0.3,
    )


def check_round_trips(value):
    kind = type(value)
    copies = [
        kind(value),
        kind(value.to_string()),
        kind.from_string(value.to_short_string()),
        kind(value.as_proto()),
        kind(value.as_proto().SerializeToString()),
        copy.deepcopy(value),
        *(pickle.loads(pickle.dumps(value, p)) for p in range(pickle.HIGHEST_PROTOCOL + 1)),
    ]
    for other in copies:
        assert (other, hash(other), other.to_string()) == (value, hash(value), value.to_string())


def test_every_kind_of_layout_round_trips():
    texts = {}
    for seed in range(1500):
        rng = random.Random(seed)
        axes, mesh = draw_mesh(rng)
        layout = Side(rng, draw_shape(rng), "float32", axes, mesh, draw_op(rng, "float32")).layout
        if rng.random() < 0.3:
            splits = [split or rng.choice([None, "any", "match"]) for split in layout.splits]
            layout = sm.Layout(splits, mesh, layout.partial).to_parted()
        check_round_trips(mesh)
        check_round_trips(layout)
        assert pickle.loads(pickle.dumps(layout.splits, 0)) == layout.splits
        assert texts.setdefault(layout, layout.to_string()) == layout.to_string()
    for feature in ["*", "flat", "balanced", "sizes=", "block=", "segments=", "repeat", "{prod:"]:
        assert any(text.startswith("shardmesh:") and feature in text for text in texts.values())


@pytest.mark.parametrize("text", ["empty_layout", "maximal:true, mesh:GPU:3", "x=2:[]"])
def test_degenerate_values_round_trip(text):
    check_round_trips(sm.Layout(text))
    check_round_trips(sm.Layout(text).mesh)


def test_values_are_unequal_to_other_types_and_to_near_misses():
    texts = ["x=2:[x]", "x=2:parted[x]", "x=2@GPU:[x]", "x=2:[x(balanced)]", "x=2:[_]{sum:x}"]
    texts += ["x=2:[_]{max:x}", "x=2:[_]", "x=2:[_,_]", "x=2@CPU(1,0):[x]"]
    assert len(set(map(sm.Layout, texts))) == len(texts)
    layout = sm.Layout(texts[0])
    assert all(layout != other for other in (layout.mesh, layout.to_string(), None, 1))
    assert layout.mesh != layout


def test_layout_type_is_tensorflows_enum():
    members = sm.LayoutType.__members__
    assert {n: int(t) for n, t in members.items()} == {"STATIC": 1, "SINGLE_DEVICE": 2, "PARTED": 3}
    for name, member in members.items():
        assert sm.LayoutType(member.value) == pickle.loads(pickle.dumps(member)) == member
        assert (member.name, hash(member)) == (name, hash(member.value))


class NamedMesh(sm.Mesh):
    def __init__(self, text, note):
        super().__init__(mesh_str=text)
        self.note = note


def test_a_subclass_works_as_a_value_and_pickles_with_its_attributes():
    mesh = NamedMesh("x=2", "mine")
    assert sm.Layout(["x"], mesh) == sm.Layout("x=2:[x]")
    for twin in (pickle.loads(pickle.dumps(mesh)), copy.copy(mesh)):
        assert (type(twin), twin, twin.note) == (NamedMesh, mesh, "mine")


@pytest.mark.parametrize(
    ("kind", "marked", "cause"),
    [
        (sm.Mesh, "|x=^-1|*CPU", "expected an axis size"),
        (sm.Mesh, "|^x=2000000000,y=2000000000|*CPU", "past the limit of 1048576 devices"),
        (sm.Mesh, "x=1024,y=^1025", "past the limit of 1048576 devices"),
        (sm.Mesh, "x=^99999999999999999999", "overflows 64 bits"),
        (sm.Mesh, "x=2,x=^2", "two axes are named 'x'"),
        (sm.Mesh, "|x=2|0,1,^2||", "more than 2 entries"),
        (sm.Mesh, "|x=2|0,1|0,1|CPU:0,^cpu1", "'cpu1' is not a device name"),
        (sm.Mesh, "|x=1|0|||^GPU", "'GPU' is not a device name"),
        (sm.Mesh, "^" + "m" * 257 + "|x=1|*CPU", "longer than the limit of 256 bytes"),
        (sm.Mesh, '^"x=2', "never closed"),
        (sm.Mesh, "|^\ud800=2|*CPU", "UTF-8"),
        (sm.Layout, "data=2:[^dta]", "did you mean 'data'"),
        (sm.Layout, "x=2:[x,^x]", "used twice"),
        (sm.Layout, "x=2:[x^", "expected ',' or ']', found the end"),
        (sm.Layout, "x=2:[x(^even)]", "expected flat, balanced"),
        (sm.Layout, "x=2:[x(flat,^balanced)]", "given twice"),
        (sm.Layout, "x=2:[^x(block=0)]", "block is 0"),
        (sm.Layout, "x=2:^[x(sizes=1+2+3)]", "3 sizes are given"),
        (sm.Layout, "x=2:[_]{^mean:x}", "use one of sum, avg"),
        (sm.Layout, "x=2:[x] ^!", "unexpected '!'"),
        (sm.Layout, "x=2:[" + "_," * 32 + "_^]", "above the limit of 32"),
        (sm.Layout, "sharding_specs:x^ mesh:|x=2|*CPU", "expected ','"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_malformed_text_is_refused_at_its_fault(kind, marked, cause):
    with pytest.raises(sm.ParseError, match=cause) as caught:
        kind(marked.replace("^", ""))
    assert caught.value.offset == marked.index("^")


def test_a_cut_or_damaged_form_is_refused_or_is_another_valid_value():
    layout = sm.Layout('"m|x=2,y=2|3,2,1,0|0|GPU:0":[x(block=2,segments=3+4),_]{sum:y}')
    rng, refused = random.Random(0), 0
    for form in (layout.to_string(), layout.to_short_string(), layout.as_proto()):
        whole = form if isinstance(form, str) else form.SerializeToString()
        for at in range(len(whole)):
            other = rng.randrange(len(whole))
            for broken in (whole[:at], whole[:at] + whole[other : other + 1] + whole[at + 1 :]):
                try:
                    value = sm.Layout(broken)
                except sm.InvalidArgumentError:
                    refused += 1
                else:
                    check_round_trips(value)
    assert refused > 300


def proto_of(text, **changes):
    proto = sm.Layout(text).as_proto()
    proto.MergeFrom(layout_pb2.LayoutProto(**changes))
    return proto


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"\xff\xff", "not a serialized LayoutProto"),
        (lambda: b"\x0a\x03\x12\x01\xff", "not a serialized LayoutProto"),
        (lambda: sm.Mesh("x=2").as_proto(), "must be text, a Layout, a LayoutProto"),
        (lambda: proto_of("x=2:[x]", type=9), "unknown type 9"),
        (lambda: proto_of("x=2:[_]", partial_axes=["x"]), "set its type to EXTENDED"),
        (lambda: proto_of("x=2:[x]", type="EXTENDED"), "put them in splits"),
        (lambda: proto_of("x=2:[_]{sum:x}", reduction="mean"), "unknown reduction"),
        (lambda: proto_of("x=2:[]{sum:x}", splits=[{"axes": ["x"]}]), "used twice"),
        (lambda: proto_of("x=2,y=1:[]{sum:y}", splits=[{"axes": ["x"], "block": -1}]), "block is"),
        (lambda: proto_of("x=2:[x]", mesh_config={"global_device_ids": [2]}), "3 global ids"),
    ],
)
def test_malformed_protos_are_refused(make, message):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        sm.Layout(make())


def test_a_mesh_at_the_limit_works():
    layout = sm.Layout("x=1024,y=1024:[y*x]")
    assert layout.shard_ranges([2**40], 2**20 - 1) == [[(2**40 - 2**20, 2**40)]]
    assert sm.Layout(layout.to_string()) == layout


PAST_THE_LIMITS = """
import itertools, json, re, shardmesh as sm
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
many, mesh = 10_000_000, sm.Mesh("x=2")
inputs = [
    (sm.Mesh, lambda: "|x=2000000000,y=2000000000|*CPU"),
    (sm.Mesh, lambda: "|" + "x=1," * many + "y=1|*CPU"),
    (sm.Mesh, lambda: "|x=1048576|" + "0," * many + "0||"),
    (sm.Mesh, lambda: "|x=1048576|0|0|" + "CPU:0," * (many // 2) + "CPU:0"),
    (sm.Mesh, lambda: "x=2@GPU(" + "0," * many + "0)"),
    (sm.Mesh, lambda: b"\\x0a\\x00" * many),
    (sm.Mesh, lambda: b"\\x2a\\x00" * many),
    (sm.Mesh, lambda: b"\\x12\\x80\\x80\\x80\\x0a" + bytes(20 << 20)),
    (sm.Layout, lambda: "sharding_specs:" + "x," * many + " mesh:|x=2|*CPU"),
    (sm.Layout, lambda: "x=2:[" + ",".join(["x(sizes=" + "0+" * 10**6 + "0)"] * 20) + "]"),
    (sm.Layout, lambda: b"\\x0a\\x00" * many),
    (sm.Layout, lambda: b"\\x12\\x02\\x0a\\x00" * many),
    (sm.Layout, lambda: b"\\x82\\x01\\x00" * many),
    (lambda splits: sm.Layout(splits, mesh), lambda: (None,) * many),
    (lambda sizes: sm.Split("x", sizes=sizes), itertools.count),
    (lambda names: sm.Split(names), lambda: itertools.repeat("x")),
    (lambda rank: sm.Layout.replicated(mesh, rank), lambda: 2**40),
    (sm.create_mesh, lambda: {"x": 2**40}),
]
growth = []
for read, make in inputs:
    value = make()
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    try:
        read(value)
    except sm.InvalidArgumentError as error:
        assert len(str(error)) < 500
        growth.append(peak() - before)
print(json.dumps([len(inputs), growth]))
"""


def test_input_past_the_limits_is_refused_briefly_and_in_little_memory():
    command = [sys.executable, "-c", PAST_THE_LIMITS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    count, growth = json.loads(result.stdout)
    assert len(growth) == count
    assert max(growth) < 100e6, growth
