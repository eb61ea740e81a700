#include "shardmesh/device/transfer.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/borrowed.h"
#include "shardmesh/device/exec/bound_conversion.h"
#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/exec/own_pools.h"
#include "shardmesh/device/exec/run.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {
namespace {

constexpr std::string_view kTransfer = "Transfer";

}  // namespace

struct Transfer::State {
  std::vector<View> sources;
  std::vector<View> destinations;
  std::shared_ptr<Resources> resources;
  std::vector<Request> requests;
  std::unique_ptr<Executable> executable;
  std::optional<Binding> binding;
  // In place of those two, if a tensor is quantised.
  std::optional<QuantizedBatch> batch;
  std::optional<Conversion> conversion;
  std::optional<BoundConversion> bound;
  std::vector<Tether> tethers;  // Side by side, which is quicker than a visit to each buffer.

  LongMutex mutex;
  // As of the last ordinary run.
  std::optional<Queues> queues;
  std::uint64_t buffer_changes = 0;
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): the released signature.
Transfer::Transfer(std::vector<DTensor> sources, std::vector<DTensor> destinations,
                   const PlanOptions& options, Device& device)
    : Transfer(device, {sources.begin(), sources.end()}, {destinations.begin(), destinations.end()},
               options) {}

Transfer::Transfer(Device& device, std::vector<View> sources, std::vector<View> destinations,
                   const PlanOptions& options)
    : state_(std::make_unique<State>()) {
  State& s = *state_;
  s.sources = std::move(sources);
  s.destinations = std::move(destinations);
  s.resources = Engine::of(device).resources();
  s.requests = requests_for_destinations(kTransfer, ends_of(s.sources), ends_of(s.destinations),
                                         std::nullopt);
  const auto add_tethers = [&](const DTensor& tensor) {
    for (const DTensor::Storage& storage : tensor.storage()) {
      if (storage.buffer->tether()) s.tethers.push_back(storage.buffer->tether());
    }
  };
  for (const Request& request : s.requests) {
    request.source.for_each_stored(add_tethers);
    request.out.for_each_stored(add_tethers);
  }
  const std::vector<Request>& requests = s.requests;
  const auto session = Session::current();
  const Executable::Options all{options, Pointers::kFixed,
                                may_pool_own_gpus(*session, requests, *s.resources)};
  Buffer::collect();
  if (has_quantized(requests)) {
    const QuantizedBatch& batch = s.batch.emplace(requests);
    Conversion& conversion = s.conversion.emplace(session, std::string(kTransfer), batch, all);
    s.bound.emplace(conversion, &conversion, batch, *s.resources,
                    Queues(kTransfer, {}, conversion.memories()));
    return;
  }
  s.executable = std::make_unique<Executable>(session, std::string(kTransfer), requests, all);
  s.executable->or_fail([&] {
    const Queues queues(kTransfer, {}, s.executable->memories());
    std::vector<DTensor> results;
    s.binding.emplace(*s.executable, requests, *s.resources, queues, results);
    s.executable->compile(*s.binding);
  });
}

Transfer::Transfer(Transfer&&) noexcept = default;
Transfer& Transfer::operator=(Transfer&&) noexcept = default;
Transfer::~Transfer() = default;

void Transfer::run(const Streams& streams) {
  State& s = *state_;
  const std::vector<Memory>& memories =
      s.conversion ? s.conversion->memories() : s.executable->memories();
  Queues queues(kTransfer, streams, memories);
  const std::lock_guard lock(s.mutex);
  const bool capturing = queues.capturing();
  if (capturing && (!s.queues || queues.gpus().size() != memories.size())) {
    fail(
        "Transfer: only a transfer among GPUs that has already run once can be captured in a CUDA "
        "graph");
  }
  if (!std::ranges::all_of(s.tethers, &Tether::holds)) {
    s.conversion ? s.conversion->check_borrowed(s.requests)
                 : check_borrowed(*s.executable, s.requests);
  }
  // A repeated run need not visit thousands of buffers to learn that nothing has changed.
  const auto order = [&](const auto& memory) {
    if (capturing) {
      memory.use(queues);
    } else if (s.queues != queues || s.buffer_changes != Buffer::changes()) {
      s.buffer_changes = Buffer::changes();
      memory.use(queues);
      s.queues = queues;
    }
  };
  if (s.bound) {
    order(*s.bound);
    return s.bound->run(queues);
  }
  const auto bind = [&]() -> Binding& {
    order(*s.binding);
    return *s.binding;
  };
  shardmesh::run(*s.executable, std::ref(bind), *s.resources, queues);
}

std::int64_t Transfer::scratch_bytes() const {
  const std::lock_guard lock(state_->mutex);
  return state_->bound ? state_->bound->scratch_bytes() : state_->binding->scratch_bytes();
}

}  // namespace shardmesh
