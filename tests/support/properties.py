"""The seeded property suite: one random relayout for each seed, checked against `reference`.

It runs alike in a lone process and on every rank of a job, on any mix of device types.
"""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import reference as ref
from arrays import Strided, assert_same_bits

import shardmesh as sm


def _parts(rng, total, count):
    cuts = [0, *sorted(rng.randint(0, total) for _ in range(count - 1)), total]
    return [b - a for a, b in itertools.pairwise(cuts)]


def draw_mesh(rng, device_type):
    """Some of the clients, each with the same number of its devices, in any order."""
    clients = rng.sample(range(sm.num_clients()), rng.randint(1, sm.num_clients()))
    if rng.random() < 0.5:
        clients = range(sm.num_clients())
    share = rng.choice([1, 2, 3, 4, 4, 6, 8, 8] if sm.num_clients() == 1 else [1, 1, 1, 2])
    pool = 8 if sm.num_clients() == 1 else 2
    devices = [
        f"/task:{client}/device:{device_type}:{index}"
        for client in clients
        for index in rng.sample(range(pool), share)
    ]
    if rng.random() < 0.5:
        devices.sort()
    else:
        rng.shuffle(devices)
    axes, left = {}, len(devices)
    for name in "xy"[: rng.randint(0, 2)]:
        axes[name] = rng.choice([n for n in range(1, left + 1) if left % n == 0])
        left //= axes[name]
    axes["z"] = left
    return axes, sm.create_mesh(axes, devices=devices)


