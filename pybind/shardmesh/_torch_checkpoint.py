"""Saves and loads PyTorch's modules, optimizers and schedulers, in nested state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh import _core, _names
from shardmesh._checkpoint import Path, Ranks
from shardmesh._torch_shards import Order
from shardmesh._torch_state import Loans, Stored, Translator


def save(
    directory: Path, state: Any, *, order: Order = None, ranks: Ranks = "all", **options: Any
) -> None:
    """`shardmesh.save` for state that has tensors of PyTorch, or objects with a `state_dict`.

    Each of the `ranks` passes what it holds. Plain tensors of one name count as replicas. It starts
    the shardmesh job if the program has not, and follows the current stream.

    A module is stored as its `state_dict`, without the names that DistributedDataParallel,
    `torch.compile` and activation checkpointing add. An optimizer is stored as `param_groups`,
    `state.PARAMETER.exp_avg` and so on. Parameters have the names that a module in the same state
    gives them, or else their numbers.
    """
    _join(ranks)
    nested, _ = Translator(state, order).translate()
    sm.save(directory, nested, ranks=ranks, **_on_current_stream(options))


def save_async(
    directory: Path, state: Any, *, order: Order = None, ranks: Ranks = "all", **options: Any
) -> sm.PendingSave:
    """`save` in the background. Training may go on as soon as it returns."""
    _join(ranks)
    loans = Loans() if torch.cuda.is_initialized() and "stream" not in options else None
    nested, _keeps_tensors = Translator(state, order, loans=loans).translate()
    return sm.save_async(directory, nested, ranks=ranks, **_on_current_stream(options))


def load(
    path: Path,
    state: Any,
    *,
    select: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    order: Order = None,
    ranks: Ranks = "all",
    **options: Any,
) -> Any:
    """Fills the state's tensors and objects, and returns it with the stored plain values.

    The options are those of `shardmesh.load`. A fresh optimizer gets the stored state without
    taking a step. One with other parameter groups is refused, after the tensors have been read.

    A transformers model also loads from its Hugging Face folder. That may lack tied weights or the
    base model's prefix, name LayerNorm's weights `gamma` and `beta`, or have a tensor for each
    stacked expert.
    """
    _join(ranks)

    def list_stored() -> Stored:
        try:
            return Stored(*_core.list_checkpoint(path, select, rename))
        except sm.CheckpointError:
            return Stored({}, [])  # The load then fails in the same way, on every rank.

    nested, restore = Translator(state, order, list_stored, ranks == "all").translate()
    loaded = sm.load(
        path, out=nested, select=select, rename=rename, ranks=ranks, **_on_current_stream(options)
    )
    with torch.no_grad():
        result = restore(loaded)
    if not isinstance(loaded, sm.Loaded):
        return result
    report = sm.Loaded(result if isinstance(result, Mapping) else {})
    report.missing, report.unexpected = loaded.missing, loaded.unexpected
    return report


def _join(ranks: Ranks) -> None:
    """Starts the job, if all ranks are here and the program has not."""
    from shardmesh.torch import initialize

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    if ranks == "all" and not sm.is_initialized():
        initialize()
    advice = "call shardmesh.torch.initialize()"
    _names.check_job("shardmesh.torch", dist.get_rank(), dist.get_world_size(), advice)


def _on_current_stream(options: dict[str, Any]) -> dict[str, Any]:
    return {
        "stream": torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    } | options
