"""The weight-transfer back end that runs in each of vLLM's workers."""

import base64
import dataclasses
from typing import Any

import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh._vllm_plugin import check_version
from shardmesh.vllm import NOTICE_KEY

check_version()

from vllm.distributed.weight_transfer import base  # noqa: E402
from vllm.model_executor.model_loader import reload  # noqa: E402

from shardmesh._vllm_plan import Destinations  # noqa: E402


@dataclasses.dataclass
class Start(base.WeightTransferInitInfo):  # type: ignore[misc]
    """Each update says all that is needed, so that a restarted server needs no introduction."""


@dataclasses.dataclass
class Update(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    name: str
    directory: str | None = None
    notice: str | None = None
    """In place of a directory: what the publisher has left in its store, in Base64."""
    version: int | None = None
    timeout: float = 300.0


class Engine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = Start, Update
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._store = dist.HashStore()
        self._subscriber: sm.Subscriber | None = None
        self._met_at: tuple[str, str | None] | None = None
        self._destinations: Destinations | None = None

    def init_transfer_engine(self, init_info: Start) -> None:
        pass

    def start_weight_update(self) -> None:
        reload.start_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        subscriber = self._meet(update_info)
        published = subscriber.published(timeout=update_info.timeout)
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        if self._destinations is None or self._destinations.published != published:
            self._destinations = None
            planned = Destinations(self.model, self.vllm_config, published)
            subscriber.set_tensors(planned.parts, stream=stream)
            self._destinations = planned
        version = update_info.version if update_info.version is not None else subscriber.poll()
        subscriber.pull(timeout=update_info.timeout, version=version, stream=stream)
        self._destinations.hand_over()

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber = self._met_at = self._destinations = None

    def _meet(self, update: Update) -> sm.Subscriber:
        if update.notice is not None:
            self._store.set(NOTICE_KEY, base64.b64decode(update.notice))
        if self._subscriber is None or self._met_at != (update.name, update.directory):
            self.shutdown()
            parallel = self.parallel_config
            replica = f" #{parallel.data_parallel_index}" if parallel.data_parallel_index else ""
            self._subscriber = sm.Subscriber(
                {},
                directory=update.directory,
                store=None if update.directory else self._store,
                name=update.name + replica,
                rank=parallel.rank % parallel.world_size,
                size=parallel.world_size,
            )
            self._met_at = (update.name, update.directory)
        return self._subscriber
