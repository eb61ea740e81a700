"""Publishes a PyTorch module's tensors, and subscribes with them."""

import functools
import itertools
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardmesh as sm
from shardmesh import _core
from shardmesh._torch_shards import (
    Order,
    check_rank_order,
    check_shard_order,
    local_of,
    naming,
    plain_placement,
)

Model: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]
Transform: TypeAlias = Callable[[dict[str, sm.DTensor]], Mapping[str, Any]]
_Self = TypeVar("_Self", bound="_Side")


def unwrap(model: Model) -> Model:
    """The module inside DistributedDataParallel and torch.compile."""
    while isinstance(model, torch.nn.parallel.DistributedDataParallel) or hasattr(
        model, "_orig_mod"
    ):
        model = getattr(model, "_orig_mod", None) or model.module  # type: ignore[union-attr]
    return model


def _state_of(model: Model) -> dict[str, torch.Tensor]:
    model = unwrap(model)
    state = model if isinstance(model, Mapping) else model.state_dict(keep_vars=True)
    return {
        name.replace("_orig_mod.", ""): tensor
        for name, tensor in state.items()
        if isinstance(tensor, torch.Tensor)
    }


def whereabouts(tensor: torch.Tensor) -> tuple[object, ...]:
    if isinstance(tensor, DTensor):
        return (*whereabouts(tensor._local_tensor), tensor._spec)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = local_of(tensor)
    storage = tensor.untyped_storage().nbytes()
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, storage


@functools.cache
def _mesh_of_shape(shape: tuple[int, ...]) -> sm.Mesh:
    """Only its axes matter, since each rank says which position it holds."""
    return sm.Mesh(",".join(f"dim{axis}={size}" for axis, size in enumerate(shape)))


def _borrow(tensor: torch.Tensor, order: Order) -> sm.DTensor:
    """A view that holds no reference, so that offloading the tensor frees its memory."""
    local = local_of(tensor)
    if local.is_conj() or local.is_neg() or local.device.type not in ("cpu", "cuda"):
        raise sm.InvalidArgumentError(
            f"PyTorch: the tensor is on {local.device}, or is lazily conjugated or negated; make "
            "it an ordinary tensor on the CPU or a GPU"
        )
    shape = tuple(tensor.shape)
    layout = sm.Layout([None] * len(shape), _mesh_of_shape((1,)))
    position: int | None = 0
    if isinstance(tensor, DTensor):
        mesh, placements = tensor.device_mesh, [plain_placement(p) for p in tensor.placements]
        check_shard_order(tensor)
        check_rank_order(mesh, placements)
        layout = _core.from_torch(_mesh_of_shape(tuple(mesh.shape)), placements, shape, order)
        ranks = mesh.mesh.flatten().tolist()
        position = ranks.index(dist.get_rank()) if dist.get_rank() in ranks else None
    expected = (0,) if position is None else layout.shard_shape(shape, position)
    if 0 in expected:  # PyTorch is loose about the shape of an empty shard.
        position = None
    elif expected != tuple(local.shape):
        raise sm.InvalidArgumentError(
            f"PyTorch: the shard has shape {tuple(local.shape)}, but its placements give "
            f"{expected}; make the DTensor with the shape= that it really has"
        )
    gpu = local.device.index if local.is_cuda else None
    return _core.borrow_shard(
        local.data_ptr(), local.dtype, local.stride(), gpu, layout, shape, position
    )


