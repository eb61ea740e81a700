"""Finds the store of a job that torch.distributed started."""

import datetime
import os
from typing import Any

from shardmesh._errors import CommunicationError, InvalidArgumentError


def own_connection(store: Any) -> Any:
    """The same store, on a connection that the framework's own waits cannot block."""
    return store.clone() if hasattr(store, "clone") else store


def torch_store(timeout: float) -> Any:
    """The default process group's store, or else torchrun's. Neither opens a port here."""
    advice = "call torch.distributed.init_process_group first, or give a shared directory"
    try:
        import torch.distributed as dist
    except ImportError:
        raise InvalidArgumentError(
            "initialize: RANK and WORLD_SIZE are set, but PyTorch is not installed, so the ranks "
            "have nowhere to meet; give a shared directory"
        ) from None
    if dist.is_initialized():
        return own_connection(dist.distributed_c10d._get_default_store())
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise InvalidArgumentError(
            f"initialize: RANK and WORLD_SIZE are set, but no store is running; {advice}"
        )
    try:
        return dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=False,
            timeout=datetime.timedelta(seconds=timeout),
        )
    except (KeyError, RuntimeError) as error:
        raise CommunicationError(
            f"initialize: cannot reach torchrun's store ({error}); {advice}"
        ) from None
