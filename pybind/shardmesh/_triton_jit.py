"""Builds kernel calls from `@triton.jit` functions. Triton compiles them, and launches nothing."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from shardmesh import _core
from shardmesh._core import Shard, ShardView, TritonParameter
from shardmesh._errors import ArgumentTypeError, InvalidArgumentError, UnavailableError
from shardmesh._versions import check_version, version_of

Call = _core.TritonKernelCall | _core.TritonAutotunedKernelCall

_ELEMENTS = {
    "bool": "u1",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "bfloat16": "bf16",
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
# Triton's metadata numbers three element types otherwise than CUtensorMapDataType.
_TMA_ELEMENTS = {8: 10, 9: 8, 10: 9}


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """Marks a parameter that takes the next tensor as a TMA descriptor of its whole shard."""

    block_shape: Sequence[int] | Callable[..., Sequence[int]]
    padding: Literal["zero", "nan"] = "zero"

    def __post_init__(self) -> None:
        if self.padding not in ("zero", "nan"):
            raise InvalidArgumentError(f"Descriptor: padding is {self.padding!r}; use zero or nan")


class JitCall(_core.ShardedCall):
    """What `from_jit` returns."""

    def __init__(self, build: Callable[[Shard], Call], strided: bool) -> None:
        super().__init__(build, strided=strided)
        self._build = build

    def for_arrays(self, *arrays: Any, compute_capability: int | None = None) -> Call:
        """The call for whole arrays, or anything with their `shape` and `dtype`.

        With a `compute_capability`, it needs no GPU. The default is that of GPU 0.
        """
        return self._build(Shard(arrays, compute_capability or _core.get_compute_capability(0)))


def from_jit(function: Any, /, grid: Any, *, strided: bool = False, **arguments: Any) -> JitCall:
    """A call of a `@triton.jit` function for each shard.

    `arguments` are its scalars, its constants and Triton's options, by name. The parameters that
    are left take the tensors of `launch`, in order. With `strided`, components need not be dense.
    `@triton.autotune` and `@triton.heuristics` work, but not a `pre_hook`, `early_config_prune` or
    a cooperative launch.

    The grid and any argument may be a function of the `Shard`, or of that and a dict of the
    arguments known so far, which include the config's. Each is asked once for a shard, so that a
    warm launch runs no Python. It must depend on nothing else.
    """
    return JitCall(_Builder(function, grid, arguments), strided)


def _evaluate(value: Any, shard: Shard, known: dict[str, Any]) -> Any:
    if not _depends_on_shard(value):
        return value
    wanted = [p for p in inspect.signature(value).parameters.values() if p.default is p.empty]
    return value(shard, known) if len(wanted) > 1 else value(shard)


def _depends_on_shard(value: Any) -> bool:
    # A jit function is callable too, and is passed on as a constant.
    return callable(value) and not hasattr(value, "cache_key")


class _Unsuitable(InvalidArgumentError):
    """A failure to compile that, as in Triton, only rules out one config of several."""


class _Builder:
    def __init__(self, function: Any, grid: Any, arguments: dict[str, Any]) -> None:
        try:
            import triton

            check_version(triton)
            from triton.backends.nvidia.compiler import CUDAOptions
            from triton.language import constexpr
            from triton.runtime import Autotuner, Heuristics, JITFunction
        except ImportError as error:
            raise UnavailableError(f"from_jit needs Triton ({error}); install it") from error

        self._grid = grid
        self._arguments = {
            name: value.value if isinstance(value, constexpr) else value
            for name, value in arguments.items()
        }
        self._configs: list[Any] = []
        self._heuristics: dict[str, Callable[[dict[str, Any]], Any]] = {}
        while not isinstance(function, JITFunction):
            if isinstance(function, Heuristics):
                self._heuristics |= function.values
            elif not isinstance(function, Autotuner):
                raise ArgumentTypeError(f"from_jit: {function!r} is not a @triton.jit function")
            elif function.early_config_prune or any(c.pre_hook for c in function.configs):
                raise InvalidArgumentError(
                    "from_jit: a pre_hook or early_config_prune cannot run at launch; drop it, and "
                    "give a Descriptor's block_shape as a function of the shard and the config"
                )
            else:
                self._configs = function.configs
            function = function.fn
        self._function = function

        tuned = {name for config in self._configs for name in config.all_kwargs()}
        options = {field.name for field in dataclasses.fields(CUDAOptions)}
        for name in arguments:
            if name in tuned or name in self._heuristics:
                self._refuse(f"{name} is set by its decorators; leave it out")
            if name not in function.arg_names and name not in options:
                self._refuse(f"{name} is neither one of {function.arg_names} nor a Triton option")
        self._tensors = []
        for p in function.params:
            given = p.name in {*arguments, *tuned, *self._heuristics} or p.has_default
            if p.is_constexpr and not given:
                self._refuse(f"the constant {p.name} has no value; give it by name")
            if not given or isinstance(arguments.get(p.name), Descriptor):
                self._tensors.append(p.name)

    def _refuse(self, fault: str) -> NoReturn:
        raise InvalidArgumentError(f"from_jit of {self._function.__name__}: {fault}")

    def __call__(self, shard: Shard) -> Call:
        if len(shard) != len(self._tensors):
            self._refuse(
                f"it takes the tensors {self._tensors}, but {len(shard)} are given; pass one for "
                "each, and give scalars to from_jit by name"
            )
        if not self._configs:
            return self._call(shard, {})
        calls, failures = [], []
        for config in self._configs:
            try:
                calls.append((self._call(shard, config.all_kwargs()), str(config)))
            except _Unsuitable as failure:
                failures.append(failure)
        if not calls:
            raise failures[0]
        # Any tensor may be updated in place, so tuning restores them all.
        aliases = [(t, t, shard[t].span_bytes) for t in range(len(shard))]
        return _core.TritonAutotunedKernelCall(self._function.__name__, calls, aliases)

    def _call(self, shard: Shard, config: dict[str, Any]) -> _core.TritonKernelCall:
        known = {p.name: p.default for p in self._function.params if p.has_default} | config
        known |= {name: v for name, v in self._arguments.items() if not _depends_on_shard(v)}
        known |= {name: shard[t] for t, name in enumerate(self._tensors)}
        for name, value in self._arguments.items():
            if _depends_on_shard(value):
                known[name] = _evaluate(value, shard, known)
        for name, heuristic in self._heuristics.items():
            known[name] = heuristic(known)

        entry = _Entry()
        for p in self._function.params:
            value, given = known[p.name], self._arguments.get(p.name)
            if isinstance(given, Descriptor):
                block = _evaluate(given.block_shape, shard, known)
                entry.add_descriptor(p, value, block, given.padding == "nan")
            elif p.is_constexpr or value is None:
                entry.add_constant(value)
            elif isinstance(value, ShardView):
                entry.add_pointer(p, value)
            else:
                entry.add_scalar(p, value)
        options = tuple(item for item in known.items() if item[0] not in self._function.arg_names)
        key = (self._function, shard.compute_capability, tuple(entry.specialization), options)
        kernel, descriptors = (_compile if _is_hashable(key) else _compile.__wrapped__)(*key)
        x, y, z = self._extents(_evaluate(self._grid, shard, known))
        return _core.TritonKernelCall(kernel, x, y, z, entry.parameters(descriptors))

    def _extents(self, grid: Any) -> list[int]:
        try:
            extents = [operator.index(n) for n in (grid if isinstance(grid, Sequence) else [grid])]
        except TypeError:
            extents = []
        if not 1 <= len(extents) <= 3 or not all(0 <= extent < 2**32 for extent in extents):
            self._refuse(f"the grid is {grid!r}; give 1 to 3 integers of 0 or more")
        return [*extents, 1, 1][:3]


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class _Specialized:
    """What the compiler is told of one parameter."""

    type: str
    divisible: bool = False
    constant: Any = None
    constant_type: object = None  # Python takes 1, 1.0 and True for equal.


class _Entry:
    """A function's arguments, as the compiler sees them and as a launch passes them."""

    def __init__(self) -> None:
        self.specialization: list[_Specialized] = []
        self._parameters: list[TritonParameter | tuple[ShardView, bool]] = []

    def add_constant(self, value: Any) -> None:
        self.specialization.append(_Specialized("constexpr", False, value, type(value)))

    def add_pointer(self, p: Any, view: ShardView) -> None:
        pointer = p.annotation_type or f"*{'k' if p.is_const else ''}{_element(p, view)}"
        aligned = view.aligned and not (p.do_not_specialize or p.do_not_specialize_on_alignment)
        self.specialization.append(_Specialized(pointer, aligned))
        self._parameters.append(_core.create_array_parameter(0, 16 if aligned else 0))

    def add_descriptor(self, p: Any, view: ShardView, block: Sequence[int], nan: bool) -> None:
        if len(block) != len(view.shape):
            raise InvalidArgumentError(
                f"from_jit: {p.name} has shape {view.shape}, but block_shape {block}; match ranks"
            )
        block = [operator.index(extent) for extent in block]
        self.specialization.append(_Specialized(f"tensordesc<{_element(p, view)}{block}>"))
        self._parameters.append((view, nan))

    def add_scalar(self, p: Any, value: Any) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, bool | int | float):
            raise ArgumentTypeError(
                f"from_jit: {p.name} must be a bool, an int or a float, not "
                f"{type(value).__name__}; pass tensors to launch"
            )
        dtype = p.annotation_type or _scalar_type(value)
        specialized = type(value) is int and dtype[0] in "iu" and not p.do_not_specialize
        if specialized and value == 1 and not p.annotation_type:
            self.add_constant(value)
            return
        divisible = specialized and value % 16 == 0 and not p.do_not_specialize_on_alignment
        self.specialization.append(_Specialized(dtype, divisible))
        value = float(value) if dtype.startswith("fp") else value
        self._parameters.append(
            _core.create_scalar_parameter(value, "i1" if dtype == "u1" else dtype)
        )

    def parameters(self, descriptors: Sequence[Any]) -> list[TritonParameter]:
        compiled = iter(descriptors)
        result = []
        for each in self._parameters:
            result += _expand(*each, next(compiled, None)) if isinstance(each, tuple) else [each]
        return result


