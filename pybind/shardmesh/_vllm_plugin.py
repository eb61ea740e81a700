"""What vLLM calls in each of its processes, whether or not it uses shardmesh."""

import importlib.metadata

from shardmesh._errors import UnavailableError

SERIES = ("0.35",)
"""The back end relies on vLLM's load plans, which change from one series to the next."""


def check_version() -> None:
    version = importlib.metadata.version("vllm")
    if ".".join(version.split(".")[:2]) not in SERIES:
        raise UnavailableError(
            f"shardmesh's weight transfer needs vLLM {' or '.join(SERIES)}, and this is {version}; "
            "install shardmesh[vllm], which picks one that works"
        )


def register() -> None:
    """The back end is imported, and the version checked, only in a server that selects it."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:
        return
    WeightTransferEngineFactory.register_engine("shardmesh", "shardmesh._vllm_engine", "Engine")
