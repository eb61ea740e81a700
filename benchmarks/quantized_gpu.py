"""Quantising and dequantising bf16 16384x16384 between eight logical devices on one GPU.

The limit is one flat copy that reads and writes each value, code and scale once. The peer is
PyTorch, which gathers the tensor, quantises it and cuts the result, eagerly and compiled.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from common import Row
from gpu_jobs import DEVICES, gpu_times, limit_seconds, shard_of, views

import shardmesh as sm

SIDE = 16384
BLOCK = 128
GOAL, OTHER_GOAL = 1.15, 1.3
Options = dict[str, Any]
FORMATS: dict[str, tuple[str, Options]] = {
    "fp8, 128x128": ("fp8", {}),
    "fp8, 128x128, E8M0 scales": ("fp8", {"scale_dtype": "float8_e8m0fnu"}),
    "fp8, 1x128": ("fp8", {"block": (1, 128)}),
    "fp8, by channel": ("fp8", {"block": "channel"}),
    "fp8, by tensor": ("fp8", {"block": "tensor"}),
    "mxfp8": ("mxfp8", {}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
}
# One scale depends on every value, so the source must be read once to find it, and then again.
READ_TWICE = {"fp8, by tensor", "nvfp4"}


def planes_of(q: sm.Quantized) -> list[sm.DTensor]:
    return [plane for plane in (q.codes, q.scales, q.global_scale) if plane is not None]


def bytes_of(q: sm.Quantized) -> int:
    return sum(component.nbytes for plane in planes_of(q) for component in sm.unpack(plane))


def check_and_spoil(q: sm.Quantized, expected: sm.Quantized) -> None:
    for plane, wanted in zip(planes_of(q), planes_of(expected), strict=True):
        if plane.numpy().tobytes() != wanted.numpy().tobytes():
            raise AssertionError(f"{q} differs from what the CPU gives")
    for component in views(q.codes):
        component.view(torch.uint8).zero_()


def row_for(case: str, times: list[float], limit: float, goal: float, **beside: float) -> Row:
    median = times[len(times) // 2]
    beside = {"us": median * 1e6, "worst": times[-1] / limit} | beside
    return Row(case, median / limit, "x copy", goal, beside=beside)


def gather_and_quantise(shards: list[Any], codes: list[Any], scales: list[Any]) -> None:
    """vLLM's recipe."""
    blocks = torch.cat(shards).view(-1, BLOCK, SIDE // BLOCK, BLOCK)
    by_block = blocks.abs().float().amax((1, 3), keepdim=True).clamp(1e-4) / 448
    whole = (blocks * (1 / by_block)).to(torch.float8_e4m3fn).view(SIDE, SIDE)
    for outs, made in ((codes, whole), (scales, by_block.view(-1, SIDE // BLOCK))):
        for out, part in zip(outs, made.chunk(len(outs), 1), strict=True):
            out.copy_(part)


def time_peer(way: Callable[..., None], source: sm.DTensor, q: sm.Quantized, whole: Any) -> float:
    """On a GPU, PyTorch divides by multiplying, so its codes are only close to vLLM's."""
    times = gpu_times(functools.partial(way, views(source), views(q.codes), views(q.scales)))
    torch.cuda.synchronize()
    back = views(sm.relayout(q, source.layout, dtype="bfloat16"))
    torch.testing.assert_close(torch.cat(back), whole, rtol=0.07, atol=1e-4)
    for component in views(q.codes):
        component.view(torch.uint8).zero_()
    return times[len(times) // 2]


def quantise(name: str, case: str, source: sm.DTensor, whole: Any, peers: bool) -> Row:
    kind, options = FORMATS[name]
    columns = sm.Layout([None, "x"], sm.create_mesh({"x": DEVICES}, "GPU"))
    q = sm.empty_quantized(source.shape, columns, kind, **options)
    host = sm.Layout([None, None], sm.create_mesh({"x": 1}, "CPU"))
    expected = sm.empty_quantized(source.shape, host, kind, **options)
    sm.relayout(sm.relayout(source, host), out=expected)

    limit = limit_seconds(whole.nbytes, bytes_of(q))
    times = gpu_times(sm.Transfer(source, q).run)
    check_and_spoil(q, expected)
    called = gpu_times(functools.partial(sm.relayout, source, out=q))
    check_and_spoil(q, expected)
    beside = {"relayout": called[len(called) // 2] / limit}
    if name in READ_TWICE:
        beside["of two reads"] = times[len(times) // 2] / limit_seconds(
            2 * whole.nbytes, bytes_of(q)
        )
    if name == "fp8, 128x128" and whole.dtype == torch.bfloat16:
        beside["eager"] = time_peer(gather_and_quantise, source, q, whole) / limit
        if peers:
            compiled = torch.compile(gather_and_quantise, dynamic=False)
            beside["compiled"] = time_peer(compiled, source, q, whole) / limit
    return row_for(case, times, limit, GOAL if case == "fp8, 128x128" else OTHER_GOAL, **beside)


def dequantise(name: str, source: sm.DTensor) -> Row:
    kind, options = FORMATS[name]
    columns = sm.Layout([None, "x"], source.layout.mesh)
    q = sm.empty_quantized(source.shape, columns, kind, **options)
    sm.relayout(source, out=q)
    out = sm.empty(source.shape, "bfloat16", source.layout)
    times = gpu_times(sm.Transfer(q, out).run)

    host = sm.Layout([None, None], sm.create_mesh({"x": 1}, "CPU"))
    expected = views(sm.relayout(sm.relayout(q, host), host, dtype="bfloat16"))[0].cuda()
    for position, actual in enumerate(views(out)):
        if not torch.equal(actual, shard_of(expected, out.layout, position)):
            raise AssertionError(f"the values of {q} differ from what the CPU gives")
    return row_for(
        f"dequantise {name}", times, limit_seconds(bytes_of(q), expected.nbytes), OTHER_GOAL
    )


def run(slow_peers: bool) -> Iterator[Row]:
    sm.set_logical_gpus(DEVICES)
    eight, seven = (sm.Layout(["x", None], sm.create_mesh({"x": n}, "GPU")) for n in (DEVICES, 7))
    whole = torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    source = sm.distribute(whole, eight)
    for name in FORMATS:
        yield quantise(name, name, source, whole, slow_peers)
    first = next(iter(FORMATS))
    straddling = sm.distribute(whole, seven)
    yield quantise(first, f"{first}, straddling 7 shards", straddling, whole, slow_peers)
    masters = whole.float()
    yield quantise(first, f"{first}, from float32", sm.distribute(masters, eight), masters, False)
    for name in FORMATS:
        yield dequantise(name, source)
