"""A slow model of layouts that shares no code with the library: it cuts lists of indices."""

import itertools
import math

import ml_dtypes
import numpy as np

FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]


def np_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def coordinates(axes):
    """For each position, its coordinate on each axis."""
    return [dict(zip(axes, c, strict=True)) for c in itertools.product(*map(range, axes.values()))]


def _chunks(items, count):
    size = math.ceil(len(items) / count)
    return [items[k * size : (k + 1) * size] for k in range(count)]


def _deal(blocks, counts, rule, repeat):
    pieces = math.prod(counts)
    if repeat and 0 < len(blocks) < pieces:
        return [[blocks[k * len(blocks) // pieces]] for k in range(pieces)]
    if rule == "cyclic":
        return [blocks[k::pieces] for k in range(pieces)]
    if rule == "zigzag":
        chunks = _chunks(blocks, 2 * pieces)
        return [chunks[k] + chunks[-1 - k] for k in range(pieces)]
    if rule == "flat":
        return _chunks(blocks, pieces)
    if rule == "balanced":
        return [[blocks[i] for i in part] for part in np.array_split(range(len(blocks)), pieces)]
    dealt = [blocks]
    for count in counts:
        dealt = [chunk for piece in dealt for chunk in _chunks(piece, count)]
    return dealt


def dim_indices(size, split, axes, coordinate):
    """The global indices of one dimension at a mesh coordinate; `split` is Split's arguments."""
    indices = list(range(size))
    if split is None:
        return indices
    counts = [axes[axis] for axis in split["axes"]]
    piece = np.ravel_multi_index([coordinate[axis] for axis in split["axes"]], counts)
    if "sizes" in split:
        return indices[sum(split["sizes"][:piece]) :][: split["sizes"][piece]]
    if "ranges" in split:
        return [i for start, stop in split["ranges"][piece] for i in range(start, stop)]
    held = []
    segments = split.get("segments", [size])
    sizes = np.broadcast_to(split.get("block", 1), len(segments))
    for length, block in zip(segments, sizes, strict=True):
        segment, indices = indices[:length], indices[length:]
        blocks = [segment[at : at + block] for at in range(0, length, block)]
        mine = _deal(blocks, counts, split.get("rule", "nested"), split.get("repeat", False))[piece]
        held.extend(itertools.chain.from_iterable(mine))
    return held


def shard(array, splits, axes, coordinate):
    for dim, split in enumerate(splits):
        if split is not None:
            indices = dim_indices(array.shape[dim], split, axes, coordinate)
            array = np.take(array, np.array(indices, dtype=np.int64), axis=dim)
    return np.asarray(array)


def reduce(operands, op):
    """In order, and in at least float32. The result keeps that width."""
    narrow = operands[0].dtype.name in FLOATS[:4]
    step = {"min": np.minimum, "max": np.maximum, "prod": np.multiply}.get(op, np.add)
    with np.errstate(all="ignore"):
        wide = [operand.astype(np.float32) if narrow else operand for operand in operands]
        total = wide[0]
        for operand in wide[1:]:
            total = step(total, operand)
        if op == "avg" and np.iscomplexobj(total):
            total = total.real / len(wide) + 1j * (total.imag / len(wide))
        elif op == "avg":
            total = total / len(wide)
    return np.asarray(total, dtype=wide[0].dtype)


def cast(array, dtype):
    """As in PyTorch, float64 reaches the narrow floats by way of float32."""
    with np.errstate(all="ignore"):
        if array.dtype.name != dtype and dtype in FLOATS[:4]:
            array = array.astype(np.float32)
        return array.astype(np_dtype(dtype))
