"""What the functions of `dtensor_device` do beyond TensorFlow's recorded answers."""

import gc
import itertools
import subprocess
import sys

import numpy as np
import pytest
from ranks import run_ranks

import shardmesh as sm
from shardmesh import dtensor
from shardmesh import dtensor_device as dd

MESH = sm.create_mesh({"x": 2})
ROWS, COLUMNS = sm.Layout(["x", None], MESH), sm.Layout([None, "x"], MESH)
WHOLE = np.arange(8, dtype=np.int32).reshape(2, 4)


def allocate(is_async=False, limit=0, mesh=MESH):
    _, device = dd.Allocate("/device:CUSTOM:0", is_async, limit)
    dd.AddMesh(device, mesh.to_string(), False)
    return device


def packed(device, layout=ROWS):
    return dd.Pack(None, np.split(WHOLE, 2), layout.to_string(), device, False)


def test_the_classes_are_the_librarys_own():
    assert (dd.Mesh, dd.Layout, dd.LayoutType) == (sm.Mesh, sm.Layout, sm.LayoutType)


def test_a_tensor_and_its_relayouts_belong_to_one_device():
    device, other = allocate(), allocate()
    for tensor in (packed(device), sm.relayout(packed(device), COLUMNS)):
        assert isinstance(tensor, sm.DTensor)
        assert dd.IsDTensor(None, tensor, device)
        assert not dd.IsDTensor(None, tensor, other)
        with pytest.raises(dd.InvalidArgumentError, match="another device"):
            dd.Unpack(None, tensor, other)
    free = sm.distribute(WHOLE, ROWS)
    assert dd.FetchLayout(None, free, device) == dd.FetchLayout(None, free, other)
    assert not any(dd.IsDTensor(None, value, device) for value in (WHOLE, 1, None))
    with pytest.raises(TypeError, match="from Allocate"):
        dd.IsDTensor(None, free, None)


def test_a_tensor_keeps_its_device_alive():
    tensor = packed(allocate(is_async=True))
    gc.collect()
    np.testing.assert_array_equal(sm.relayout(tensor, COLUMNS).numpy(), WHOLE)


def test_pack_converts_pythons_numbers_as_tensorflow_does(device_type):
    mesh = sm.create_mesh({"x": 2}, device_type)
    device, layout = allocate(mesh=mesh), sm.Layout(["x"], mesh).to_string()
    for parts, dtype in [([1, 2], "int32"), ([1.5, 2.0], "float32"), ([2**40, 2**41], "int64")]:
        tensor = dd.Pack(None, [[part] for part in parts], layout, device, False)
        assert (tensor.dtype, tensor.numpy().tolist()) == (dtype, parts)
        devices = [part.device for part in dd.Unpack(None, tensor, device)]
        assert devices == [f"{device_type}:0", f"{device_type}:1"]
    sparse = dd.Pack(None, [[[1]], [[0]], [5], [6], [2], [2]], layout, device, True)
    assert (sparse.dtype, sparse.numpy().tolist()) == ("int32", [0, 5, 6, 0])
    again = dd.Pack(None, dd.Unpack(None, sparse, device), layout, device, True)
    assert again.numpy().tolist() == [0, 5, 6, 0]


def test_a_host_mesh_brings_its_cpu_twin():
    gpus = sm.Mesh("x=2@GPU")
    layout = sm.Layout(["x", None], gpus.host_mesh())
    device = allocate(mesh=gpus)
    with pytest.raises(dd.InternalError, match="AddMesh"):
        packed(device, layout)
    dd.AddMesh(device, gpus.to_string(), True)
    assert packed(device, layout).shape == (2, 4)


def test_stats_count_this_devices_work():
    device, other = allocate(), allocate()
    tensor = packed(device)
    keys = [f"function_manager.{name}" for name in ("hit", "miss", "size")]
    keys += ["kernel_cache.size", "device_cache.size", "launches", "bytes_written", "allocations"]

    def counters(of):
        return [dd.GetStats(None, of)[key] for key in keys]

    assert counters(device) == [0, 0, 0, 0, 1, 0, 0, 0]
    sm.relayout(tensor, COLUMNS)
    assert counters(device) == [0, 1, 1, 1, 1, 1, 32, 1]
    sm.relayout(tensor, COLUMNS)
    assert counters(device) == [1, 1, 1, 1, 1, 2, 64, 2]
    assert counters(other) == [0, 0, 0, 0, 1, 0, 0, 0]
    assert sm.stats().keys() < dd.GetStats(None, device).keys()


