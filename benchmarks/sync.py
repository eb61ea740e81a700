"""GPT-2 from 4 trainer ranks (FSDP, float32) to 2 inference ranks (tensor parallel, bfloat16).

A Transfer against PyTorch's detour, which gathers each tensor, broadcasts it and slices it. Both
read and write the same PyTorch tensors, and take turns.
"""

import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import Row, join_ranks, on_ranks

import shardmesh as sm

TRAINERS, SERVERS = [0, 1, 2, 3], [4, 5]
REPEATS = 7


def pieces(whole: Any, layout: sm.Layout) -> tuple[list[Any], int]:
    """Views of this rank's ranges, and the dimension along which they join."""
    dim = next((d for d, split in enumerate(layout.splits) if split), 0)
    ranges = layout.shard_ranges(whole.shape, layout.mesh.local_positions()[0])[dim]
    return [whole.narrow(dim, start, stop - start) for start, stop in ranges], dim


def contenders(device: str) -> tuple[dict[str, Callable[[], None]], Callable[[], None]]:
    """The ways to sync, and a function that checks the result and then spoils it."""
    import gpt2
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    import shardmesh.torch as smt

    serving = dist.get_rank() in SERVERS
    trainers, bridge = DeviceMesh(device, TRAINERS), dist.new_group([0, *SERVERS])
    layouts = gpt2.tensor_parallel(
        smt.from_device_mesh(DeviceMesh(device, SERVERS, mesh_dim_names=("tp",)))
    )
    parameters, weights, expected, outs = {}, {}, {}, {}
    torch.manual_seed(0)
    for name, shape in gpt2.shapes().items():
        whole = torch.randn(shape, device=device)
        parameters[name] = distribute_tensor(whole, trainers, [Shard(0)], src_data_rank=None)
        if serving:
            expected[name] = torch.cat(*pieces(whole.bfloat16(), layouts[name]))
            weights[name] = torch.zeros_like(expected[name])
        outs[name] = sm.pack(
            [weights[name]] if serving else [], layouts[name], shape, dtype="bfloat16"
        )
    transfer = sm.Transfer(smt.from_state_dict(parameters), outs)

    def gather_and_slice(gathered_as: Any) -> None:
        for name, parameter in parameters.items():
            if serving:
                whole = torch.empty(parameter.shape, dtype=torch.bfloat16, device=device)
                dist.broadcast(whole, 0, bridge)
                torch.cat(*pieces(whole, layouts[name]), out=weights[name])
            else:
                whole = parameter.to(gathered_as).full_tensor()
                if dist.get_rank() == 0:
                    dist.broadcast(whole.bfloat16(), 0, bridge)

    def check() -> None:
        for name, weight in weights.items():
            if not torch.equal(weight, expected[name]):
                raise AssertionError(f"wrong values in {name}")
            weight.zero_()

    return {
        "shardmesh": transfer.run,
        "gather": lambda: gather_and_slice(torch.float32),
        "cast first": lambda: gather_and_slice(torch.bfloat16),
    }, check


def one_rank(device: str, folder: Path) -> None:
    with join_ranks(device, folder) as all_done:
        ways, check = contenders(device)
        times: dict[str, list[float]] = {name: [] for name in ways}
        # Ranks that share a GPU take turns on it, and PyTorch's 296 collectives then take seconds.
        for _ in range((1 if "NCCL_HOSTID" in os.environ else REPEATS) + 1):
            for name, way in ways.items():
                start = all_done()
                way()
                times[name].append(all_done() - start)
                check()
        if sm.client_id() == 0:
            medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
            (folder / "seconds").write_text(json.dumps(medians))


def measure(device: str, where: str) -> Iterator[Row]:
    seconds = on_ranks(6, __file__, device, gpus=device == "cuda")
    if seconds is None:
        return
    ours = seconds["shardmesh"]
    for peer, case in [("gather", "gather-and-slice"), ("cast first", "the same, cast first")]:
        beside = {"shardmesh ms": ours * 1e3, "PyTorch ms": seconds[peer] * 1e3}
        yield Row(f"GPT-2 sync, {where}: {case}", seconds[peer] / ours, "x faster", None, 5, beside)


def run(_slow_peers: bool) -> Iterator[Row]:
    return measure("cpu", "CPUs")


def on_gpus(_slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(0)
    return measure("cuda", "GPUs" if sm.num_gpus() >= 6 else "shared GPU")


if __name__ == "__main__":
    one_rank(sys.argv[1], Path(sys.argv[2]))
