"""PyTorch's DeviceMesh, placements and DTensors, to and from shardmesh's."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardmesh._versions import check_version

check_version(torch)  # Before the imports that an older one lacks.

# ruff: noqa: E402
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardmesh as sm
from shardmesh import _core, _names
from shardmesh._torch_checkpoint import load, save, save_async
from shardmesh._torch_compile import device_of, local_shape, redistribute_local
from shardmesh._torch_shards import Order as Order
from shardmesh._torch_shards import (
    check_rank_order,
    check_shard_order,
    local_of,
    naming,
    plain_placement,
)
from shardmesh._torch_sync import Publisher, Subscriber
from shardmesh._transformers import checkpoint_names

__all__ = [
    "Publisher",
    "Subscriber",
    "checkpoint_names",
    "from_device_mesh",
    "from_dtensor",
    "from_placements",
    "from_state_dict",
    "initialize",
    "load",
    "redistribute",
    "redistribute_state_dict",
    "save",
    "save_async",
    "to_device_mesh",
    "to_dtensor",
    "to_placements",
    "to_state_dict",
]

_DEVICE_TYPES = {"cpu": "CPU", "cuda": "GPU"}
# By DeviceMesh, and then by this process's place in the job.
_meshes: weakref.WeakKeyDictionary[DeviceMesh, dict[object, sm.Mesh]] = weakref.WeakKeyDictionary()


def initialize(timeout: float = 300.0, **options: Any) -> None:
    """`shardmesh.initialize` with the default process group's ranks and store.

    Call it after `init_process_group` and, on GPUs, `torch.cuda.set_device`.
    """
    if not dist.is_initialized():
        raise sm.InvalidArgumentError(
            "initialize: there is no process group; call torch.distributed.init_process_group first"
        )
    if not options.keys() & {"directory", "store", "all_gather", "unique_id"}:
        options["store"] = dist.distributed_c10d._get_default_store()
    if torch.cuda.is_initialized():
        options.setdefault("gpu", torch.cuda.current_device())
    sm.initialize(timeout, rank=dist.get_rank(), size=dist.get_world_size(), **options)


def from_device_mesh(device_mesh: DeviceMesh) -> sm.Mesh:
    """The same ranks on the same axes. Unnamed axes become "dim0", "dim1" and so on."""
    _check_type("from_device_mesh", device_mesh, DeviceMesh, "a DeviceMesh")
    size = dist.get_world_size()
    _names.check_job("shardmesh.torch", dist.get_rank(), size, "call shardmesh.torch.initialize()")
    device_type = _DEVICE_TYPES.get(device_mesh.device_type)
    if device_type is None:
        raise sm.InvalidArgumentError(
            f"from_device_mesh: the mesh is on {device_mesh.device_type!r}; use 'cpu' or 'cuda'"
        )
    # In a job, each process calls its one GPU number 0.
    index = torch.cuda.current_device() if device_type == "GPU" and size == 1 else 0
    known, key = _meshes.setdefault(device_mesh, {}), (sm.job_name(), sm.client_id(), size, index)
    if key not in known:
        names = device_mesh.mesh_dim_names or [f"dim{i}" for i in range(device_mesh.ndim)]
        ranks = device_mesh.mesh.flatten().tolist()
        known[key] = sm.create_mesh(
            list(zip(names, device_mesh.shape, strict=True)),
            devices=[_names.device_name(rank, device_type, index) for rank in ranks],
        )
    return known[key]


def to_device_mesh(mesh: sm.Mesh) -> DeviceMesh:
    """A new DeviceMesh. It makes process groups, so every rank calls it."""
    _check_type("to_device_mesh", mesh, sm.Mesh, "shardmesh's Mesh")
    device_type = mesh.device_type().upper()
    if device_type not in _DEVICE_TYPES.values():
        raise sm.InvalidArgumentError(f"to_device_mesh: {mesh!r} is not on CPUs or GPUs; use those")
    return DeviceMesh(
        "cpu" if device_type == "CPU" else "cuda",
        torch.tensor(_ranks(mesh, "to_device_mesh")).view(mesh.shape()),
        mesh_dim_names=tuple(mesh.dim_names),
    )


def from_placements(
    placements: Iterable[Placement],
    mesh: DeviceMesh | sm.Mesh,
    shape: Sequence[int],
    *,
    order: Order = None,
) -> sm.Layout:
    """The layout that places a tensor of this shape as the placements do."""
    own = mesh if isinstance(mesh, sm.Mesh) else from_device_mesh(mesh)
    plain = [plain_placement(placement) for placement in placements]
    if own is not mesh:
        check_rank_order(mesh, plain)
    return _core.from_torch(own, plain, shape, order)


def to_placements(
    layout: sm.Layout, shape: Sequence[int], *, order: Order = None
) -> tuple[Placement, ...]:
    """One placement for each mesh axis. Raises, saying why, if there are none that agree."""
    return tuple(_placement(*plain) for plain in _core.to_torch(layout, shape, order))


def from_dtensor(tensor: DTensor, *, order: Order = None) -> sm.DTensor:
    """A view of the same memory, outside autograd."""
    if not isinstance(tensor, DTensor):
        raise sm.ArgumentTypeError(
            f"from_dtensor: expected PyTorch's DTensor, not {type(tensor).__name__}; use "
            "shardmesh.distribute for a whole tensor"
        )
    return _pack(local_of(tensor), _layout_of(tensor, order), tensor.shape)


def to_dtensor(tensor: sm.DTensor, device_mesh: DeviceMesh, *, order: Order = None) -> DTensor:
    """A view of the same memory. `device_mesh` has the ranks of the tensor's mesh."""
    _check_type("to_dtensor", tensor, sm.DTensor, "shardmesh's DTensor")
    _check_same_ranks(tensor.layout.mesh, device_mesh)
    placements = to_placements(tensor.layout, tensor.shape, order=order)
    check_rank_order(device_mesh, [plain_placement(placement) for placement in placements])
    if components := sm.unpack(tensor):
        local = torch.from_dlpack(components[0])
    else:
        local = torch.empty(0, dtype=getattr(torch, tensor.dtype), device=device_mesh.device_type)
    return _wrap(local, device_mesh, placements, tensor.shape)