def test_defaults_go_from_scope_to_layout_to_mesh_to_first_mesh():
    device, wide = allocate(), sm.create_mesh({"y": 3})
    dd.AddMesh(device, wide, False)

    def where():
        return sm.zeros([2, 4], device=device).layout

    dd.ExperimentalSetDefaultMesh(device, wide.to_string().encode())
    dd.ExperimentalSetDefaultLayout(device, ROWS.to_string().encode())
    with sm.default_layout(COLUMNS):
        assert where() == COLUMNS
    assert where() == sm.distribute(WHOLE, device=device).layout == ROWS
    assert sm.zeros([2, 4], device=allocate()).layout == sm.Layout.replicated(MESH, 2)
    dd.ExperimentalClearDefaultLayout(device)
    assert where() == sm.Layout.replicated(wide, 2)
    dd.ExperimentalClearDefaultMesh(device)
    assert where() == sm.Layout.replicated(MESH, 2)


@pytest.mark.parametrize("limit", [1, 3])
def test_an_asynchronous_device_runs_a_chain_within_its_limit(device_type, limit):
    mesh = sm.create_mesh({"x": 4}, device_type)
    layouts = [sm.Layout([None, "x"], mesh), sm.Layout(["x", None], mesh)]
    device = allocate(True, limit, mesh)
    tensor = start = sm.random_normal([1024, 1024], "float32", layouts[1], seed=0, device=device)
    for layout in layouts * 10:
        tensor = sm.relayout(tensor, layout)
        assert dd.FetchLayout(None, tensor, device) == layout.to_string()
    assert isinstance(tensor, sm.PendingDTensor)
    np.testing.assert_array_equal(tensor.numpy(), start.numpy())
    assert tensor.done()
    assert len(dd.Unpack(None, tensor, device)) == 4
    stats = dd.GetStats(None, device)
    assert stats["in_flight"] == 0
    assert 1 <= stats["peak_in_flight"] <= limit


def test_an_asynchronous_relayout_returns_before_it_has_run():
    device = allocate(is_async=True)
    large = sm.zeros([2048, 4096], "float32", ROWS, device=device)
    # Each takes milliseconds, so at least one is still unfinished just after its call.
    assert not all(sm.relayout(large, COLUMNS).done() for _ in range(20))
    last = sm.relayout(large, COLUMNS)
    sm.synchronize()
    assert last.done()


@pytest.mark.parametrize("wait", ["device", "library", "later result"])
def test_an_asynchronous_error_surfaces_once_at_the_next_wait(wait):
    device = allocate(is_async=True)
    bad = sm.relayout(packed(device), sm.Layout(["x"], MESH))
    dependent = sm.relayout(bad, COLUMNS)
    good = sm.relayout(packed(device), COLUMNS)
    waits = {"device": device.synchronize, "library": sm.synchronize, "later result": good.result}
    with pytest.raises(sm.InvalidArgumentError, match="has rank 1"):
        waits[wait]()
    device.synchronize()
    np.testing.assert_array_equal(np.asarray(good), WHOLE)
    with pytest.raises(sm.InvalidArgumentError, match="has rank 1"):
        dependent.result()


def _mix_queued_and_direct_calls():
    sm.initialize(timeout=30)
    mesh = sm.create_mesh({"x": 2})
    rows, columns = sm.Layout(["x", None], mesh), sm.Layout([None, "x"], mesh)
    tensors = [sm.distribute(WHOLE + d, rows, device=allocate(True, 0, mesh)) for d in range(2)]
    direct = sm.distribute(WHOLE[:, :3], rows)
    for _ in range(20):
        queued = [sm.relayout(tensor, columns) for tensor in tensors]
        assert np.array_equal(direct.numpy(), WHOLE[:, :3])
    return [pending.numpy().tolist() for pending in queued]


def test_queued_and_direct_calls_communicate_in_program_order():
    expected = [WHOLE.tolist(), (WHOLE + 1).tolist()]
    assert run_ranks(_mix_queued_and_direct_calls, 2) == [expected] * 2


def test_exit_and_fork_with_work_in_flight():
    program = """
import os, numpy as np, shardmesh as sm
mesh = sm.create_mesh({"x": 2})
_, device = sm.dtensor_device.Allocate("d", True, 0)
device.add_mesh(mesh, False)
def queue():
    tensor = device.pack([np.zeros((512, 4096))] * 2, sm.Layout(["x", None], mesh), False)
    return sm.relayout(tensor, sm.Layout([None, "x"], mesh))
pending = queue()
pending.result()
if os.fork() == 0:
    try:
        pending.result()
    except sm.Error as error:
        print(error)
    raise SystemExit
assert os.wait()[1] == 0
for _ in range(8):
    queue()
"""
    command = [sys.executable, "-W", "ignore", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    assert "before a fork" in result.stdout


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="limit is -1"):
        dd.Allocate("d", True, -1)


