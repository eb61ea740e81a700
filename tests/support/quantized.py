"""A NumPy model of the quantised formats, and a seeded property suite that checks against it.

The suite runs alike in a lone process and on every rank of a job, on any mix of device types.
"""

import itertools
import math
import random
import re

import ml_dtypes
import numpy as np
import reference as ref
from arrays import Strided, assert_same_bits
from properties import Side, draw_mesh

import shardmesh as sm

F32 = np.float32
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
BLOCKS = {"mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def _exponent_above(x):
    fraction, exponent = np.frexp(x)
    return np.where(x == 0, -127, exponent - (fraction == 0.5))


class Format:
    """Takes the options of `empty_quantized`."""

    def __init__(self, kind, **options):
        self.kind, self.options = kind, options
        block = options.get("block", BLOCKS.get(kind, (128, 128)))
        self.block = {"channel": (1, -1), "tensor": (-1, -1)}.get(block, block)
        self.packed = kind in ("mxfp4", "nvfp4")
        self.exponents = kind.startswith("mx") or "e8m0" in options.get("scale_dtype", "")
        default = {"mxfp8": "ceil", "mxfp4": "floor"}.get(kind, "vllm")
        self.recipe = options.get("recipe", default)

    def __repr__(self):
        return f"{self.kind}{self.options or ''}"

    def empty(self, shape, layout):
        return sm.empty_quantized(shape, layout, self.kind, **self.options)

    def lengths(self, shape, side):
        """Of the blocks along the rows, or the columns."""
        parts = self.options.get("segments", (None, None))[side] or [shape[side - 2]]
        steps = [part if self.block[side] < 0 else self.block[side] for part in parts]
        return [
            min(step, part - at)
            for part, step in zip(parts, steps, strict=True)
            for at in range(0, part, max(step, 1))
        ]

    def spread(self, by_block, shape):
        return by_block.repeat(self.lengths(shape, 0), -2).repeat(self.lengths(shape, 1), -1)

    def _fp8(self, a):
        """The scales, and what the values are multiplied or divided by."""
        power_of_two = self.exponents or self.options.get("power_of_two")
        divides = self.recipe == "vllm" and self.block in ((1, -1), (-1, -1))
        if self.recipe == "transformers":
            factor = F32(1) / a * F32(448)
            factor[~np.isfinite(factor)] = 1
            scales = F32(1) / factor
        elif not divides:
            scales = np.maximum(a, F32(1e-4)) / F32(448)
        elif self.block == (1, -1):
            scales = np.maximum(a / F32(448), F32(1 / (448 * 512)))
        else:
            scales = np.where(a / F32(448) == 0, np.finfo(F32).eps, a / F32(448))
        if power_of_two:
            scales = np.ldexp(F32(1), np.maximum(_exponent_above(scales), -126))
        if divides:
            return scales, scales, np.divide
        exact = self.recipe == "transformers" and not power_of_two
        return scales, factor if exact else F32(1) / scales, np.multiply

    def _mx(self, a):
        if self.recipe == "ceil":
            power = np.maximum(_exponent_above(a / F32(6 if self.packed else 448)), -127)
            factor = np.where(power == -127, F32(1), np.ldexp(F32(1), -power))
        else:
            fraction, power = np.frexp(a)
            if self.recipe == "even":
                power += fraction >= (0.875 if self.packed else 0.96875)
            power = np.maximum(np.where(a == 0, -127, power - (3 if self.packed else 9)), -127)
            factor = np.ldexp(F32(1), -np.maximum(power, -126))
        return np.ldexp(F32(1), power), factor, np.multiply

    def planes(self, values):
        """The codes as bytes, the scales as they are stored, and for nvfp4 the global scale."""
        with np.errstate(all="ignore"):
            return self._planes(values.astype(F32))

    def _planes(self, w):
        if self.options.get("precision") == "bfloat16":
            w = w.astype(ml_dtypes.bfloat16).astype(F32)
        a = np.abs(w)
        for side in (0, 1):
            starts = np.cumsum([0, *self.lengths(w.shape, side)])[:-1]
            a = np.maximum.reduceat(a, starts, side - 2) if len(starts) else a
        extra = []
        if self.kind == "nvfp4":
            top = a.max((-2, -1), keepdims=True, initial=0)
            g = np.where(np.isfinite(top), np.maximum(top / F32(2688), F32(2.0**-120)), F32("nan"))
            a = np.where(np.isnan(g), g, a)
            scales = np.clip(a / F32(6) / g, 2.0**-6, 448).astype(E4M3).astype(F32)
            factor, apply, extra = F32(1) / g / scales, np.multiply, [g[..., 0, 0]]
        else:
            scales, factor, apply = self._fp8(a) if self.kind == "fp8" else self._mx(a)
        scales = np.where(np.isfinite(a), scales, F32("nan"))
        scaled = apply(w, self.spread(factor, w.shape))
        scaled[~np.isfinite(self.spread(a, w.shape))] = 0
        limit = 6 if self.packed else 448
        codes = np.clip(scaled, -limit, limit).astype(E2M1 if self.packed else E4M3).view(np.uint8)
        if self.packed:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        if self.exponents:
            scales = (scales.view(np.uint32) >> 23).astype(np.uint8)
        elif self.kind == "nvfp4":
            scales = scales.astype(E4M3).view(np.uint8)
        return [codes, scales, *extra]

    def values(self, planes):
        codes, scales, *extra = planes
        if self.packed:
            nibbles = np.stack([codes & 15, codes >> 4], -1)
            codes = nibbles.reshape(*codes.shape[:-1], codes.shape[-1] * 2).view(E2M1)
        else:
            codes = codes.view(E4M3)
        if self.exponents:
            scales = scales.view(ml_dtypes.float8_e8m0fnu).astype(F32)
        elif extra:
            scales = scales.view(E4M3).astype(F32) * extra[0][..., None, None]
        with np.errstate(all="ignore"):
            return codes.astype(F32) * self.spread(scales, codes.shape)


def stored_planes(q):
    return [plane for plane in (q.codes, q.scales, q.global_scale) if plane is not None]


def _as_stored(array):
    return array.view(np.uint8) if array.itemsize == 1 else array


def gathered(q):
    return [_as_stored(plane.numpy()) for plane in stored_planes(q)]


def _local_parts(tensor, whole):
    """Each local component, and what it should hold of the whole."""
    positions = tensor.layout.mesh.local_positions()
    for position, component in zip(positions, sm.unpack(tensor), strict=True):
        ranges = tensor.layout.shard_ranges(tensor.shape, position)
        part = whole
        for dim, held in enumerate(ranges):
            part = part.take([i for start, stop in held for i in range(start, stop)], dim)
        yield component.numpy(), np.asarray(part)


def assert_planes(q, planes):
    """Of every local component, so a replica that was left out shows."""
    for tensor, whole in zip(stored_planes(q), planes, strict=True):
        assert tensor.shape == whole.shape
        for actual, expected in _local_parts(tensor, whole):
            assert_same_bits(_as_stored(actual), expected)


def assert_values(tensor, values):
    """Any NaN will do for a NaN."""
    with np.errstate(all="ignore"):
        whole = values.astype(ref.np_dtype(tensor.dtype))
    for actual, expected in _local_parts(tensor, whole):
        nan = np.isnan(expected.astype(F32))
        np.testing.assert_array_equal(np.isnan(actual.astype(F32)), nan)
        assert_same_bits(actual[~nan], expected[~nan])


def draw_weights(seed, shape, dtype):
    """Rows and columns of very different sizes, so that a scale of the wrong block shows."""
    generator = np.random.default_rng(seed)
    rows = generator.uniform(-6, 3, (*shape[:-1], 1))
    values = generator.standard_normal(shape) * 2.0 ** (rows + generator.uniform(-3, 3, shape[-1]))
    return values.astype(F32).astype(ref.np_dtype(dtype))


def _spoil(rng, values):
    for _ in range(rng.randint(1, 3) if values.size else 0):
        place = tuple(rng.randrange(size) for size in values.shape)
        if rng.random() < 0.5:
            values[place] = rng.choice([np.nan, np.inf, -np.inf, ml_dtypes.finfo(values.dtype).max])
        else:
            values[place[:-2]][place[-2] :] *= values.dtype.type(rng.choice([0, 1e-38, 1e-30]))


def _draw_parts(rng, size, unit):
    cuts = sorted(rng.randint(0, size // unit) * unit for _ in range(rng.randint(1, 2)))
    return [b - a for a, b in itertools.pairwise([0, *cuts, size])]


def draw_format(rng):
    kind = rng.choice(["fp8"] * 4 + list(BLOCKS))
    options = {"precision": "bfloat16"} if rng.random() < 0.2 else {}
    if kind == "fp8":
        sides = [(128, 128), (16, 16), (32, 64), (1, 128), (1, 16), (3, 5), (16, 1), (-1, 16)]
        options["block"] = rng.choice([*sides, "channel", "channel", "tensor"])
        options["recipe"] = rng.choice(["vllm", "transformers"])
        options |= rng.choice([{}, {}, {"power_of_two": True}, {"scale_dtype": "float8_e8m0fnu"}])
    elif kind != "nvfp4":
        options["recipe"] = rng.choice(["floor", "ceil", "even"])
    return Format(kind, **options)


def draw_shape(rng, form):
    """Half of them have rows that the GPU's quick kernels take."""
    columns = rng.choice([16 * rng.randint(1, 24), rng.randint(1, 300)])
    shape = [rng.choice([rng.randint(1, 40), rng.randint(1, 300)]), columns]
    if rng.random() < 0.1:
        shape = [rng.randint(250, 400), rng.choice([1024, 2048, 1000])]
    elif rng.random() < 0.25:
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 2))] + shape
    elif rng.random() < 0.03:
        shape[rng.randrange(2)] = 0
    shape[-1] += shape[-1] % 2 * form.packed
    parts = [None, None]
    for side in (0, 1):
        if rng.random() < 0.25:
            parts[side] = _draw_parts(rng, shape[side - 2], rng.choice([2, 16]))
    return tuple(shape), Format(form.kind, **form.options, segments=tuple(parts))


