"""A 3-D Fourier transform on a grid of ranks, checked against NumPy.

    mpirun -n 4 python examples/pencil_fft.py [--shape 96 80 72]

Each rank holds a *pencil*: all of one dimension, and a part of the other two. It transforms along
the whole dimension. A Transfer then turns the pencils, so that the next dimension is whole.
"""

import argparse
import itertools
import math

import numpy as np

import shardmesh as sm


def run(shape: tuple[int, ...]) -> float:
    """Returns the largest error, as a share of the largest value."""
    sm.initialize()
    ranks = sm.num_clients()
    rows = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    mesh = sm.create_mesh({"x": rows, "y": ranks // rows})

    # Each turn moves one axis, so a rank talks only to its row or its column of the grid.
    layouts = [
        sm.Layout(splits, mesh) for splits in ([None, "x", "y"], ["x", None, "y"], ["x", "y", None])
    ]
    signal = np.random.default_rng(0).standard_normal(shape).astype(np.complex128)
    pencils = [sm.distribute(signal, layouts[0])]
    pencils += [sm.empty(shape, "complex128", layout) for layout in layouts[1:]]
    turns = [sm.Transfer(before, after) for before, after in itertools.pairwise(pencils)]

    for dim, pencil in enumerate(pencils):
        local = sm.unpack(pencil)[0].numpy()
        local[...] = np.fft.fft(local, axis=dim)
        if dim < len(turns):
            turns[dim].run()

    expected = np.fft.fftn(signal)
    return float(np.abs(pencils[-1].numpy() - expected).max() / np.abs(expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description="A 3-D Fourier transform on a grid of ranks.")
    parser.add_argument("--shape", type=int, nargs=3, default=[96, 80, 72])
    error = run(tuple(parser.parse_args().shape))
    if error > 1e-12:
        raise SystemExit(f"the result differs from NumPy's by {error:.1e}")
    if sm.client_id() == 0:
        print(f"{sm.num_clients()} ranks match numpy.fft.fftn to {error:.1e}")


if __name__ == "__main__":
    main()
