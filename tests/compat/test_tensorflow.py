"""Against real TensorFlow, in this process. Skipped where it is not installed."""

import importlib.util
import itertools
import subprocess
import sys

import numpy as np
import pytest

import shardmesh as sm
from shardmesh import dtensor as ours
from shardmesh import dtensor_device as dd

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow") is None, reason="TensorFlow is not installed"
)

DIMS = [("x", 2), ("y", 4)]
SPECS = [s for s in itertools.product(["x", "y", "unsharded"], repeat=2) if s[0] != s[1]]
SPECS.append(("unsharded", "unsharded"))


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    [cpu] = tensorflow.config.list_physical_devices("CPU")
    logical = [tensorflow.config.LogicalDeviceConfiguration()] * 8
    tensorflow.config.set_visible_devices([], "GPU")
    tensorflow.config.set_logical_device_configuration(cpu, logical)
    return tensorflow


@pytest.fixture(scope="module")
def dtensor(tf):
    return tf.experimental.dtensor


@pytest.fixture(scope="module")
def native(tf):
    return importlib.import_module("tensorflow.python._pywrap_dtensor_device")


@pytest.fixture(scope="module")
def messages(tf):
    return importlib.import_module("tensorflow.dtensor.proto.layout_pb2")


@pytest.fixture(scope="module")
def mesh(dtensor):
    return dtensor.create_mesh(DIMS, "train", device_type="CPU")


def test_every_public_name_is_here(native):
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert len(public(native)) == 3 + 17
    assert public(native) <= set(dd.__all__)
    for name in ("Mesh", "Layout", "LayoutType"):
        assert public(getattr(native, name)) <= public(getattr(dd, name))


def test_create_mesh_makes_tensorflows_mesh(mesh):
    from shardmesh import dtensor

    assert dtensor.create_mesh(DIMS, "train", device_type="CPU").to_string() == mesh.to_string()


def test_each_side_reads_the_others_text_and_protos(native, messages, mesh):
    meshes = [mesh, native.Mesh(mesh_str=sm.Mesh("x=2,y=4@GPU(7,6,5,4,3,2,1,0)").to_string())]
    kinds = [native.LayoutType.STATIC, native.LayoutType.PARTED]
    values = [native.Layout(k, list(s), m) for k, s, m in itertools.product(kinds, SPECS, meshes)]
    single = native.Mesh(single_device="/job:localhost/replica:0/task:0/device:CPU:0")
    for theirs in [*meshes, single, native.Layout(mesh=single), *values]:
        name = "Mesh" if isinstance(theirs, native.Mesh) else "Layout"
        our_kind, their_kind, prefix = getattr(dd, name), getattr(native, name), name.lower()
        ours = our_kind(theirs.to_string())
        wire = ours.as_proto().SerializeToString()
        assert ours == our_kind(theirs.as_proto())
        assert (ours.to_string(), wire) == (
            theirs.to_string(),
            theirs.as_proto().SerializeToString(),
        )
        message = getattr(messages, f"{name}Proto").FromString(wire)
        assert their_kind(**{f"{prefix}_proto": message}).to_string() == theirs.to_string()
        assert their_kind(**{f"{prefix}_str": ours.to_string()}).as_proto() == message


@pytest.mark.parametrize("source", SPECS, ids="-".join)
def test_tensorflows_components_pack_and_relayout_to_its_own_result(tf, dtensor, mesh, source):
    whole = tf.reshape(tf.range(96, dtype=tf.float32), (8, 12))
    theirs = dtensor.copy_to_mesh(whole, dtensor.Layout.replicated(mesh, 2))
    theirs = dtensor.relayout(theirs, dtensor.Layout(list(source), mesh))
    _, device = dd.Allocate("d", False, 0)
    dd.AddMesh(device, mesh.to_string(), False)
    text = dtensor.fetch_layout(theirs).to_string()
    ours = dd.Pack(None, dtensor.unpack(theirs), text, device, False)
    for target in SPECS:
        layout = dtensor.Layout(list(target), mesh)
        expected = dtensor.unpack(dtensor.relayout(theirs, layout))
        actual = dd.Unpack(None, sm.relayout(ours, sm.Layout(layout.as_proto())), device)
        for mine, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(mine.numpy(), wanted.numpy())
            assert wanted.device.endswith(mine.device)


def test_our_components_pack_in_tensorflow(tf, dtensor, mesh):
    layout = dtensor.Layout(["y", "x"], mesh)
    ours = sm.random_normal([8, 6], tf.float32, sm.Layout(layout.to_string()), seed=1)
    theirs = dtensor.pack([tf.constant(part.numpy()) for part in sm.unpack(ours)], layout)
    gathered = dtensor.relayout(theirs, dtensor.Layout.replicated(mesh, 2))
    np.testing.assert_array_equal(gathered.numpy(), ours.numpy())


