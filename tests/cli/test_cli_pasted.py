import pytest

SHORT = "x=2,y=4:[x,_]"
TF = "sharding_specs:x,unsharded, mesh:|x=2,y=4|*CPU"


@pytest.mark.parametrize("clean", [SHORT, TF])
@pytest.mark.parametrize(
    "form",
    [
        "  {}\t",
        "{}\r\n",
        "\ufeff{}\n",
        "'{}'",
        '"{}",',
        '"{}\\n"',
        "\u201c{}\u201d",
        "\u00a0{}\u200b",
        "`{}`",
        "<Layout {}>",
        "# from the log\n// rank 0\n{}",
        "```text\r\n{}\r\n```",
        "Layout.from_string({})",
        "dtensor.Layout.from_string('{}')",
        "sm.Layout('{}')",
    ],
)
def test_wrapped_layouts(cli, clean, form):
    assert cli.json("check", form.format(clean))["short"] == cli.json("check", clean)["short"]


@pytest.mark.parametrize(
    "text",
    [
        "sharding_specs: x, unsharded,  mesh: | x = 2, y = 4 | *CPU",
        "sharding_specs:x,unsh\n  arded,\nmesh:|x=2,y=4|*CPU",
    ],
)
def test_tensorflow_text_with_spaces_or_wrapped_lines(cli, text):
    assert cli.json("check", text) == cli.json("check", TF)


@pytest.mark.parametrize(
    ("printout", "splits"),
    [
        ("Spec(f32[8, 4](S(0)R))", "[x,_]"),
        ("Spec(bf16[8, 4, 2](P(sum)S(1)))", "[_,y,_]{sum:x}"),
        ("Spec(f32[](RR))", "[]"),
        ("Spec(f32[8](S(0)[0]S(0)[1]))", "[x*y]"),
        ("Spec(f32[8](S(0)[1]S(0)[0]))", "[y*x]"),
        ("Spec(f32[8, 8](_S(0, 4)S(0)[0]))", "[y*x,_]"),
        ("float32[8@(y,x),4]", "[y*x,_]"),
        ("bf16[8,4@y]", "[_,y]"),
        ("[('y', 'x'), None]", "[y*x,_]"),
        ("['unsharded', 'y']", "[_,y]"),
        ("<DTensor float32 (8,) as x=2,y=4:[y]>", "[y]"),
        ("<DTensor float32 (8,) as  x=2,y=4:[y] >", "[y]"),
        (r'{devices=[2,4]<=[8] metadata={op_name="a\n}\""}}', "[x,y]"),
        ('  %p = f32[4,2] parameter(0), sharding={devices=[2,4]<=[8]}, metadata={a="b"}', "[x,y]"),
        ("ROOT c = f32[2,4] copy(p), sharding={devices=[4,2]<=[2,4]T(1,0)}", "[y,x]"),
    ],
)
def test_layouts_within_printouts(cli, printout, splits):
    assert cli.json("check", printout, "--mesh", "x=2,y=4")["short"] == "x=2,y=4:" + splits


@pytest.mark.parametrize(
    "printout",
    [
        "<DTensor f32 (8,) as |x >",
        "f32[8,4]",
        "f32[8@x,4]{V:y}",
        "Spec(f32[8](_S(0, 4)[0]S(0)[1]))",
    ],
)
def test_printouts_that_would_be_misread_are_refused(cli, printout):
    cli.error("check", printout, "--mesh", "x=2,y=4")


@pytest.mark.parametrize(
    "mesh",
    ["[('x', 2), ('y', 4)]", "OrderedDict([('x', 2), ('y', 4)])", "OrderedDict({'x': 2, 'y': 4})"],
)
def test_meshes_as_python_prints_their_shapes(cli, mesh):
    assert cli.json("check", "[y]", "--mesh", mesh)["short"] == "x=2,y=4:[y]"


@pytest.mark.parametrize("count", ["8", "16", "128"])
def test_a_count_of_devices_is_not_taken_for_a_proto(cli, count):
    assert "expected a mesh such as 'x=2,y=4'" in cli.error("check", "[x]", "--mesh", count)


def test_a_space_inside_a_number_is_not_closed_up(cli):
    assert "^" in cli.error("check", "sharding_specs:x, mesh:|x=1 6|*CPU")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_files_and_standard_input(cli, tmp_path, encoding):
    text = '"é😀"=2:["é😀"]'
    content = (("\ufeff" if "16" in encoding else "") + text + "\r\n").encode(encoding)
    (tmp_path / "a b.txt").write_bytes(content)
    assert cli.json("check", f"@{tmp_path}/a b.txt")["short"] == text
    assert cli.json("check", "-", stdin=content)["short"] == text


