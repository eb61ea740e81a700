"""The seeded property suite for views: a chain on each side, checked against NumPy.

Every element of every tensor has a number of its own, which is also its value. NumPy applies each
chain to those numbers. It runs alike in a lone process and on every rank of a job.
"""

import collections
import math
import random

import numpy as np
import reference as ref
from arrays import Strided
from properties import Side, draw_mesh

import shardmesh as sm


class Leaf:
    """A tensor in a random layout, with strides of its own on each rank."""

    def __init__(self, case, shape, dtype, op):
        axes, mesh = case.meshes[0] if case.rng.random() < 0.6 else case.rng.choice(case.meshes)
        self.side = side = Side(case.rng, shape, dtype, axes, mesh, op)
        self.numbers = case.take_numbers(shape)
        self.arrays = []
        for coordinate in side.local:
            values = self.part(side.shard(self.numbers, coordinate), coordinate).astype(dtype)
            strided = Strided(case.own_rng, values.shape, values.dtype, side.on_gpu, values)
            self.arrays.append(strided)
        self.tensor = sm.pack([a.array for a in self.arrays], side.layout, shape, dtype=dtype)

    def part(self, values, coordinate):
        """Under a pending sum, the operands after the first are 1."""
        if any(self.side.operand(coordinate)):
            return np.ones_like(values)
        return np.asarray(values - len(self.side.operands()) + 1)

    def shards(self):
        """The numbers on each device, which is a (client, name) pair."""
        mesh = self.side.layout.mesh
        names = mesh.global_devices() or mesh.local_devices()
        for name, coordinate in zip(names, ref.coordinates(self.side.axes), strict=True):
            client = int(name.partition("task:")[2].partition("/")[0])
            yield (client, name), self.side.shard(self.numbers, coordinate).ravel()


