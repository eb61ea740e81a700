"""What a checkpoint says of its tensors."""

from typing import NamedTuple


class TensorInfo(NamedTuple):
    """A stored tensor's whole shape, and the name of its dtype."""

    shape: tuple[int, ...]
    dtype: str