def test_tensorflows_sparse_components_pack(tf, dtensor, mesh):
    dense = np.arange(24, dtype=np.float32).reshape(4, 6) % 3
    parts = [tf.sparse.from_dense(half) for half in np.split(dense, 2) for _ in range(4)]
    layout = dtensor.Layout(["x", "unsharded"], mesh)
    parts = dtensor.unpack(dtensor.pack(parts, layout))
    flat = [getattr(part, f) for f in ("indices", "values", "dense_shape") for part in parts]
    _, device = dd.Allocate("d", False, 0)
    dd.AddMesh(device, mesh.to_string(), False)
    ours = dd.Pack(None, flat, layout.to_string(), device, True)
    np.testing.assert_array_equal(ours.numpy(), dense)


def test_a_dataset_feeds_the_iterator(tf):
    layout = sm.Layout(["x"], sm.create_mesh(DIMS))
    dataset = tf.data.Dataset.range(10).map(lambda n: {"n": n, "twice": 2 * n}).batch(4)
    batches = list(sm.DistributedIterator(dataset, {"n": layout, "twice": layout}))
    assert [b["twice"].numpy().tolist() for b in batches] == [
        [0, 2, 4, 6],
        [8, 10, 12, 14],
        [16, 18],
    ]


@pytest.mark.parametrize(
    "body",
    [
        "[x*y,_]",
        "[x*y(flat),_]",
        "[x(balanced),_]",
        "[x(sizes=1+3),_]",
        "[x(block=2),_]",
        "[x(segments=2+2),_]",
        "[y(repeat),_]",
        "[x,_]{sum:y}",
        "[_,_]{max:x,y}",
        "[]{avg:x}",
        "parted[x*y,_]",
    ],
)
def test_tensorflow_refuses_what_it_cannot_express(native, messages, body):
    layout = sm.Layout(f"x=2,y=4:{body}")
    for text in (layout.to_string(), layout.to_short_string()):
        with pytest.raises(ValueError, match=r"(?i)layout"):
            native.Layout(layout_str=text)
    message = messages.LayoutProto.FromString(layout.as_proto().SerializeToString())
    with pytest.raises(ValueError, match=r"(?i)type"):
        native.Layout(layout_proto=message)


@pytest.mark.parametrize("order", ["shardmesh, tensorflow", "tensorflow, shardmesh"])
def test_both_libraries_load_in_either_order(order):
    modules = {"shardmesh": "shardmesh.proto.layout_pb2", "tensorflow": "tensorflow"}
    program = f"""
import {", ".join(modules[name] for name in order.split(", "))}
theirs = tensorflow.experimental.dtensor.Mesh.from_string("|x=2|*CPU")
ours = shardmesh.Mesh(theirs.as_proto())
assert ours.as_proto().SerializeToString() == theirs.as_proto().SerializeToString()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_python_classes_answer_alike(tf, dtensor):
    specs = [tf.DeviceSpec.from_string(f"/job:a/replica:0/task:1/device:CPU:{i}") for i in range(4)]
    arguments = ["x", "y"], np.arange(8).reshape(2, 4), [4, 5, 6, 7], specs, "named"
    theirs, own = dtensor.Mesh(*arguments), ours.Mesh(*arguments)
    assert own.to_string() == theirs.to_string()
    assert (own.strides, own["y"]) == (theirs.strides, (theirs["y"].name, theirs["y"].size))
    assert own.unravel_index() == theirs.unravel_index()
    assert own.local_device_locations() == theirs.local_device_locations()
    assert own.coords(13).tolist() == theirs.coords(13).numpy().tolist()
    assert ours.Mesh.from_proto(theirs.as_proto()) == own
    for splits in SPECS:
        a, b = ours.Layout(list(splits), own), dtensor.Layout(list(splits), theirs)
        assert a.offset_to_shard() == b.offset_to_shard()
        assert a.delete(0).to_string() == b.delete(0).to_string()
        assert ours.Layout.from_proto(b.as_proto()) == a
    single = specs[0].to_string()
    assert (
        ours.Layout.from_device(single).to_string()
        == dtensor.Layout.from_device(single).to_string()
    )


def test_devices_are_counted_alike_and_sparse_tensors_are_packed(tf, dtensor):
    assert ours.num_local_devices("CPU") == dtensor.num_local_devices("CPU") == 8
    assert ours.local_devices("CPU") == [d.to_string() for d in dtensor.local_devices("CPU")]
    assert ours.create_mesh().shape() == dtensor.create_mesh(device_type="CPU").shape()
    pair = ours.create_mesh([("x", -1)], devices=dtensor.local_devices("CPU")[:2])
    assert ours.create_mesh(devices=tf.config.list_logical_devices("CPU")[:2]) == pair
    parts = [tf.SparseTensor([[0, k]], [k + 1.0], [1, 2]) for k in range(2)]
    packed = ours.pack(parts, ours.Layout(["x", ours.UNSHARDED], pair))
    assert packed.numpy().tolist() == [[1, 0], [0, 2]]
