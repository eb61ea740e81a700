from xml.etree import ElementTree

import pytest

import shardmesh as sm


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_values_show_as_pictures():
    layout = sm.Layout("x=2,y=2:[x,_]")
    assert texts(layout.mesh._repr_svg_())[:5] == ["x=2,y=2", "0", "1", "2", "3"]
    assert texts(layout._repr_svg_())[:3] == ["x=2,y=2:[x,_]", "0,1", "2,3"]
    assert texts(layout.to_svg((5, 7)))[3:8] == ["0", "7", "0", "3", "5"]
    assert sm.empty((5, 7), "int8", layout)._repr_svg_() == layout.to_svg((5, 7))
    with pytest.raises(sm.InvalidArgumentError, match="has rank 1"):
        layout.to_svg((5,))


def test_a_plan_shows_as_a_picture():
    plan = sm.plan((4, 4), "float32", sm.Layout("x=2:[x,_]"), sm.Layout("x=2:[_,x]"), hosts=2)
    assert plan._repr_svg_() == plan.to_svg()
    shown = set(texts(plan.to_svg()))
    assert {"from x=2:[x,_]", "to x=2:[_,x]", "from host to host: up to 16 B"} <= shown