def _draw_coded_split(rng, form, shape, side, names, pieces):
    """One that cuts no block, unless the devices can share its scale."""
    lengths = form.lengths(shape, side)
    parts = form.options.get("segments", (None, None))[side]
    if form.block[side] < 0 and rng.random() < 0.7:
        return sm.Split(names, rule=rng.choice(["nested", "cyclic"]), block=rng.choice([1, 7, 16]))
    if form.block[side] > 0 and rng.random() < 0.7:
        rule = rng.choice(["nested", "flat", "balanced", "cyclic"])
        block = form.block[side] * rng.choice([1, 1, 2])
        repeat = rule != "cyclic" and rng.random() < 0.3
        fused = {"segments": parts} if parts else {}
        return sm.Split(names, rule=rule, block=block, repeat=repeat, **fused)
    edges = [0, *itertools.accumulate(lengths)]
    if rng.random() < 0.5:
        cuts = [0, *sorted(rng.choices(edges, k=pieces - 1)), edges[-1]]
        return sm.Split(names, sizes=[b - a for a, b in itertools.pairwise(cuts)])
    ranges = [[] for _ in range(pieces)]
    for block in itertools.pairwise(edges):
        rng.choice(ranges).append(block)
    return sm.Split(names, ranges=ranges)


def draw_coded_layout(rng, form, shape, device_type):
    axes, mesh = draw_mesh(rng, device_type)
    by_dim = [[] for _ in shape]
    for name in axes:
        if rng.random() < 0.8:
            rng.choice(by_dim).append(name)
    splits = [names or None for names in by_dim[:-2]]
    for side, names in enumerate(by_dim[-2:]):
        pieces = math.prod(axes[name] for name in names)
        splits.append(_draw_coded_split(rng, form, shape, side, names, pieces) if names else None)
    return sm.Layout(splits, mesh)


