"""Nested state, plain values, tied tensors, and the options that choose names."""

import collections
import math
import random
import re
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoints import INDEX, assert_holds, assert_no_litter, read_index, shard_files

import shardmesh as sm

FIXTURE = Path(__file__).parents[1] / "data" / "checkpoint-format-2"
WHOLE = np.arange(6 * 4, dtype=np.float32).reshape(6, 4)
ROWS, COLUMNS = sm.Layout("x=2:[x,_]"), sm.Layout("x=4:[_,x]")
VALUES = {
    "none": None,
    "truth": True,
    "integers": [0, -1, 2**63 - 1, -(2**63), 2**63, -(2**200)],
    "reals": (0.1, -0.0, math.inf, 5e-324, complex(-0.0, 2.5)),
    "text": '=1+1 权重\0"\n\ud800',
    "bytes": b"\0\xff",
    "empty": [[], (), {}, "", b""],
    "keys": {0: "int", "a.b": "dotted", "1": "text", -5: {(1, 2): None, 0.5: [1]}},
    "history": [{"loss": 2.5}, ({"loss": 1.5}, 7)],
    "scalars": [np.float32(0.1), np.int64(3), np.float64(2), np.True_],
}


def rows(array=WHOLE):
    return sm.distribute(array, ROWS)


def blank(layout=COLUMNS):
    return sm.zeros(WHOLE.shape, "float32", layout)


def fixture_state():
    tied = rows()
    seed = sm.PerRank(("MT19937", np.arange(3, dtype=np.uint32)))
    return {"model": {"embed": tied, "head": tied}, "values": VALUES, "seed": seed}


def check_fixture(folder):
    state = sm.load(folder, {"model": {"head": COLUMNS}, "values": None, "seed": sm.PerRank()})
    assert repr(state["values"]) == repr(VALUES)
    np.testing.assert_equal(state["seed"].value, fixture_state()["seed"].value)
    np.testing.assert_array_equal(state["model"]["head"].numpy(), WHOLE)


def test_format_2_loads_and_is_still_written(tmp_path):
    check_fixture(FIXTURE)
    sm.save(tmp_path, fixture_state())
    assert read_index(tmp_path)["version"] == 2
    for new, old in zip(shard_files(tmp_path), shard_files(FIXTURE), strict=True):
        assert new.read_bytes() == old.read_bytes()


