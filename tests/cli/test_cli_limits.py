"""A list that no layout could need is refused as it is read, and not once it has been stored."""

import pytest

LONG = 2**20 + 1
MESHES = 'sdy.mesh @a = <["x"=2]>\nsdy.mesh @b = <["x"=1048576]>\n'


@pytest.mark.parametrize(
    ("before", "item", "count", "after", "message"),
    [
        ("P((", "'x',", 200, "))", "too long"),
        ("P(None, unreduced={", "'x',", 200, "})", "too long"),
        ("NamedSharding(mesh=Mesh(", "'x': 1, ", 200, "), spec=P())", "too long"),
        ("DeviceMesh((", "a=1, ", 200, "), 'cuda') [Shard(0)]", "too long"),
        ("DeviceMesh('cuda', [", "[0,0],", LONG // 2 + 1, "]) [Shard(0)]", "too many ranks"),
        ("{devices=[2,1]<=[2] last_tile_dims={", "replicated,", 200, "}}", "too long"),
        ("#sdy.sharding<@mesh, [", "{},", 200, "{}]>", "too long"),
        ("#sdy.sharding<@mesh, [{", '"x",', 200, "}]>", "too long"),
        ("#sdy.sharding<mesh<[", '"x"=1,', 200, "]>, [{}]>", "too long"),
        ("", MESHES, 1, "#sdy.sharding<@a, [{}]>", "devices in all"),
        ('{"splits": [', "[],", 5000, "[]]}", "more entries than any layout"),
        ('{"mesh": {"global_device_ids": [', "0,", LONG, "0]}}", "more entries than any layout"),
    ],
)
def test_an_endless_list_is_cut_short(cli, before, item, count, after, message):
    text = (before + item * count + after).encode()
    assert message in cli.error("convert", "-", "--to", "short", "--mesh", "x=2", stdin=text)
