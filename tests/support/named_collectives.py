"""Checks each named collective on a 2-D mesh; in a lone process or on every rank of a job."""

import numpy as np
import reference as ref
from arrays import assert_same_bits

import shardmesh as sm


def _pack(mesh, layout, shape, make):
    """A tensor whose component at (x, y) is `make(x, y)`, even where the layout says replicas."""
    components = []
    for position, name in zip(mesh.local_positions(), mesh.local_devices(), strict=True):
        alone = sm.Layout(sm.Mesh(single_device=name))
        components += sm.unpack(sm.distribute(make(*mesh.device_location(position)), alone))
    return sm.pack(components, layout, shape)


def _expect(tensor, layout, want):
    assert tensor.layout == layout
    for position, got in zip(layout.mesh.local_positions(), sm.unpack(tensor), strict=True):
        assert_same_bits(got.numpy(), want(*layout.mesh.device_location(position)))


def check_collectives(mesh, rows, dtype, **options):
    nx, ny = mesh.shape()
    shape = (rows, 6)
    whole = np.arange(rows * 6).reshape(shape) % 5

    def own(x, y):
        return (whole + 3 * x + y).astype(ref.np_dtype(dtype))

    def total(members, op="sum"):
        return ref.cast(ref.reduce([own(x, y) for x, y in members], op), dtype)

    def cut(array, splits, x, y):
        splits = [{"axes": axes} if axes else None for axes in splits]
        return ref.shard(array, splits, {"x": nx, "y": ny}, {"x": x, "y": y})

    def layout(*splits, partial=None):
        return sm.Layout([tuple(axes) for axes in splits], mesh, partial=partial)

    everyone = [(x, y) for x in range(nx) for y in range(ny)]
    both = _pack(mesh, layout("", "", partial={"x": "sum", "y": "sum"}), shape, own)
    _expect(sm.all_reduce(both, ["x", "y"], **options), layout("", ""), lambda *_: total(everyone))
    _expect(
        sm.all_reduce(both, "y", **options),
        layout("", "", partial={"x": "sum"}),
        lambda x, _: total([(x, y) for y in range(ny)]),
    )
    _expect(
        sm.reduce_scatter(both, ["y", "x"], 0, **options),
        layout("yx", ""),
        lambda x, y: cut(total(everyone), ["yx", ""], x, y),
    )

    by_x = _pack(mesh, layout("x", ""), shape, lambda x, y: cut(own(0, y), ["x", ""], x, y))
    _expect(
        sm.all_reduce(by_x, "y", "max", **options),
        layout("x", ""),
        lambda x, y: cut(total([(0, k) for k in range(ny)], "max"), ["x", ""], x, y),
    )

    tiled = sm.distribute(own(0, 0), layout("yx", ""))
    for result, splits in [
        (sm.all_gather(tiled, "x", **options), ["y", ""]),
        (sm.all_gather(tiled, ["x", "y"], **options), ["", ""]),
        (sm.all_to_all(tiled, "x", 1, **options), ["y", "x"]),
    ]:
        _expect(result, layout(*splits), lambda x, y, s=splits: cut(own(0, 0), s, x, y))

    unequal = _pack(mesh, layout("", ""), shape, own)
    _expect(sm.broadcast(unequal, "y", 1, **options), layout("", ""), lambda x, _: own(x, 1))
    _expect(sm.broadcast(unequal, ["y", "x"], 1, **options), layout("", ""), lambda *_: own(1, 0))
    shift = [(y + 1) % ny for y in range(ny)]
    _expect(
        sm.permute(unequal, "y", shift, **options),
        layout("", ""),
        lambda x, y: own(x, (y - 1) % ny),
    )

    pieces = [cut(own(0, 0), ["y", ""], 0, y) for y in range(ny)]
    rolled = sm.permute(sm.distribute(own(0, 0), layout("y", "")), "y", shift, **options)
    _expect(rolled, rolled.layout, lambda _, y: pieces[(y - 1) % ny])
    assert_same_bits(rolled.numpy(), np.concatenate([pieces[-1], *pieces[:-1]]))
    sm.barrier(mesh, "x")
    sm.barrier(mesh)
