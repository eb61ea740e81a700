"""Input past a limit is refused early, and while the command holds one copy of it at most."""

import json
import subprocess
import sys

import pytest

MB = 10**6
TEXT_LIMIT = 2**28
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
        ("{devices=[2]", "0,", LONG, "0}", "too many devices"),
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


def test_an_endless_list_of_hosts_is_cut_short(cli):
    args = ["plan", "x=2:[x]", "[_]", "--shape", "4", "--hosts", "-"]
    assert "too many devices" in cli.error(*args, stdin=b"0," * LONG + b"0")


# A child's peak memory counts that of the process that started it, so a small one does.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024)
"""


def refusal(cli, *args, **options):
    """The error, and the peak memory in bytes."""
    command = [sys.executable, "-S", "-c", MEASURE, cli.path, *args]
    done = subprocess.run(command, capture_output=True, check=True, **options)
    code, peak = map(int, done.stdout.splitlines()[-1].split())
    assert code == 1, done.stderr
    return done.stderr.decode(), peak


@pytest.mark.parametrize(
    ("before", "item", "after", "message"),
    [
        ("|x=2|", "0,", "0||\n", "more than 2 entries"),
        ("\ufeff```\nMesh.from_string('|x=2|\u00a0", "0,\n ", "0||')\n```", "more than 2 entries"),
        ("p = f32[4] parameter(0), sharding={devices=[2]", "0,", "0}", "too many devices"),
        ("[", "Shard(0),", "]", "too many placements"),
        ("P('", "x", "')", "limit of 256 bytes"),
        ('#sdy.sharding<@mesh, [{"', "x", '"}]>', "limit of 256 bytes"),
        ("1200", "0a00", "", "limit of 32 dimensions"),
        ("\x12\x00", "\x0a\x00", "", "limit of 32 dimensions"),
    ],
    ids=["tf", "wrapped", "hlo", "torch", "jax", "shardy", "hex", "bytes"],
)
def test_long_text_is_held_once(cli, before, item, after, message):
    text = (before + item * (60 * MB // len(item)) + after).encode()
    error, peak = refusal(cli, "check", "-", "--mesh", "x=2", "--json", input=text)
    assert message in error
    assert 60 * MB < peak < 100 * MB


@pytest.mark.parametrize(
    "args",
    [
        ["show", "@long"],
        ["show", "-"],
        ["show", "x=2:[x]", "--shape", "@long"],
        ["reshard", "in", "out", "--rules", "long"],
    ],
)
def test_a_file_past_the_limit_is_not_read(cli, args, tmp_path):
    with open(tmp_path / "long", "wb") as file:
        file.truncate(TEXT_LIMIT + 1)
    with open(tmp_path / "long", "rb") as file:
        error, peak = refusal(cli, *args, stdin=file, cwd=tmp_path)
    assert "longer than the limit of 256 MiB" in error
    assert peak < 30 * MB


def test_an_endless_pipe_is_read_up_to_the_limit(cli):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as source:
        error, peak = refusal(cli, "check", "-", stdin=source.stdout)
    assert "standard input is longer than the limit of 256 MiB" in error
    assert peak < TEXT_LIMIT + 30 * MB


def test_a_long_pipe_is_read_whole(cli):
    ids = ",".join(f"{k:>100}" for k in reversed(range(200_000)))
    done = subprocess.run(
        [cli.path, "convert", "-", "--to", "json"],
        input=f"sharding_specs:x, mesh:|x=200000|{ids}||".encode(),
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["mesh"]["global_device_ids"] == [*reversed(range(200_000))]


def test_the_verdict_on_long_text_does_not_repeat_it(cli):
    _, out, _ = cli.run("check", "-", "--json", stdin=b"x=2:[" + b" " * LONG + b"y]")
    assert (json.loads(out)["text"], json.loads(out)["offset"]) == (None, 5 + LONG)
