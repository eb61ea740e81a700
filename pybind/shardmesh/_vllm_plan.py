"""Turns the load plan of one of vLLM's workers into a Subscriber's tensors."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

import shardmesh as sm
from shardmesh import _core

Box: TypeAlias = tuple[tuple[int, int], ...]
_SCALES = "_scale_inv"
_logger = init_logger("vllm.shardmesh")


def _is_wide(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize > 1)


def _part(tensor: Any, box: Box, shape: tuple[int, ...]) -> sm.Part:
    return sm.Part(tensor, shape, [start for start, _ in box])


class Destinations:
    """Make it between vLLM's `start_reload` and `finish_reload`. It then holds for every update.

    A tensor that vLLM has a plan for goes straight into the parameters. Any other arrives whole, in
    host memory, and goes through the model's `load_weights`.
    """

    def __init__(
        self, model: torch.nn.Module, config: Any, published: Mapping[str, sm.TensorInfo]
    ) -> None:
        self.published = published
        self.parts: dict[str, list[Any]] = {}
        self._model, self._config = model, config
        self._whole: dict[str, torch.Tensor] = {}
        self._written: set[str] = set()

        metas = {n: ParamMeta(n, getattr(torch, t.dtype), t.shape) for n, t in published.items()}
        self._plan = self._trace(metas.values())
        coded = {name for name, meta in metas.items() if self._is_coded(meta)}
        if coded:
            self._block = self._block_of(min(coded))
            for name in coded:
                shape = metas[name].shape
                if len(shape) != 2:
                    self._refuse(name, "it is not a matrix; publish each expert under its own name")
                blocks = tuple(-(-n // side) for n, side in zip(shape, self._block, strict=True))
                metas[name] = ParamMeta(name, torch.float8_e4m3fn, shape)
                metas[name + _SCALES] = ParamMeta(name + _SCALES, torch.float32, blocks)
            self._plan = self._trace(metas.values())
        for name in published:
            if name in coded:
                self._add_coded(metas[name], metas[name + _SCALES])
            else:
                self._add_plain(metas[name])
        if not self._whole:
            self._check_complete(self._written)
        _logger.info(
            "shardmesh fills %d tensors in place, and %d whole",
            len(self.parts.keys() - self._whole.keys()),
            len(self._whole),
        )

    def hand_over(self) -> None:
        """After each pull."""
        for name in self._written:
            mark_loaded(self._model, name)
        if self._whole:
            loaded = self._model.load_weights(self._whole.items())
            if loaded is not None:
                self._check_complete(self._written | set(loaded))

    def _trace(self, metas: Iterable[ParamMeta]) -> Any:
        try:
            reload.check_plannable(self._model)
        except RuntimeError as error:
            _logger.warning("shardmesh sends every tensor whole: %s", error)
            return None
        return reload.plan_loads(self._model, metas)

    def _views(self, name: str) -> list[tuple[Box, torch.Tensor]] | None:
        return None if self._plan is None else self._plan.get_dest(name)

    def _is_coded(self, meta: ParamMeta) -> bool:
        """Whether the worker keeps it in fewer bits than a cast would survive."""
        views = self._views(meta.name)
        if not _is_wide(meta.dtype):
            return False
        is_stored_quantised = getattr(
            self._config.model_config.hf_config, "quantization_config", None
        )
        if views is None and is_stored_quantised and len(meta.shape) > 1:
            self._refuse(meta.name, "vLLM has no load plan that says whether it is quantised")
        return any(not _is_wide(view.dtype) for _, view in views or ())

    def _block_of(self, name: str) -> tuple[int, int]:
        method = self._config.quant_config
        block = getattr(method, "weight_block_size", None)
        if method is None or method.get_name() != "fp8" or not block:
            self._refuse(name, "shardmesh quantises only for FP8 with a weight_block_size")
        return block[0], block[1]

    def _refuse(self, name: str, reason: str) -> NoReturn:
        method = self._config.model_config.quantization
        raise sm.InvalidArgumentError(
            f"vLLM: {name!r} cannot be quantised for this server ({method}): {reason}. A trainer "
            "may instead publish codes and scales, under the checkpoint's names"
        )

    def _note_written(self, name: str) -> None:
        writes = self._plan.entries[name].writes
        self._written |= {f"{w.module}.{w.tensor}" if w.module else w.tensor for w in writes}

    def _allocate(self, meta: ParamMeta) -> torch.Tensor:
        self._whole[meta.name] = torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
        return self._whole[meta.name]

    def _add_plain(self, meta: ParamMeta) -> None:
        views = self._views(meta.name)
        if views is None:
            self.parts[meta.name] = [self._allocate(meta)]
            return
        for box, view in views:
            shaped = sm.reshape(_core.on_own_device(view), [stop - start for start, stop in box])
            self.parts.setdefault(meta.name, []).append(_part(shaped, box, meta.shape))
        self._note_written(meta.name)

    def _quantized(self, codes: torch.Tensor, scales: torch.Tensor) -> sm.Quantized:
        # A bfloat16 model's own FP8 checkpoint is made from bfloat16.
        is_narrow = self._config.model_config.dtype == torch.bfloat16
        planes = _core.on_own_device(codes), _core.on_own_device(scales)
        return sm.Quantized(
            *planes, "fp8", block=self._block, precision="bfloat16" if is_narrow else "float32"
        )

    def _blocks_of(self, box: Box, shape: tuple[int, ...]) -> Box | None:
        """None if the box cuts a block."""
        sides = list(zip(box, self._block, shape, strict=True))
        if any(
            start % side or (stop % side and stop != size) for (start, stop), side, size in sides
        ):
            return None
        return tuple((start // side, -(-stop // side)) for (start, stop), side, _ in sides)

    def _add_coded(self, weight: ParamMeta, scales: ParamMeta) -> None:
        codes, by_box = self._views(weight.name) or [], dict(self._views(scales.name) or ())
        pairs = [
            (box, view, by_box.get(self._blocks_of(box, weight.shape) or ())) for box, view in codes
        ]
        is_direct = codes and len(codes) == len(by_box) == len(self._views(scales.name) or ())
        if is_direct and all(
            own is not None and own.ndim == view.ndim == 2 for _, view, own in pairs
        ):
            self.parts[weight.name] = [
                _part(self._quantized(view, own), box, weight.shape) for box, view, own in pairs
            ]
            self._note_written(weight.name)
            self._note_written(scales.name)
        else:
            self.parts[weight.name] = [
                self._quantized(self._allocate(weight), self._allocate(scales))
            ]

    def _check_complete(self, loaded: set[str]) -> None:
        """vLLM makes no such check of the first update after `load_format="dummy"`."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        filled = {id(parameters[name]) for name in loaded if name in parameters}
        # Single numbers are the optional scales of activations and of the cache.
        missing = [
            name
            for name in sorted(getattr(self._model, "_ckpt_param_names", ()))
            if name in parameters
            and id(parameters[name]) not in filled
            and parameters[name].numel() > 1
        ]
        if missing:
            raise sm.InvalidArgumentError(
                f"vLLM: nothing that is published fills {len(missing)} of the model's parameters, "
                f"such as {missing[:10]}; publish every tensor, under the checkpoint's names"
            )
