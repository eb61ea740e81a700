"""Text as logs print it, with the shape, dtype and mesh that it states."""

import numpy as np
import pytest
from ranks import run_ranks

import shardmesh as sm

AB = sm.Mesh("a=2,b=2")


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("Spec((Shard(dim=1), Replicate()) on (6, 10))", "[_,a]"),
        ("Spec(RS(1) on (6, 10))", "[_,b]"),
        ("Spec(S(0)R on unknown shape)", "[a]"),
        ("Spec(unknown dtypeunknown shape(S(0)[1]S(0)[0]))", "[b*a]"),
        ("Spec(f32[](RP(sum)))", "[]{sum:b}"),
        ("Spec(f32[6, 10](S(0)R)) on DeviceMesh((a=2, b=2), 'cpu', stride=(2, 1))", "[a,_]"),
        ("Spec(S(0)R on (6,)) on DeviceMesh((a=2, b=2), device: 'cpu', stride: (2, 1))", "[a]"),
        ("ShapedArray(float32[4@a,6]{U:b})", "[a,_]{sum:b}"),
        ("f32[4,6]{U:(a,b)}", "[_,_]{sum:a,b}"),
        ('#sdy.sharding_per_value<[<@m, [{}, {"a"}]>]>', "[_,a]"),
        (
            "GSPMDSharding({devices=[2,1,2]<=[4] last_tile_dim_replicate}, memory_kind=device)",
            "[a,_]",
        ),
        ('{"splits": [["a",], [], /* ] */ ], "partial": {"axes": ["b"],},\n}', "[a,_]{sum:b}"),
    ],
)
def test_python_and_the_command_read_it(cli, text, layout):
    assert sm.read_layout(text, AB) == sm.Layout(f"a=2,b=2:{layout}")
    assert cli.json("check", text, "--mesh", "a=2,b=2")["short"] == f"a=2,b=2:{layout}"


def test_python_writes_the_notations_and_reads_meshes():
    layout = sm.Layout("a=2,b=2:[b*a,_]")
    for notation in ("short", "proto", "json", "torch", "jax", "hlo", "shardy"):
        assert sm.read_layout(sm.write_layout(layout, notation), AB, shape=(8, 3)) == layout
    assert sm.read_mesh("Mesh('a': 2, 'b': 2)") == AB
    with pytest.raises(sm.InvalidArgumentError, match="the text has mesh a=4"):
        sm.read_layout("a=4:[a]", AB)


@pytest.mark.parametrize(
    ("source", "target", "same"),
    [
        ("{devices=[6,1]<=[6]}", "{devices=[2,3]<=[6]}", ["x=6:[x,_]", "x=2,y=3:[x,y]"]),
        ("{replicated}", "{devices=[1,2]<=[2]}", ["x=2:[_,_]", "[_,x]"]),
        ("{maximal device=0}", "{devices=[1,2]<=[2]}", ["x=1:[_,_]", "x=2:[_,x]"]),
        ("{devices=[1,2]<=[2]}", "{replicated}", ["x=2:[_,x]", "[_,_]"]),
        ("P('x')", "x=2:[_,x]", ["x=2:[x,_]", "[_,x]"]),
    ],
)
def test_a_plan_finds_the_devices_on_either_side(cli, source, target, same):
    ours, expected = (cli.json("plan", *s, "--shape", "12,12") for s in ([source, target], same))
    assert ours["lower_bound"] == expected["lower_bound"]


def test_a_plan_takes_the_shape_and_the_dtype_from_the_text(cli):
    sides = "Spec(bf16[12, 40](S(0)R))", "Spec(bf16[12, 40](RS(1)))", "--mesh", "a=2,b=2"
    flags = "--shape", "12,40", "--dtype", "bfloat16"
    assert cli.json("plan", *sides) == cli.json("plan", "a=2,b=2:[a,_]", "[_,b]", *flags)
    assert cli.json("plan", *sides, *flags) == cli.json("plan", *sides)


def test_a_type_of_jax_must_divide_as_its_spec_must(cli):
    expected = cli.error("check", "P('x')", "--mesh", "x=2", "--shape", "7,2")
    assert cli.error("check", "f32[7@x,2]", "--mesh", "x=2") == expected


def test_an_instruction_may_have_the_shape_of_a_shard(cli):
    text = "%p = f32[4,8] parameter(0), sharding={devices=[2,1]<=[2]}"
    for shape in ("4,8", "8,8"):
        assert cli.json("check", text, "--shape", shape)["valid"]
    assert "the text has shape (4, 8)" in cli.error("check", text, "--shape", "16,8")


SPEC = "Spec(bf16[6, 10](S(0))) on DeviceMesh((dp=2), 'cuda', stride=(1,))"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", SPEC, "--shape", "6,12"], "has shape (6, 10), but shape (6, 12) is given"),
        (["check", SPEC, "--rank", "3"], "but rank 3 is given"),
        (["check", SPEC, "--mesh", "dp=4"], "has mesh dp=2@GPU, but mesh dp=4 is given"),
        (
            ["plan", SPEC, "[_,_]", "--dtype", "f32"],
            "SRC has dtype bfloat16, but --dtype has float32",
        ),
        (["plan", SPEC, "Spec(f32[6, 10](R))"], "DST has dtype float32, but SRC has bfloat16"),
        (["plan", SPEC, "Spec(bf16[6, 9](R))"], "has shape (6, 9)"),
        (["plan", SPEC, SPEC, "--mesh", "dp=3"], "but mesh dp=3 is given"),
        (["check", "#sdy.sharding_per_value<[<@m, []>, <@m, []>]>", "--mesh", "a=2"], "several"),
    ],
)
def test_a_contradiction_is_an_error(cli, arguments, message):
    assert message in cli.error(*arguments)


def print_with_pytorch():
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    printed = []
    for layout, placements in {
        "[a,_]": [Shard(0), Replicate()],
        "[_,b]{sum:a}": [Partial(), Shard(1)],
        "[a*b,_]": [Shard(0), Shard(0)],
        "[b*a,_]": [_StridedShard(0, split_factor=2), Shard(0)],
    }.items():
        tensor = DTensor.from_local(torch.zeros(2, 2), mesh, placements)
        printed += [
            (text, layout) for text in (str(tensor._spec), repr(tensor._spec), repr(tensor))
        ]
    return printed


def test_what_the_installed_pytorch_prints():
    pytest.importorskip("torch")
    for text, layout in run_ranks(print_with_pytorch, 1, launcher="directory")[0]:
        assert sm.read_layout(text, AB, rank=2) == sm.Layout(f"a=2,b=2:{layout}"), text


def print_with_jax():
    import jax
    from jax._src.sharding_impls import GSPMDSharding

    jax.config.update("jax_num_cpu_devices", 4)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), explicit, devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, jax.P(None, ("b", "a")))
    kind = jax.typeof(jax.device_put(np.zeros((3, 8), np.float32), sharding))
    general = GSPMDSharding(list(mesh.devices.flat), sharding._to_xla_hlo_sharding(2))
    return [str(kind), *map(repr, (kind, sharding, sharding.spec, general))]


def test_what_the_installed_jax_prints():
    pytest.importorskip("jax")
    for text in run_ranks(print_with_jax, 1, launcher="directory")[0]:
        assert sm.read_layout(text, AB, shape=(3, 8)) == sm.Layout("a=2,b=2:[_,b*a]"), text
