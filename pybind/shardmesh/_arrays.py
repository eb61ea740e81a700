"""What the extension needs to know about other libraries' arrays and dtypes."""

import contextlib
import functools
import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmesh._errors import ArgumentTypeError, Error, InvalidArgumentError


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat16", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype("uint8" if name == "float4_e2m1fn_x2" else name)  # NumPy has no packed dtype.


def dtype_name(dtype: Any) -> str:
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if type(dtype).__module__.startswith("tensorflow"):
        return str(dtype.name)
    if dtype is not None:
        with contextlib.suppress(TypeError):
            return str(np.dtype(dtype).name)
    raise ArgumentTypeError(f"{dtype!r} is not a dtype; give a name such as 'float32'")


def as_plain_numpy(value: Any, operation: str) -> NDArray[Any]:
    """A NumPy array in native byte order, whose strides are whole elements.

    Where that takes a copy, the copy is read-only: a write to it would not reach `value`.
    """
    if type(value).__module__ == "shardmesh._core" and hasattr(value, "layout"):
        raise InvalidArgumentError(
            f"{operation}: a {type(value).__name__} is already distributed; use relayout, or "
            "unpack it"
        )
    if type(value).__module__ == "shardmesh._core" and type(value).__name__ == "View":
        raise InvalidArgumentError(f"{operation}: a View is already distributed; use relayout")
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError(f"{operation}: a mask would be lost; pass array.filled(...)")
    try:
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgumentError(f"{operation}: the value is not an array: {error}") from None
    if array.dtype.kind in "OSUMmT" or array.dtype.names is not None:
        raise ArgumentTypeError(
            f"{operation}: {type(value).__name__} of dtype {array.dtype} is not an array of "
            "numbers; give one from NumPy, or any that supports DLPack"
        )
    if not array.dtype.isnative or any(step % max(array.itemsize, 1) for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
        array.setflags(write=False)
    return array


def as_number(value: Any, what: str) -> int | float | complex:
    """Python's own number, from one of NumPy's or an array of no dimensions."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int | float | complex):
        raise ArgumentTypeError(f"{what} must be a number, not {type(value).__name__}")
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise InvalidArgumentError(f"{what} overflows every dtype; check it")
    return number


def as_seed(seed: Any) -> int:
    """One integer of 64 bits, or a pair of 32 as TensorFlow's stateless functions take."""
    try:
        parts = [operator.index(part) for part in (seed if np.ndim(seed) == 1 else [seed])]
    except TypeError:
        raise ArgumentTypeError(f"seed must be an integer or two, not {seed!r}") from None
    bits = 64 if len(parts) == 1 else 32
    if len(parts) not in (1, 2) or not all(-(2 ** (bits - 1)) <= p < 2**bits for p in parts):
        raise InvalidArgumentError(f"seed is {seed!r}; give one integer of 64 bits, or two of 32")
    return sum(part % 2**bits << 32 * i for i, part in enumerate(reversed(parts)))


def as_indices(indices: Any, rank: int) -> Any:
    """An empty list has no dtype or rank of its own."""
    if isinstance(indices, list | tuple) and all(
        isinstance(i, list | tuple) and not i for i in indices
    ):
        return np.zeros((len(indices), 0 if indices else rank), np.int64)
    return indices


def check_storage(tensor: Any, operation: str) -> None:
    """Refuses a PyTorch tensor whose memory was freed in place, as FSDP does between uses."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = tensor.storage_offset() + 1 + sum((size - 1) * step for size, step in steps)
    if tensor.numel() and tensor.untyped_storage().nbytes() < reach * tensor.element_size():
        raise InvalidArgumentError(
            f"{operation}: the storage of a tensor of shape {tuple(tensor.shape)} has been freed; "
            "pass it while it holds its values"
        )


def _capsule(array: Any, stream: int | None, operation: str) -> tuple[object, bool, object]:
    frozen = type(array).__module__.startswith(("jax", "tensorflow"))
    torch, storage = sys.modules.get("torch"), None
    with contextlib.ExitStack() as scope:
        if torch is not None and isinstance(array, torch.Tensor):
            if array.layout == torch.strided:
                check_storage(array, operation)
            # None of these copies an ordinary tensor; DLPack would drop a lazy negation.
            frozen = array.is_conj() or array.is_neg()
            array = array.detach().resolve_conj().resolve_neg()
            if array.layout == torch.strided and array.numel():
                storage = array.untyped_storage()
            if array.is_cuda:
                scope.enter_context(torch.cuda.device(array.device))
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
    return capsule, frozen, storage


def _refusal(array: Any, operation: str, error: Exception) -> Exception:
    if isinstance(error, Error | MemoryError):
        return error
    return InvalidArgumentError(
        f"{operation}: DLPack cannot export this {type(array).__name__} ({error}); give a dense "
        "array that holds its values on one device"
    )


def dlpack_device(array: Any, operation: str) -> tuple[int, int]:
    try:
        kind, index = array.__dlpack_device__()
        return int(kind), int(index)
    except Exception as error:
        raise _refusal(array, operation, error) from None


def export(array: Any, stream: int | None, operation: str) -> tuple[object, bool, object]:
    """A DLPack capsule that is ready on `stream`, whether it must not be written, and the
    PyTorch storage, if any, that could free its memory."""
    try:
        return _capsule(array, stream, operation)
    except Exception as error:
        raise _refusal(array, operation, error) from None
