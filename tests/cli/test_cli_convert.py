"""`convert` and `check`. tests/notation runs the recorded rows through the same code."""

import json
import subprocess

import pytest

MESH = ["--mesh", "x=2,y=4"]


@pytest.mark.parametrize(
    ("layout", "notation", "text"),
    [
        ("[y*x,_]", "torch", "(_StridedShard(dim=0, sf=4), Shard(dim=0))"),
        ("[_,x]{prod:y}", "torch", "(Shard(dim=1), Partial(product))"),
        ("[y(segments=8+8+8),_]", "torch", "(Replicate(), _StridedShard(dim=0, sf=3))"),
        ("[y*x,_]", "jax", "P(('y', 'x'), None)"),
        ("[x,_]{sum:y}", "jax", "P('x', None, unreduced={'y'})"),
        ("[y,x]", "hlo", "{devices=[4,2]<=[2,4]T(1,0)}"),
        ("[_,_]", "hlo", "{replicated}"),
        ("[_,_]{sum:x,y}", "hlo", "{unreduced}"),
        (
            "[_,_]{sum:y}",
            "hlo",
            "{devices=[1,1,4,2]<=[2,4]T(1,0) last_tile_dims={unreduced, replicated}}",
        ),
        (
            "[x,_]{sum:y}",
            "shardy",
            'sdy.mesh @mesh = <["x"=2, "y"=4]>\n#sdy.sharding<@mesh, [{"x"}, {}], unreduced={"y"}>',
        ),
        (
            "[x(block=2),_]",
            "json",
            '{"mesh": {"axes": [{"name": "x", "size": 2}, {"name": "y", "size": 4}], '
            '"device_type": "CPU"}, "splits": [{"axes": ["x"], "block": 2}, []]}',
        ),
    ],
)
def test_both_ways(cli, layout, notation, text):
    options = [*MESH, "--shape", "24,8"]
    assert cli.run("convert", layout, "--to", notation, *options) == (0, text + "\n", "")
    assert cli.out("convert", text, "--to", "short", *options) == f"x=2,y=4:{layout}\n"


@pytest.mark.parametrize("notation", ["tf", "short", "proto", "json"])
@pytest.mark.parametrize("text", ["x=2,y=4@GPU:[y,any]", "x=2,y=2@GPU(3,1,2,0)"])
def test_lossless_notations(cli, notation, text):
    result = cli.json("convert", text, "--to", notation)
    assert (result["from"], result["to"]) == ("short", notation)
    assert cli.json("check", result["text"])["short"] == text


@pytest.mark.parametrize("text", ["x=2:[x,_]", "x=2", '"CPU:0"', '"CPU:0":single'])
def test_proto_as_bytes(cli, text):
    args = ["convert", text, "--to", "proto"]
    raw = subprocess.check_output([cli.path, *args, "--binary"])
    assert raw.hex() == cli.out(*args).strip()
    assert cli.json("check", "-", stdin=raw)["short"] == text
    assert cli.json("check", raw.hex("\n", 7).upper())["short"] == text
    assert "odd number of hex digits" in cli.error("check", raw.hex()[:-1])


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("[Shard(-1), Replicate()]", "x=2,y=4:[_,x]"),
        ("RS(1)", "x=2,y=4:[_,y]"),
        ("(R, P(max))", "x=2,y=4:[_,_]{max:y}"),
        ("placements=(Partial('avg'), Shard(dim=0))", "x=2,y=4:[y,_]{avg:x}"),
        (
            "DTensor(local_tensor=tensor([[1., 2.]]), device_mesh=DeviceMesh((a=2, b=2), 'cuda', "
            "stride=(1, 2)), placements=(Shard(dim=0), Shard(dim=1)))",
            "a=2,b=2@GPU(0,2,1,3):[a,b]",
        ),
        ("jax.sharding.PartitionSpec('y')", "x=2,y=4:[y,_]"),
        ("P()", "x=2,y=4:[_,_]"),
        (
            "NamedSharding(mesh=Mesh('a': 2, axis_types=(Auto,)), spec=PartitionSpec(None, 'a'), "
            "memory_kind=device)",
            "a=2:[_,a]",
        ),
        ("sharding={devices=[2,4]0,1,2,3,4,5,6,7}", "x=2,y=4:[x,y]"),
        (
            'mhlo.sharding = "{devices=[1,4,2]<=[2,4]T(1,0) last_tile_dim_replicate}"',
            "x=2,y=4:[_,y]",
        ),
        ("{maximal device=3}", '"/job:localhost/replica:0/task:0/device:CPU:3":single'),
        ('<@mesh, [{"y"}p1, {}], replicated={"x"}>', "x=2,y=4:[y,_]"),
        ('#sdy.sharding<mesh<["a"=2], device_ids=[1, 0]>, [{}, {"a"}]>', "a=2@CPU(1,0):[_,a]"),
        (
            '{"mesh": {"axes": [{"name": "a", "size": 2}], "device_type": "gpu"}, '
            '"splits": [[], "a"]}',
            "a=2@GPU:[_,a]",
        ),
        ('{"splits": ["y", null]}', "x=2,y=4:[y,_]"),
    ],
)
def test_other_spellings(cli, text, layout):
    assert cli.json("check", text, *MESH, "--shape", "8,8")["short"] == layout


