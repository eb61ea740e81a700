import itertools
import json
from xml.etree import ElementTree

import pytest

SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter(SVG + "text")]


def tiles(svg):
    """The tooltip, colour and width of each tile."""
    boxes = [box for box in ElementTree.fromstring(svg).iter(SVG + "rect") if len(box)]
    return [(box[0].text[8:], box.get("fill"), int(box.get("width")) + 2) for box in boxes]


def test_an_uneven_layout(cli):
    assert cli.out("show", "x=4,y=2:[x,_]", "--shape", "5,3", "--dtype", "bf16").splitlines() == [
        "layout    x=4,y=2:[x,_]",
        "mesh      8 CPU devices",
        "tensor    bfloat16 (5, 3), 30 B",
        "shards    0 B to 12 B; the largest is 1.6x the mean; 2 empty (6,7)",
        "replicas  2, over y",
        "",
        "  0                                            3",
        "0 ┌────────────────────────────────────────────┐",
        "  │                    0,1                     │",
        "  │                                            │",
        "2 ├────────────────────────────────────────────┤",
        "  │                    2,3                     │",
        "  │                                            │",
        "4 ├────────────────────────────────────────────┤",
        "  │                    4,5                     │",
        "5 └────────────────────────────────────────────┘",
        "rows: dim 0 over x; columns: dim 1, whole",
        "",
        "device  location  ranges       shape   bytes",
        "0       x=0,y=0   [0:2, 0:3]   (2, 3)  12 B",
        "1       x=0,y=1   [0:2, 0:3]   (2, 3)  12 B",
        "2       x=1,y=0   [2:4, 0:3]   (2, 3)  12 B",
        "3       x=1,y=1   [2:4, 0:3]   (2, 3)  12 B",
        "4       x=2,y=0   [4:5, 0:3]   (1, 3)  6 B",
        "5       x=2,y=1   [4:5, 0:3]   (1, 3)  6 B",
        "6       x=3,y=0   [none, 0:3]  (0, 3)  0 B",
        "7       x=3,y=1   [none, 0:3]  (0, 3)  0 B",
    ]


def test_slight_imbalance_fused_ranges_and_empty_shards_are_spelt_out(cli):
    assert "is within 1% of the mean" in cli.out("show", "x=2:[x]", "--shape", "50257")
    fused = cli.out("show", "x=2:[x(segments=4+2),_]", "--shape", "6,3")
    assert "[(2:4, 5:6), 0:3]" in fused
    assert "empty shards: 3" in texts(cli.out("show", "x=4:[x]", "--shape", "5", "--svg", "-"))


def test_json(cli):
    report = cli.json("show", "x=2@GPU(5,3):[x(segments=4+2+1)]", "--shape", "7")
    assert (report["bytes"], report["replicas"], report["empty_shards"]) == (28, 1, 0)
    assert report["imbalance"] == pytest.approx(4 / 3.5)
    assert report["devices"][1] == {
        "device": 3,
        "position": 1,
        "location": [1],
        "name": "/job:localhost/replica:0/task:0/device:GPU:3",
        "ranges": [[[2, 4], [5, 6]]],
        "shape": [3],
        "bytes": 12,
    }


def test_index_agrees_with_the_ranges(cli):
    args = ["show", "x=4,y=2,z=2:[x(segments=5+2,repeat),y]", "--shape", "7,3"]
    held = [
        [[i for start, stop in dim for i in range(start, stop)] for dim in device["ranges"]]
        for device in cli.json(*args)["devices"]
    ]
    for i, j in itertools.product(range(7), range(3)):
        holders = cli.json(*args, "--index", f"{i},{j}")["holders"]
        assert {h["device"]: h["local_index"] for h in holders} == {
            device: [rows.index(i), columns.index(j)]
            for device, (rows, columns) in enumerate(held)
            if i in rows and j in columns
        }
    assert "(6, 0) is on 4 devices" in cli.out(*args, "--index", "6,0")
    for outside in ("7,0", "1"):
        assert "outside shape (7, 3)" in cli.error(*args, "--index", outside)


def test_a_device_has_one_colour_in_every_segment(cli):
    drawn = tiles(cli.out("show", "x=2:[x(segments=4+2+2)]", "--svg", "-"))
    assert [tile[0] for tile in drawn] == ["0", "1"] * 3
    assert [tile[1] for tile in drawn] == [drawn[0][1], drawn[1][1]] * 3
    assert drawn[0][1] != drawn[1][1]
    assert [tile[2] for tile in drawn] == [90, 90, 45, 45, 45, 45]


def test_a_third_split_dimension_is_drawn_in_slices(cli):
    svg = cli.out("show", "x=2,y=2,z=2:[z,_,x,y]", "--shape", "3,5,4,4", "--svg", "-")
    assert {"[0:2, :, :, :]", "[2:3, :, :, :]"} <= set(texts(svg))
    assert [tile[0] for tile in tiles(svg)] == list("02461357")


@pytest.mark.parametrize("columns", [60, 100])
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("x=64,y=64:[x,y]", "65536,65536"),
        ("x=4096:[x]", "1000000"),
        ("x=16,y=16,z=16:[x,y,z]", "64,64,64"),
        ("d=8,x=32,y=16:[x,y(segments=64+32+32)]", "4096,128"),
    ],
)
def test_4096_devices_stay_readable(cli, layout, shape, columns):
    args = ["show", layout, "--shape", shape]
    lines = cli.out(*args, env={"COLUMNS": str(columns)}).splitlines()
    assert len(lines) < 90
    assert max(len(line) for line in lines if "│" in line) <= columns
    assert lines[-1] == "--all lists all 4096 devices"
    svg = cli.out(*args, "--svg", "-")
    assert int(ElementTree.fromstring(svg).get("width")) < 1100
    assert len(svg) < 300_000


def test_all_lists_every_device(cli):
    assert len(cli.out("show", "x=4096", "--all").split("name\n")[1].splitlines()) == 4096


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["x=2,y=3"], "rows: x; columns: y"),
        (["x=2:[]", "--shape", "()"], "0,1"),
        (["x=2:[x,_]", "--shape", "0,3"], "the tensor has no elements"),
        (["x=2:[any,x]"], "rows: dim 0, any; columns: dim 1 over x"),
        (["x=2:[_]{avg:x}"], "each tile is a pending avg over x"),
        (["maximal:true, mesh:GPU:3", "--shape", "2,2"], "3"),
        (["x=8,y=8:[y]"], "0,8..56"),
        (["x=8,y=2,z=8:[y]"], "0 +63"),
        (["empty_layout"], "there are no devices"),
    ],
)
def test_special_cases_draw(cli, args, expected):
    assert expected in cli.out("show", *args, env={"COLUMNS": "120"})
    assert expected in texts(cli.out("show", *args, "--svg", "-"))


def test_names_stay_text(cli):
    name = "</text><script>&amp;\"'\\"
    layout = f"{json.dumps(name)}=2:[{json.dumps(name)}]"
    svg = cli.out("show", layout, "--svg", "-")
    assert "<script" not in svg
    assert texts(svg)[0] == layout
    assert cli.json("show", layout)["layout"]["splits"] == [[name]]
    assert "\ufffd" in texts(cli.out("show", '"\uffff"=2', "--svg", "-"))[0]
