"""The store of a job that torch.distributed started, and Gloo groups made through it."""

import contextlib
import datetime
import os
import sys
from collections import Counter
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
        return dist.distributed_c10d._get_default_store()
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


def _innermost(store: Any, kind: str) -> Any:
    """The store under any prefixes, if it is exactly torch.distributed's class of this name."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available():
        return None
    while type(store) is dist.PrefixStore:
        store = store.underlying_store
    return store if type(store) is getattr(dist, kind) else None


def tcp_address(store: Any) -> tuple[str, int] | None:
    found = _innermost(store, "TCPStore")
    return found and (found.host, found.port)


def file_path(store: Any) -> bytes:
    found = _innermost(store, "FileStore")
    return os.fsencode(found.path) if found else b""


def has_gloo(store: Any) -> bool:
    """Whether Gloo can connect through this store."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available():
        return False
    return isinstance(store, dist.Store) and dist.is_gloo_available()


class GlooGroup:
    """A process group of the library's own, so that it never takes the program's messages."""

    _NO_DEADLINE = datetime.timedelta(days=24)  # The caller keeps its own.
    _UNUSED_TAG = 2**31 - 1

    def __init__(self, store: Any, name: str, rank: int, size: int, timeout: float) -> None:
        import torch.distributed as dist

        # Connecting waits on the store, which would hold up the program on that connection.
        own = dist.PrefixStore(name, own_connection(store))
        self._group = dist.ProcessGroupGloo(own, rank, size, datetime.timedelta(seconds=timeout))
        self._peers = [peer for peer in range(size) if peer != rank]

    def exchange(
        self, sends: list[tuple[int, memoryview]], receives: list[tuple[int, memoryview]]
    ) -> None:
        import torch

        works = []
        for start, messages in ((self._group.recv, receives), (self._group.send, sends)):
            tags = Counter[int]()
            for peer, memory in messages:
                tags[peer] += 1
                works.append(start([torch.frombuffer(memory, dtype=torch.uint8)], peer, tags[peer]))
        for work in works:
            work.wait(self._NO_DEADLINE)

    def cancel(self) -> None:
        """Gloo has no abort, but a wait that times out closes all of a group's connections."""
        import torch

        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                never = self._group.recv([torch.empty(1)], peer, self._UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))