def test_hlo_without_a_mesh_gets_one_that_fits(cli):
    assert cli.json("check", "{devices=[4,2]<=[2,4]T(1,0)}")["short"] == "a0=2,a1=4:[a1,a0]"
    assert cli.json("check", "{devices=[2,2]0,3,1,2}")["short"] == "a0=2,a1=2@CPU(0,3,1,2):[a0,a1]"


def test_xla_keeps_its_own_rule_for_uneven_sizes(cli):
    report = cli.json("show", "{devices=[4]<=[4]}", "--mesh", "x=2,y=2", "--shape", "10")
    assert [device["shape"] for device in report["devices"]] == [[3], [3], [3], [1]]


def test_single_devices_and_odd_names(cli):
    single = "maximal:true, mesh:/job:localhost/replica:0/task:0/device:CPU:3"
    for layout, notations in [(single, ["hlo", "shardy"]), (r'"é\"\\"=2:["é\"\\"]', ["shardy"])]:
        for notation in notations:
            text = cli.out("convert", layout, "--to", notation)
            assert cli.json("check", text)["short"] == cli.json("check", layout)["short"]


def test_device_ids(cli):
    args = ["convert", "x=2@GPU(1,0):[x]", "--to", "hlo"]
    assert cli.run(*args, "--device-ids") == (0, "{devices=[2]1,0}\n", "")
    assert "order of the devices does not show" in cli.run(*args)[2]


@pytest.mark.parametrize(
    ("args", "note"),
    [
        (["x=2,y=2:[x*y]", "--to", "hlo"], "holds where 4 divides dimension 0"),
        (["x=2,y=2:[y*x]", "--to", "torch"], "give the shape"),
        (["S(0)R", *MESH, "--to", "short"], "1 is assumed"),
        (["x=2:[x]", *MESH, "--to", "short"], "--mesh is not used"),
    ],
)
def test_assumptions_are_noted(cli, args, note):
    code, _, err = cli.run("convert", *args)
    assert code == 0
    assert note in err


def test_the_order_can_be_stated(cli):
    args = ["check", "[_StridedShard(0, 2), Shard(0)]", "--mesh", "x=4,y=2", "--shape", "9,3"]
    assert "fully_shard and distribute_tensor" in cli.error(*args)
    assert cli.json(*args, "--order", "fully_shard")["short"] == "x=4,y=2:[y*x,_]"