def redistribute(
    tensor: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    order: Order = None,
    max_scratch: int | None = None,
) -> DTensor:
    """`DTensor.redistribute`, to any mesh, with autograd. The result is always new memory.

    Every rank of either mesh calls it, and later `backward`. It runs on PyTorch's current stream,
    and its result and staging memory come from PyTorch's allocator. Among GPUs it never waits for
    the GPU. On CPUs, `async_op` leaves the work to a thread, and the result waits for that at its
    first use; do not write to `tensor` before then. It can be compiled with `fullgraph=True`.
    """
    if placements is None or not isinstance(tensor, DTensor):
        raise sm.ArgumentTypeError("redistribute: give PyTorch's DTensor, and its new placements")
    mesh = tensor.device_mesh if device_mesh is None else device_mesh
    target = _Target(mesh, tuple(placements), forward_dtype or tensor.dtype)
    if not torch.compiler.is_compiling():
        return _Redistribute.apply(tensor, target, backward_dtype, order, max_scratch, async_op)
    shape = tuple(int(size) for size in tensor.shape)
    layouts, channel, on_same_ranks, plain, stride = _describe(
        tensor.device_mesh, tensor.placements, mesh, target.placements, shape, order
    )
    if not on_same_ranks and tensor.requires_grad and torch.is_grad_enabled():
        raise sm.InvalidArgumentError(
            "redistribute: PyTorch cannot compile the gradient on a rank outside a mesh; move "
            "between meshes of different ranks outside torch.compile"
        )
    local = tensor.to_local(grad_placements=_of_gradient(tensor.placements))
    dtypes = target.dtype, backward_dtype or tensor.dtype
    moved = redistribute_local(local, shape, *layouts, *dtypes, max_scratch, channel)
    placements = [_placement(*each) for each in plain]
    return DTensor.from_local(moved, mesh, placements, shape=torch.Size(shape), stride=stride)


def from_state_dict(
    state: Mapping[str, torch.Tensor], device_mesh: DeviceMesh | None = None, *, order: Order = None
) -> dict[str, sm.DTensor]:
    """Views of all the tensors. Plain ones count as replicated on `device_mesh`.

    That defaults to the mesh of the first DTensor.
    """
    views = {}
    for name, tensor in _as_dtensors(state, device_mesh).items():
        with naming(name):
            views[name] = from_dtensor(tensor, order=order)
    return views


def to_state_dict(
    tensors: Mapping[str, sm.DTensor], device_mesh: DeviceMesh, *, order: Order = None
) -> dict[str, DTensor]:
    """`to_dtensor` for each."""
    views = {}
    for name, tensor in tensors.items():
        with naming(name):
            views[name] = to_dtensor(tensor, device_mesh, order=order)
    return views