def draw_plain_layout(rng, shape, device_type):
    axes, mesh = draw_mesh(rng, device_type)
    if rng.random() < 0.5:
        return Side(rng, shape, None, axes, mesh, None).layout
    splits = [[] for _ in shape]
    for name in axes:
        rng.choice([*splits, splits[-2], []]).append(name)
    block = rng.choice([1, 16])
    return sm.Layout([sm.Split(s, block=block) if s else None for s in splits], mesh)


def _place(rng, values, layout):
    """A tensor or a view with these values."""
    way = rng.random()
    if way < 0.1:
        order = [*range(values.ndim - 2), -1, -2]
        other = draw_plain_layout(rng, values.transpose(order).shape, layout.mesh.device_type())
        return sm.transpose(sm.distribute(values.transpose(order), other)[...], order)
    if way < 0.25:
        dim = rng.randrange(values.ndim)
        parts = np.split(values, [rng.randint(0, values.shape[dim])], dim)
        device_type = layout.mesh.device_type()
        return sm.concat(
            [sm.distribute(p, draw_plain_layout(rng, p.shape, device_type)) for p in parts], dim
        )
    tensor = sm.distribute(values, layout)
    if way < 0.4:
        on_gpu = layout.mesh.device_type() == "GPU"
        own = random.Random(way)
        parts = [component.numpy() for component in sm.unpack(tensor)]
        arrays = [Strided(own, p.shape, p.dtype, on_gpu, p).array for p in parts]
        return sm.pack(arrays, layout, values.shape, dtype=tensor.dtype)
    return tensor


