"""The property suites and the named collectives on every rank of a job, for one choice of links."""

from named_collectives import check_collectives
from properties import check_relayout
from ranks import launched_rank
from view_properties import check_views

import shardmesh as sm


def link_suite(device_types, seeds, per_host=0):
    """With `per_host`, that many ranks at a time declare one host."""
    sm.set_logical_gpus(2)
    sm.initialize(timeout=120, host=f"host{launched_rank() // per_host}" if per_host else None)
    for seed in range(seeds):
        check_relayout(seed, device_types, ordered=True)
    for seed in range(seeds // 2):
        check_views(seed, device_types)
    size = sm.num_clients()
    devices = [
        f"/task:{task}/device:{device_types[-1]}:{i}"
        for i in (0, 1)
        for task in reversed(range(size))
    ]
    mesh = sm.create_mesh({"x": 2, "y": max(size // 2, 2)}, devices=devices[: max(size, 4)])
    for rows, dtype in [(8, "float32"), (7, "int64")]:
        check_collectives(mesh, rows, dtype)
    return sm.stats()