class Case:
    def __init__(self, seed, device_types):
        self.rng = rng = random.Random(seed)
        self.own_rng = random.Random(f"{seed} {sm.client_id()}")
        self.meshes = [draw_mesh(rng, rng.choice(device_types)) for _ in range(2)]
        self.count = 0
        self.story = []

    def take_numbers(self, shape):
        self.count += math.prod(shape)
        return np.arange(self.count - math.prod(shape), self.count).reshape(shape)

    def draw(self, shape, depth, leaves, dtype, op):
        """A view of this shape, and its numbers. Those of padding are negative."""
        if depth == 0:
            leaves.append(leaf := Leaf(self, shape, dtype, op))
            self.story.append(f"{shape} in {leaf.side.layout.to_short_string()}")
            return leaf.tensor, leaf.numbers
        steps = [self.index, self.reshape, self.transpose]
        if shape:
            steps += [self.index, self.concat, self.pad, self.roll, self.flip]
            steps += [self.stack] * any(0 < size < 5 for size in shape)
        step = self.rng.choice(steps)
        view, numbers = step(
            shape, lambda inner: self.draw(tuple(inner), depth - 1, leaves, dtype, op)
        )
        self.story.append(step.__name__)
        assert view.shape == numbers.shape == shape
        return view, numbers

    def index(self, shape, operand):
        rng, inner, key = self.rng, [], []
        for size in shape:
            if rng.random() < 0.1 and len(inner) < 3:
                inner.append(rng.randint(1, 3))
                key.append(rng.randrange(-inner[-1], inner[-1]))
            if size == 1 and rng.random() < 0.3:
                key.append(None)
                continue
            step = rng.choice([1, 1, 1, 2, 3, -1, -2]) if math.prod(shape) < 20_000 else 1
            low, span = rng.choice([0, 0, 1, 3]), max((size - 1) * abs(step) + 1, 0)
            inner.append(low + span + rng.choice([0, 0, 2]))
            ends = (low, low + span) if step > 0 else (low + span - 1, low - 1 if low else None)
            key.append(slice(*ends, step) if size else slice(0, 0))
        key.insert(rng.randint(0, len(key)), ...)
        view, numbers = operand(inner)
        return view[tuple(key)], numbers[tuple(key)]

    def reshape(self, shape, operand):
        left, inner = math.prod(shape), []
        for _ in range(self.rng.randint(0, 3)):
            inner.append(
                self.rng.choice([n for n in range(1, 1000) if left % n == 0 and n <= max(left, 2)])
            )
            left //= inner[-1]
        view, numbers = operand([*inner, left])
        return sm.reshape(view, shape), numbers.reshape(shape)

    def transpose(self, shape, operand):
        order = self.rng.sample(range(len(shape)), len(shape))
        view, numbers = operand([shape[d] for d in np.argsort(order)])
        return sm.transpose(view, order), numbers.transpose(order)

    def concat(self, shape, operand):
        dim = self.rng.randrange(len(shape))
        cut = self.rng.randint(0, shape[dim])
        parts = [operand([*shape[:dim], n, *shape[dim + 1 :]]) for n in (cut, shape[dim] - cut)]
        views, numbers = zip(*parts, strict=True)
        return sm.concat(views, dim), np.concatenate(numbers, dim)

    def stack(self, shape, operand):
        dim = self.rng.choice([d for d, size in enumerate(shape) if 0 < size < 5])
        parts = [operand([*shape[:dim], *shape[dim + 1 :]]) for _ in range(shape[dim])]
        views, numbers = zip(*parts, strict=True)
        return sm.stack(views, dim - len(shape)), np.stack(numbers, dim)

    def pad(self, shape, operand):
        widths = [(self.rng.randint(0, n // 3), self.rng.randint(0, (n + 1) // 3)) for n in shape]
        view, numbers = operand([n - sum(pair) for n, pair in zip(shape, widths, strict=True)])
        value = -self.rng.randint(1, 3)
        return sm.pad(view, widths, value), np.pad(numbers, widths, constant_values=value)

    def roll(self, shape, operand):
        shift, dim = self.rng.randint(-20, 20), self.rng.choice([None, *range(len(shape))])
        view, numbers = operand(shape)
        return sm.roll(view, shift, dim), np.roll(numbers, shift, dim)

    def flip(self, shape, operand):
        dim = self.rng.choice([None, *range(len(shape))])
        view, numbers = operand(shape)
        return sm.flip(view, dim), np.flip(numbers, dim)


def _lacking(sources, outs, wanted, owner_of):
    """By owner: the elements of its destinations whose values it does not hold."""
    held, needed = collections.defaultdict(set), collections.defaultdict(set)
    for leaves, sets in ((sources, held), (outs, needed)):
        for leaf in leaves:
            for device, numbers in leaf.shards():
                sets[owner_of(device)].update(numbers.tolist())
    return {
        owner: sum(wanted[n] != n and wanted[n] >= 0 and wanted[n] not in held[owner] for n in own)
        for owner, own in needed.items()
    }


def _check_destination(leaf, wanted):
    side = leaf.side
    if side.pending:
        if side.local:
            np.testing.assert_array_equal(leaf.tensor.numpy(), wanted[leaf.numbers])
        return
    for array, coordinate in zip(leaf.arrays, side.local, strict=True):
        np.testing.assert_array_equal(array.read(), wanted[side.shard(leaf.numbers, coordinate)])


def check_views(seed, device_types, folder=None):
    """Returns the bytes that this process sent, and by client and by device the least to receive.

    With a folder, the values pass through a checkpoint. Then, or with a pending sum, all are 0.
    """
    case = Case(seed, device_types)
    rng = case.rng
    shape = tuple(
        rng.choice([0, 1, 2, 4, *[rng.randint(1, 16)] * 20]) for _ in range(rng.randint(0, 3))
    )
    if rng.random() < 0.02:
        shape = (rng.choice([256, 300]), rng.choice([512, 501]))
    dtypes = rng.choice([("int32", "int32"), ("float64", "float32"), ("float32", "float64")])
    ops = [rng.choice([None] * 5 + ["sum"]) for _ in range(2)]
    sources, outs = [], []
    try:
        source, given = case.draw(shape, rng.randint(0, 3), sources, dtypes[0], ops[0])
        case.story.append("TO")
        out, places = case.draw(shape, rng.choice([0, 0, 1, 2, 3]), outs, dtypes[1], ops[1])
        wanted = np.arange(case.count)
        wanted[places[places >= 0]] = given[places >= 0]

        options = {"max_scratch": rng.choice([None, 1 << 22]), "native_collectives": False}
        sent = -sm.stats()["bytes_sent"]
        if folder:
            sm.save(folder, {"v": source})
            sm.barrier()
            sm.load(folder, out={"v": out})
            sm.barrier()
        elif rng.random() < 0.5:
            sm.relayout(source, out=out, **options)
        else:
            sm.Transfer([source], [out], **options).run()
        sm.synchronize()
        sent += sm.stats()["bytes_sent"]
        for leaf in outs:
            _check_destination(leaf, wanted)
        if any(leaf.side.local for leaf in sources):
            np.testing.assert_array_equal(source.numpy(), given)
        if folder or any(leaf.side.pending for leaf in sources + outs):
            return 0, 0, 0

        by_client, by_device = (
            4 * int(sum(_lacking(sources, outs, wanted.tolist(), owner_of).values()))
            for owner_of in (lambda device: device[0], lambda device: device)
        )
        assert sum(sm.plan(source, out).bytes_received) == by_device
        return sent, by_client, by_device
    except Exception as error:
        raise AssertionError(f"seed {seed}: {'; '.join(case.story)}") from error
