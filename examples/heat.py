"""Heat spreads through a tube, on a grid of ranks, and the result is checked against NumPy.

    mpirun -n 4 python examples/heat.py [--shape 201 150] [--steps 100]

The first dimension runs along the tube. It is open, with one end held hot and the other cold.
The second runs around the tube, and is periodic.
"""

import argparse
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shardmesh as sm

HOT = 100.0


def diffuse(u: NDArray[Any]) -> NDArray[Any]:
    """One step for the inside of an array with a rim. The stencil reads the corners too."""
    sides = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    corners = u[:-2, :-2] + u[:-2, 2:] + u[2:, :-2] + u[2:, 2:]
    return np.asarray(u[1:-1, 1:-1] + (4 * sides + corners - 20 * u[1:-1, 1:-1]) / 30)


def in_one_piece(u: NDArray[Any], steps: int) -> NDArray[Any]:
    for _ in range(steps):
        around = np.pad(u, [(0, 0), (1, 1)], "wrap")
        u = diffuse(np.pad(around, [(1, 1), (0, 0)], constant_values=[(HOT, 0), (0, 0)]))
    return u


def run(shape: tuple[int, ...], steps: int) -> bool:
    """Returns whether the result is NumPy's, bit for bit."""
    sm.initialize()
    ranks = sm.num_clients()
    columns = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    mesh = sm.create_mesh({"x": ranks // columns, "y": columns})
    layout = sm.Layout([sm.Split(axis, rule="balanced") for axis in "xy"], mesh)

    start = np.random.default_rng(0).uniform(0, HOT, shape)
    field = sm.Halo(shape, "float64", layout, widths=[1, 1], periodic=[False, True])
    sm.relayout(sm.distribute(start, layout), out=field.interior)
    local = field.components[0].numpy()
    if mesh.device_location(mesh.local_positions()[0])[0] == 0:
        local[0] = HOT  # An exchange leaves the rim beyond an open edge as it is.

    for _ in range(steps):
        field.exchange()
        local[1:-1, 1:-1] = diffuse(local)
    return np.array_equal(field.interior.numpy(), in_one_piece(start, steps))


def main() -> None:
    parser = argparse.ArgumentParser(description="Heat spreads through a tube, on a grid of ranks.")
    parser.add_argument("--shape", type=int, nargs=2, default=[201, 150])
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if not run(tuple(arguments.shape), arguments.steps):
        raise SystemExit("the result differs from NumPy's")
    if sm.client_id() == 0:
        print(f"{sm.num_clients()} ranks match NumPy bit for bit after {arguments.steps} steps")


if __name__ == "__main__":
    main()
