"""Runs a test's ranks so that one kind of link carries their data, and one of them may be lost."""

import os

import numpy as np
import pytest
from ranks import launched_rank, on, run_ranks

import shardmesh as sm

HOST_LINKS = ["shared_memory", "mpi", "gloo", "store"]
GPU_LINKS = ["cuda_ipc", "nccl", "cuda_ipc and nccl"]
LINKS = [*HOST_LINKS, *[pytest.param(link, marks=pytest.mark.gpu) for link in GPU_LINKS]]


def run_on(link, function, size, *args, **options):
    """Calls `function(link, *args)` on each rank. It starts the job with `start`."""
    if link == "gloo":
        pytest.importorskip("torch")
    launcher = "mpirun" if link == "mpi" else "directory"
    return run_ranks(function, size, link, *args, launcher=launcher, **on(link), **options)


def start(link, **options):
    """Returns the type of device that the link serves."""
    if link == "gloo":  # Not under torchrun, which ends all ranks when one dies.
        import torch.distributed as dist

        options["store"] = dist.FileStore(f"{os.environ['RANKS_FOLDER']}/file", -1)
    sm.initialize(**options)
    return "GPU" if link in GPU_LINKS else "CPU"


def run_to_the_end(transfer):
    transfer.run()
    sm.synchronize()


class Group:
    """Some ranks, and a tensor that they move from rows to columns."""

    def __init__(self, device_type, clients=None, side=24):
        self.clients = clients or list(range(sm.num_clients()))
        self.mesh = sm.create_mesh({"x": len(self.clients)}, device_type, clients=self.clients)
        self.rows = sm.Layout(["x", None], self.mesh)
        self.columns = sm.Layout([None, "x"], self.mesh)
        self.whole = np.arange(side * side, dtype=np.int32).reshape(side, side)

    def source(self, mark=0):
        return sm.distribute(self.whole + mark, self.rows)

    def check(self, tensor, mark=0):
        """Of this rank's component alone, so it sends nothing."""
        ranges = tensor.layout.shard_ranges(tensor.shape, self.clients.index(launched_rank()))
        part = tuple(slice(*(each[0] if each else (0, 0))) for each in ranges)
        np.testing.assert_array_equal(sm.unpack(tensor)[0].numpy(), self.whole[part] + mark)

    def move(self, mark=0):
        self.check(sm.relayout(self.source(mark), self.columns), mark)

    def move_for_ever(self):
        while True:
            self.move()

    def save_and_load(self, folder, mark=0):
        sm.save(folder, {"w": self.source(mark)})
        self.check(sm.load(folder, {"w": self.columns})["w"], mark)