@pytest.mark.parametrize(
    "shape",
    [
        "8,4",
        "8x4",
        "8 X 4",
        "8\u00d74",
        "8 4",
        "(8, 4)",
        "[8, 4]",
        "torch.Size([8, 4])",
        "TensorShape([8, 4])",
        "shape=(8, 4),",
        "'8,4'\r\n",
    ],
)
def test_shapes(cli, shape):
    assert cli.json("show", SHORT, "--shape", shape)["shape"] == [8, 4]


def test_shapes_of_low_rank(cli):
    assert cli.json("show", "x=2:[x]", "--shape", "(8,)")["shape"] == [8]
    assert cli.json("show", "x=2:[]", "--shape", "torch.Size([])")["shape"] == []
    assert cli.json("show", "x=2:[x,_]", "--shape", "0x4")["shape"] == [0, 4]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("(None, 4)", "unknown"),
        ("[-1, 4]", "unknown"),
        ("1,024", "not 1,024"),
        ("8.5,4", "expected a size"),
        ("8x", "expected a size"),
        ("(8, 4]", "expected a size"),
        ("8,,4", "expected a size"),
        ("8", "has rank 1"),
        ("99999999999999999999,1", "overflows"),
        ("4294967296,4294967296", "overflows"),
    ],
)
def test_bad_shapes(cli, shape, message):
    assert message in cli.error("show", SHORT, "--shape", shape)


def test_a_shape_is_not_shown_as_if_it_were_a_layout(cli):
    lines = cli.error("show", SHORT, "--shape", "['x', None]").splitlines()
    assert lines[1:] == ["  ['x', None]", "   ^"]


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        ("bfloat16", ["bf16", "BF16", "bfloat16", "torch.bfloat16", "dtype(bfloat16)"]),
        ("float32", ["f32", "fp32", "torch.float", "<dtype: 'float32'>", "dtype('float32')"]),
        ("float16", ["half", "jnp.float16", "<class 'numpy.float16'>", "dtype=torch.float16"]),
        ("float8_e4m3fn", ["F8_E4M3", "torch.float8_e4m3fn"]),
        ("int32", ["s32", "I32"]),
        ("uint8", ["u8"]),
    ],
)
def test_dtypes(cli, dtype, spellings):
    for spelling in spellings:
        assert cli.json("show", SHORT, "--shape", "8,4", "--dtype", spelling)["dtype"] == dtype


@pytest.mark.parametrize(
    ("dtype", "message"),
    [("float", "float32 or float64"), ("fp8", "two formats"), ("f24", "use one of bool")],
)
def test_unclear_dtypes(cli, dtype, message):
    assert message in cli.error("show", SHORT, "--dtype", dtype)


@pytest.mark.parametrize(
    ("speed", "value"),
    [
        ("50GB/s", 50 * 10**9),
        ("1.5 KiB", 1536),
        ("1.05kB/s", 1050),
        ("400Gb/s", 50 * 10**9),
        ("400Gbps", 50 * 10**9),
        ("4096", 4096),
    ],
)
def test_speeds(cli, speed, value):
    report = cli.json("plan", SHORT, "[_,_]", "--shape", "8,4", "--host-link", speed)
    assert report["estimate"]["host_link"] == value


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("256M", "write MB or MiB"),
        ("1,5GB", "expected a unit"),
        ("1.5", "needs a unit"),
        ("-1", "expected a number"),
        ("9999999PiB", "above 2^60"),
    ],
)
def test_bad_sizes(cli, size, message):
    assert message in cli.error("plan", SHORT, "[_,_]", "--shape", "8,4", "--max-scratch", size)


@pytest.mark.parametrize(
    "mesh",
    [
        "x=2, y=4",
        "Mesh.from_string(|x=2,y=4|*CPU)",
        "{'x': 2, 'y': 4}",
        '{"x": 2, "y": 4}',
        "Mesh('x': 2, 'y': 4, axis_types=(Auto, Auto))",
        "Mesh(axis_sizes=(2, 4), axis_names=('x', 'y'), axis_types=(Auto, Auto))",
        "DeviceMesh((x=2, y=4), 'cuda', stride=(4, 1))",
        "DeviceMesh('cuda', [[0, 1, 2, 3], [4, 5, 6, 7]], mesh_dim_names=('x', 'y'))",
        'sdy.mesh @mesh = <["x"=2, "y"=4]>',
    ],
)
def test_meshes(cli, mesh):
    axes = cli.json("show", mesh)["mesh"]["axes"]
    assert axes == [{"name": "x", "size": 2}, {"name": "y", "size": 4}]
    assert cli.json("show", "[y]", "--mesh", mesh)["replicas"] == 2