def test_every_altered_byte_of_the_values_and_the_index_is_found(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    for file in (shard_files(folder)[-1], folder / INDEX):
        intact = file.read_bytes()
        for at, byte in enumerate(intact.rstrip(b"\n") if file.name == INDEX else intact):
            file.write_bytes(intact[:at] + bytes([byte ^ 1]) + intact[at + 1 :])
            with pytest.raises(sm.CheckpointError, match=file.name):
                sm.load(folder, out={"values": None})
        file.write_bytes(intact)
    check_fixture(folder)
    shard_files(folder)[-1].write_bytes(b"")
    [fault] = sm.verify_checkpoint(folder)
    assert "truncated" in fault
    assert_holds(folder, {"model.embed": WHOLE, "model.head": WHOLE})


def test_containers_are_filled_in_place_and_keep_their_types(tmp_path):
    pair = collections.namedtuple("pair", "mean count")
    sm.save(tmp_path, {"a": [rows(), pair(rows(WHOLE + 1), 3)], "b": {0: {"c": rows()}, 30: 1}})
    first, second, third = blank(), blank(), blank()
    inner = collections.OrderedDict({0: types.MappingProxyType({"c": third}), 30: 0})
    state = {"a": [first, pair(second, 0)], "b": inner}
    assert sm.load(tmp_path, out=state) is state
    assert state["a"][0] is first
    assert state["a"][1].count == 3
    assert state["b"] is inner
    assert inner[30] == 1
    for tensor, offset in [(first, 0), (second, 1), (third, 0)]:
        np.testing.assert_array_equal(tensor.numpy(), WHOLE + offset)
    assert list(sm.inspect_checkpoint(tmp_path)) == ["a.0", "a.1.0", "b.0.c"]


def test_a_list_is_a_state_too(tmp_path):
    sm.save(tmp_path, (rows(), 5))
    tensor, number = sm.load(tmp_path, [COLUMNS, 0])
    assert (tensor.numpy().tolist(), number) == (WHOLE.tolist(), 5)


def test_plain_parts_come_back_whole_whatever_stands_for_them(tmp_path):
    loader = {"files": {"b": 2, "a": 1}, "queue": [{"at": 1}, {"at": 2}]}
    sm.save(tmp_path, {"loader": loader, "step": 4})
    for given in (None, {}, {"files": {"a": 0}, "queue": []}, {"queue": [{"at": 0}] * 3}):
        assert sm.load(tmp_path, out={"loader": given}) == {"loader": loader}
    assert sm.load(tmp_path, out={"loader.files.a": 0}) == {"loader.files.a": 1}


def test_random_state_resumes(tmp_path):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    states = [python.getstate(), legacy.get_state(), modern.bit_generator.state]
    sm.save(tmp_path, {"random": sm.PerRank(states)})
    expected = [python.random(), legacy.rand(), modern.random()]
    first, second, third = sm.load(tmp_path, out={"random": sm.PerRank()})["random"].value
    python.setstate(first)
    legacy.set_state(second)
    modern.bit_generator.state = third
    assert [python.random(), legacy.rand(), modern.random()] == expected


def test_tied_tensors_are_stored_once_and_load_under_either_name_or_both(tmp_path):
    tied = rows()
    again = sm.pack(sm.unpack(tied), ROWS)
    sm.save(tmp_path, {"embed": tied, "head": again, "equal": rows()})
    assert [set(safetensors.numpy.load_file(f)) for f in shard_files(tmp_path)] == [
        {"embed", "equal"}
    ] * 2
    assert read_index(tmp_path)["version"] == 1
    for names in (["embed"], ["head"], ["embed", "head"], ["head", "equal"], ["head", "absent"]):
        out = blank()
        sm.load(tmp_path, out=dict.fromkeys(names, out))
        np.testing.assert_array_equal(out.numpy(), WHOLE)
    sm.reshard_checkpoint(tmp_path, tmp_path, sm.Rules({"*": COLUMNS}))
    assert set(safetensors.numpy.load_file(shard_files(tmp_path)[0])) == {"embed", "equal"}
    assert_holds(tmp_path, dict.fromkeys(["embed", "head", "equal"], WHOLE))


def test_sources_that_differ_cannot_fill_one_tensor(tmp_path):
    other = WHOLE.copy()
    other[-1, -1] = 0
    safetensors.numpy.save_file({"embed": WHOLE, "head": other}, tmp_path / "model.safetensors")
    out = blank()
    with pytest.raises(sm.InvalidArgumentError, match="'embed' and 'head' are one tensor here"):
        sm.load(tmp_path, out={"embed": out, "head": out})
    assert not out.numpy().any()


def test_a_lenient_load_reports_the_names_on_either_side(tmp_path):
    sm.save(tmp_path, {"model": {"a": rows(), "old": rows()}, "step": 3, "rate": 0.5})
    state = {"model": {"a": blank(), "new": blank()}, "step": 0, "epoch": 9}
    with pytest.raises(sm.InvalidArgumentError, match="no value 'epoch', nor 1 more"):
        sm.load(tmp_path, out=state)
    assert state["step"] == 0
    with pytest.warns(sm.CheckpointWarning, match=r"2 missing: 'epoch', 'model\.new'; 2 unexp"):
        loaded = sm.load(tmp_path, out=state, strict=False)
    assert (loaded.missing, loaded.unexpected) == (["epoch", "model.new"], ["model.old", "rate"])
    assert (loaded["step"], loaded["epoch"]) == (3, 9)
    assert state["model"]["a"].numpy().any()
    assert not state["model"]["new"].numpy().any()
    with pytest.warns(sm.CheckpointWarning):
        assert list(sm.load(tmp_path, {"model.a": ROWS, "x": ROWS}, strict=False)) == ["model.a"]


def test_select_and_rename(tmp_path, cli):
    folder = tmp_path / "run"
    model = {"h": [{"w": rows()}, {"w": rows(WHOLE + 1)}]}
    sm.save(folder, {"model": model, "optim": {"m": rows()}, "step": 3})
    names = {"select": "model.*", "rename": {"model.h.1.w": "last", "model.*.*": "*_*"}}
    expected = {"h_0.w": WHOLE, "last": WHOLE + 1}
    assert sm.load(folder, sm.Rules({"*": ROWS}), **names).keys() == expected.keys()
    sm.export_safetensors(folder, tmp_path / "hub", **names)
    assert_holds(tmp_path / "hub", expected)
    options = ["--select", "model.*.{0,9}.w, step", "--rename", "model.*=*,step=n"]
    rules = ["--mesh", "x=3", "--rules", '{"*": "[x,_]"}']
    assert "1 tensor and 1 value" in cli.out("reshard", folder, tmp_path / "cut", *options, *rules)
    assert_holds(tmp_path / "cut", {"h.0.w": WHOLE})
    assert sm.load(tmp_path / "cut", out={"n": 0}) == {"n": 3}
    assert cli.json("inspect", tmp_path / "cut")["values"] == ["n"]

    state = {"last": blank(), "optim": {"m": blank()}, "step": 0}
    sm.load(folder, out=state, **names)
    assert state["last"].numpy().all()
    assert not state["optim"]["m"].numpy().any()
    assert state["step"] == 0
    with pytest.raises(sm.InvalidArgumentError, match=r"no tensor 'h_2\.w'"):
        sm.load(folder, {"h_2.w": ROWS}, **names)


def test_scales_go_with_their_weight(tmp_path):
    coded = sm.relayout(rows(), out=sm.empty_quantized(WHOLE.shape, ROWS, "fp8"))
    sm.save(tmp_path, {"a": {"weight": coded}, "b": rows()})
    listed = sm.inspect_checkpoint(tmp_path, select="a.weight", rename={"a.weight": "w"})
    assert list(listed) == ["w", "w_scale_inv"]


def test_bad_state_changes_nothing(tmp_path):
    sm.save(tmp_path, {"model": {"w": rows()}, "step": 1})
    endless = []
    endless.append(endless)

    def save(state):
        return lambda: sm.save(tmp_path, state)

    def load(state=None, **options):
        return lambda: sm.load(tmp_path, out=state or {"step": 0}, **options)

    for message, call in {
        "['a'][1]['b'] must be a DTensor": save({"a": [0, {"b": {1, 2}}]}),
        "['a'].value[0] must be": save({"a": sm.PerRank([object()])}),
        "or contains itself": save({"a": endless}),
        "two parts of the state have the name 'a.b'": save({"a.b": 1, "a": {"b": 2}}),
        "'a': a PerRank cannot hold a distributed": save({"a": sm.PerRank(rows())}),
        "a PerRank inside another": save({"a": sm.PerRank(sm.PerRank(1))}),
        "'a' has tensors under keys that cannot name them": save({"a": {(1, 2): rows()}}),
        "must be a dict by name": save(rows()),
        "ranks has 1, but this job's are 0 to 0": lambda: sm.save(tmp_path, {"a": 1}, ranks=[1]),
        "there are no tensors or values": lambda: sm.save(tmp_path, {}, ranks="all"),
        "'model' has tensors in the checkpoint": load({"model": {}}),
        "it has a plain value of that name": load({"step": blank()}),
        "matches no stored name": load(select="modle.*"),
        "the same number of '*'": load(rename={"model.*": "w"}),
        "would both be named 'step'": load(rename={"model.w": "step"}),
    }.items():
        with pytest.raises(sm.InvalidArgumentError, match=re.escape(message)):
            call()
    assert sm.load(tmp_path, out={"step": 0}) == {"step": 1}
    assert_no_litter(tmp_path)
