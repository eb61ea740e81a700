"""The weight-transfer back end that runs in each of vLLM's workers."""

import base64
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh._vllm_plugin import check_version
from shardmesh.vllm import LEFT_OPEN, NOTICE_KEY

check_version()

from vllm.distributed import parallel_state as groups  # noqa: E402
from vllm.distributed.weight_transfer import base  # noqa: E402
from vllm.logger import init_logger  # noqa: E402
from vllm.model_executor.model_loader import reload  # noqa: E402

from shardmesh._vllm_plan import Destinations  # noqa: E402

_logger = init_logger("vllm.shardmesh")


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
    """Keeps an update's errors until it finishes, and then raises them in the last worker alone.

    vLLM reads its workers' answers in order, and stops at the first error. Any later answers stay
    in their queues, and are taken for those of the next call, so the server never recovers.
    """

    init_info_cls, update_info_cls = Start, Update
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._store = dist.HashStore()
        self._subscriber: sm.Subscriber | None = None
        self._met_at: tuple[str, str | None] | None = None
        self._destinations: Destinations | None = None
        self._is_open = False
        self._problem: str | None = None

    def init_transfer_engine(self, init_info: Start) -> None:
        if self._is_open:
            self._report(LEFT_OPEN)

    def start_weight_update(self) -> None:
        self._is_open, self._problem = True, "it was finished before update_weights was called"

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._problem = None
        update = super().update_weights
        self._attempt(lambda: self._prepare(self.parse_update_info(update_info)))
        self._attempt(lambda: update(update_info))

    def receive_weights(self, update_info: Update) -> None:
        assert self._subscriber is not None
        assert self._destinations is not None
        version = update_info.version
        self._subscriber.pull(
            timeout=update_info.timeout,
            version=self._subscriber.poll() if version is None else version,
            stream=self._stream(),
        )
        self._destinations.hand_over()

    def finish_weight_update(self) -> None:
        self._is_open = False
        self._attempt(lambda: reload.finish_reload(self.model, self.model_config, self.device))
        if self._problem is not None:
            self._report(f"the weights are incomplete: {self._problem}")

    def shutdown(self) -> None:
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber = self._met_at = self._destinations = None

    def _attempt(self, step: Callable[[], object]) -> None:
        """Does nothing after a failure. All workers learn of one in any of them."""
        if self._problem is not None:
            return
        try:
            step()
        except Exception as error:
            _logger.exception("shardmesh could not update the weights")
            self._problem = str(error) or type(error).__name__
        for group in (groups.get_tp_group(), groups.get_pcp_group(), groups.get_pp_group()):
            problems = [self._problem] * group.world_size
            if group.world_size > 1:
                dist.all_gather_object(problems, self._problem, group=group.cpu_group)
            self._problem = next(filter(None, problems), None)

    def _report(self, problem: str) -> None:
        parallel = self.parallel_config
        has_own_caller = parallel.distributed_executor_backend == "external_launcher"
        if has_own_caller or (parallel.rank + 1) % parallel.world_size == 0:
            raise sm.Error(problem)

    def _stream(self) -> object:
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def _prepare(self, update: Update) -> None:
        subscriber = self._meet(update)
        published = subscriber.published(timeout=update.timeout)
        reload.start_reload(self.model)
        if self._destinations is None or self._destinations.published != published:
            self._destinations = None
            planned = Destinations(self.model, self.vllm_config, published)
            subscriber.set_tensors(planned.parts, stream=self._stream())
            self._destinations = planned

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