def _element(p: Any, view: ShardView) -> str:
    if view.dtype not in _ELEMENTS:
        raise InvalidArgumentError(
            f"from_jit: {p.name} is {view.dtype}, which Triton does not have"
        )
    return _ELEMENTS[view.dtype]


def _scalar_type(value: bool | int | float) -> str:
    if isinstance(value, bool):
        return "u1"
    if isinstance(value, float):
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"


def _expand(view: ShardView, nan: bool, tma: Any) -> list[TritonParameter]:
    """The parameters that one descriptor becomes."""

    def scalars(values: Sequence[int], dtype: str) -> list[TritonParameter]:
        return [_core.create_scalar_parameter(value, dtype) for value in values]

    shape, strides = view.shape, view.strides
    if tma is None:  # The GPU has no TMA, so the kernel computes addresses itself.
        head = [_core.create_array_parameter(0, 16), *scalars(shape + strides, "i64")]
        import triton

        # Since Triton 3.7, another flag says whether to round float32 to TF32.
        head += scalars([nan, False] if version_of(triton) >= (3, 7) else [nan], "i1")
    else:
        if tma["fp4_padded"]:  # The map's elements are the halves of the tensor's bytes.
            shape = (*shape[:-1], 2 * shape[-1])
            strides = (*(2 * stride for stride in strides[:-1]), strides[-1])
        element = _TMA_ELEMENTS.get(tma["elem_type"], tma["elem_type"])
        head = [
            _core.create_tma_descriptor_parameter(
                element, tma["swizzle"], shape, strides, tma["block_size"], int(nan)
            )
        ]
    return [*head, *scalars(shape, "i32"), *scalars(view.strides, "i64")]