def test_tpu_ids_count_cores_then_x_y_and_z():
    device = allocate()
    dd.SetTPUTopology(device, [2, 3, 4, 2])
    ranges = map(range, [4, 3, 2, 2])
    locations = [[x, y, z, core] for z, y, x, core in itertools.product(*ranges)]
    assert dd.TPUCoreIDsToLocations(None, device, list(range(48))) == locations
    assert dd.TPUCoreLocationsToIDs(None, device, locations) == list(range(48))
    for id_ in (-1, 48):
        with pytest.raises(ValueError, match="has no core"):
            dd.TPUCoreIDsToLocations(None, device, [id_])
    for location in ([0, 3, 0, 0], [0, 0, 0, -1], [0, 0, 0]):
        with pytest.raises(ValueError, match="has no location"):
            dd.TPUCoreLocationsToIDs(None, device, [location])
    for bounds in ([2, 2, 2], [2, 0, 1, 1], [2**40] * 4):
        with pytest.raises(ValueError, match="the bounds are"):
            dd.SetTPUTopology(device, bounds)


def test_tpu_ids_are_kept_by_mesh_name_with_a_default():
    device = allocate()
    dd.SetTPUCoreIDs(device, "", [0, 1])
    dd.SetTPUCoreIDs(device, "", [1, 0])
    dd.SetTPUCoreIDs(device, "train", [3, 2])
    assert [dd.GetTPUCoreIDs(device, name) for name in ("train", "eval")] == [[3, 2], [1, 0]]
    with pytest.raises(ValueError, match="listed twice"):
        dd.SetTPUCoreIDs(device, "eval", [4, 4])
    dd.ClearTPUCoreIDs(device)
    with pytest.raises(ValueError, match="no core ids"):
        dd.GetTPUCoreIDs(device, "train")


def test_running_on_a_tpu_mesh_says_there_is_no_back_end():
    tpus = sm.Mesh("|x=2|*TPU")
    with pytest.raises(sm.UnavailableError, match="no TPU back end"):
        packed(allocate(mesh=tpus), sm.Layout(["x", None], tpus))


def test_a_tensorflow_program_ports_by_its_import():
    mesh = dtensor.create_mesh([("x", 2), ("y", 2)], "train", use_xla_spmd=True)
    assert (mesh.name, mesh.use_xla_spmd(), mesh.size) == ("train", True, 4)
    rows = dtensor.Layout.batch_sharded(mesh, "x", rank=2)
    tensor = dtensor.copy_to_mesh(WHOLE, dtensor.Layout.replicated(mesh, rank=2))
    tensor = dtensor.relayout(tensor, rows)
    both = dtensor.relayout(tensor, dtensor.Layout(sharding_specs=[dtensor.MATCH, "y"], mesh=mesh))
    assert dtensor.fetch_layout(both).sharding_specs == ["x", "y"]
    ones = dtensor.call_with_layout(sm.ones, dtensor.Layout.inner_sharded(mesh, "y", 2), (2, 4))
    like = dtensor.relayout_like(both, ones)
    dtensor.check_layout(like, dtensor.Layout([dtensor.UNSHARDED, "y"], mesh))
    dtensor.barrier(mesh, "done")
    np.testing.assert_array_equal(dtensor.pack(dtensor.unpack(like), like.layout).numpy(), WHOLE)
    assert dtensor.call_with_layout(np.ones, rows, (2, 4)).layout == rows
    assert [dtensor.is_dtensor(like), dtensor.is_dtensor(WHOLE)] == [True, False]
    with pytest.raises(ValueError, match="relayout it"):
        dtensor.check_layout(like, rows)
    with pytest.raises(ValueError, match="has no layout"):
        dtensor.fetch_layout(WHOLE)
    with pytest.raises(ValueError, match="has not started"):
        dtensor.create_distributed_mesh([("x", 2)])


def _make_meshes():
    sm.initialize()
    names = [f"/job:{sm.job_name()}/task:{sm.client_id()}/device:CPU:{i}" for i in (3, 1)]
    spanning = dtensor.create_distributed_mesh([("x", 4)], "all", local_devices=names)
    own = dtensor.create_mesh([("x", 2)])
    tensor = dtensor.copy_to_mesh(np.arange(4), dtensor.Layout(["x"], spanning))
    dtensor.barrier(spanning)
    parts = [[part.device, *part.numpy().tolist()] for part in dtensor.unpack(tensor)]
    return [parts, own.num_local_devices(), tensor.numpy().tolist()]


def test_a_distributed_mesh_spans_the_clients_and_a_plain_one_does_not():
    assert run_ranks(_make_meshes, 2, launcher="directory") == [
        [[["CPU:3", first], ["CPU:1", first + 1]], 2, [0, 1, 2, 3]] for first in (0, 2)
    ]
