import contextlib
import os
import pty
import re
import resource
import shlex
import subprocess

import numpy as np
import pytest
import safetensors.numpy

COMMANDS = ["show", "check", "convert", "plan", "inspect", "reshard", "doctor"]


def on_terminal(cli, *args, code, **env):
    reader, writer = pty.openpty()
    base = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen([cli.path, *args], stdout=writer, stderr=writer, env=base | env) as child:
        os.close(writer)
        out = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal with EIO.
            while chunk := os.read(reader, 4096):
                out += chunk
    os.close(reader)
    assert child.returncode == code, out
    return out.decode()


def test_version(cli):
    assert re.fullmatch(r"shardmesh \d+\.\d+\.\d+\n", cli.out("--version"))


@pytest.mark.parametrize("command", [[], *[[name] for name in COMMANDS]])
def test_the_examples_in_the_help_run(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layout.txt").write_text("x=2:[x]\n")
    (tmp_path / "rules.json").write_text('{"*": "[tp,...]"}')
    safetensors.numpy.save_file({"w": np.zeros(4)}, "model.safetensors")
    cli.out("reshard", "model.safetensors", "checkpoint", "--mesh", "tp=2", "--rules", "rules.json")
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text("{}")
    layer = {"mlp.up_proj.weight": np.ones((128, 128), np.float32)}
    safetensors.numpy.save_file(layer, "llama/model.safetensors")
    examples = re.findall(r"^  shardmesh (.*)$", cli.out(*command, "--help"), re.MULTILINE)
    assert examples
    for example in examples:
        assert cli.run(*shlex.split(example))[0] == (1 if "modle" in example else 0), example


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "subcommand is required"),
        (["shwo"], "did you mean 'show'?"),
        (["show"], "LAYOUT is required"),
        (["show", "x=2", "--colour"], "--colour"),
        (["show", "x=2:[x]", "--index", "1"], "--index needs --shape"),
        (["show", "x=2:[x]", "--shape", "2", "--shape", "4"], "--shape"),
        (["convert", "x=2:[x]", "--to", "onnx"], "shardy"),
        (["convert", "x=2:[x]", "--to", "jax", "--binary"], "--to proto"),
        (["plan", "x=2:[x]", "[_]"], "--shape is required"),
        (["plan", "-", "-", "--shape", "4"], "only one argument"),
    ],
)
def test_wrong_usage_exits_with_2(cli, args, message):
    assert message in cli.error(*args, code=2, stdin=b"x=2:[x]")


@pytest.mark.parametrize(
    ("args", "code"), [(["show", "x=2:[x]", "--shape", "4"], 0), (["check", "x=2:[y]"], 1)]
)
def test_colour_only_on_a_terminal_that_wants_it(cli, args, code):
    coloured = on_terminal(cli, *args, code=code)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == on_terminal(
        cli, *args, code=code, NO_COLOR="1"
    )
    assert "\x1b" not in on_terminal(cli, *args, code=code, TERM="dumb")
    assert "\x1b" not in "".join(cli.run(*args)[1:])


def test_a_failed_write_is_an_error(cli):
    with open("/dev/full", "wb") as full:
        done = subprocess.run(
            [cli.path, "show", "x=2"], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert done.returncode == 1
    assert b"cannot write the output" in done.stderr


def test_a_write_past_the_limit_on_file_sizes_is_an_error_and_leaves_nothing(cli, tmp_path):
    done = subprocess.run(
        [cli.path, "show", "x=2", "--svg", tmp_path / "a.svg"],
        capture_output=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert done.returncode == 1
    assert b"a.svg': File too large" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_files_that_cannot_be_used_are_named(cli, tmp_path):
    assert "none.txt': No such file" in cli.error("check", f"@{tmp_path}/none.txt")
    assert "Is a directory" in cli.error("check", f"@{tmp_path}")
    assert "cannot write" in cli.error("show", "x=2", "--svg", f"{tmp_path}/no/a.svg")


def test_bad_input_leaves_an_earlier_picture_alone(cli, tmp_path):
    picture = tmp_path / "a.svg"
    picture.write_text("earlier")
    cli.error("show", "x=2:[x]", "--shape", "4,4", "--svg", str(picture))
    assert picture.read_text() == "earlier"
    cli.out("show", "x=2:[x]", "--svg", str(picture))
    assert picture.read_text().startswith("<svg")
    assert list(tmp_path.iterdir()) == [picture]
