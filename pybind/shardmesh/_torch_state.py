"""Turns state that has PyTorch's objects into nested DTensors and plain values, and back.

The names are those that `torch.distributed.checkpoint` gives to the results of `get_state_dict`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, empty
from torch.nn.parallel import DistributedDataParallel

import shardmesh as sm
from shardmesh import _names
from shardmesh._checkpoint import like
from shardmesh._torch_shards import Order, local_of, naming
from shardmesh._torch_sync import unwrap, whereabouts
from shardmesh._transformers import names_in_file

Restore: TypeAlias = Callable[[Any], Any]
"""Takes what was loaded for a part of the state, and returns that part."""

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")


class Stored(NamedTuple):
    tensors: dict[str, sm.TensorInfo]
    values: list[str]

    def under(self, prefix: str) -> dict[str, sm.TensorInfo | None]:
        """By the rest of their names. A value has None."""
        found: dict[str, sm.TensorInfo | None] = dict.fromkeys(self.values) | self.tensors
        return {k.removeprefix(prefix): v for k, v in found.items() if k.startswith(prefix)}


class Loans:
    """Views of GPU tensors for one snapshot, on the current stream. They hold no reference.

    Training waits while they are made, so a snapshot takes over those of the last one.
    """

    _last: ClassVar[dict[object, sm.DTensor]] = {}

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream()
        self._job = sm.is_initialized() and (sm.client_id(), sm.num_clients())
        self._earlier = Loans._last
        self._made = Loans._last = {}

    def of(self, tensor: torch.Tensor, layout: sm.Layout) -> sm.DTensor | None:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.is_cuda
        if not is_plain or local.layout != torch.strided or local.is_conj() or local.is_neg():
            return None
        key = whereabouts(local), tensor.shape, layout, self._job
        if (view := self._earlier.get(key)) is None:
            from shardmesh.torch import _pack

            view = _pack(local_of(tensor), layout, tensor.shape, borrow=True)
        local.record_stream(self._stream)
        self._made[key] = view
        return view


class Translator:
    """A load gives `list_stored`, for what the checkpoint has, and says if all ranks make it."""

    def __init__(
        self,
        state: Any,
        order: Order,
        list_stored: Callable[[], Stored] | None = None,
        on_all_ranks: bool = False,
        loans: Loans | None = None,
    ) -> None:
        self._loans = loans
        self._state = state
        self._order = order
        self._list_stored = functools.cache(list_stored) if list_stored else None
        self._own_device = functools.cache(_names.own_device)
        self._layouts: dict[object, sm.Layout] = {}
        self._updated: dict[int, object] = {}
        self._state_dicts: dict[int, dict[str, Any]] = {}
        self._parameter_names: dict[int, tuple[str, str]] = {}  # The module's prefix, and its own.
        self._replica_meshes: dict[int, sm.Mesh] = {}
        for prefix, module in _modules_in(state, ""):
            # This comes first, since it makes FSDP put its sharded parameters back.
            self._state_dicts[id(module)] = unwrap(module).state_dict()  # type: ignore[union-attr]
            mesh = _replica_mesh(module) if on_all_ranks else None
            if mesh is not None:
                self._replica_meshes[id(module)] = mesh
            for name, parameter in unwrap(module).named_parameters():  # type: ignore[union-attr]
                self._parameter_names.setdefault(id(parameter), (prefix, _without_wrappers(name)))
                if mesh is not None:
                    self._replica_meshes[id(parameter)] = mesh

    def translate(self) -> tuple[Any, Restore]:
        return self._convert(self._state, "")

    def _convert(self, value: Any, prefix: str, mesh: sm.Mesh | None = None) -> tuple[Any, Restore]:
        """Plain tensors that are on the kind of device that `mesh` has are replicated on it."""
        if isinstance(value, torch.Tensor):
            with naming(prefix[:-1]):
                return self._tensor(value, mesh), lambda _: value
        if isinstance(value, torch.nn.Module):
            return self._module(value, prefix)
        if isinstance(value, torch.optim.Optimizer):
            return self._optimizer(value, prefix)
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            own = value.state_dict()
            if self._list_stored and isinstance(value, torch.optim.lr_scheduler.LRScheduler):
                own = _unshared(own)  # A fresh one may have one tensor for rates that later part.
            nested, restore = self._convert(own, prefix)
            return nested, lambda loaded: (value.load_state_dict(restore(loaded)), value)[1]
        parts = {key: self._convert(item, f"{prefix}{key}.", mesh) for key, item in _items(value)}
        if all(restore is _as_loaded for _, restore in parts.values()):
            return value, _as_loaded

        def restore_all(loaded: Any) -> Any:
            items = {k: parts[k][1](v) if k in parts else v for k, v in _items(loaded)}
            made = items if isinstance(loaded, Mapping) else type(loaded)(items.values())
            return like(value, made, self._updated)

        nested = {key: part for key, (part, _) in parts.items()}
        if isinstance(value, Mapping):
            return nested, restore_all
        return (tuple if isinstance(value, tuple) else list)(nested.values()), restore_all

    def _tensor(self, tensor: torch.Tensor, mesh: sm.Mesh | None) -> sm.DTensor:
        layout = self._layout(tensor, mesh)
        if self._loans and (view := self._loans.of(tensor, layout)) is not None:
            return view
        from shardmesh.torch import _pack

        return _pack(local_of(tensor), layout, tensor.shape)

    def _layout(self, tensor: torch.Tensor, mesh: sm.Mesh | None) -> sm.Layout:
        if isinstance(tensor, DTensor):
            if (layout := self._layouts.get(tensor._spec)) is None:
                from shardmesh.torch import _layout_of

                layout = self._layouts[tensor._spec] = _layout_of(tensor, self._order)
            return layout
        kind = "GPU" if tensor.is_cuda else "CPU"
        if mesh is not None and mesh.device_type() == kind:
            return sm.Layout([None] * tensor.ndim, mesh)
        # In a job, each process calls its one GPU number 0.
        alone = tensor.is_cuda and sm.num_clients() == 1
        return self._own_device(kind, tensor.get_device() if alone else 0)

    def _module(self, module: torch.nn.Module, prefix: str) -> tuple[Any, Restore]:
        inner: Any = unwrap(module)
        state = self._state_dicts.get(id(module)) or inner.state_dict()
        mesh = self._replica_meshes.get(id(module))
        names = {key: _without_wrappers(key) for key in state}
        parts = {k: self._convert(v, f"{prefix}{names[k]}.", mesh) for k, v in state.items()}
        nested = {names[key]: part for key, (part, _) in parts.items()}
        if self._list_stored and hasattr(inner, "base_model_prefix"):
            nested = names_in_file(inner, nested, self._list_stored().under(prefix).keys())

        def restore(loaded: Any) -> torch.nn.Module:
            for key, (_, restore_part) in parts.items():
                state[key] = restore_part(loaded.get(names[key]))
            inner.load_state_dict(state)  # For its hooks, and for state that is no plain view.
            return module

        return nested, restore

    def _optimizer(self, optimizer: torch.optim.Optimizer, prefix: str) -> tuple[Any, Restore]:
        own = optimizer.state_dict()
        numbers = [number for group in own["param_groups"] for number in group["params"]]
        every = (p for group in optimizer.param_groups for p in group["params"])
        parameters = dict(zip(numbers, every, strict=True))
        names = self._name_parameters(parameters)
        states = {number: own["state"].get(number, {}) for number in numbers}
        # As a dict, so that pipeline stages, which each have other parameters, add up.
        groups = [
            {k: v for k, v in group.items() if k != "param_names"}
            | {"params": dict.fromkeys((names[number] for number in group["params"]), True)}
            for group in own["param_groups"]
        ]
        keys, stored = names, {}
        if self._list_stored:
            stored = self._list_stored().under(prefix)
            if not (found := _by_parameter(stored, names)):
                keys = {number: str(number) for number in numbers}
                found = _by_parameter(stored, keys)
            states = {n: _blank_state(found.get(n, {}), parameters[n], states[n]) for n in numbers}
            groups = [group | {"params": None} for group in groups]
        parts = {
            n: self._convert(
                state, f"{prefix}state.{keys[n]}.", self._replica_meshes.get(id(parameters[n]))
            )
            for n, state in states.items()
            if state
        }
        nested_groups, restore_groups = self._convert(groups, f"{prefix}param_groups.")
        nested = {"param_groups": nested_groups}
        if parts:
            nested["state"] = {keys[number]: part for number, (part, _) in parts.items()}

        def restore(loaded: Any) -> torch.optim.Optimizer:
            if not any(name.startswith("param_groups.") for name in stored):
                return optimizer  # It was not selected, or has been reported as missing.
            saved = restore_groups(loaded["param_groups"])
            _check_groups(prefix[:-1] or "the optimizer", own["param_groups"], saved, names)
            own["state"] = {n: back(loaded["state"][keys[n]]) for n, (_, back) in parts.items()}
            for group, values in zip(own["param_groups"], saved, strict=True):
                group |= {k: v for k, v in values.items() if k not in ("params", "param_names")}
            optimizer.load_state_dict(own)
            return optimizer

        return nested, restore

    def _name_parameters(self, parameters: dict[int, torch.Tensor]) -> dict[int, str]:
        """As their modules call them. One that is in no module of the state keeps its number."""
        found = {n: self._parameter_names.get(id(p), ("", str(n))) for n, p in parameters.items()}
        counts = Counter(name for _, name in found.values())
        return {
            n: (prefix if counts[name] > 1 else "") + name for n, (prefix, name) in found.items()
        }


def _as_loaded(loaded: Any) -> Any:
    return loaded


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def _unshared(value: Any) -> Any:
    if type(value) is dict:
        return {key: _unshared(item) for key, item in value.items()}
    if type(value) is list:
        return [_unshared(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _modules_in(value: Any, prefix: str) -> Iterator[tuple[str, torch.nn.Module]]:
    if isinstance(value, torch.nn.Module):
        yield prefix, value
    for key, item in _items(value):
        yield from _modules_in(item, f"{prefix}{key}.")


def _without_wrappers(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _replica_mesh(module: torch.nn.Module) -> sm.Mesh | None:
    """The ranks that DistributedDataParallel keeps in step, and that can so share the reading."""
    module = getattr(module, "_orig_mod", module)
    if not isinstance(module, DistributedDataParallel) or sm.num_clients() == 1:
        return None
    if module.parameters_to_ignore:
        return None
    ranks = dist.get_process_group_ranks(module.process_group)
    kind = "GPU" if module.device_type == "cuda" else "CPU"
    devices = [_names.device_name(rank, kind, 0) for rank in ranks]
    return sm.create_mesh({"replica": len(ranks)}, devices=devices)


def _by_parameter(
    stored: Mapping[str, sm.TensorInfo | None], names: Mapping[int, str]
) -> dict[int, dict[str, sm.TensorInfo | None]]:
    """What an optimizer's checkpoint has for each of these parameters, by the rest of its name."""
    numbers = {f"state.{name}": number for number, name in names.items()}
    found: dict[int, dict[str, sm.TensorInfo | None]] = {}
    for name, info in stored.items():
        stem = name
        while "." in stem and (stem := stem.rpartition(".")[0]) not in numbers:
            pass
        if stem in numbers:
            found.setdefault(numbers[stem], {})[name[len(stem) + 1 :]] = info
    return found