@functools.lru_cache(maxsize=512)
def _compile(
    function: Any,
    compute_capability: int,
    specialization: tuple[_Specialized, ...],
    options: tuple[tuple[str, Any], ...],
) -> tuple[_core.TritonKernel, Sequence[Any]]:
    """The kernel, and what the compiler chose for each of its descriptors."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import PTXASError

    indexed = list(enumerate(specialization))
    source = ASTSource(
        function,
        signature={function.arg_names[i]: each.type for i, each in indexed},
        constexprs={(i,): each.constant for i, each in indexed if each.type == "constexpr"},
        attrs={(i,): [["tt.divisibility", 16]] for i, each in indexed if each.divisible},
    )
    try:
        target = GPUTarget("cuda", compute_capability, 32)
        compiled = triton.compile(source, target, {"debug": function.debug, **dict(options)})
    except (triton.TritonError, AssertionError, ValueError) as error:  # The last two: bad options.
        unsuitable = isinstance(error, CompileTimeAssertionFailure | PTXASError)
        kind = _Unsuitable if unsuitable else InvalidArgumentError
        raise kind(f"from_jit: {function.__name__} does not compile:\n{error}") from error
    facts = compiled.metadata
    if facts.launch_cooperative_grid or facts.profile_scratch_size:
        raise InvalidArgumentError(
            f"from_jit of {function.__name__}: a kernel call has no cooperative launch and no "
            "profiling scratch; turn them off"
        )
    kernel = _core.TritonKernel(
        facts.name,
        facts.num_warps,
        facts.num_ctas,
        facts.shared,
        compiled.asm["ptx"],
        compiled.asm["ttir"],
        compute_capability,
        facts.global_scratch_size,
        facts.global_scratch_align,
        cubin=compiled.asm["cubin"],
    )
    return kernel, facts.tensordesc_meta or ()
