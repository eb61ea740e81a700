"""Weight sync into vLLM. The trainer's side needs PyTorch, and not vLLM."""

import base64
import http.client
import itertools
import json
import operator
import os
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch.distributed as dist

import shardmesh as sm
from shardmesh import _torch_sync
from shardmesh._transformers import checkpoint_names

__all__ = ["Publisher", "pull"]

NOTICE_KEY = "shardmesh.publisher"
"""Where a Publisher leaves its address in one of PyTorch's stores."""
LEFT_OPEN = "an earlier weight update has been started and not finished"

_Self = TypeVar("_Self", bound="Publisher")
_ALL = 2**31 - 1
_numbers = itertools.count()


class _Update(threading.Thread):
    """Takes one server through vLLM's steps. If one fails, the server stays paused."""

    def __init__(
        self, url: str, headers: Mapping[str, str], pause: str, info: dict[str, Any]
    ) -> None:
        super().__init__(daemon=True)
        self.url = url
        self.pulling = True
        self.problem: str | None = "it did not answer within the timeout"
        self._headers, self._pause, self._info = headers, pause, info
        self.deadline = 0.0

    def start(self) -> None:
        self.deadline = time.monotonic() + self._info["timeout"]
        super().start()

    def run(self) -> None:
        try:
            self._check_backend()
            # Pausing also clears the prefix cache, which the old weights computed.
            self._call(f"pause?mode={self._pause}&clear_cache=true", {})
            if not self._was_left_open():
                self._call("start_weight_update", {})
            left = max(self.deadline - time.monotonic(), 0)
            info = self._info | {"name": self.url, "timeout": left}
            self._call("update_weights", {"update_info": info})
            self.pulling = False
            self._call("finish_weight_update", {"weight_version": str(info["version"])})
            self._call("resume", {})
            self.problem = None
        except sm.CommunicationError as error:
            self.problem = str(error)
        finally:
            self.pulling = False

    def _check_backend(self) -> None:
        """With any other, the steps would fail in all workers, which leaves vLLM unusable."""
        try:
            config = json.loads(self._call("server_info?config_format=json"))["vllm_config"]
            backend = config["weight_transfer_config"]["backend"]
        except (ValueError, LookupError, TypeError):
            backend = None
        if backend != "shardmesh":
            raise sm.CommunicationError(
                "it is not a vLLM that was started with "
                """--weight-transfer-config '{"backend": "shardmesh"}'"""
            )

    def _was_left_open(self) -> bool:
        """By a trainer that died in the middle of an update."""
        try:
            self._call("init_weight_transfer_engine", {"init_info": {}})
        except sm.CommunicationError as error:
            if LEFT_OPEN not in str(error):
                raise
            return True
        return False

    def _call(self, route: str, body: object = None) -> bytes:
        """A POST if it has a body. Raises CommunicationError."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self._headers}
        request = urllib.request.Request(f"{self.url.rstrip('/')}/{route}", data, headers)
        step, seconds = route.partition("?")[0], max(self.deadline - time.monotonic(), 1)
        try:
            with urllib.request.urlopen(request, timeout=seconds) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                problem = error.read(2000).decode(errors="replace")
            if error.code == 404:
                problem = "vLLM serves this only with VLLM_SERVER_DEV_MODE=1"
        except (OSError, http.client.HTTPException) as error:
            problem = str(error)
        raise sm.CommunicationError(f"/{step}: {problem}")


class Publisher:
    """Publishes a model to `vllm serve`, at each URL of `servers`. Every rank makes one.

    A transformers model is published under its checkpoint's names, unless `transform` is given.
    `pause` is what a server does with running requests: it recomputes them with the new weights
    ("keep"), finishes them first ("wait"), or ends them ("abort"). `headers` go with each request.
    The other options are those of `shardmesh.torch.Publisher`.
    """

    def __init__(
        self,
        model: _torch_sync.Model,
        servers: str | Iterable[str],
        *,
        pause: Literal["keep", "wait", "abort"] = "keep",
        headers: Mapping[str, str] | None = None,
        timeout: float = 300.0,
        **options: Any,
    ) -> None:
        self.servers = [servers] if isinstance(servers, str) else list(servers)
        """Rank 0's count, and may change between calls."""
        self._check_servers()
        if pause not in ("keep", "wait", "abort"):
            raise sm.InvalidArgumentError(
                f"Publisher: pause is {pause!r}; use 'keep', 'wait' or 'abort'"
            )
        self._pause, self._headers, self._timeout = pause, dict(headers or {}), timeout
        self._in_group = dist.is_initialized() and options.get("size") != 1
        self._store = dist.HashStore()
        if self._in_group:
            everyones = dist.distributed_c10d._get_default_store()
            self._store = dist.PrefixStore(f"shardmesh.vllm.{next(_numbers)}", everyones)
        if hasattr(_torch_sync.unwrap(model), "save_pretrained") and not options.get("transform"):
            options["transform"] = checkpoint_names(model)
        self._own = _torch_sync.Publisher(model, store=self._store, timeout=timeout, **options)

    def publish(self, version: int, *, timeout: float | None = None) -> sm.SyncReport:
        """Returns when each server serves the version or has failed, and reports them by URL.

        A server that fails after it was paused stays so, until a later call succeeds.
        """
        timeout = self._timeout if timeout is None else timeout
        updates = []
        if not self._in_group or dist.get_rank() == 0:
            self._check_servers()
            notice = base64.b64encode(self._store.get(NOTICE_KEY)).decode()
            info = {"notice": notice, "version": operator.index(version), "timeout": timeout}
            updates = [
                _Update(url, self._headers, self._pause, info)
                for url in dict.fromkeys(self.servers)
            ]

        def keep_waiting() -> bool:
            """First called once all ranks have begun, so no server is paused for a late one."""
            for update in updates:
                if update.ident is None:
                    update.start()
            return any(update.pulling for update in updates)

        self._own.publish(version, wait_for=_ALL, timeout=timeout, keep_waiting=keep_waiting)
        for update in updates:
            if update.ident is not None:
                update.join(max(update.deadline - time.monotonic(), 0) + 1)
        reasons = {update.url: update.problem for update in updates if update.problem}
        delivered = [update.url for update in updates if update.url not in reasons]
        reports = [sm.SyncReport(version, delivered, list(reasons), reasons)]
        if self._in_group:
            dist.broadcast_object_list(reports)
        return reports[0]

    def _check_servers(self) -> None:
        for url in self.servers:
            if not url.startswith(("http://", "https://")):
                raise sm.InvalidArgumentError(
                    f"Publisher: {url!r} is no URL; give one like 'http://host:8000'"
                )

    def close(self) -> None:
        """Ends its connections. The servers keep the weights that they have."""
        self._own.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *args: object) -> None:
        self.close()


def pull(
    llm: Any,
    directory: str | os.PathLike[str],
    *,
    name: str = "vllm",
    version: int | None = None,
    timeout: float = 300.0,
) -> None:
    """Fills an offline `vllm.LLM` from the Publisher that meets in `directory`.

    It takes the version on offer, or waits for one. Each LLM needs a `name` of its own.
    """
    info = {
        "name": name,
        "directory": os.path.abspath(directory),
        "version": version,
        "timeout": timeout,
    }
    llm.start_weight_update()
    llm.update_weights({"update_info": info})
    llm.finish_weight_update()
    if not llm.reset_prefix_cache(reset_running_requests=True):
        raise sm.Error(
            "vLLM kept its prefix cache, which the old weights computed; finish all requests first"
        )
