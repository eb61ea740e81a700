"""The links between the host memory of processes: which one is used, and what it is worth."""

import ctypes
import os
import platform
import resource
import signal
import struct
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from link_suite import link_suite
from ranks import launched_rank, links_used, meet, run_ranks

import shardmesh as sm

LARGE = np.random.default_rng(0).standard_normal((1024, 2048), np.float32)
LIBC = ctypes.CDLL(None, use_errno=True)


@pytest.fixture
def near(cli):
    """The links that this machine offers between neighbours."""
    return {"shared_memory", cli.json("doctor")["links"][0]["link"]}


def move_large(clients=None):
    mesh = sm.create_mesh({"x": len(clients) if clients else sm.num_clients()}, clients=clients)
    moved = sm.relayout(
        sm.distribute(LARGE, sm.Layout(["x", None], mesh)), sm.Layout([None, "x"], mesh)
    )
    expected = np.array_split(LARGE, mesh.size, 1)[mesh.local_positions()[0]]
    np.testing.assert_array_equal(sm.unpack(moved)[0].numpy(), expected)


@pytest.mark.parametrize(
    ("launcher", "size", "per_host", "seeds", "far"),
    [
        ("mpirun", 4, 0, 500, None),
        ("directory", 2, 0, 200, None),
        ("torchrun", 4, 2, 150, "gloo"),
        ("mpirun", 6, 3, 200, "mpi"),
        ("directory", 4, 2, 40, "store"),
    ],
)
def test_property_suite_on_shared_memory_and_mixtures(near, launcher, size, per_host, seeds, far):
    results = run_ranks(link_suite, size, ["CPU"], seeds, per_host, launcher=launcher)
    assert links_used(results) == near | {far} - {None}


def test_property_suite_on_gloo():
    results = run_ranks(link_suite, 4, ["CPU"], 100, 1, launcher="torchrun")
    assert links_used(results) == {"gloo"}


