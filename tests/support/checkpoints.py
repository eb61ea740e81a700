"""What the checkpoint tests share. The index's reader and writer follow the manual alone."""

import contextlib
import ctypes
import json
import random
import warnings
from pathlib import Path

import numpy as np
import reference as ref
from arrays import Strided, assert_same_bits
from properties import Side, draw_mesh, draw_op, draw_shape, draw_values

import shardmesh as sm

INDEX = "shardmesh.index.json"


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return f"{crc ^ 0xFFFFFFFF:08x}"


def read_index(folder):
    return json.loads(Path(folder, INDEX).read_text(encoding="utf-8"))


def write_index(folder, index):
    """With the right checksum, as another writer would."""
    body = {key: value for key, value in index.items() if key != "checksum"}
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    Path(folder, INDEX).write_text(json.dumps(body | {"checksum": crc32c(canonical.encode())}))


def shard_files(folder):
    return [Path(folder, file["name"]) for file in read_index(folder)["files"]]


def assert_no_litter(folder):
    assert set(Path(folder).iterdir()) == {Path(folder, INDEX), *shard_files(folder)}


def read_whole(path):
    """Every tensor as an array, in this process alone."""
    mesh = sm.create_mesh({"x": 1}, clients=[sm.client_id()])
    return {name: t.numpy() for name, t in sm.load(path, sm.Rules({"*": [...]}, mesh)).items()}


def assert_holds(path, arrays):
    loaded = read_whole(path)
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same_bits(loaded[name], array)


class _Case:
    """One random tensor: how it is saved, how it is loaded, and what must come back."""

    def __init__(self, seed, meshes, ways):
        rng, generator = random.Random(seed), np.random.default_rng(seed)
        self.local_rng = random.Random(f"{seed} {sm.client_id()}")
        self.shape, dtype = draw_shape(rng), rng.choice(ref.DTYPES[: -1 if ways.exports else None])
        if rng.random() < 0.03:  # Several chunks, whose ends fall within rows.
            self.shape = (rng.randint(2, 9), rng.randint(50, 99), rng.randint(300, 700))
        casts = ways.casts if dtype in ref.FLOATS else {}
        saved = casts.get("save", dtype)
        self.dtype = casts.get("load", saved)
        op = draw_op(rng, dtype) if rng.random() < 0.4 else None
        self.source = Side(rng, self.shape, dtype, *meshes[0], op)
        op = draw_op(rng, self.dtype) if rng.random() < 0.3 else None
        self.target = Side(rng, self.shape, self.dtype, *meshes[1], op)

        source = self.source
        computes = bool(source.pending or casts)
        parts = {k: draw_values(generator, self.shape, dtype, computes) for k in source.operands()}
        value = ref.reduce(list(parts.values()), source.op) if source.pending else parts[()]
        self.expected = ref.cast(ref.cast(ref.cast(value, dtype), saved), self.dtype)
        given = [source.shard(parts[source.operand(c)], c) for c in source.local]
        inputs = [Strided(self.local_rng, g.shape, g.dtype, source.on_gpu, g) for g in given]
        self.tensor = sm.pack([i.array for i in inputs], source.layout, self.shape, dtype=dtype)

    def wanted(self):
        target = self.target
        for coordinate in target.local:
            shard = target.shard(self.expected, coordinate)
            if any(target.operand(coordinate)) and target.op in ("sum", "prod"):
                shard = np.full_like(shard, target.op == "prod")
            yield shard

    def destination(self):
        gpu = self.target.on_gpu
        self.outputs = [Strided(self.local_rng, w.shape, w.dtype, gpu) for w in self.wanted()]
        arrays = [output.array for output in self.outputs]
        return sm.pack(arrays, self.target.layout, self.shape, dtype=self.dtype)

    def check(self, result, in_place):
        target = self.target
        assert (result.shape, result.dtype, result.layout) == (
            self.shape,
            self.dtype,
            target.layout,
        )
        actual = [o.read() for o in self.outputs] if in_place else sm.unpack(result)
        for component, values in zip(actual, self.wanted(), strict=True):
            component = component if in_place else component.numpy()
            if self.source.pending:  # The sign of a zero may differ.
                np.testing.assert_array_equal(component.astype(complex), values.astype(complex))
            else:
                assert_same_bits(component, values)


class _Ways:
    def __init__(self, rng):
        steps = [step for step in ("save", "load") if rng.random() < 0.25]
        self.casts = {step: rng.choice(ref.FLOATS) for step in steps}
        self.in_place = rng.random() < 0.5
        self.exports = sm.num_clients() == 1 and rng.random() < 0.3
        self.reshards = sm.num_clients() == 1 and rng.random() < 0.3


def check_checkpoint(seed, device_types, folder):
    """Saves six random tensors, perhaps reshards or exports them, and loads them elsewhere."""
    rng = random.Random(seed)
    ways = _Ways(rng)
    meshes = [draw_mesh(rng, rng.choice(device_types)) for _ in range(3)]
    cases = {f"t{i}": _Case(10 * seed + i, meshes, ways) for i in range(6)}
    path = Path(folder, "saved")
    sm.save(path, {name: case.tensor for name, case in cases.items()}, dtype=ways.casts.get("save"))
    everyone = sm.create_mesh({"x": sm.num_clients()})
    sm.barrier(everyone)  # The savers and the loaders may be different processes.
    if ways.reshards:
        between = {
            n: Side(rng, c.shape, c.dtype, *meshes[2], None).layout for n, c in cases.items()
        }
        sm.reshard_checkpoint(path, path, sm.Rules(between))
    if ways.exports:
        exported = Path(folder, rng.choice(["plain.safetensors", "hub"]))
        sm.export_safetensors(path, exported, max_file_bytes=rng.choice([100, 10_000, 10**9]))
        path = exported
    if ways.in_place:
        results = sm.load(path, out={name: case.destination() for name, case in cases.items()})
    else:
        layouts = {name: case.target.layout for name, case in cases.items()}
        results = sm.load(path, layouts, dtype=ways.casts.get("load"))
    for name, case in cases.items():
        try:
            case.check(results[name], ways.in_place)
        except AssertionError as error:
            source, target = case.source.layout, case.target.layout
            raise AssertionError(f"seed {seed}, {name} {case.shape}: {source}, {target}") from error
    sm.barrier(everyone)


def error_of(action, *args, **options):
    try:
        action(*args, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def warnings_of(action, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action(*args, **options)
    return [str(w.message) for w in caught if w.category is sm.CheckpointWarning]


def bytes_read(action):
    """What `action` returns, and the bytes that it read; None if the kernel does not count."""
    counters = Path("/proc/self/io")
    before = int(counters.read_text().split()[1]) if counters.exists() else 0
    result = action()
    return result, int(counters.read_text().split()[1]) - before if before else None


@contextlib.contextmanager
def disk_fault(call, kind):
    """Makes one call go wrong (see faulty_disk.c). The list that it yields gets the trace."""
    library, trace = ctypes.CDLL(None), []
    library.faulty_trace.restype = ctypes.c_char_p
    library.faulty_arm(call, ["kill", "full", "delay"].index(kind))
    try:
        yield trace
    finally:
        trace.extend(library.faulty_trace().decode())
