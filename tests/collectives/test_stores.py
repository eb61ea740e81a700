"""Stores that freeze, end, grow or remember too much."""

import contextlib
import ctypes
import datetime
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from every_link import Group
from programs import build_library
from ranks import NO_DIRECT_LINKS, launched_rank, links_used, meet, run_ranks

import shardmesh as sm

SERVER = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print(store.port, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def server():
    """The process and the port of a TCPStore."""
    pytest.importorskip("torch")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:
        try:
            yield process.pid, int(process.stdout.readline())
        finally:
            process.kill()


def connect(port):
    import torch.distributed as dist

    return dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(hours=1))


def freeze_the_store_in_a_transfer(pid, port, interrupt):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"  # So the data goes through the store.
    sm.initialize(timeout=3600, liveness=3600 if interrupt else 2, store=connect(port))
    group = Group("CPU", side=2048)
    group.move()
    meet(2)
    if sm.client_id() == 0:
        threading.Timer(0.1, os.kill, (pid, signal.SIGSTOP)).start()
    if interrupt:
        threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises((sm.CommunicationError, KeyboardInterrupt)) as caught:
        group.move_for_ever()
    return f"{caught.type.__name__}: {caught.value}", sm.stats()


@pytest.mark.parametrize(
    ("interrupt", "cause"), [(False, "store is lost (it has not answered"), (True, "Keyboard")]
)
def test_a_frozen_store_ends_a_transfer_through_it_and_so_does_ctrl_c(server, interrupt, cause):
    options = {"launcher": "directory", "env": NO_DIRECT_LINKS, "timeout": 60}
    results = run_ranks(freeze_the_store_in_a_transfer, 2, *server, interrupt, **options)
    assert [cause in error for error, _ in results] == [True, True]
    assert links_used(stats for _, stats in results) == {"store"}


def pause_the_store(pid, port, link):
    sm.initialize(timeout=3600, liveness=1, store=connect(port), direct=link != "gloo")
    group = Group("CPU")
    group.move()
    meet(2)
    for step in range(40):
        if sm.client_id() == 0 and step in (0, 25):
            os.kill(pid, signal.SIGCONT if step else signal.SIGSTOP)
        time.sleep(0.1)
        group.move(step)
    return True


@pytest.mark.parametrize("link", ["shared_memory", "gloo"])
def test_calls_on_other_links_go_on_while_the_store_is_frozen_and_after(server, link):
    assert all(run_ranks(pause_the_store, 2, *server, link, launcher="directory", timeout=60))


def start_with_a_frozen_store(pid, port):
    store = connect(port)
    meet(2)
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(sm.TimeoutError) as caught:
        sm.initialize(timeout=1, store=store)
    return str(caught.value)


def test_a_frozen_store_ends_the_start(server):
    errors = run_ranks(start_with_a_frozen_store, 2, *server, launcher="directory", timeout=60)
    assert ["store has not answered" in error for error in errors] == [True, True]


@contextlib.contextmanager
def lines_printed():
    with tempfile.TemporaryFile("w+") as log:
        original, lines = os.dup(2), []
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            log.seek(0)
            lines.extend(log)


def lose_the_stores_host(fate):
    import torch.distributed as dist

    file = Path(os.environ["RANKS_FOLDER"], "port")
    if launched_rank() == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        file.write_text(str(store.port))
    meet(3)
    if launched_rank() != 0:
        store = connect(int(file.read_text()))
    sm.initialize(timeout=3600, liveness=1.5, store=store)
    everyone, others = Group("CPU"), Group("CPU", [1, 2])
    everyone.move()
    meet(3)
    if sm.client_id() == 0:
        if fate == "leaves":
            sm.shutdown()
        os.kill(os.getpid(), signal.SIGKILL)
    with lines_printed() as lines:
        for step in range(30):  # For longer than a rank may be silent.
            others.move(step)
            time.sleep(0.1)
        with pytest.raises(sm.CommunicationError) as caught:
            everyone.move()
        others.move()
        sm.shutdown()
    return str(caught.value), lines


@pytest.mark.parametrize(
    ("fate", "cause"), [("leaves", "rank 0 left the job"), ("killed", "the job's store is lost")]
)
def test_the_others_go_on_without_the_stores_host_and_hear_of_it_once(fate, cause):
    pytest.importorskip("torch")
    results = run_ranks(lose_the_stores_host, 3, fate, launcher="directory", victim=0, timeout=60)
    for error, lines in results[1:]:
        assert error.count(cause) == 1
        assert "rank 0" in error
        assert "silent" not in error
        assert lines == []


def through_a_file(file):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    store = dist.FileStore(file, -1)
    sm.initialize(timeout=60, liveness=1, store=store, direct=False)
    group, sizes = Group("CPU", side=512), []
    for _ in range(20):
        group.move()
        time.sleep(0.02)
        sizes.append(os.path.getsize(file))
    meet(2)
    sm.shutdown()
    return sizes[-1] - sizes[1], sm.stats()


def test_a_file_store_does_not_grow_and_nothing_is_left_beside_it(tmp_path):
    pytest.importorskip("torch")
    results = run_ranks(through_a_file, 2, str(tmp_path / "store"), launcher="directory")
    assert [growth for growth, _ in results] == [0, 0]
    assert links_used(stats for _, stats in results) == {"store"}
    assert {file.name for file in tmp_path.iterdir()} <= {"store"}


def on_nfs(root, library):
    checkpoint = f"{root}/runs/last"
    assert not os.access(f"{root}/runs", os.F_OK)  # As a program that might resume does.
    meet(2)
    time.sleep(0.3 * launched_rank())
    sm.initialize(timeout=10, directory=f"{root}/store", direct=False)
    group = Group("CPU")
    for mark in range(2):
        group.move(mark)
        group.save_and_load(checkpoint, mark)
    return ctypes.c_int.in_dll(ctypes.CDLL(library), "misses_cached").value


def test_a_file_system_that_remembers_missing_names_holds_up_neither_a_job_nor_a_save(tmp_path):
    library = build_library(Path(__file__).with_name("nfs_cache.c"), tmp_path, "-ldl")
    root = tmp_path / "nfs"
    root.mkdir()
    env = {"LD_PRELOAD": library, "NFS_ROOT": str(root)}
    misses = run_ranks(on_nfs, 2, str(root), library, launcher="directory", env=env, timeout=60)
    assert misses[0] > 1  # The cache saw the library's own lookups.
