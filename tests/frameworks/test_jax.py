import dataclasses
import math
import os
import socket

import numpy as np
import pytest
from ranks import launched_rank, run_ranks

import shardmesh as sm

jax = pytest.importorskip("jax")
smj = pytest.importorskip("shardmesh.jax")
Mesh, NamedSharding, P = jax.sharding.Mesh, jax.sharding.NamedSharding, jax.sharding.PartitionSpec

# Both are read when JAX starts its back ends, which is after all tests are collected.
jax.config.update("jax_num_cpu_devices", 64)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def cpu_mesh(axes, ids=None):
    devices = np.array(jax.devices("cpu"))[ids or list(range(math.prod(axes.values())))]
    return Mesh(devices.reshape(tuple(axes.values())), tuple(axes))


def pointers(array):
    return sorted(shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards)


def test_recorded_shardings_and_their_arrays(recorded):
    rows = recorded("peers/jax_shards.jsonl")
    assert len(rows) == 200
    for row in rows:
        shape = tuple(row["shape"])
        spec = P(*(tuple(e) if isinstance(e, list) else e for e in row["partition_spec"]))
        sharding = NamedSharding(cpu_mesh(row["mesh"], row["device_ids"]), spec)
        layout = smj.from_sharding(sharding, shape)
        for position, name in enumerate(layout.mesh.local_devices()):
            ranges = [[list(span) for span in dim] for dim in layout.shard_ranges(shape, position)]
            assert ranges == row["devices"][int(name.rpartition(":")[2])]["ranges"]
        assert smj.to_sharding(layout, shape) == sharding

        whole = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        np.testing.assert_array_equal(
            smj.from_array(jax.device_put(whole, sharding)).numpy(), whole
        )
        for shard in smj.to_array(sm.distribute(whole, layout)).addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
def test_neither_direction_copies(dtype):
    mesh = cpu_mesh({"x": 2, "y": 2}, [3, 1, 0, 2])
    whole = np.arange(256).reshape(16, 16).astype(dtype)
    array = jax.device_put(whole, NamedSharding(mesh, P("x", "y")))
    tensor = smj.from_array(array)
    assert sorted(c.data_ptr() for c in sm.unpack(tensor)) == pointers(array)

    moved = sm.relayout(tensor, sm.Layout([("y", "x"), None], tensor.layout.mesh))
    result = smj.to_array(moved)
    assert sorted(c.data_ptr() for c in sm.unpack(moved)) == pointers(result)
    del moved
    np.testing.assert_array_equal(jax.jit(jax.numpy.transpose)(result), whole.T)
    with pytest.raises(sm.InvalidArgumentError, match="read-only"):
        sm.relayout(sm.distribute(whole, tensor.layout), out=tensor)


def test_strided_components_and_unordered_local_devices():
    whole = np.arange(12, dtype=np.float32).reshape(4, 3)
    mesh = sm.Mesh("|x=2|0,1|1,0|/device:CPU:5,/device:CPU:4")
    parts = [np.asfortranarray(whole[2:]), np.asfortranarray(whole[:2])]
    array = smj.to_array(sm.pack(parts, sm.Layout(["x", None], mesh)))
    np.testing.assert_array_equal(array, whole)
    assert [device.id for device in array.sharding.mesh.devices] == [4, 5]


def test_a_single_device():
    sharding = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[3])
    tensor = smj.from_array(jax.device_put(np.float32([1, 2]), sharding))
    assert tensor.layout.mesh.single_device.endswith("CPU:3")
    back = smj.to_array(tensor)
    assert (back.sharding, back.tolist()) == (sharding, [1, 2])


def test_unreduced_axes_are_a_pending_sum():
    layout = sm.Layout("x=2:[_]{sum:x}")
    array = smj.to_array(sm.pack([np.float32([1, 2]), np.float32([10, 20])], layout))
    assert array.sharding.spec == P(None, unreduced={"x"})
    assert jax.sharding.reshard(array, NamedSharding(array.sharding.mesh, P())).tolist() == [11, 22]
    assert smj.from_array(array).numpy().tolist() == [11, 22]


def test_a_given_mesh_keeps_its_axis_types():
    layout = sm.Layout("x=2:[x]")
    explicit = smj.to_mesh(layout.mesh, explicit=True)
    assert smj.to_sharding(layout, (4,), explicit).mesh == explicit != smj.to_mesh(layout.mesh)
    with pytest.raises(sm.InvalidArgumentError, match="other axes or devices"):
        smj.to_sharding(layout, (4,), cpu_mesh({"x": 2}, [1, 0]))


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "reason"),
    [
        ("x=4:[x]", (10,), "float32", "4 does not divide"),
        ("x=2:[x(segments=4+4)]", (8,), "float32", "fused segments"),
        ("x=2:[_]{max:x}", (8,), "float32", "only a sum"),
        ("x=2:[x]", (8,), "float64", "jax_enable_x64"),
        ("x=128:[x]", (128,), "float32", "jax_num_cpu_devices"),
        ("x=2@CPU(0,0):[x]", (8,), "float32", "twice"),
    ],
)
def test_what_jax_cannot_hold_says_why(layout, shape, dtype, reason):
    with pytest.raises(sm.InvalidArgumentError, match=reason):
        smj.to_array(sm.empty(shape, dtype, sm.Layout(layout)))