def refuse_reads_between_processes():
    """Has the kernel answer this thread's process_vm_readv with EPERM, as a container's may."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, seccomp, with_filter = 38, 22, 2
    assert LIBC.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert LIBC.prctl(seccomp, ctypes.c_ulong(with_filter), program) == 0


def suite_without_reads(from_the_start):
    if from_the_start:
        refuse_reads_between_processes()
        return link_suite(["CPU"], 200), sm.links()[0]
    sm.initialize()
    refuse_reads_between_processes()
    move_large()
    return sm.stats(), None


def test_a_kernel_that_refuses_reads_leaves_the_ring():
    results = run_ranks(suite_without_reads, 4, True)
    assert links_used(stats for stats, _ in results) == {"shared_memory"}
    assert all("refuses reads" in link["cpu_reason"] for _, link in results)


def test_a_read_that_is_refused_after_start_up_goes_through_the_ring():
    results = run_ranks(suite_without_reads, 2, False)
    assert links_used(stats for stats, _ in results) == {"shared_memory"}


def fused_work():
    """A cast, a transposition and a reduction, each far larger than a ring."""
    sm.initialize()
    mesh = sm.create_mesh({"x": 2})
    rows, columns, copies = (sm.Layout(s, mesh) for s in (["x", None], [None, "x"], [None, None]))
    whole = np.tile(LARGE, (4, 1))
    source = sm.distribute(whole, rows)
    operand = sm.pack(
        [whole * (1 + sm.client_id())], sm.Layout([None, None], mesh, partial={"x": "sum"})
    )
    half = np.split(whole, 2, 1)[sm.client_id()]
    for tensor, layout, expected in [
        (source, columns, half.astype(np.float16)),
        (source, columns, half.astype(np.float64)),
        (source, columns, np.asfortranarray(half)),
        (operand, copies, whole + whole * 2),
    ]:
        out = np.zeros_like(expected)
        sync = sm.Transfer(tensor, sm.pack([out], layout, whole.shape))
        sync.run()
        np.testing.assert_array_equal(out, expected)
        assert sync.scratch_bytes == 0
    stats = sm.stats()
    return stats["bytes_sent"], stats["bytes_by_in_place"] + stats["bytes_by_shared_memory"]


def test_casts_transpositions_and_reductions_stage_nothing():
    quarter = LARGE.nbytes
    sent = quarter // 2 + 2 * quarter + 4 * quarter
    assert run_ranks(fused_work, 2) == [[sent, sent]] * 2


def apart(how):
    if launched_rank() == 1 and how == "another container":
        assert LIBC.unshare(0x40000000) == 0  # A network namespace of its own.
    if launched_rank() == 1 and how == "another user":
        os.chmod(os.environ["RANKS_FOLDER"], 0o777)
        os.makedirs(os.environ["SHARDMESH_DIRECTORY"], exist_ok=True)
        os.chmod(os.environ["SHARDMESH_DIRECTORY"], 0o777)
        import shardmesh._launch  # noqa: F401  # That user may not be able to read the package.

        os.seteuid(65534)
    if launched_rank() == 1 and how == "ulimit -f":
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, resource.RLIM_INFINITY))
    sm.initialize(timeout=60)
    if how == "another user":
        os.seteuid(os.getuid())
    move_large()
    return sm.stats(), {link["rank"]: link for link in sm.links()}


@pytest.mark.parametrize("how", ["another container", "another user", "ulimit -f"])
def test_a_process_that_cannot_share_takes_the_next_link_and_the_others_keep_theirs(how):
    if how != "ulimit -f" and os.system("unshare --net true 2>/dev/null") != 0:
        pytest.skip("this needs root")
    results = run_ranks(apart, 3, how, launcher="directory")
    assert links_used([results[1][0]]) == {"store"}
    assert links_used([results[0][0]]) == {"store", "shared_memory"}
    assert results[0][1]["1"]["cpu"] == "store"
    assert how in results[0][1]["1"]["cpu_reason"]


def with_a_tiny_dev_shm():
    own_mounts, private_tree = 0x20000, ctypes.c_ulong(0x44000)
    assert LIBC.unshare(own_mounts) == 0
    assert LIBC.mount(None, b"/", None, private_tree, None) == 0
    assert LIBC.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), b"size=4k") == 0
    refuse_reads_between_processes()
    sm.initialize()
    move_large()
    return sm.stats()


def test_a_small_dev_shm_is_no_obstacle():
    if os.system("unshare --mount true 2>/dev/null") != 0:
        pytest.skip("this needs root")
    assert links_used(run_ranks(with_a_tiny_dev_shm, 2, launcher="directory")) == {"shared_memory"}


def without_an_interface_for_gloo():
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0" if launched_rank() == 1 else "lo"
    sm.initialize(timeout=12, host=str(launched_rank()))
    move_large()
    return sm.stats(), sm.links()[0]


def test_the_store_serves_where_gloo_cannot_connect():
    results = run_ranks(without_an_interface_for_gloo, 2, launcher="torchrun")
    assert links_used(stats for stats, _ in results) == {"store"}
    assert all("Gloo could not connect" in link["cpu_reason"] for _, link in results)


def lose_a_peer_in_mid_call(folder, link, fate):
    import torch.distributed as dist

    host = str(launched_rank()) if link == "gloo" else None
    sm.initialize(timeout=5, host=host, store=dist.FileStore(f"{folder}/store", 2))
    move_large()
    meet(2)
    if sm.client_id() == 1:
        threading.Timer(0.1, os.kill, (os.getpid(), getattr(signal, fate))).start()
    try:
        while True:
            move_large()
    except sm.CommunicationError as error:
        return str(error), sm.stats()


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("link", ["near", "gloo"])
def test_a_peer_lost_in_mid_call_is_named_and_leaves_nothing_behind(tmp_path, near, link, fate):
    pytest.importorskip("torch")
    options = {"launcher": "directory", "victim": 1, "timeout": 90}
    error, stats = run_ranks(lose_a_peer_in_mid_call, 2, str(tmp_path), link, fate, **options)[0]
    assert "rank 1 has been silent" in error
    assert links_used([stats]) <= (near if link == "near" else {"gloo"})
    assert not list(Path("/dev/shm").glob("*shardmesh*"))


def open_things():
    def own():
        targets = {os.readlink(f) for f in Path("/proc/self/fd").iterdir() if f.is_symlink()}
        return {target[8:-1] for target in targets if target.startswith("socket:")}

    def segments():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split(maxsplit=5)[5] for line in lines if " rw-s " in line]

    before = segments()
    sm.initialize()
    move_large()
    during = [len(own()), sorted(set(segments()) - set(before))]
    sm.shutdown()
    return during, len(own()), segments() == before


def test_shared_memory_has_no_name_and_only_a_listening_socket_stays_open():
    results = run_ranks(open_things, 2, launcher="directory")
    assert results == [[[1, ["/memfd:shardmesh (deleted)"]], 0, True]] * 2


def rings_of_many_communicators():
    def shared_bytes():
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.split("RssShmem:")[1].split()[0])

    refuse_reads_between_processes()
    sm.initialize()
    sizes = []
    for number in [*range(24), 0]:
        with sm.channel(str(number)):
            move_large()
        sizes.append(shared_bytes())
    return sizes


def test_the_rings_of_communicators_that_are_not_in_use_give_their_memory_back():
    for sizes in run_ranks(rings_of_many_communicators, 2, launcher="directory"):
        assert sizes[7] > 6 * sizes[0] > 0
        assert max(sizes) < 1.5 * sizes[7]


def two_communicators_at_once():
    """Rank 0's call with rank 1 cannot end before its call with rank 2 has."""
    sm.initialize(timeout=60)
    if sm.client_id() == 0:
        first = threading.Thread(target=move_large, args=[[0, 1]])
        first.start()
        time.sleep(0.3)
    if sm.client_id() != 1:
        move_large([0, 2])
    meet(3)
    if sm.client_id() == 1:
        move_large([0, 1])
    if sm.client_id() == 0:
        first.join()
    return sm.stats()["bytes_sent"] // (LARGE.nbytes // 4)


def test_communicators_with_no_peer_in_common_do_not_wait_for_each_other():
    assert run_ranks(two_communicators_at_once, 3, launcher="directory") == [2, 1, 1]


def log_links():
    os.environ["SHARDMESH_LOG"] = "1"
    sm.initialize(host="aab"[launched_rank()])
    with tempfile.TemporaryFile("w+") as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        move_large()
        os.dup2(original, 2)
        log.seek(0)
        return [line.strip() for line in log if "link to" in line]


def test_the_log_names_each_link_and_its_reason():
    to_neighbour, to_other = run_ranks(log_links, 3)[0]
    assert to_neighbour.startswith(("link to rank 1: in_place", "link to rank 1: shared_memory"))
    assert to_other == "link to rank 2: mpi, because it is on another host"