@pytest.mark.parametrize(
    ("layout", "notation", "shape", "reason"),
    [
        ("x=2,y=2:[x*y]", "tf", "8", "one axis on a dimension"),
        ("x=2,y=2:[x*y]", "hlo", "10", "relayout to x*y(flat) first"),
        ("x=2,y=2:[x*y(flat)]", "torch", "10", "relayout to x*y first"),
        ("x=4:[x]", "jax", "10", "4 does not divide dimension 0"),
        ("x=2:[x(segments=4+2+2)]", "torch", "8", "fused segments"),
        ("x=2:[x(sizes=1+3)]", "shardy", "4", "ceil-sized"),
        ("x=2:[_]{max:x}", "jax", "4", "only a sum"),
        ("x=2:[x(block=4)]", "jax", None, "give the shape"),
        ("x=2:[any]", "hlo", None, "no wildcards"),
        ("x=2:[match]", "shardy", None, "'match'"),
        ("maximal:true, mesh:CPU:0", "torch", None, "no mesh axes"),
    ],
)
def test_what_cannot_be_written_says_why(cli, layout, notation, shape, reason):
    message = cli.error("convert", layout, "--to", notation, *(["--shape", shape] if shape else []))
    assert "cannot express" in message
    assert reason in message


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        ("[Shard(0)]", "1 placements for 2 axes"),
        ("[Partial(sum), Partial(max)]", "two kinds"),
        ("[Shard(-1), Replicate()]", "give the shape"),
        ("[Replicate(), _StridedShard(0, sf=3)]", "give the shape"),
        ("{devices=[4,2]<=[8]}", "do not follow whole axes"),
        ("{devices=[4]<=[4]}", "has 8"),
        ("{devices=[8]0,1,2,3,4,5,6,6}", "device 7"),
        ("{{replicated}, {replicated}}", "tuple"),
        ("{manual}", "no other kind"),
        ('{"splits": [], "splits": []}', "given twice"),
        ('{"splits": [{"axes": ["x"], "blok": 2}]}', "did you mean 'block'?"),
        ('{"splits": [{"axes": ["x"], "block": 2.5}]}', "splits[0].block must be a whole number"),
        ('{"splits": ' + "[" * 10000, "nested more deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_read_says_why(cli, text, reason):
    assert reason in cli.error("check", text, *MESH)


@pytest.mark.parametrize(
    "text", ["[Shard(2), Replicate()]", "[Shard(-3), Replicate()]", "P(None, None, 'x')"]
)
def test_a_dimension_that_the_shape_lacks_gives_the_least_rank(cli, text):
    error = cli.error("check", text, *MESH, "--shape", "8,8")
    assert "needs a rank of at least 3, but the tensor has rank 2" in error


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("data=2,model=4:[data,", "modle]", "did you mean 'model'?"),
        ('"é"=2:["é",', '"é"]', "used twice"),
        ("[x(", "blok=2)]", "expected flat"),
        ("x=2,y=", "0", "1 or more"),
        ("x=2,", '"y=2:[x]', "never closed"),
        ("sharding_specs:x,", "z, mesh:|x=2|*CPU", "no axis 'z'"),
        ("P('x', '", "yy')", "did you mean 'y'?"),
        ("[Shard(0), ", "MaskPartial(sum)]", "no other converts"),
        ("{devices=[2,4]", "<=[4]}", "4 devices are given for 8 tiles"),
        ('#sdy.sharding<@mesh, [{"y"', ":(1)2}]>", "sub-axes"),
        ('#sdy.sharding<@mesh, [{"y", ', "?}]>", "open dimension"),
        ('{"splits": ', "]}", "unexpected ']'"),
    ],
)
def test_the_caret_is_under_the_fault(cli, before, after, cause):
    first, text, caret = cli.error("check", f" '{before}{after}'\n", *MESH).splitlines()
    assert cause in first
    assert (text, caret) == (f"  {before}{after}", " " * (2 + len(before)) + "^")


def test_a_fault_deep_in_long_text_is_shown_with_its_surroundings(cli):
    ids = ",".join(map(str, range(999)))
    _, text, caret = cli.error("check", f"|x=1000|{ids},\x1b!||").splitlines()
    assert text.startswith("  ...")
    assert text[len(caret) - 5 :] == "998,?!||"


def test_check_as_json(cli):
    valid = {"valid": True, "kind": "mesh", "notation": "short", "short": "x=2"}
    assert cli.json("check", "x=2") == valid
    code, out, err = cli.run("check", "'x=2:[y]'", "--json")
    verdict = json.loads(out)
    assert (code, verdict["valid"], verdict["text"], verdict["offset"]) == (1, False, "x=2:[y]", 5)
    assert verdict["error"] in err
    assert not json.loads(cli.run("check", "-", "--json", stdin=b"x=2:[\xff]")[1])["valid"]


def test_a_damaged_proto_gets_one_error(cli):
    assert len(cli.error("check", "0a031201ff").splitlines()) == 1


def test_thousands_of_ranges_survive_json(cli):
    ranges = [[[k, k + 1] for k in range(piece, 6000, 2)] for piece in (0, 1)]
    given = {"mesh": "x=2", "splits": [{"axes": ["x"], "ranges": ranges}]}
    written = cli.out("convert", "-", "--to", "json", stdin=json.dumps(given).encode())
    assert json.loads(written)["splits"] == given["splits"]