def _copy(rng, source, out, memories):
    """By either call, with the default scratch or nearly the least."""
    options = {}
    if rng.random() < 0.4:
        try:
            sm.Transfer(source, out, max_scratch=0)
            least = 0
        except sm.InvalidArgumentError as error:
            least = int(re.search(r"give at least (\d+)", str(error))[1])
        options["max_scratch"] = max(least, math.prod(out.shape) // rng.choice([1, 4]))
    if rng.random() < 0.5:
        return sm.relayout(source, out=out, **options)
    transfer = sm.Transfer(source, out, **options)
    transfer.run()
    transfer.run()
    assert transfer.scratch_bytes <= options.get("max_scratch", math.inf) * memories
    return out


def check_quantized(seed, device_types):
    rng = random.Random(seed)
    shape, form = draw_shape(rng, draw_format(rng))
    values = draw_weights(seed, shape, rng.choice(["bfloat16"] * 3 + ref.FLOATS[2:]))
    if rng.random() < 0.3:
        with np.errstate(invalid="ignore"):
            _spoil(rng, values)
    planes = form.planes(values)
    try:
        source = _place(rng, values, draw_plain_layout(rng, shape, rng.choice(device_types)))
        q = form.empty(shape, draw_coded_layout(rng, form, shape, rng.choice(device_types)))
        if values.size == 0:
            _copy(rng, source, q, len(device_types))
            return
        assert_planes(_copy(rng, source, q, len(device_types)), planes)

        moved = form.empty(shape, draw_coded_layout(rng, form, shape, rng.choice(device_types)))
        assert_planes(_copy(rng, q, moved, len(device_types)), planes)

        view, wanted = moved, form.values(planes)
        if rng.random() < 0.4:
            index = tuple(
                slice(*sorted(rng.sample(range(size + 1), 2)), rng.choice([1, 1, 1, 2]))
                for size in shape
            )
            view, wanted = view[index], wanted[index]
        if rng.random() < 0.15:
            view, wanted = (
                sm.pad(sm.transpose(view), 1, 0.3),
                np.pad(wanted.T, 1, constant_values=0.3),
            )
        layout = draw_plain_layout(rng, wanted.shape, rng.choice(device_types))
        out = sm.empty(wanted.shape, rng.choice(["bfloat16", *ref.FLOATS[2:]]), layout)
        assert_values(_copy(rng, view, out, len(device_types)), wanted)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {form} of {values.dtype} {shape}") from error
