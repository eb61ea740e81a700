"""What makes a DTensor or a View behave like an array."""

import copy
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardmesh import _core, _shardwise
from shardmesh._arrays import dtype_name, numpy_dtype
from shardmesh._errors import ArgumentTypeError, InvalidArgumentError, OutOfRangeError

_Axis = int | Sequence[int] | None
_Operator = Callable[[Any, Any], "_core.DTensor"]


def _is_tensor(value: object) -> bool:
    return isinstance(value, _core.DTensor | _core.View)


def _is_number(value: object) -> bool:
    """NumPy's own numbers and arrays are left to NumPy, which gathers the tensor."""
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def _placed(value: Any, beside: Any = None) -> Any:
    """A View is copied, into the layout of the other operand if that fits."""
    if not isinstance(value, _core.View):
        return value
    if (
        isinstance(beside, _core.DTensor)
        and beside.shape == value.shape
        and not beside.layout.partial
    ):
        return _core.relayout(value, beside.layout)
    return _core.relayout(value, _shardwise.spread(_core.mesh_of(value), value.shape))


def _binary(function: np.ufunc, *, reflected: bool = False) -> _Operator:
    def method(self: Any, other: Any) -> Any:
        if not _is_tensor(other) and not _is_number(other):
            return NotImplemented
        operands = [_placed(self, other), _placed(other, self)]
        return _shardwise.apply(function, operands[::-1] if reflected else operands)

    return method


def _with_numbers(function: np.ufunc) -> Callable[[Any, object], Any]:
    """Tensors compare with each other by identity, so that they can be keys."""
    compare = _binary(function)
    return lambda self, other: compare(self, other) if _is_number(other) else NotImplemented


def _item(tensor: Any, operation: str, error: type[Exception]) -> Any:
    if math.prod(tensor.shape) != 1:
        raise error(
            f"{operation}: the tensor has shape {tensor.shape}, and not one element; reduce it "
            "first, as with min() or max()"
        )
    if isinstance(tensor, _core.DTensor) and tensor.layout.is_fully_replicated():
        for component in _core.unpack(tensor):
            return component.numpy().item()
    return np.asarray(tensor).item()


def _reduce(tensor: Any, kind: str, axis: _Axis, keepdims: bool, options: dict[str, Any]) -> Any:
    if "out" in options:  # NumPy's functions look for a method of their name, and always give it.
        return getattr(np.asarray(tensor), kind)(axis=axis, keepdims=keepdims, **options)
    wanted = options.pop("dtype", None) if kind in ("sum", "mean") else None
    if options:
        raise ArgumentTypeError(f"{kind}: there is no option {next(iter(options))!r}")
    shape = tensor.shape
    given = range(len(shape)) if axis is None else np.atleast_1d(np.array(axis, dtype=object))
    dims = sorted({operator.index(d) + len(shape) * (d < 0) for d in given})
    if len(dims) < len(given) or not all(0 <= d < len(shape) for d in dims):
        raise OutOfRangeError(f"{kind}: axis {axis} does not fit shape {shape}; give each once")
    count = math.prod(shape[d] for d in dims)
    if count == 0 and kind in ("min", "max"):
        raise InvalidArgumentError(f"{kind}: shape {shape} has no element along axis {axis}")

    sample = np.ones(1, numpy_dtype(tensor.dtype))
    dtype = numpy_dtype(dtype_name(wanted)) if wanted else getattr(sample, kind)().dtype
    is_narrow = dtype.kind in "fV" and dtype.itemsize < 4
    wide = np.dtype("float32") if is_narrow and kind in ("sum", "mean") else dtype
    result = _shardwise.reduce(_placed(tensor), kind.replace("mean", "sum"), dims, wide)
    if kind == "mean":
        result = result / count
    if result.dtype != dtype.name:
        result = _shardwise.cast(result, dtype)
    if not keepdims or not dims:
        return result
    layout, splits = result.layout, iter(result.layout.splits)
    if not layout.is_single_device():
        layout = _core.Layout(
            [None if d in dims else next(splits) for d in range(len(shape))], layout.mesh
        )
    kept = [1 if d in dims else size for d, size in enumerate(shape)]
    return _core.relayout(_core.reshape(result, kept), layout)