def test_tracers_are_refused():
    with pytest.raises(sm.ArgumentTypeError, match="outside jit"):
        jax.jit(smj.from_array)(1.0)


def test_an_array_is_not_taken_for_a_tensor():
    with pytest.raises(sm.ArgumentTypeError, match="expected shardmesh's DTensor"):
        smj.to_array(jax.device_put(np.float32([1]), jax.devices("cpu")[0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TrainState:
    params: dict
    moments: tuple
    keys: list
    step: int


def train_state(sharding, value):
    weight = jax.device_put(np.arange(32, dtype=np.float32).reshape(8, 4) * value, sharding)
    keys = jax.device_put(jax.random.split(jax.random.key(value), (8, 4)), sharding)
    return TrainState(
        {"w": weight, "scale": jax.numpy.bfloat16(value)},
        (weight, np.full(3, value), None),
        [keys, jax.random.key(value, impl="rbg")],
        value,
    )


def test_a_pytree_is_saved_and_comes_back_in_other_shardings(tmp_path):
    rows = NamedSharding(cpu_mesh({"x": 4}), P("x"))
    columns = NamedSharding(cpu_mesh({"a": 2, "b": 3}), P(None, "a"))
    saved = train_state(rows, 3)
    smj.save_async(tmp_path, saved).wait()
    like = train_state(columns, 0)
    like.params["w"] = jax.ShapeDtypeStruct((8, 4), "bfloat16", sharding=columns)
    loaded = smj.load(tmp_path, like)
    assert (loaded.step, loaded.params["w"].dtype) == (3, "bfloat16")
    assert loaded.params["w"].sharding == columns
    assert loaded.keys[0].sharding.is_equivalent_to(columns, 2)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
        if jax.dtypes.issubdtype(getattr(ours, "dtype", int), jax.dtypes.prng_key):
            assert ours.dtype == theirs.dtype
            ours, theirs = jax.random.key_data(ours), jax.random.key_data(theirs)
        np.testing.assert_array_equal(np.float64(ours), np.float64(theirs))

    partly = smj.load(tmp_path, like, select="params.*")
    assert (partly.step, partly.params["scale"], partly.moments[0] is like.moments[0]) == (
        0,
        3,
        True,
    )
    like.keys[1] = jax.random.key(0, impl="unsafe_rbg")
    with pytest.raises(sm.InvalidArgumentError, match=r"'keys\.1' is a key<rbg>"):
        smj.load(tmp_path, like)
    with pytest.raises(sm.InvalidArgumentError, match=r"'params\.w' has shape \(8, 4\)"):
        smj.load(tmp_path, {"params": {"w": jax.numpy.zeros((4, 8))}})


def two_devices_in_each_process(address, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX runs no collective here, and Gloo would listen on the host's own address.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(address, 2, launched_rank(), coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices())[[3, 0, 1, 2]].reshape(2, 2), ("x", "y"))
    whole = np.arange(32, dtype=np.float32).reshape(8, 4)
    sharding = NamedSharding(mesh, P("x", "y"))
    array = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    with pytest.raises(sm.InvalidArgumentError, match=r"call shardmesh\.initialize"):
        smj.from_array(array)

    sm.initialize(60)
    tensor = smj.from_array(array)
    result = smj.to_array(sm.relayout(tensor, sm.Layout([("y", "x"), None], tensor.layout.mesh)))
    assert result.sharding == NamedSharding(mesh, P(("y", "x"), None))
    smj.save(folder, {"w": result})
    loaded = smj.load(folder, {"w": array})["w"]
    for shard in result.addressable_shards + loaded.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])
    return sorted(shard.index[0].start for shard in result.addressable_shards)


def test_on_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    first_rows = run_ranks(
        two_devices_in_each_process, 2, address, str(tmp_path), launcher="directory"
    )
    assert first_rows == [[2, 4], [0, 6]]


@pytest.mark.gpu
def test_on_a_gpu():
    whole = np.arange(4096, dtype=np.float32).reshape(64, 64)
    mesh = Mesh(np.array(jax.devices("gpu")[:1]), ("x",))
    array = jax.device_put(whole, NamedSharding(mesh, P("x"))) * 2
    tensor = smj.from_array(array)
    assert [c.data_ptr() for c in sm.unpack(tensor)] == pointers(array)

    spread = sm.relayout(tensor, sm.Layout([None, "y"], sm.create_mesh({"y": 4}, "GPU")))
    back = sm.relayout(spread, tensor.layout)
    result = smj.to_array(back)
    assert [c.data_ptr() for c in sm.unpack(back)] == pointers(result)
    np.testing.assert_array_equal(result + 1, 2 * whole + 1)


@pytest.mark.gpu
def test_a_strided_gpu_component_is_copied():
    torch = pytest.importorskip("torch")
    view = torch.arange(48.0, device="cuda").view(6, 8)[:, 1::2]
    tensor = sm.pack([view], sm.Layout("x=1@GPU:[x,_]"))
    assert smj.to_array(tensor).tolist() == view.tolist()