def redistribute_state_dict(
    state: Mapping[str, torch.Tensor],
    device_mesh: DeviceMesh,
    placements: Mapping[str, Sequence[Placement]],
    *,
    dtype: torch.dtype | None = None,
    order: Order = None,
    max_scratch: int | None = None,
) -> dict[str, DTensor]:
    """Moves all the tensors as one batch, outside autograd.

    Those that `placements` does not name are replicated. `dtype` applies to floating-point ones.
    """
    if unknown := placements.keys() - state.keys():
        raise sm.InvalidArgumentError(
            f"redistribute_state_dict: the state has no {sorted(unknown)}; check the names"
        )
    replicated = (Replicate(),) * device_mesh.ndim
    moves = {
        name: (
            tensor,
            _Target(
                device_mesh,
                tuple(placements.get(name, replicated)),
                dtype if dtype and tensor.is_floating_point() else tensor.dtype,
            ),
        )
        for name, tensor in _as_dtensors(state, None, device_mesh).items()
    }
    return _move(moves, order, max_scratch)


class _Target(NamedTuple):
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    dtype: torch.dtype


def _of_gradient(placements: Sequence[Placement]) -> tuple[Placement, ...]:
    """As in PyTorch, every operand of a pending reduction gets the whole gradient."""
    return tuple(Replicate() if p.is_partial() else p for p in placements)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    new_mesh: DeviceMesh,
    new_placements: Sequence[Placement],
    shape: Sequence[int],
    order: Order,
) -> tuple[Any, ...]:
    """What a graph takes as constant: the layouts of the move and of its gradient's, the channel,
    whether the meshes have the same ranks, and the result's placements and strides."""
    ends = [(placements, mesh), (new_placements, new_mesh)]
    ends += [(_of_gradient(p), m) for p, m in reversed(ends)]
    layouts = (from_placements(p, m, shape, order=order).to_string() for p, m in ends)
    same = set(mesh.mesh.flatten().tolist()) == set(new_mesh.mesh.flatten().tolist())
    return tuple(layouts), _core.current_channel(), same, *_form_of(new_placements, shape)


class _Queued(dist.Work):  # type: ignore[misc]
    """What PyTorch waits for, when the result of a queued relayout is first used."""

    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__()
        self._wait = wait

    def wait(self, timeout: object = None) -> bool:
        self._wait()
        return True


class _Redistribute(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        tensor: DTensor,
        target: _Target,
        backward_dtype: torch.dtype | None,
        order: Order,
        max_scratch: int | None,
        later: bool,
    ) -> DTensor:
        back = _of_gradient(tensor.placements)
        source = _Target(tensor.device_mesh, back, backward_dtype or tensor.dtype)
        context.way_back = (source, None, order, max_scratch, False)
        context.channel = _core.current_channel()
        return _move({"": (tensor, target)}, order, max_scratch, later)[""]

    @staticmethod
    def backward(context: Any, gradient: DTensor) -> tuple[DTensor | None, ...]:
        with sm.channel(context.channel):  # Autograd may run this on a thread of its own.
            return _Redistribute.apply(gradient, *context.way_back), *[None] * 5


def _allocate(size: int, gpu: int | None) -> tuple[int, torch.Tensor]:
    block = torch.empty(size, dtype=torch.uint8, device="cpu" if gpu is None else f"cuda:{gpu}")
    return block.data_ptr(), block


_device = _core.FrameworkDevice(_allocate)


def _move(
    moves: Mapping[str, tuple[DTensor, _Target]],
    order: Order,
    max_scratch: int | None,
    later: bool = False,
) -> dict[str, DTensor]:
    plain = {}
    for name, (tensor, target) in moves.items():
        with naming(name):
            old, shape = _layout_of(tensor, order), tensor.shape
            new = from_placements(target.placements, target.mesh, shape, order=order)
            plain[name] = local_of(tensor), shape, old, new, target.dtype
    moved = _move_locals(plain, max_scratch, later)
    return {n: _wrap(moved[n], to.mesh, to.placements, t.shape) for n, (t, to) in moves.items()}


def _move_locals(
    moves: Mapping[str, tuple[torch.Tensor, Sequence[int], sm.Layout, sm.Layout, torch.dtype]],
    max_scratch: int | None,
    later: bool = False,
) -> dict[str, torch.Tensor]:
    """Each has a shard, the whole shape, two layouts and the new dtype. Only one can be `later`."""
    names = sorted(moves)  # Ranks may have filled their dicts in different orders.
    sources, outs, results = [], [], {}
    alive: list[torch.Tensor] = []
    for name in names:
        local, shape, source, target, dtype = moves[name]
        with naming(name):
            # Borrowing takes a bare address, which would drop a lazy conjugation or negation.
            old = local.resolve_conj().resolve_neg()
            sources.append(_pack(old, source, shape, borrow=True))
            new = torch.empty(local_shape(target, shape), dtype=dtype, device=device_of(target))
            if new.is_cpu:
                _core.prefer_huge_pages(new.data_ptr(), new.nbytes)
            outs.append(_pack(new, target, shape, borrow=True))
        results[name] = new
        alive += old, new
    stream = torch.cuda.current_stream() if any(local.is_cuda for local in alive) else None
    if later and stream is None:
        work = _Queued(_device.relayout_later(sources[0], outs[0], max_scratch))
        torch._C._distributed_c10d._register_work(new, work)
        return {names[0]: AsyncCollectiveTensor(new)}
    _device.relayout_into(
        sources, outs, [repr(name) for name in names if name], stream, max_scratch
    )
    return results