class ArrayMethods:
    """Across processes, all that hold a device of an operand's mesh make the same call."""

    @property
    def ndim(self: Any) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self: Any) -> int:
        """The number of elements in the whole tensor."""
        return int(math.prod(self.shape))

    @property
    def T(self: Any) -> Any:
        """A view with the dimensions reversed."""
        return _core.transpose(self)

    def reshape(self: Any, *shape: Any) -> "_core.View":
        """A view of the elements in another shape, of which one size may be -1."""
        return _core.reshape(self, shape[0] if len(shape) == 1 else shape)

    def astype(self: Any, dtype: Any) -> "_core.DTensor":
        """A copy in another dtype, converted as NumPy does."""
        return _shardwise.cast(_placed(self), numpy_dtype(dtype_name(dtype)))

    def sum(self, axis: _Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The sum along some dimensions, or all, as a DTensor. It also takes a `dtype`."""
        return _reduce(self, "sum", axis, keepdims, options)

    def mean(self, axis: _Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The mean along some dimensions, or all, as a DTensor. It also takes a `dtype`."""
        return _reduce(self, "mean", axis, keepdims, options)

    def min(self, axis: _Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The least element along some dimensions, or all, as a DTensor."""
        return _reduce(self, "min", axis, keepdims, options)

    def max(self, axis: _Axis = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The greatest element along some dimensions, or all, as a DTensor."""
        return _reduce(self, "max", axis, keepdims, options)

    def item(self) -> Any:
        """The only element, as Python's number. It sends nothing if the tensor is replicated."""
        return _item(self, "item", InvalidArgumentError)

    def __len__(self: Any) -> int:
        if not self.shape:
            raise ArgumentTypeError("len: the tensor has no dimensions")
        return int(self.shape[0])

    def __bool__(self: Any) -> bool:
        if self.size != 1 and self.dtype != "bool":
            return True  # As any object is, so that `tensor or default` works.
        return bool(_item(self, "bool", InvalidArgumentError))

    def __int__(self) -> int:
        return int(_item(self, "int", ArgumentTypeError))

    def __float__(self) -> float:
        return float(_item(self, "float", ArgumentTypeError))

    def __complex__(self) -> complex:
        return complex(_item(self, "complex", ArgumentTypeError))

    def __neg__(self) -> "_core.DTensor":
        return _shardwise.apply(np.negative, [_placed(self)])

    def __pos__(self) -> "_core.DTensor":
        return _shardwise.apply(np.positive, [_placed(self)])

    def __abs__(self) -> "_core.DTensor":
        return _shardwise.apply(np.absolute, [_placed(self)])

    def __matmul__(self: Any, other: Any) -> Any:
        if not _is_tensor(other):
            return NotImplemented
        if not self.shape or not other.shape or self.shape[-1] != other.shape[-2:][0]:
            raise InvalidArgumentError(
                f"matmul: shapes {self.shape} and {other.shape} have no common inner dimension"
            )
        left, right = ("k" if self.ndim == 1 else "...mk"), ("k" if other.ndim == 1 else "...kn")
        result = (
            "..." * (self.ndim + other.ndim > 2) + "m" * (self.ndim > 1) + "n" * (other.ndim > 1)
        )
        return _shardwise.apply(
            np.matmul, [_placed(self), _placed(other)], f"{left},{right}->{result}"
        )

    __add__, __radd__ = _binary(np.add), _binary(np.add, reflected=True)
    __sub__, __rsub__ = _binary(np.subtract), _binary(np.subtract, reflected=True)
    __mul__, __rmul__ = _binary(np.multiply), _binary(np.multiply, reflected=True)
    __truediv__, __rtruediv__ = _binary(np.divide), _binary(np.divide, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _binary(np.floor_divide, reflected=True)
    __mod__, __rmod__ = _binary(np.remainder), _binary(np.remainder, reflected=True)
    __pow__, __rpow__ = _binary(np.power), _binary(np.power, reflected=True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _with_numbers(np.equal), _with_numbers(np.not_equal)
    __hash__ = object.__hash__


def _pickle(tensor: "_core.DTensor") -> tuple[Any, ...]:
    if not _core.is_local(tensor):
        raise ArgumentTypeError(
            "cannot pickle a DTensor that other processes have parts of; use save, or numpy()"
        )
    components = [component.numpy().tobytes() for component in _core.unpack(tensor)]
    return _unpickle, (tensor.layout, tensor.shape, tensor.dtype, components)


def _unpickle(*state: Any) -> "_core.DTensor":
    """Stored pickles name this function."""
    return _core.restore_dtensor(*state)


def _form_like(tensor: Any, dtype: Any, layout: "_core.Layout | None") -> dict[str, Any]:
    if not isinstance(tensor, _core.DTensor):
        raise ArgumentTypeError(f"the tensor must be a DTensor, not {type(tensor).__name__}")
    return {
        "shape": tensor.shape,
        "dtype": tensor.dtype if dtype is None else dtype,
        "layout": layout or tensor.layout,
    }


def empty_like(
    tensor: Any, dtype: Any = None, layout: "_core.Layout | None" = None
) -> "_core.DTensor":
    """`empty`, with the tensor's shape, and by default its dtype and layout."""
    return _core.empty(**_form_like(tensor, dtype, layout))


def zeros_like(
    tensor: Any, dtype: Any = None, layout: "_core.Layout | None" = None
) -> "_core.DTensor":
    """`zeros`, with the tensor's shape, and by default its dtype and layout."""
    return _core.zeros(**_form_like(tensor, dtype, layout))


def ones_like(
    tensor: Any, dtype: Any = None, layout: "_core.Layout | None" = None
) -> "_core.DTensor":
    """`ones`, with the tensor's shape, and by default its dtype and layout."""
    return _core.ones(**_form_like(tensor, dtype, layout))


def full_like(
    tensor: Any, value: Any, dtype: Any = None, layout: "_core.Layout | None" = None
) -> "_core.DTensor":
    """`full`, with the tensor's shape, and by default its dtype and layout."""
    return _core.full(value=value, **_form_like(tensor, dtype, layout))


for _name, _member in vars(ArrayMethods).items():
    if callable(_member) or isinstance(_member, property):
        setattr(_core.DTensor, _name, _member)
        setattr(_core.View, _name, _member)
for _name, _member in {"__reduce__": _pickle, "__deepcopy__": lambda t, _: copy.copy(t)}.items():
    setattr(_core.DTensor, _name, _member)
