"""A save is killed, or its disk fails, at each of its calls: one whole checkpoint remains."""

import contextlib
import itertools
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import INDEX, assert_no_litter, disk_fault, read_index, read_whole
from ranks import run_ranks

import shardmesh as sm


def arrays(version):
    return {name: np.full((6, 100), 10 * version + k, np.int32) for k, name in enumerate("abc")}


def save(folder, version, **options):
    layout = sm.Layout(["x", None], sm.create_mesh({"x": 3}))
    sm.save(folder, {n: sm.distribute(a, layout) for n, a in arrays(version).items()}, **options)


def save_state(folder, version, way):
    layout = sm.Layout(["x", None], sm.create_mesh({"x": 3}))
    state = {n: sm.distribute(a, layout) for n, a in arrays(version).items()}
    state |= {"step": version, "seed": sm.PerRank(version)}
    if way == "state":
        sm.save(folder, state)
    else:
        sm.save_async(folder, state).wait()


def version_in(path):
    """None if nothing loads. Whatever does load is all of one version."""
    try:
        loaded = read_whole(path)
    except sm.CheckpointError as error:
        if not re.search("holds no checkpoint|No such file", str(error)):
            raise
        return None
    version = int(loaded["a"][0, 0]) // 10
    np.testing.assert_equal(loaded, arrays(version))
    if Path(path, INDEX).exists() and "values" in read_index(path):
        values = sm.load(path, out={"step": None, "seed": None})
        assert values == {"step": version, "seed": sm.PerRank(version)}
    return version


def writer(root, way, max_file_bytes):
    """The path that gets written, and a function that writes a version to it."""
    if way == "save":
        return root / "out", lambda version: save(root / "out", version)
    if way in ("state", "async"):
        return root / "out", lambda version: save_state(root / "out", version, way)
    out = root / "out" / "all.safetensors" if way == "file" else root / "out"
    for version in (1, 2, 3):
        save(root / str(version), version)
    return out, lambda v: sm.export_safetensors(
        root / str(v), out, max_file_bytes=max_file_bytes[v]
    )


def kill_everywhere(root, way, earlier, max_file_bytes):
    """For each call, the version that a kill there leaves."""
    root = Path(root)
    out, write = writer(root, way, max_file_bytes)
    left = []
    for call in itertools.count():
        shutil.rmtree(root / "out", ignore_errors=True)
        if earlier:
            write(1)
        if (child := os.fork()) == 0:
            code = 1
            with contextlib.suppress(BaseException), disk_fault(call, "kill"):
                write(2)
                code = 0
            os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        left.append(version_in(out))
        write(3)
        assert version_in(out) == 3
        if max_file_bytes is None:
            assert_no_litter(out)
        elif way == "folder":
            assert len(os.listdir(out)) == (4 if max_file_bytes[3] == 1 else 1)
        if code == 0:
            return left


LONE, SEVERAL = 10**6, 1


@pytest.mark.usefixtures("faulty_disk")
@pytest.mark.parametrize(
    ("way", "earlier", "sizes"),
    [
        ("save", 1, None),
        ("save", None, None),
        ("state", 1, None),
        ("async", 1, None),
        ("async", None, None),
        ("file", 1, [0, LONE, LONE, LONE]),
        ("folder", 1, [0, SEVERAL, SEVERAL, SEVERAL]),
        ("folder", 1, [0, LONE, SEVERAL, LONE]),
        ("folder", 1, [0, SEVERAL, LONE, SEVERAL]),
    ],
)
def test_a_kill_at_any_call_leaves_the_old_or_the_new(tmp_path, way, earlier, sizes):
    [left] = run_ranks(kill_everywhere, 1, str(tmp_path), way, earlier, sizes, launcher="directory")
    stroke = left.index(2)
    assert stroke >= (6 if sizes else 20)
    assert left == [earlier] * stroke + [2] * (len(left) - stroke)


