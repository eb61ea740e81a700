"""The cyclic and zigzag rules, explicit ranges, and a block for each segment."""

import json
import pickle

import numpy as np
import pytest

import shardmesh as sm

MESH = sm.Mesh("x=2")
CASES = [
    ({"rule": "cyclic", "block": 3}, "x(cyclic,block=3)", [[(0, 3), (6, 8)], [(3, 6)]]),
    ({"rule": "zigzag"}, "x(zigzag)", [[(0, 2), (6, 8)], [(2, 6)]]),
    (
        {"rule": "zigzag", "segments": [4, 4]},
        "x(zigzag,segments=4+4)",
        [[(0, 1), (3, 5), (7, 8)], [(1, 3), (5, 7)]],
    ),
    (
        {"ranges": [[(1, 2), (5, 8)], [(0, 1), (2, 5)]]},
        "x(ranges=1:2+5:8/0:1+2:5)",
        [[(1, 2), (5, 8)], [(0, 1), (2, 5)]],
    ),
    ({"ranges": [[], [(0, 3), (3, 3), (3, 8)]]}, "x(ranges=0:0/0:8)", [[], [(0, 8)]]),
    (
        {"segments": [6, 2], "block": [2, 1]},
        "x(block=2+1,segments=6+2)",
        [[(0, 4), (6, 7)], [(4, 6), (7, 8)]],
    ),
]


@pytest.fixture(params=CASES, ids=[case[1] for case in CASES])
def case(request):
    options, text, ranges = request.param
    return sm.Layout([sm.Split("x", **options)], MESH), text, ranges


def test_the_ranges_are_as_stated(case):
    layout, _, ranges = case
    assert [layout.shard_ranges([8], p)[0] for p in range(2)] == ranges


def test_every_form_reads_back(case, cli):
    layout, text, _ = case
    assert layout.to_short_string() == f"x=2:[{text}]"
    for form in (layout.to_short_string(), layout.to_string(), layout.as_proto()):
        assert sm.Layout(form) == layout
    for value in (layout, layout.splits[0]):
        assert pickle.loads(pickle.dumps(value)) == value
    written = cli.out("convert", layout.to_short_string(), "--to", "json")
    assert sm.Layout(cli.out("convert", written, "--to", "short").strip()) == layout


def test_tensorflow_is_refused_it(case):
    layout, _, _ = case
    assert layout.to_string().startswith("shardmesh:")
    assert layout.as_proto().type == layout.as_proto().EXTENDED
    with pytest.raises(sm.InvalidArgumentError, match="TensorFlow"):
        layout.sharding_specs  # noqa: B018


def test_it_is_drawn(case, cli):
    layout, _, ranges = case
    shown = cli.json("show", layout.to_short_string(), "--shape", "8")
    assert [device["ranges"][0] for device in shown["devices"]] == json.loads(json.dumps(ranges))
    assert sm.zeros([8], layout=layout)._repr_svg_().count("<rect") >= sum(map(len, ranges))
    assert "<svg" in layout._repr_svg_()


def test_it_is_saved_and_loaded(case, tmp_path):
    layout, _, _ = case
    sm.save(tmp_path, {"v": sm.distribute(np.arange(8), layout)})
    for target in (layout, sm.Layout("x=3:[x(cyclic)]")):
        assert sm.load(tmp_path, {"v": target})["v"].numpy().tolist() == list(range(8))


def test_random_values_and_sparse_entries_land_in_their_places(case):
    layout, _, _ = case
    made = [sm.random_uniform([8], seed=1, layout=each) for each in (layout, sm.Layout("x=1:[_]"))]
    np.testing.assert_array_equal(made[0].numpy(), made[1].numpy())
    sparse = sm.distribute_sparse(np.arange(8)[:, None], np.arange(1.0, 9), [8], layout)
    assert sparse.to_dense().numpy().tolist() == list(range(1, 9))


def test_a_cyclic_layout_costs_nothing_for_its_size():
    layout = sm.Layout("x=3,y=2:[x(cyclic),y(cyclic,block=64)]")
    shape = (2**40, 2**16 + 1)
    assert layout.shard_shape(shape, 0) == (2**40 // 3 + 1, 2**15 + 1)
    plan = sm.plan(shape, "int8", layout, sm.Layout("x=3,y=2:[x(cyclic),_]"))
    assert plan.bytes_received[0] == (2**40 // 3 + 1) * 2**15
    with pytest.raises(sm.InvalidArgumentError, match="can be listed"):
        layout.shard_ranges(shape, 0)


def test_a_million_blocks_make_a_small_index(tmp_path):
    layout, shape = sm.Layout("x=2,y=2:[x(cyclic),y(cyclic)]"), (1_000_003, 5)
    tensor = sm.random_uniform(shape, seed=3, layout=layout)
    expected = sm.random_uniform(shape, seed=3, layout=sm.Layout("x=1:[_,_]")).numpy()
    sm.save(tmp_path, {"v": tensor})
    assert (tmp_path / "shardmesh.index.json").stat().st_size < 10_000
    np.testing.assert_array_equal(sm.load(tmp_path, {"v": layout})["v"].numpy(), expected)


def test_equal_segments_plan_as_a_cyclic_layout_does():
    spelt = sm.Layout([sm.Split(axis, segments=[128] * 320) for axis in "xy"], sm.Mesh("x=2,y=2"))
    cyclic = sm.Layout("x=2,y=2:[x(cyclic,block=64),y(cyclic,block=64)]")
    assert sm.Layout(spelt.as_proto()) == sm.Layout(spelt.to_string()) == spelt
    assert sm.plan((40960, 40960), "float32", spelt, cyclic).bytes_received == [0] * 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ranges": [[(0, 5)], [(4, 8)]]}, "4:8 of piece 1 overlaps 0:5 of piece 0"),
        ({"ranges": [[(0, 3)], [(4, 8)]]}, "gap at 3:4"),
        ({"ranges": [[(1, 3)], [(3, 8)]]}, "gap at 0:1"),
        ({"ranges": [[(6, 8), (0, 2)], [(2, 6)]]}, "piece 0 has 0:2 after 6:8"),
        ({"ranges": [[(4, 0)], [(4, 8)]]}, "the range 4:0"),
        ({"ranges": [[(0, 8)]]}, "1 lists of ranges are given, but x makes 2 pieces"),
        ({"ranges": [[(0, 4)], [(4, 9)]]}, "size 8, but the ranges .* add up to 9"),
        ({"ranges": [(0, 4), (4, 8)]}, r"\(start, stop\) pairs for each piece"),
        ({"ranges": [[(0, 4, 1)], []]}, r"holds \(0, 4, 1\)"),
        ({"ranges": [[(0, 4)], [(4, 8)]], "block": 2}, "no other option"),
        ({"segments": [4, 4], "block": [2, 2, 2]}, "3 blocks for 2 segments"),
        ({"segments": [4, 4], "block": [2, 0]}, "block is 0"),
        ({"rule": "cyclic", "repeat": True}, "repeat cannot go with the rule 'cyclic'"),
        ({"rule": "zigzag", "segments": [6, 2]}, "4 equal chunks, but its size is 6"),
        ({"rule": "zigzag", "block": 3}, "whole blocks of 3, but its size is 8"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(options, reason):
    with pytest.raises(sm.InvalidArgumentError, match=reason):
        sm.zeros([8], layout=sm.Layout([sm.Split("x", **options)], MESH))
