"""Publisher and Subscriber: Llama-3-8B's shapes on one GPU, and the plans of larger jobs.

A sync is timed on the trainer, from a barrier until it knows that the server has the weights. The
peers are the bucketed CUDA IPC sync that RL frameworks use, as they do and tuned.
"""

import functools
import json
import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import Row, on_ranks, take_turns
from links_gpu import flat_copy_seconds, llama_3_8b

import shardmesh as sm

BUCKET = 2 << 30
QUANTISED = {"q", "k", "v", "o", "gate", "up", "down"}
Tensors = dict[str, Any]


def box_of(
    seed: int, shape: tuple[int, ...], dim: int | None, rank: int, size: int
) -> tuple[Any, list[int]]:
    """A rank's part of an outer product of random vectors, and where that starts."""
    import torch

    random = torch.Generator("cuda").manual_seed(seed)
    factors = [torch.randn(side, device="cuda", generator=random) for side in shape]
    start = [0] * len(shape)
    if dim is not None:
        factors[dim], start[dim] = factors[dim].chunk(size)[rank], shape[dim] // size * rank
    return functools.reduce(torch.outer, factors).clone(), start


class Buckets:
    """The trainer, rank 0, fills a bucket that the server has mapped, and waits for it."""

    def __init__(self, tensors: Tensors, tuned: bool) -> None:
        import torch
        import torch.distributed as dist

        self.tensors, self.tuned, self.serving = tensors, tuned, dist.get_rank() > 0
        self.dtype = torch.bfloat16 if tuned else torch.float32
        self.loads: list[list[tuple[str, int]]] = [[]]
        used = 0
        for name, tensor in tensors.items():
            if (used + tensor.numel()) * self.dtype.itemsize > BUCKET:
                self.loads.append([])
                used = 0
            self.loads[-1].append((name, used))
            used += tensor.numel()
        self.views = self.share() if tuned else None

    def share(self) -> Tensors:
        import torch
        import torch.distributed as dist
        from torch.multiprocessing.reductions import reduce_tensor

        handles: list[Any] = [None]
        if not self.serving:
            bucket = torch.empty(BUCKET // self.dtype.itemsize, dtype=self.dtype, device="cuda")
            handles = [reduce_tensor(bucket)]
        dist.broadcast_object_list(handles)
        if self.serving:
            bucket = handles[0][0](*handles[0][1])
        places = [(name, at, self.tensors[name]) for load in self.loads for name, at in load]
        return {name: bucket[at : at + t.numel()].view(t.shape) for name, at, t in places}

    def sync(self) -> None:
        import torch
        import torch.distributed as dist

        views = self.views or self.share()
        for load in self.loads:
            for turn_of_server in (False, True):
                for name, _ in load if self.serving == turn_of_server else ():
                    ends = (self.tensors[name], views[name])
                    ends[not self.serving].copy_(ends[self.serving])
                torch.cuda.synchronize()
                dist.barrier()
        if not self.tuned:
            del views, ends
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
            dist.barrier()


def quantized_like(tensor: Any) -> sm.Quantized:
    return sm.empty_quantized(
        tensor.shape, sm.Layout([None, None], sm.create_mesh({"x": 1}, "GPU")), "fp8"
    )


def one_rank(trainers: int, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    import shardmesh.torch as smt

    dist.init_process_group("gloo")
    serving = dist.get_rank() >= trainers
    rank = dist.get_rank() - trainers * serving
    size = dist.get_world_size() - trainers if serving else trainers
    model = llama_3_8b()

    def own_box(name: str) -> tuple[Any, list[int]]:
        shape, dim = model[name]
        return box_of(list(model).index(name), shape, dim if serving else 0, rank, size)

    tensors, parts = {}, {}
    for name, (shape, _) in model.items():
        values, start = own_box(name)
        tensors[name] = torch.zeros_like(values, dtype=torch.bfloat16) if serving else values
        parts[name] = sm.Part(tensors[name], shape, start)
    torch.cuda.empty_cache()

    def way(module: Any, case: str, own: Tensors) -> Callable[[], object]:
        options = {"directory": folder / case, "rank": rank, "size": size, "timeout": 60}
        if serving:
            return module.Subscriber(own, name="server", **options).pull  # type: ignore[no-any-return]
        return functools.partial(module.Publisher(own, **options).publish, 1)

    ways = {"sync": way(sm, "sync", parts)}
    codes: dict[str, sm.Quantized] = {}
    if trainers == 1:
        if serving:
            codes = {
                n: quantized_like(t) for n, t in tensors.items() if n.split(".")[-1] in QUANTISED
            }
        ways |= {
            "torch": way(smt, "torch", tensors),
            "fp8": way(sm, "fp8", parts | codes),
            "tuned": Buckets(tensors, tuned=True).sync,
            "untuned": Buckets(tensors, tuned=False).sync,
        }

    def check(case: str, _result: object) -> None:
        for name, tensor in tensors.items() if serving else ():
            pairs = [(tensor, (values := own_box(name)[0]).bfloat16())]
            if case == "fp8" and name in codes:
                expected = quantized_like(values)
                sm.relayout(sm.pack([values], expected.layout), out=expected)
                ends = [(q.codes, q.scales) for q in (codes[name], expected)]
                pairs = [
                    (torch.from_dlpack(sm.unpack(a)[0]), torch.from_dlpack(sm.unpack(b)[0]))
                    for a, b in zip(*ends, strict=True)
                ]
            for actual, wanted in pairs:
                if not torch.equal(actual.view(torch.uint8), wanted.view(torch.uint8)):
                    raise AssertionError(f"{case}: wrong values in {name}")
                actual.view(torch.uint8).zero_()
        torch.cuda.synchronize()

    figures = take_turns(ways, 1, dist.barrier, check, repeats=7)
    dist.barrier()
    if dist.get_rank() == 0:
        counts = {name: math.prod(shape) for name, (shape, _) in model.items()}
        narrow = sum(n for name, n in counts.items() if name.split(".")[-1] in QUANTISED)
        per_byte = flat_copy_seconds(1) / 2
        figures["limit"] = per_byte * 6 * sum(counts.values())
        figures["fp8 limit"] = figures["limit"] - per_byte * narrow
        (folder / "seconds").write_text(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()


def on_gpu(_slow_peers: bool) -> Iterator[Row]:
    def row(case: str, way: str, goal: float | None = None) -> Row:
        limit = seconds["fp8 limit" if way == "fp8" else "limit"]
        beside = {"ms": seconds[way], "worst": seconds[f"{way}, worst"], "flat copy": limit}
        return Row(
            case,
            seconds[way] / limit,
            "x copy",
            goal,
            beside={n: t * 1e3 for n, t in beside.items()},
        )

    seconds = on_ranks(2, __file__, "1", gpus=True, launcher="torchrun") or {}
    yield row("Llama-3-8B, float32 to bf16, 1 process to 1", "sync", 1.2)
    yield row("the same, through shardmesh.torch", "torch", 1.2)
    yield row("the same, into FP8", "fp8")
    yield row("buckets, tuned", "tuned")
    yield row("buckets, as frameworks use them", "untuned")
    yield Row("beside tuned buckets", seconds["tuned"] / seconds["sync"], "x faster", at_least=1.9)
    seconds = on_ranks(6, __file__, "4", gpus=True, launcher="torchrun") or {}
    yield row("4 FSDP ranks to 2 tensor-parallel ones", "sync")


def run(_slow_peers: bool) -> Iterator[Row]:
    if shutil.which("subscribing_benchmark") is None:
        print("skipped, subscribing_benchmark is not on the PATH; scripts/benchmark builds it")
        return

    def figures(*words: str) -> list[float]:
        return list(map(float, subprocess.check_output(["subscribing_benchmark", *words]).split()))

    median, worst, merge, tensors, boxes = figures("planning")
    beside = {"worst": worst * 1e3, "the publisher's merge": merge * 1e3, "boxes": boxes}
    yield Row(
        f"a subscriber's plan: {tensors:.0f} tensors, 256 ranks",
        median * 1e3,
        "ms",
        1000,
        beside=beside,
    )
    for ranks in (128, 32):
        busiest, bound, model = figures("deepseek", str(ranks))
        beside = {"bound": bound / 1e9, "gather and broadcast": model / 1e9}
        yield Row(
            f"DeepSeek-V3, calculated, servers of {ranks} GPUs", busiest / 1e9, "GB", beside=beside
        )


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), Path(sys.argv[2]))