def _draw_segments(rng, size):
    """A few, or a pattern many times over and then the rest."""
    if size < 9 or rng.random() < 0.6:
        return _parts(rng, size, rng.randint(1, 3))
    pattern = _parts(rng, rng.randint(1, max(size // 9, 3)), rng.randint(1, 3))
    return [*pattern * (size // sum(pattern)), size % sum(pattern)]


def _draw_ranges(rng, size, pieces):
    ranges, at = [[] for _ in range(pieces)], 0
    owners = itertools.cycle(rng.choices(range(pieces), k=rng.randint(1, 6)))
    for length in _draw_segments(rng, size):
        ranges[next(owners)].append((at, at := at + length))
    return ranges


def _draw_split(rng, size, names, axes):
    split, pieces = {"axes": names}, math.prod(axes[name] for name in names)
    if rng.random() < 0.15:
        return split | {"sizes": _parts(rng, size, pieces)}
    if rng.random() < 0.1:
        return split | {"ranges": _draw_ranges(rng, size, pieces)}
    if size % (2 * pieces) == 0 and rng.random() < 0.4:
        segments = [2 * pieces * part for part in _parts(rng, size // (2 * pieces), 2)]
        return split | {"rule": "zigzag"} | rng.choice([{}, {"segments": segments}])
    if rng.random() < 0.6:
        split["rule"] = rng.choice(["nested", "flat", "balanced", "cyclic"])
        split["block"] = rng.choice([1, 2, 5])
        split["repeat"] = split["rule"] != "cyclic" and rng.random() < 0.4
        if rng.random() < 0.5:
            split["segments"] = _draw_segments(rng, size)
            if rng.random() < 0.3:
                split["block"] = rng.choices([1, 2, 5], k=len(split["segments"]))
    return split


class Side:
    """A random layout, in the reference's terms and the library's."""

    def __init__(self, rng, shape, dtype, axes, mesh, op):
        self.axes, self.dtype, self.op = axes, dtype, op
        self.pending, by_dim = [], [[] for _ in shape]
        for name in rng.sample(list(axes), len(axes)):
            if op and rng.random() < 0.45:
                self.pending.append(name)
            elif shape and rng.random() < 0.75:
                rng.choice(by_dim).append(name)
        self.pending.sort()
        self.splits = [
            _draw_split(rng, size, names, axes) if names else None
            for size, names in zip(shape, by_dim, strict=True)
        ]
        self.layout = sm.Layout(
            [split and sm.Split(**split) for split in self.splits],
            mesh,
            partial=dict.fromkeys(self.pending, op),
        )
        self.on_gpu = mesh.device_type() == "GPU"
        self.local = [ref.coordinates(axes)[position] for position in mesh.local_positions()]

    def shard(self, array, coordinate):
        return ref.shard(array, self.splits, self.axes, coordinate)

    def operand(self, coordinate):
        return tuple(coordinate[name] for name in self.pending)

    def operands(self):
        return list(itertools.product(*(range(self.axes[name]) for name in self.pending)))


def draw_op(rng, dtype):
    ops = ["sum", "sum", "prod"]
    ops += ["avg"] if dtype in ref.FLOATS or "complex" in dtype else []
    ops += ["min", "max"] if "complex" not in dtype else []
    return rng.choice(ops) if rng.random() < 0.45 else None


def draw_values(generator, shape, dtype, computes):
    """Any bits for a plain copy; else values on which the order of a reduction has no effect."""
    if dtype == "bool":
        return np.asarray(generator.random(shape) < 0.5)
    if not computes or dtype in ref.INTEGERS:
        size = math.prod(shape) * ref.np_dtype(dtype).itemsize
        return np.frombuffer(generator.bytes(size), ref.np_dtype(dtype)).reshape(shape)
    values = generator.choice([-1, -0.5, 0.5, 1, 1, 2], shape)
    if "complex" in dtype:
        values = values * generator.choice([1, 1j], shape)
    return np.asarray(values).astype(ref.np_dtype(dtype))


def draw_shape(rng, large_share=0.03):
    shape = [rng.choice([0, 1, *[rng.randint(1, 13)] * 18]) for _ in range(rng.randint(0, 4))]
    if shape and rng.random() < 0.3:
        shape[-1] = rng.choice([64, 128, rng.randint(60, 300)])
    if rng.random() < large_share:
        shape = [rng.randint(500, 700), rng.choice([1024, 1001])]
    return tuple(shape)


def _check_whole(result, expected, source, target):
    whole = result.numpy()
    carried = source.op == target.op and set(source.pending) & set(target.pending)
    inexact = target.dtype in ref.FLOATS or "complex" in target.dtype
    if target.pending and inexact and (carried or target.op == "avg"):
        # The parts of the result were each rounded, or summed and divided again.
        step = float(ml_dtypes.finfo(ref.np_dtype(target.dtype)).eps)
        step = max(step, float(ml_dtypes.finfo(ref.np_dtype(source.dtype)).eps))
        np.testing.assert_allclose(
            whole.astype(complex), expected.astype(complex), rtol=4 * step, atol=8 * step
        )
    elif source.pending or target.pending:
        np.testing.assert_array_equal(whole.astype(complex), expected.astype(complex))
        assert inexact or whole.tobytes() == expected.tobytes()
    else:
        assert_same_bits(whole, expected)


def check_relayout(seed, device_types, ordered=False):
    """With `ordered`, more tensors are large, and reductions must be made in position order."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    local_rng = random.Random(f"{seed} {sm.client_id()}")  # Ranks differ in their strides.
    shape, dtype = draw_shape(rng, 0.1 if ordered else 0.03), rng.choice(ref.DTYPES)
    if ordered and rng.random() < 0.5:
        dtype = "float32"
    to_dtype = rng.choice(ref.FLOATS) if dtype in ref.FLOATS and rng.random() < 0.4 else dtype
    first = draw_mesh(rng, rng.choice(device_types))
    second = first if rng.random() < 0.5 else draw_mesh(rng, rng.choice(device_types))
    source = Side(rng, shape, dtype, *first, draw_op(rng, dtype))
    to_op = source.op if source.op and rng.random() < 0.3 else draw_op(rng, dtype)
    target = Side(rng, shape, to_dtype, *second, to_op if rng.random() < 0.6 else None)
    cap = rng.choice([None, None, 1 << 21 if math.prod(shape) > 50_000 else 1 << 16])
    in_place = rng.random() < 0.7
    description = f"seed {seed}: {dtype} {shape}, {source.layout} to {to_dtype}, {target.layout}"

    computes = bool(source.pending or target.pending) or dtype != to_dtype
    operands = {key: draw_values(generator, shape, dtype, computes) for key in source.operands()}
    if ordered and dtype in ref.FLOATS[2:] and source.pending and not target.pending:
        operands = {key: ref.cast(generator.uniform(-2, 2, shape), dtype) for key in operands}
    options = {"max_scratch": cap, "native_collectives": not ordered}
    value = ref.reduce(list(operands.values()), source.op) if source.pending else operands[()]
    expected = ref.cast(value, to_dtype)

    given = [source.shard(operands[source.operand(c)], c) for c in source.local]
    inputs = [Strided(local_rng, g.shape, g.dtype, source.on_gpu, g) for g in given]
    wanted = [target.shard(expected, c) for c in target.local]
    outputs = [Strided(local_rng, w.shape, w.dtype, target.on_gpu) for w in wanted]
    try:
        tensor = sm.pack([i.array for i in inputs], source.layout, shape, dtype=dtype)
        if in_place:
            out = sm.pack([o.array for o in outputs], target.layout, shape, dtype=to_dtype)
            result = sm.relayout(tensor, out=out, **options)
            sm.synchronize()
            actual = [output.read() for output in outputs]
        else:
            result = sm.relayout(tensor, target.layout, dtype=to_dtype, **options)
            actual = [component.numpy() for component in sm.unpack(result)]
        assert (result.shape, result.dtype, result.layout) == (shape, to_dtype, target.layout)
        for component, values in zip(actual, wanted, strict=True):
            if target.pending:
                assert component.shape == values.shape
            elif source.pending and "complex" in dtype:  # The sign of a zero part may differ.
                np.testing.assert_array_equal(component, values)
            else:
                assert_same_bits(component, values)
        if target.local:
            _check_whole(result, expected, source, target)
        for component, values in zip(inputs, given, strict=True):
            assert_same_bits(component.read(), values)
    except Exception as error:
        raise AssertionError(description) from error