def _check_owned(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """A state_dict hook may give copies, and what is written to those is lost."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    owned = {local_of(tensor).untyped_storage().data_ptr() for tensor in tensors}
    copies = [n for n, t in state.items() if local_of(t).untyped_storage().data_ptr() not in owned]
    if copies:
        raise sm.InvalidArgumentError(
            f"Subscriber: state_dict() gives copies of {copies[:20]}, so the model would not "
            "change; pass a dict of the tensors to fill"
        )


class _Side:
    """Looks the tensors up for every sync, and describes them anew if any has moved."""

    _own: sm.Publisher | sm.Subscriber

    def __init__(
        self, model: Model, transform: Transform | None, order: Order, options: dict[str, Any]
    ) -> None:
        if not isinstance(model, torch.nn.Module | Mapping):
            raise sm.ArgumentTypeError(
                f"{type(self).__name__}: expected a module or a dict of tensors, not "
                f"{type(model).__name__}"
            )
        self._model, self._transform, self._order = model, transform, order
        self._seen: list[object] | None = None
        if dist.is_initialized() and not options.keys() & {"rank", "size"}:
            options |= {"rank": dist.get_rank(), "size": dist.get_world_size()}

    def _bind(self, tensors: Mapping[str, Any], state: Mapping[str, torch.Tensor]) -> None:
        raise NotImplementedError

    def _look_up(self) -> dict[str, torch.Tensor]:
        """Returns the tensors, which the caller keeps until the sync has ended."""
        state = _state_of(self._model)
        seen: list[object] = [(name, whereabouts(tensor)) for name, tensor in state.items()]
        if seen != self._seen:
            self._seen = None
            views = {}
            for name, tensor in state.items():
                with naming(name):
                    views[name] = _borrow(tensor, self._order)
            self._bind(self._transform(views) if self._transform else views, state)
            gpus = {local_of(tensor).device for tensor in state.values() if tensor.is_cuda}
            self._gpus: list[int] = sorted(gpu.index for gpu in gpus)
            self._seen = seen
        return state

    def _streams(self) -> list[object] | None:
        # A list of several has one for each GPU of the process.
        gpus = self._gpus if len(self._gpus) < 2 else range(torch.cuda.device_count())
        return [torch.cuda.current_stream(gpu) for gpu in gpus] or None

    def close(self) -> None:
        """Ends its connections."""
        self._own.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *args: object) -> None:
        self.close()


class Publisher(_Side):
    """`shardmesh.Publisher` for a module's `state_dict()`, or for a dict of tensors.

    Its ranks are those of the default process group, unless `rank` and `size` are given.
    `transform` gets all the tensors by name, as shardmesh's DTensors, and returns what to publish.
    """

    _own: sm.Publisher

    def __init__(
        self,
        model: Model,
        *,
        transform: Transform | None = None,
        order: Order = None,
        **options: Any,
    ) -> None:
        super().__init__(model, transform, order, options)
        self._own = sm.Publisher({}, **options)

    def _bind(self, tensors: Mapping[str, Any], state: Mapping[str, torch.Tensor]) -> None:
        self._own.set_tensors(tensors)

    def publish(self, version: int, **options: Any) -> sm.SyncReport:
        """Follows the work on PyTorch's current stream."""
        state = self._look_up()
        report = self._own.publish(version, stream=self._streams(), **options)
        del state
        return report


class Subscriber(_Side):
    """`shardmesh.Subscriber` for a module's `state_dict()`, or for a dict of tensors.

    Its ranks are those of the default process group, which all make it together, unless `rank` and
    `size` are given. `transform` gets all the tensors by name, as shardmesh's DTensors, and returns
    what to fill, by the published names.
    """

    _own: sm.Subscriber

    def __init__(
        self,
        model: Model,
        *,
        transform: Transform | None = None,
        order: Order = None,
        **options: Any,
    ) -> None:
        in_group = dist.is_initialized() and not options.keys() & {"rank", "size"}
        super().__init__(model, transform, order, options)
        if in_group and options.get("name") is None:
            names = [f"subscriber-{uuid.uuid4().hex[:8]}"]
            dist.broadcast_object_list(names)
            options["name"] = names[0]
        self._own = sm.Subscriber({}, **options)

    def _bind(self, tensors: Mapping[str, Any], state: Mapping[str, torch.Tensor]) -> None:
        if isinstance(self._model, torch.nn.Module):
            _check_owned(self._model, state)
        self._own.set_tensors(tensors)

    def pull(self, **options: Any) -> int:
        """Follows the work on PyTorch's current stream."""
        state = self._look_up()
        version = self._own.pull(stream=self._streams(), **options)
        del state
        return version

    def poll(self) -> int | None:
        """The version on offer now, or None."""
        return self._own.poll()

    def published(self, *, timeout: float | None = None) -> dict[str, sm.TensorInfo]:
        """Waits for an offer, and lists its tensors."""
        return self._own.published(timeout=timeout)

    def stats(self) -> dict[str, int]:
        """How many plans it has made, and the bytes that each route has brought."""
        return self._own.stats()

    @property
    def version(self) -> int | None:
        """The version that the tensors hold, or None."""
        return self._own.version

    @property
    def name(self) -> str:
        """As publishers report it."""
        return self._own.name
