"""The members of TensorFlow's Python classes and modules, without TensorFlow."""

import types

import numpy as np
import pytest

import shardmesh as sm
from shardmesh import dtensor

DEVICES = [f"/job:a/replica:0/task:1/device:CPU:{i}" for i in range(3)]
MESH = dtensor.Mesh(["x", "y"], np.arange(6, 12).reshape(2, 3), [9, 10, 11], DEVICES)


def test_a_mesh_says_where_its_devices_are():
    assert (MESH.strides, MESH["y"].size, MESH.coords(10).tolist()) == ([3, 1], 3, [1, 1])
    assert MESH.local_device_locations() == [{"x": 1, "y": y} for y in range(3)]
    assert MESH.unravel_index()[8] == {"x": 0, "y": 2}
    assert dtensor.Mesh.from_proto(MESH.as_proto()) == MESH
    with pytest.raises(KeyError, match="no axis 'z'"):
        MESH["z"]


@pytest.mark.parametrize(
    ("ids", "devices", "message"),
    [
        ([[0, 1]], DEVICES[:2], "1 axis names, and global_device_ids has shape"),
        ([1, 0], DEVICES[:2], "must sequentially increase"),
        ([0, 1], DEVICES[:1] * 2, "is given twice"),
        ([0, 1], [0, 1], "names or DeviceSpecs"),
    ],
)
def test_a_bad_mesh_is_refused(ids, devices, message):
    with pytest.raises(sm.InvalidArgumentError, match=message):
        dtensor.Mesh(["x"], np.array(ids), [0, 1], devices)


def test_the_members_of_a_layout():
    layout = dtensor.Layout(["y", dtensor.UNSHARDED, "x"], MESH)
    assert layout.offset_to_shard() == [(y, 0, x) for x in range(2) for y in range(3)]
    assert layout.delete([0, 1]) == layout.delete(0).delete(-2) == dtensor.Layout(["x"], MESH)
    assert dtensor.Layout.from_proto(layout.as_proto()) == layout
    single = dtensor.Layout.from_single_device_mesh(dtensor.Mesh.from_device(DEVICES[0]))
    assert single == dtensor.Layout.from_device(DEVICES[0])
    assert single.is_single_device()


def test_a_mesh_without_sizes_has_all_the_devices():
    assert dtensor.create_mesh(devices=["CPU:0", "CPU:1"]) == dtensor.create_mesh({"x": 2})
    devices = dtensor.local_devices("CPU")
    assert dtensor.create_mesh([("batch", -1)]).local_devices() == devices
    assert dtensor.num_global_devices("cpu") == dtensor.num_local_devices("CPU") == len(devices)
    assert dtensor.local_devices("TPU") == []


def test_the_default_mesh_is_the_innermost():
    outer, inner = dtensor.create_mesh({"x": 2}), dtensor.create_mesh({"y": 3})
    with dtensor.default_mesh(outer):
        with dtensor.run_on(inner):
            assert dtensor.get_default_mesh() == inner
        assert dtensor.get_default_mesh() == outer
    assert dtensor.get_default_mesh() is None


def test_the_accelerator_system_is_the_job():
    assert dtensor.initialize_accelerator_system("cpu") == "CPU"
    assert sm.is_initialized()
    assert dtensor.is_local_mode()
    dtensor.shutdown_accelerator_system()
    assert not sm.is_initialized()


def test_pack_takes_what_has_the_fields_of_a_sparse_tensor():
    layout = dtensor.Layout(["x"], dtensor.create_mesh({"x": 2}))
    parts = [types.SimpleNamespace(indices=[[k]], values=[5.0], dense_shape=[2]) for k in (1, 0)]
    assert dtensor.pack(parts, layout).numpy().tolist() == [0, 5, 5, 0]
    with pytest.raises(sm.InvalidArgumentError, match="some components are sparse"):
        dtensor.pack([parts[0], np.ones(2)], layout)
