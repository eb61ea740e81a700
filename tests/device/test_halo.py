import random

import numpy as np
import pytest
import reference as ref
from properties import draw_mesh
from ranks import on, run_ranks

import shardmesh as sm


def draw_split(rng, size, names, axes):
    pieces = int(np.prod([axes[name] for name in names]))
    cuts = [0, *sorted(rng.randint(0, size) for _ in range(pieces - 1)), size]
    return {"axes": names} | rng.choice(
        [{}, {"rule": "balanced"}, {"sizes": np.diff(cuts).tolist()}, {"block": 3, "repeat": True}]
    )


def check_halo(seed, device_type):
    rng = random.Random(seed)
    axes, mesh = draw_mesh(rng, device_type)
    shape = [rng.randint(1, 12) for _ in range(rng.randint(1, 4))]
    widths = [rng.choice([0, 1, 1, 2, 5, 14 // len(shape)]) for _ in shape]
    periodic = [rng.random() < 0.5 for _ in shape]
    dims = {name: rng.randint(0, len(shape)) for name in axes}
    names = [[name for name in axes if dims[name] == d] for d in range(len(shape))]
    splits = [
        draw_split(rng, n, own, axes) if own else None for n, own in zip(shape, names, strict=True)
    ]
    layout = sm.Layout([split and sm.Split(**split) for split in splits], mesh)
    halo = sm.Halo(shape, "int32", layout, widths=widths, periodic=periodic)
    assert (halo.interior.shape, halo.interior.layout) == (tuple(shape), layout)

    for mark in (1, 100_000):
        whole = padded = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) + mark
        sm.relayout(sm.distribute(whole, layout), out=halo.interior)
        halo.exchange()
        for d, (width, wraps) in enumerate(zip(widths, periodic, strict=True)):
            pairs = [(width, width) if e == d else (0, 0) for e in range(len(shape))]
            padded = np.pad(padded, pairs, "wrap" if wraps else "constant")
        for component, position in zip(halo.components, mesh.local_positions(), strict=True):
            where = ref.coordinates(axes)[position]
            held = [ref.dim_indices(n, s, axes, where) for n, s in zip(shape, splits, strict=True)]
            assert component.shape == tuple(
                len(h) + 2 * w for h, w in zip(held, widths, strict=True)
            )
            if all(held):
                box = tuple(
                    slice(h[0], h[-1] + 1 + 2 * w) for h, w in zip(held, widths, strict=True)
                )
                np.testing.assert_array_equal(component.numpy(), padded[box], f"seed {seed}")


def test_random_halos_match_numpy(device_type):
    for seed in range(300):
        check_halo(seed, device_type)


def halos_on_ranks(device_type):
    sm.set_logical_gpus(2)
    sm.initialize(timeout=120)
    for seed in range(60):
        check_halo(seed, device_type)
    mesh = sm.create_mesh({"x": 2, "y": 2}, device_type)
    halo = sm.Halo((20, 30), "float32", sm.Layout(["x", "y"], mesh), [2, 1], [True, False])
    before = sm.stats()["bytes_sent"]
    halo.exchange()
    sm.synchronize()
    return sm.stats()["bytes_sent"] - before


@pytest.mark.parametrize(
    "link",
    [
        "shared_memory",
        "mpi",
        *[pytest.param(k, marks=pytest.mark.gpu) for k in ("cuda_ipc", "nccl")],
    ],
)
def test_ranks_send_only_the_rims(link):
    sent = run_ranks(halos_on_ranks, 4, "GPU" if on(link)["gpu"] else "CPU", **on(link))
    assert sent == [4 * (14 * 16 - 10 * 15)] * 4


def test_the_rim_beyond_an_open_edge_is_the_users():
    halo = sm.Halo([4], "int8", sm.Layout("x=2:[x]"), 1)
    left, right = (component.numpy() for component in halo.components)
    left[:], right[:] = [7, 1, 2, 0], [0, 3, 4, 9]
    halo.exchange()
    assert (left.tolist(), right.tolist()) == ([7, 1, 2, 3], [2, 3, 4, 9])
    assert halo.interior.numpy().tolist() == [1, 2, 3, 4]


def test_an_empty_shard_has_the_rim_of_its_place():
    halo = sm.Halo([3], "int8", sm.Layout("x=3:[x(sizes=2+0+1)]"), 2, periodic=True)
    sm.relayout(sm.distribute(np.int8([1, 2, 3]), halo.interior.layout), out=halo.interior)
    halo.exchange()
    assert halo.components[1].numpy().tolist() == [1, 2, 3, 1]


def test_a_dimension_with_no_rim_may_have_any_split():
    halo = sm.Halo([4, 2], "int8", sm.Layout("x=2,y=2:[x(cyclic),y]"), [0, 1])
    whole = np.arange(1, 9, dtype=np.int8).reshape(4, 2)
    sm.relayout(sm.distribute(whole, halo.interior.layout), out=halo.interior)
    halo.exchange()
    assert halo.components[2].numpy().tolist() == [[0, 3, 4], [0, 7, 8]]


@pytest.mark.parametrize(
    ("layout", "options", "reason"),
    [
        ("[x,_]", {"widths": [1]}, r"shape \(8, 8\) has 1 widths"),
        ("[x,_]", {"widths": 1, "periodic": [True]}, "1 entries of periodic"),
        ("[x,_]", {"widths": [1, -2]}, "dimension 1 has width -2"),
        ("[x(cyclic),_]", {"widths": 1}, "4 ranges of dimension 0"),
        ("[x]", {"widths": 1}, "has rank 1"),
    ],
)
def test_a_halo_that_cannot_be_is_refused(layout, options, reason):
    with pytest.raises(sm.InvalidArgumentError, match=f"Halo: .*{reason}"):
        sm.Halo((8, 8), "float32", sm.Layout(f"x=2:{layout}"), **options)
