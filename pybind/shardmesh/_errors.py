"""The exceptions that the library raises."""

import builtins


class Error(Exception):
    """The root of every error of the library."""


class InvalidArgumentError(Error, ValueError):
    """The caller's mistake. Nothing was changed or sent."""


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument of the wrong type."""


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index that a tensor does not have."""


class ParseError(InvalidArgumentError):
    """Malformed text: `cause` is the fault alone, at byte `offset` of the input."""

    def __init__(self, message: str, cause: str = "", offset: int = 0) -> None:
        super().__init__(message)
        self.cause = cause
        self.offset = offset


class UnimplementedError(InvalidArgumentError):
    """From `dtensor_device.Pack`, under TensorFlow's name: the components' shapes differ."""


class InternalError(InvalidArgumentError):
    """From `dtensor_device.Pack`, under TensorFlow's name: mixed dtypes, or an unknown mesh."""


class UnavailableError(Error, RuntimeError):
    """A GPU, driver or library that the call needs is missing."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed. Inputs are intact."""


class DeviceError(Error, RuntimeError):
    """CUDA reported a failure."""


class CheckpointError(Error, OSError):
    """A checkpoint's files cannot be read or written, or are damaged. A job stays usable."""


class CommunicationError(Error, RuntimeError):
    """A call between ranks has failed. That group's later calls in the channel fail at once."""


class TimeoutError(CommunicationError, builtins.TimeoutError):
    """A wait passed its deadline."""


class DisagreementError(CommunicationError):
    """Two ranks called different operations."""
