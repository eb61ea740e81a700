"""What is saved comes back, in any layout, from as few bytes as the format allows."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoints import assert_holds, assert_no_litter, bytes_read, check_checkpoint, shard_files

import shardmesh as sm

SEEDS = int(os.environ.get("SHARDMESH_TEST_SEEDS", "2000")) // 10
MIB = 1 << 20
WHOLE = np.arange(8 * 6, dtype=np.float32).reshape(8, 6)


def spread(array, splits, axes, device_type="CPU"):
    return sm.distribute(array, sm.Layout(splits, sm.create_mesh(axes, device_type)))


def counting(rows, columns):
    return np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)


def test_random_checkpoints_match_the_reference(tmp_path, device_type):
    for seed in range(SEEDS if device_type == "CPU" else SEEDS // 3):
        check_checkpoint(seed, sorted({"CPU", device_type}), tmp_path)


def test_each_device_has_a_file_that_safetensors_opens(tmp_path):
    tensors = {"w": WHOLE, "z": WHOLE * (1 + 2j), "i": WHOLE.astype(np.int8)[:, :3]}
    tensors["z"] = tensors["z"].astype(np.complex128)
    sm.save(tmp_path, {name: spread(a, ["x", None], {"x": 2}) for name, a in tensors.items()})
    for file, rows in zip(shard_files(tmp_path), [slice(0, 4), slice(4, 8)], strict=True):
        held = safetensors.numpy.load_file(file)
        held["z"] = held["z"].view(np.complex128)[..., 0]
        np.testing.assert_equal(held, {name: a[rows] for name, a in tensors.items()})


@pytest.mark.parametrize(
    "splits",
    [[None, None], ["y", None], [sm.Split(["x", "y"], segments=[4, 2, 2], repeat=True), None]],
)
def test_replicas_are_written_once(tmp_path, splits):
    sm.save(tmp_path, {"w": spread(WHOLE, splits, {"x": 2, "y": 2})})
    stored = [safetensors.numpy.load_file(file)["w"] for file in shard_files(tmp_path)]
    assert sorted(np.concatenate(stored).flat) == list(WHOLE.flat)


def test_a_second_save_leaves_nothing_of_the_first_and_all_else(tmp_path):
    others = [tmp_path / name for name in ("config.json", "shard-00000.safetensors", "a.partial")]
    for other in others:
        other.write_text("mine")
    sm.save(tmp_path, {"old": spread(WHOLE, ["x", None], {"x": 4})})
    sm.save(tmp_path, {"new": spread(WHOLE + 1, ["x", None], {"x": 2})})
    assert_holds(tmp_path, {"new": WHOLE + 1})
    for other in others:
        other.unlink()
    assert_no_litter(tmp_path)


def test_any_names_and_paths(tmp_path):
    names = ["", " ", 'a"b\\c\n\0', "../x", "权重😀", "checksum", "\x7f"]
    folder = os.fsencode(tmp_path) + b"/new/\xff folder/"
    sm.save(folder, {name: spread(WHOLE, [None, "x"], {"x": 2}) for name in names})
    assert_holds(folder, dict.fromkeys(names, WHOLE))
    assert sm.inspect_checkpoint(folder) == dict.fromkeys(names, ((8, 6), "float32"))
    layout = sm.Layout([None, None], sm.create_mesh({"x": 1}))
    assert list(sm.load(folder, dict.fromkeys(names, layout))) == names


def test_more_devices_than_a_process_may_open_files(tmp_path):
    whole = counting(300, 300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 80, limits[1]))
    try:
        sm.save(tmp_path, {"w": spread(whole, ["x", None], {"x": 300})})
        loaded = sm.load(tmp_path, {"w": sm.Layout([None, "x"], sm.create_mesh({"x": 300}))})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(loaded["w"].numpy(), whole)


def test_a_chunk_is_read_once_and_only_if_it_is_needed(tmp_path):
    whole = counting(1024, 1024)
    saved = spread(whole, ["x", None], {"x": 2})
    sm.save(tmp_path, {"w": saved, "other": spread(whole, ["x", None], {"x": 2})})
    columns = sm.Layout([None, "x"], sm.create_mesh({"x": 4, "y": 2}))
    loaded, count = bytes_read(lambda: sm.load(tmp_path, {"w": columns}))
    np.testing.assert_array_equal(loaded["w"].numpy(), whole)
    if count is None:
        pytest.skip("this kernel does not count what a process reads")
    assert 4 * MIB <= count < 4.01 * MIB


def test_a_tensor_larger_than_the_staging_buffers(tmp_path, device_type):
    whole = counting(4099, 9001)
    sm.save(tmp_path, {"w": spread(whole, [None, "x"], {"x": 3}, device_type)})
    layout = sm.Layout(["x", None], sm.create_mesh({"x": 2}, device_type))
    reports = []
    loaded = sm.load(tmp_path, {"w": layout}, progress=lambda *report: reports.append(report))
    assert np.array_equal(loaded["w"].numpy(), whole)
    assert len(reports) >= 3
    assert reports == sorted(set(reports))
    assert reports[-1] == (whole.nbytes, whole.nbytes)


@pytest.mark.parametrize(
    ("shape", "splits", "dtype"),
    [
        ((4099, 9001), [None, ["x", "y"]], "float32"),
        ((4099, 9001), ["y", "x"], "float16"),
        ((4099, 9001), [None, "x"], "float32"),
        ((1, 3000017), [None, ["x", "y"]], "float32"),
        ((300, 5, 2000), [None, ["x", "y"], None], "float64"),
        (
            (2000, 4096),
            [None, sm.Split(["x", "y"], sizes=[2000, 0, 2096, 0, 0, 0, 0, 0])],
            "float32",
        ),
        ((2000, 4096), [None, sm.Split(["x", "y"], sizes=[4089] + [1] * 7)], "float32"),
    ],
)
def test_large_rows_load_as_columns(tmp_path, device_type, shape, splits, dtype):
    whole = np.random.default_rng(0).random(shape, np.float32)
    sm.save(tmp_path, {"w": spread(whole, ["x"] + [None] * (len(shape) - 1), {"x": 3})})
    layout = sm.Layout(splits, sm.create_mesh({"x": 4, "y": 2}, device_type))
    reports = []
    loaded = sm.load(tmp_path, {"w": layout}, dtype=dtype, progress=lambda *r: reports.append(r))
    assert np.array_equal(loaded["w"].numpy(), whole.astype(dtype))
    assert reports[-1] == (sum(part.nbytes for part in sm.unpack(loaded["w"])),) * 2


MEMORY = """
import re, sys, numpy as np, shardmesh as sm
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
folder, device_type = sys.argv[1:]
layout = sm.Layout([None, "x"], sm.create_mesh({"x": 1}, device_type))
if device_type == "CPU":
    tensor = sm.pack([np.broadcast_to(np.arange(8192, dtype="f4"), (12288, 8192))], layout)