def _blank_state(
    stored: Mapping[str, sm.TensorInfo | None], parameter: torch.Tensor, present: Any
) -> Any:
    """A place for each of a parameter's stored entries. It uses the `present` tensors that fit."""
    branches: dict[str, dict[str, sm.TensorInfo | None]] = {}
    for name, info in stored.items():
        key, _, rest = name.partition(".")
        branches.setdefault(key, {})[rest] = info
    before = {str(key): item for key, item in _items(present)}
    state = {
        key: _blank(key, below[""], parameter, before.get(key))
        if "" in below
        else _blank_state(below, parameter, before.get(key))
        for key, below in branches.items()
    }
    if state and state.keys() == set(map(str, range(len(state)))):
        return [state[str(index)] for index in range(len(state))]
    return state


def _blank(key: str, info: sm.TensorInfo | None, parameter: torch.Tensor, present: Any) -> Any:
    if info is None:
        return None
    if isinstance(present, torch.Tensor) and present.shape == info.shape:
        return present
    dtype = getattr(torch, info.dtype, torch.uint8)  # The load refuses an unknown one by name.
    if info.shape == parameter.shape and key != "step":
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if info.shape and isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        return empty(
            info.shape, dtype=dtype, device_mesh=mesh, placements=[Replicate()] * mesh.ndim
        )
    return torch.empty(info.shape, dtype=dtype)  # The optimizer moves it where it belongs.


def _check_groups(
    name: str, groups: list[dict[str, Any]], saved: Any, names: Mapping[int, str]
) -> None:
    if len(saved) != len(groups):
        raise sm.InvalidArgumentError(
            f"load: {name} has {len(groups)} parameter groups, and was saved with {len(saved)}; "
            "make it as it was made then"
        )
    for index, (group, stored) in enumerate(zip(groups, saved, strict=True)):
        members = set(map(str, stored["params"] or ()))
        for number in group["params"]:
            if names[number] not in members and str(number) not in members:
                raise sm.InvalidArgumentError(
                    f"load: {name} has parameter {names[number]!r} in group {index}, and was not "
                    "saved so; make it as it was made then, and give its model in the same state"
                )
