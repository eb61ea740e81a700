"""Jobs that work: launchers, links, collectives and hosts."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from named_collectives import check_collectives
from properties import check_relayout
from ranks import NO_DIRECT_LINKS, launched_rank, links_used, run_ranks

import shardmesh as sm

gpu = pytest.mark.gpu
WHOLE = np.arange(24 * 10, dtype=np.float32).reshape(24, 10)


def round_trip(device_type="CPU", **mesh_options):
    mesh = sm.create_mesh({"x": 4}, device_type, **mesh_options)
    moved = sm.relayout(
        sm.distribute(WHOLE, sm.Layout(["x", None], mesh)), sm.Layout([None, "x"], mesh)
    )
    for position, component in zip(mesh.local_positions(), sm.unpack(moved), strict=True):
        np.testing.assert_array_equal(component.numpy(), WHOLE[:, 3 * position : 3 * position + 3])
    np.testing.assert_array_equal(moved.numpy(), WHOLE)


def properties(device_types, seeds):
    sm.set_logical_gpus(2)
    sm.initialize(host=f"host{launched_rank() // 2}")
    for seed in range(seeds):
        check_relayout(seed, device_types)
    backwards = reversed(range(sm.num_clients()))
    devices = [f"/task:{task}/device:{device_types[-1]}:0" for task in backwards]
    mesh = sm.create_mesh({"x": 2, "y": sm.num_clients() // 2}, devices=devices)
    natives = []
    for rows, dtype, options in [
        (8, "float32", {}),
        (8, "int64", {}),
        (7, "float32", {}),
        (8, "bfloat16", {"fast_reductions": True}),
        (8, "float32", {"native_collectives": False}),
    ]:
        before = sm.stats()["native_collectives"]
        check_collectives(mesh, rows, dtype, **options)
        natives.append(sm.stats()["native_collectives"] - before)
    return natives, sm.stats()


@pytest.mark.parametrize(
    ("launcher", "size", "device_types", "seeds"),
    [
        ("mpirun", 4, ["CPU"], 600),
        ("directory", 4, ["CPU"], 60),
        pytest.param("torchrun", 4, ["GPU"], 120, marks=gpu),
        pytest.param("mpirun", 4, ["CPU", "GPU"], 120, marks=gpu),
        pytest.param("torchrun", 8, ["GPU"], 30, marks=gpu),
        pytest.param("mpirun", 8, ["GPU"], 30, marks=gpu),
    ],
    ids=str,
)
def test_property_suite_and_named_collectives_without_direct_links(
    launcher, size, device_types, seeds
):
    on_gpu = "GPU" in device_types
    results = run_ranks(
        properties, size, device_types, seeds, launcher=launcher, gpu=on_gpu, env=NO_DIRECT_LINKS
    )
    # In even float32: all-reduce, reduce-scatter, two all-gathers, two broadcasts and two barriers.
    # Uneven shards lose the scatter and the gathers. The barriers take no options.
    expected = [8, 9, 5, 8 if on_gpu else 6, 2] if launcher != "directory" else [0] * 5
    assert [natives for natives, _ in results] == [expected] * size
    on_host = {"mpirun": "mpi", "directory": "store"}.get(launcher)
    wanted = {"CPU": on_host, "GPU": "nccl"}
    assert links_used(stats for _, stats in results) == {wanted[kind] for kind in device_types}


def extremes(device_type):
    sm.initialize(direct=False)
    layout = sm.Layout([None], sm.create_mesh({"x": 2}, device_type))
    before = sm.stats()["native_collectives"]
    for dtype in ("int32", "uint32", "int64", "uint64"):
        limits = np.iinfo(dtype)
        # Long enough for the vector instructions that MPI reduces with.
        both = np.tile(np.array([[limits.max, 1, limits.min], [2, limits.max, 3]], dtype), 100)
        mine = sm.distribute(both[sm.client_id()], layout)  # Replicas that differ.
        for op in ("sum", "prod", "min", "max"):
            expected = getattr(both, op)(axis=0).astype(dtype)
            np.testing.assert_array_equal(sm.unpack(sm.all_reduce(mine, "x", op))[0], expected)
    return sm.stats()["native_collectives"] - before


def test_native_reductions_of_integers_wrap_and_keep_their_sign(device_type):
    assert run_ranks(extremes, 2, device_type, gpu=device_type == "GPU") == [16, 16]


def large_strided_all_reduce(device_type):
    sm.initialize(direct=False)
    layout = sm.Layout([None, None], sm.create_mesh({"x": 2}, device_type))
    whole = np.arange(8191 * 9001, dtype=np.int32).reshape(8191, 9001)  # 281 MiB.
    strided = sm.transpose(sm.distribute(whole, layout))
    sm.reset_peak_memory()
    before = sm.stats()
    total = sm.all_reduce(strided, "x")
    after = sm.stats()
    np.testing.assert_array_equal(sm.unpack(total)[0].numpy(), 2 * whole.T)
    staged = after["peak_bytes_in_use"] - before["bytes_in_use"] - whole.nbytes
    return after["native_collectives"], 0 < staged <= 256 << 20


def test_a_large_native_collective_runs_in_parts_under_the_default_cap(device_type):
    results = run_ranks(large_strided_all_reduce, 2, device_type, gpu=device_type == "GPU")
    assert results == [[3, True]] * 2


def start_twice():
    seen = []
    for _ in range(2):
        sm.initialize()
        round_trip()
        seen.append([sm.client_id(), sm.num_clients()])
        sm.shutdown()
    return seen


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun", "slurm", "mpich"])
def test_initialize_needs_no_arguments_and_can_start_again(launcher):
    assert run_ranks(start_twice, 2, launcher=launcher) == [[[0, 2]] * 2, [[1, 2]] * 2]


def through_callback(folder, device_type, hosts):
    rank = launched_rank()

    def all_gather(data):
        Path(folder, f"partial{rank}").write_bytes(data)
        Path(folder, f"partial{rank}").rename(Path(folder, str(rank)))
        while not all(Path(folder, str(r)).exists() for r in range(2)):
            time.sleep(0.01)
        return [Path(folder, str(r)).read_bytes() for r in range(2)]

    sm.set_logical_gpus(2)
    sm.initialize(all_gather=all_gather, host=hosts[rank])
    try:
        round_trip(device_type)
    except sm.UnavailableError as error:
        return str(error)
    return "moved"


def test_a_callback_starts_a_job_that_only_nccl_joins(tmp_path, device_type):
    on_gpu = device_type == "GPU"
    results = run_ranks(
        through_callback, 2, str(tmp_path), device_type, "ab", launcher="directory", gpu=on_gpu
    )
    assert all(("moved" if on_gpu else "CPU meshes cannot span them") in r for r in results)


def test_a_callback_starts_a_job_with_direct_links_on_one_host(tmp_path, device_type):
    options = {"launcher": "directory", "gpu": device_type == "GPU", "sharing": 2}
    assert (
        run_ranks(through_callback, 2, str(tmp_path), device_type, "aa", **options) == ["moved"] * 2
    )


def two_hosts():
    sm.initialize(host="ab"[launched_rank() // 2])
    mesh = sm.create_mesh({"x": 2, "y": 2})
    figures = []
    for source, target in [
        (sm.Layout([("x", "y"), None], mesh), sm.Layout([None, None], mesh)),
        (sm.Layout([("x", "y"), None], mesh), sm.Layout([None, ("y", "x")], mesh)),
        (sm.Layout([None, None], mesh, partial={"x": "sum"}), sm.Layout([None, None], mesh)),
    ]:
        tensor = sm.distribute(WHOLE, source)
        before = sm.stats()["bytes_sent_between_hosts"]
        result = sm.relayout(tensor, target, native_collectives=False)
        sent = sm.stats()["bytes_sent_between_hosts"] - before
        np.testing.assert_array_equal(result.numpy(), WHOLE)
        figures.append([sent, sm.plan(WHOLE.shape, "float32", source, target).bytes_between_hosts])
    return figures


def test_bytes_cross_between_hosts_once_as_the_plan_says():
    figures = np.array(run_ranks(two_hosts, 4))
    measured = figures[:, :, 0].sum(axis=0)
    # Each half of an all-gather crosses once, though both devices of the other host need it.
    assert measured.tolist() == [WHOLE.nbytes, WHOLE.nbytes // 2, 2 * WHOLE.nbytes]
    assert (figures[:, :, 1] == measured).all()


def groups_apart():
    sm.initialize()
    trainers, servers = [sm.create_mesh({"x": 2}, clients=c) for c in ([0, 1], [3, 2])]
    if sm.client_id() < 2:
        for _ in range(3):
            round_trip(clients=[0, 1])
    source = sm.distribute(WHOLE, sm.Layout(["x", None], trainers))
    result = sm.relayout(source, sm.Layout([None, "x"], servers))
    return [component.numpy().tolist() for component in sm.unpack(result)]


def test_groups_work_apart_and_then_together():
    assert run_ranks(groups_apart, 4) == [[], [], [WHOLE[:, 5:].tolist()], [WHOLE[:, :5].tolist()]]


def joined_jobs(folder, device_type, by_id):
    job, rank = [("trainer", 0), ("trainer", 1), ("server", 0)][launched_rank()]
    jobs = {"trainer": 2, "server": 1}
    place = {"directory": folder}
    if by_id:
        file = Path(folder, "id")
        if job == "server":
            Path(folder, "partial").write_bytes(sm.unique_id())
            Path(folder, "partial").rename(file)
        while not file.exists():
            time.sleep(0.01)
        place = {"unique_id": file.read_bytes()}
    sm.set_logical_gpus(2)
    sm.initialize(rank=rank, size=jobs[job], job=job, jobs=jobs, **place)
    trainers, servers = [sm.create_mesh({"x": 2}, device_type, job=name) for name in jobs]
    source = sm.distribute(WHOLE, sm.Layout(["x", None], trainers))
    result = sm.relayout(source, sm.Layout([None, "x"], servers))
    return (
        sm.client_id(),
        sm.num_clients(),
        [c.numpy().tolist() for c in sm.unpack(result)],
        sm.stats(),
    )


@pytest.mark.parametrize(
    ("device_type", "by_id", "link"),
    [
        ("CPU", False, "shared_memory"),
        *[
            pytest.param("GPU", by_id, link, marks=gpu)
            for by_id in (False, True)
            for link in ("nccl", "cuda_ipc")
        ],
    ],
)
def test_jobs_launched_apart_join(tmp_path, device_type, by_id, link):
    results = run_ranks(
        joined_jobs,
        3,
        str(tmp_path),
        device_type,
        by_id,
        launcher="directory",
        gpu=device_type == "GPU",
        sharing=1 if link == "nccl" else 3,
    )
    assert links_used([result.pop() for result in results]) == {link}
    halves = [WHOLE[:, :5].tolist(), WHOLE[:, 5:].tolist()]
    assert results == [[0, 2, []], [1, 2, []], [0, 1, halves]]


def barrier_of_joined_jobs(folder):
    job, rank = [("trainer", 0), ("trainer", 1), ("server", 0)][launched_rank()]
    jobs = {"trainer": 2, "server": 1}
    sm.initialize(rank=rank, size=jobs[job], job=job, jobs=jobs, directory=folder)
    seen = []
    for late in range(3):
        if launched_rank() == late:
            time.sleep(0.3)
            Path(folder, f"came.{late}").touch()
        sm.barrier()
        seen.append(Path(folder, f"came.{late}").exists())
    return seen


def test_a_barrier_with_no_mesh_waits_for_joined_jobs_too(tmp_path):
    results = run_ranks(barrier_of_joined_jobs, 3, str(tmp_path), launcher="directory")
    assert results == [[True] * 3] * 3


def huge_message(device_type, direct):
    size, period = 2**32 + 4099, 251
    sm.initialize(direct=direct)
    here, there = [
        sm.Layout([None], sm.create_mesh({"x": 1}, device_type, clients=[c])) for c in (0, 1)
    ]
    pattern = np.tile(np.arange(period, dtype=np.uint8), 2**18)
    if sm.client_id() == 0:
        source = (
            sm.pack([np.resize(pattern, size)], here)
            if device_type == "CPU"
            else sm.distribute(np.resize(pattern, size), here)
        )
    else:
        source = sm.empty((size,), "uint8", here)
    messages = []
    for cap in (None, 2**35):
        before = sm.stats()["exchanges"]
        result = sm.relayout(source, there, max_scratch=cap)
        messages.append(sm.stats()["exchanges"] - before)
        for component in sm.unpack(result):
            values = component.numpy()
            for at in range(0, size, len(pattern)):
                assert np.array_equal(values[at : at + len(pattern)], pattern[: size - at])
            values[:] = 0  # The next result reuses this memory.
        result = component = values = None
    return messages


@pytest.mark.parametrize(
    ("device_type", "direct"),
    [("CPU", False), ("CPU", True), pytest.param("GPU", False, marks=gpu)],
)
def test_messages_above_four_gibibytes(device_type, direct):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 14 << 30:
        pytest.skip("this needs 14 GiB of memory")
    for in_rounds, at_once in run_ranks(
        huge_message, 2, device_type, direct, gpu=device_type == "GPU"
    ):
        assert in_rounds > 16
        assert at_once == 1