else:
    sm.save(folder + "/warm", {"w": sm.distribute(np.zeros((2, 2)), layout)})
    tensor = sm.empty((12288, 8192), "float32", layout)
before = peak()
sm.save(folder + "/a", {"w": tensor})
if device_type == "CPU":
    sm.export_safetensors(folder + "/a", folder + "/b.safetensors", dtype="float8_e5m2")
else:
    sm.load(folder + "/a", {"w": layout})
print(peak() - before)
"""


def test_host_memory_is_bounded(tmp_path, device_type):
    """The tensor has 384 MiB."""
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel does not report a process's peak memory")
    grown = subprocess.check_output([sys.executable, "-c", MEMORY, tmp_path, device_type])
    assert int(grown) < (160 if device_type == "GPU" else 80)


@pytest.mark.gpu
def test_a_save_waits_for_the_work_on_its_stream(tmp_path):
    torch = pytest.importorskip("torch")
    layout = sm.Layout([None], sm.create_mesh({"x": 1}, "GPU"))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        values = torch.zeros(1 << 20, device="cuda")
        tensor = sm.pack([values], layout, stream=stream)
        torch.cuda._sleep(200_000_000)
        values += 7
        sm.save(tmp_path, {"w": tensor}, stream=stream)
        torch.cuda._sleep(200_000_000)
        values += 1
        sm.load(tmp_path, out={"w": tensor}, stream=stream)
    assert (values == 7).all()


def test_an_exception_in_the_progress_function_stops_a_save(tmp_path):
    sm.save(tmp_path, {"w": spread(WHOLE, ["x", None], {"x": 2})})

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sm.save(tmp_path, {"w": spread(WHOLE + 1, ["x", None], {"x": 2})}, progress=interrupt)
    assert_holds(tmp_path, {"w": WHOLE})
    assert_no_litter(tmp_path)


def test_two_saves_cannot_write_to_one_folder(tmp_path):
    def second(done, total):
        with pytest.raises(sm.CheckpointError, match="another save is writing"):
            sm.save(tmp_path, {"w": spread(WHOLE + 1, ["x", None], {"x": 2})})
        refused.append(done)

    refused = []
    sm.save(tmp_path, {"w": spread(WHOLE, ["x", None], {"x": 2})}, progress=second)
    assert refused
    assert_holds(tmp_path, {"w": WHOLE})


def test_bad_arguments_change_nothing(tmp_path):
    tensor = spread(WHOLE, ["x", None], {"x": 2})
    layout = tensor.layout
    sm.save(tmp_path, {"model.weight": tensor})
    zeros = np.zeros((4, 6), np.float32)

    def into(array):
        return lambda: sm.load(tmp_path, out={"model.weight": sm.distribute(array, layout)})

    for message, call in {
        "no tensors": lambda: sm.save(tmp_path, {}),
        "cannot be named '__metadata__'": lambda: sm.save(tmp_path, {"__metadata__": tensor}),
        "cannot be named": lambda: sm.save(tmp_path, {"\ud800": tensor}),
        "a key must be a string": lambda: sm.save(tmp_path, {0: tensor}),
        "['w'] must be a DTensor": lambda: sm.save(tmp_path, {"w": WHOLE}),
        "must be a path": lambda: sm.save({"w": tensor}, tmp_path),
        "is a URL": lambda: sm.save("s3://bucket/step", {"w": tensor}),
        "is not a path": lambda: sm.save(f"{tmp_path}\0x", {"w": tensor}),
        "a checkpoint is a folder": lambda: sm.save(tmp_path / "a.safetensors", {"w": tensor}),
        "only floating-point": lambda: sm.save(tmp_path, {"w": tensor}, dtype="int8"),
        "either layouts": lambda: sm.load(tmp_path),
        "did you mean 'model.weight'": lambda: sm.load(tmp_path, {"weight": layout}),
        "give Rules": lambda: sm.load(tmp_path, {"*": layout}),
        "'model.weight': shape (8, 6) has rank 2": lambda: sm.load(
            tmp_path, {"model.weight": sm.Layout(["x"], layout.mesh)}
        ),
        "its destination has shape (6, 8)": into(WHOLE.T),
        "float32 to int32": into(WHOLE.astype(np.int32)),
        "overlap": lambda: sm.load(tmp_path, out={"model.weight": sm.pack([zeros] * 2, layout)}),
    }.items():
        with pytest.raises(sm.InvalidArgumentError, match=re.escape(message)):
            call()
    assert_holds(tmp_path, {"model.weight": WHOLE})
    assert_no_litter(tmp_path)
    assert not zeros.any()


def test_a_bad_destination_is_refused_by_its_name(tmp_path):
    tied, steps = spread(WHOLE, ["x", None], {"x": 2}), spread(np.arange(2), [None], {"x": 2})
    state = {"wte": tied, "steps": steps, "lm_head": tied}
    sm.save(tmp_path, state)
    with pytest.raises(sm.InvalidArgumentError, match=r"overlaps .*'lm_head' and 'wte'"):
        sm.load(tmp_path, out=state | {"lm_head": sm.flip(tied, 0)})
    frozen = sm.pack([np.broadcast_to(np.int64(0), 2)] * 2, steps.layout)
    with pytest.raises(sm.InvalidArgumentError, match=r"read-only.*'steps'"):
        sm.load(tmp_path, out={"lm_head": tied, "steps": frozen})
    with pytest.raises(sm.InvalidArgumentError, match="load: tensor 'steps': 'avg' of int64"):
        sm.load(tmp_path, {"steps": sm.Layout("x=2:[_]{avg:x}")})
