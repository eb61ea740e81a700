"""The seeded property suite for weight sync: random views and quantised tensors at either end.

The publisher's ranks are threads, each of which holds some boxes of every tensor.
"""

import concurrent.futures
import contextlib
import itertools
import random

import numpy as np
import quantized
import reference as ref
from arrays import Strided, assert_same_bits
from properties import Side, draw_mesh, draw_shape, draw_values
from view_properties import Case

import shardmesh as sm


@contextlib.contextmanager
def publishing(ranks, directory, version=1, to_the_end=False, **options):
    """Offers a version from ranks with these tensors, and gives their reports.

    They wait for subscribers only while the block runs, unless `to_the_end`.
    """
    calls = {name: options.pop(name) for name in ("snapshot", "wait_for") if name in options}
    waiting, reports = [True], []
    with contextlib.ExitStack() as stack:
        publishers = [
            stack.enter_context(
                sm.Publisher(own, directory=directory, rank=r, size=len(ranks), **options)
            )
            for r, own in enumerate(ranks)
        ]
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(len(ranks)))
        futures = [
            pool.submit(p.publish, version, keep_waiting=lambda: waiting, **calls)
            for p in publishers
        ]
        try:
            yield reports
        finally:
            waiting[:] = waiting * to_the_end
        reports.extend(future.result() for future in futures)


def scatter(rng, values, count, on_gpu):
    """Boxes that cover the values, some of them twice, dealt out to `count` ranks."""
    edges = [
        sorted({0, size, *(rng.randint(0, size) for _ in range(rng.randint(0, 2)))})
        for size in values.shape
    ]
    boxes = list(itertools.product(*(list(itertools.pairwise(e)) or [(0, 0)] for e in edges)))
    boxes += rng.sample(boxes, rng.randint(0, min(len(boxes), 2)))
    if rng.random() < 0.3:
        boxes.append([sorted(rng.choices(range(size + 1), k=2)) for size in values.shape])
    ranks = [[] for _ in range(count)]
    for box in boxes:
        own = np.asarray(values[tuple(slice(*side) for side in box)])
        array = Strided(rng, own.shape, own.dtype, on_gpu(), own).array
        rng.choice(ranks).append(sm.Part(array, values.shape, [start for start, _ in box]))
    return ranks


class Scenario:
    """What ranks publish and what a subscriber wants, which two processes can draw alike."""

    def __init__(self, seed, source_types, destination_types):
        self.rng = rng = random.Random(seed)
        self.seed, self.source_types, self.destination_types = seed, source_types, destination_types
        self.ranks = [{} for _ in range(rng.randint(1, 3))]
        self.wanted, self.checks = {}, []
        self.dtype = rng.choice([None, None, "bfloat16", "float32"])
        self.snapshot = rng.random() < 0.3
        self.verify = rng.random() < 0.5
        for number in range(rng.randint(1, 4)):
            rng.choice([self.add_plain, self.add_plain, self.add_views, self.add_quantized])(
                f"t{number}"
            )

    def publish(self, name, values):
        """Returns the values as they are published."""
        parts = scatter(
            self.rng, values, len(self.ranks), lambda: self.rng.choice(self.source_types) == "GPU"
        )
        for rank, own in zip(self.ranks, parts, strict=True):
            if own:
                rank[name] = own
        return self.as_published(values)

    def as_published(self, values):
        is_cast = self.dtype and values.dtype.name in ref.FLOATS
        return ref.cast(values, self.dtype) if is_cast else values

    def add_plain(self, name):
        rng = self.rng
        shape, dtype = draw_shape(rng), rng.choice(ref.DTYPES + ref.FLOATS)
        to_dtype = rng.choice(ref.FLOATS) if dtype in ref.FLOATS else dtype
        generator = np.random.default_rng(self.seed)
        values = draw_values(generator, shape, dtype, False)
        if dtype in ref.FLOATS:
            values = ref.cast(np.asarray(generator.standard_normal(shape)), dtype)
        published = self.publish(name, values)
        if (
            self.dtype
            and to_dtype != published.dtype.name
            and ref.np_dtype(to_dtype).itemsize <= published.itemsize
        ):
            self.verify = False
        expected = ref.cast(published, to_dtype)
        side = Side(rng, shape, to_dtype, *draw_mesh(rng, rng.choice(self.destination_types)), None)
        shards = [side.shard(expected, coordinate) for coordinate in side.local]
        outs = [Strided(rng, shard.shape, shard.dtype, side.on_gpu) for shard in shards]
        self.wanted[name] = sm.pack([out.array for out in outs], side.layout, shape, dtype=to_dtype)
        for out, shard in zip(outs, shards, strict=True):
            self.checks.append(lambda out=out, shard=shard: assert_same_bits(out.read(), shard))

    def add_views(self, name):
        rng = self.rng
        shape = tuple(rng.randint(1, 12) for _ in range(rng.randint(0, 3)))
        source = Case(rng.random(), self.source_types)
        view, numbers = source.draw(shape, rng.randint(0, 3), [], "int32", None)
        rng.choice(self.ranks)[name] = view
        leaves = []
        case = Case(rng.random(), self.destination_types)
        self.wanted[name], places = case.draw(shape, rng.randint(0, 3), leaves, "int32", None)
        expected = np.arange(case.count, dtype=np.int32)
        expected[places[places >= 0]] = numbers[places >= 0]
        for leaf in leaves:
            for array, coordinate in zip(leaf.arrays, leaf.side.local, strict=True):
                own = np.asarray(expected[leaf.side.shard(leaf.numbers, coordinate)])
                self.checks.append(lambda array=array, own=own: assert_same_bits(array.read(), own))

    def add_quantized(self, name):
        rng = self.rng
        shape, form = quantized.draw_shape(rng, quantized.draw_format(rng))
        values = quantized.draw_weights(
            self.seed, shape, rng.choice(["bfloat16", "float16", "float32"])
        )
        layout = quantized.draw_coded_layout(rng, form, shape, rng.choice(self.destination_types))
        q = form.empty(shape, layout)
        if self.dtype == "float32" and form.options.get("precision"):
            self.verify = False
        if rng.random() < 0.4:
            cut = rng.randint(0, shape[0])
            parts = [self.publish(name + "a", values[:cut]), self.publish(name + "b", values[cut:])]
            self.wanted |= {name + "a": q[:cut], name + "b": q[cut:]}
            published = np.concatenate(parts)
        else:
            published, self.wanted[name] = self.publish(name, values), q
        if values.size:
            self.checks.append(lambda: quantized.assert_planes(q, form.planes(published)))

    def offered(self, directory, **options):
        return publishing(
            self.ranks,
            directory,
            self.seed,
            dtype=self.dtype,
            snapshot=self.snapshot,
            wait_for=1,
            **options,
        )

    def pull(self, directory):
        """Returns the subscriber's figures."""
        scratch = self.rng.choice([None, 1])
        with sm.Subscriber(
            self.wanted, directory=directory, verify=self.verify, max_scratch=scratch
        ) as subscriber:
            try:
                assert subscriber.pull(timeout=60, version=self.seed) == self.seed
                for check in self.checks:
                    check()
            except Exception as error:
                raise AssertionError(f"seed {self.seed}") from error
            return subscriber.stats()