def _as_dtensors(
    state: Mapping[str, torch.Tensor], mesh: DeviceMesh | None, fallback: DeviceMesh | None = None
) -> dict[str, DTensor]:
    if mesh is None:
        mesh = next((t.device_mesh for t in state.values() if isinstance(t, DTensor)), fallback)
    result = dict(state)
    for name, value in state.items():
        if isinstance(value, DTensor):
            continue
        if not isinstance(value, torch.Tensor):
            raise sm.ArgumentTypeError(f"{name}: {type(value).__name__} is no tensor; leave it out")
        if mesh is None or value.device.type != mesh.device_type:
            raise sm.InvalidArgumentError(
                f"{name}: a plain tensor on {value.device} needs a mesh there to be replicated on; "
                "move it, or give device_mesh"
            )
        result[name] = _wrap(value.detach(), mesh, (Replicate(),) * mesh.ndim, value.shape)
    return result


def _pack(
    local: torch.Tensor, layout: sm.Layout, shape: Sequence[int], *, borrow: bool = False
) -> sm.DTensor:
    """With `borrow`, the result serves only for work on the current stream while `local` lives.

    PyTorch can then reuse the memory in stream order, without waiting for that work to finish.
    """
    held = layout.mesh.local_positions()
    if not held:
        return sm.pack([], layout, shape, dtype=local.dtype)
    # PyTorch is loose about the shape of an empty shard.
    if local.numel() == 0 and math.prod(wanted := layout.shard_shape(shape, held[0])) == 0:
        local = local.new_empty(wanted)
    stream = torch.cuda.current_stream(local.device) if local.is_cuda else None
    if borrow and local.is_cuda:
        local = _core.view_on_gpu(
            local.data_ptr(), local.dtype, local.shape, local.stride(), local.device.index, stream
        )
    return sm.pack([local], layout, shape, stream=stream)


def _wrap(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    # PyTorch would take a scalar's shape, and the meaning of a negative dimension, from `local`,
    # which off the mesh is empty and flat.
    if not shape and local.ndim:
        local = local.new_empty(())
    plain, stride = _form_of(placements, shape)
    placements = [_placement(*each) for each in plain]
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _form_of(placements: Sequence[Placement], shape: Sequence[int]) -> tuple[Any, Any]:
    """Plain placements with no negative dimension, and dense strides."""
    plain = tuple(
        (dim and dim % len(shape), factor, reduction)
        for dim, factor, reduction in map(plain_placement, placements)
    )
    return plain, torch.empty(shape, device="meta").stride()


def _placement(dim: int | None, factor: int, reduction: str | None) -> Placement:
    if dim is None:
        return Partial(reduction) if reduction else Replicate()
    return Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)


def _layout_of(tensor: DTensor, order: Order) -> sm.Layout:
    check_shard_order(tensor)
    return from_placements(tensor.placements, tensor.device_mesh, tensor.shape, order=order)


def _ranks(mesh: sm.Mesh, operation: str) -> list[int]:
    ranks = [process for process, _ in _names.locate_all(mesh, operation)]
    if len(set(ranks)) < len(ranks):
        raise sm.InvalidArgumentError(
            f"{operation}: a process has several devices of {mesh!r}, and in PyTorch it has one; "
            "use torch.from_dlpack on each component of shardmesh.unpack"
        )
    return ranks


def _check_type(operation: str, value: object, kind: type, wanted: str) -> None:
    if not isinstance(value, kind):
        given = f"{type(value).__module__}.{type(value).__name__}"
        raise sm.ArgumentTypeError(f"{operation}: expected {wanted}, not {given}")


def _check_same_ranks(mesh: sm.Mesh, device_mesh: DeviceMesh) -> None:
    other = from_device_mesh(device_mesh)
    if mesh == other:
        return
    first, second = (
        (m.device_type().upper(), m.shape(), _ranks(m, "to_dtensor")) for m in (mesh, other)
    )
    if first != second:
        raise sm.InvalidArgumentError(
            f"to_dtensor: the tensor's devices, shape and ranks are {first}, but the DeviceMesh's "
            f"are {second}; relayout it to from_device_mesh(device_mesh) first"
        )