def fill_the_disk_everywhere(folder, way):
    def write(version):
        return save(folder, version) if way == "save" else save_state(folder, version, way)

    write(1)
    with disk_fault(-1, "full") as trace:
        write(1)
    outcomes = []
    for call in range(len(trace)):
        write(1)
        error = None
        try:
            with disk_fault(call, "full"):
                write(2)
        except sm.CheckpointError as caught:
            error = str(caught)
        outcomes.append((version_in(folder), error))
        if outcomes[-1][0] == 1:
            assert_no_litter(folder)
    return "".join(trace), outcomes


@pytest.mark.usefixtures("faulty_disk")
@pytest.mark.parametrize("way", ["save", "state", "async"])
def test_a_failure_of_any_call_is_reported_and_loses_nothing(tmp_path, way):
    [(trace, outcomes)] = run_ranks(
        fill_the_disk_everywhere, 1, str(tmp_path), way, launcher="directory"
    )
    # The files, the index and their names are synced before the rename, and that before the
    # earlier files go. Only so does a loss of power do no more harm than a kill.
    values, files = ("", 3) if way == "save" else ("awws", 4)
    assert trace == "a" * 3 + "w" * 12 + "s" * 3 + values + "ws" + "s" + "r" + "s" + "u" * files
    name = "save_async" if way == "async" else "save"
    for call, (version, error) in enumerate(outcomes):
        assert version == (1 if call <= trace.index("r") else 2)
        if trace[call] == "u":
            assert error is None
        else:
            assert re.match(f"{name}: .*{re.escape(str(tmp_path))}.*No space left", error)


ON_A_SMALL_DISK = """
import os, sys, numpy as np, shardmesh as sm
from checkpoints import assert_holds, assert_no_litter
folder, layout = sys.argv[1], sm.Layout(["x"], sm.create_mesh({"x": 2}))
def save(value, **options):
    sm.save(folder, {"w": sm.distribute(value, layout)}, **options)
small = np.arange(100_000, dtype=np.int32)
save(small)
try:
    save(np.arange(200_000, dtype=np.int32))
except sm.CheckpointError as error:
    print(error)
assert_holds(folder, {"w": small})
assert_no_litter(folder)
# There is room for two such checkpoints, but not for a killed save's files as well.
if os.fork() == 0:
    save(small + 1, progress=lambda *_: os.kill(os.getpid(), 9))
os.wait()
assert len(os.listdir(folder)) == 6
save(small + 2)
assert_holds(folder, {"w": small + 2})
"""


def test_a_disk_that_is_really_full(tmp_path):
    script = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("this process cannot mount a small file system of its own")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*private, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path]
    assert "No space left on device" in subprocess.check_output(command, env=env, text=True)


def draw_a_slow_save(folder):
    """What a slow save prints on a terminal, a quick one, and a slow one that is told not to."""
    os.environ["TERM"] = "xterm"
    shown = []
    for delayed, progress in [(0, True), (-1, True), (0, False)]:
        reader, terminal = pty.openpty()
        usual = os.dup(2)
        os.dup2(terminal, 2)
        tensor = sm.distribute(np.zeros(1024), sm.Layout([None], sm.create_mesh({"x": 1})))
        with disk_fault(delayed, "delay"):
            sm.save(folder, {"w": tensor}, progress=progress)
        os.dup2(usual, 2)
        os.write(terminal, b"$")
        text = b""
        while not text.endswith(b"$"):
            text += os.read(reader, 4096)
        shown.append(text.decode())
    return shown


@pytest.mark.usefixtures("faulty_disk")
def test_a_slow_save_draws_a_bar_on_a_terminal_and_wipes_it(tmp_path):
    [[slow, quick, muted]] = run_ranks(draw_a_slow_save, 1, str(tmp_path), launcher="directory")
    assert re.fullmatch(r"\rSaving \[#{20}\] 100% of 8 KiB, .*/s, 0 s left\x1b\[K\r\x1b\[K\$", slow)
    assert quick == muted == "$"
