#include "shardmesh/device/transfer.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/borrowed.h"
#include "shardmesh/device/exec/own_gpus.h"
#include "shardmesh/device/exec/run.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {
namespace {

constexpr std::string_view kOperation = "Transfer";

}  // namespace

struct Transfer::State {
  std::vector<View> sources;
  std::vector<View> destinations;
  std::shared_ptr<Resources> resources;
  std::unique_ptr<Executable> executable;
  std::optional<Binding> binding;
  std::vector<Request> requests;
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
  s.resources = device.resources();
  s.requests = requests_for_destinations(kOperation, ends_of(s.sources), ends_of(s.destinations),
                                         std::nullopt);
  const auto add_tethers = [&](const DTensor& tensor) {
    for (const DTensor::Storage& storage : tensor.storage()) {
      if (storage.buffer->tether()) s.tethers.push_back(storage.buffer->tether());
    }
  };
  for (const Request& request : s.requests) {
    std::ranges::for_each(request.source.tensors, add_tethers);
    std::ranges::for_each(request.out.tensors, add_tethers);
  }
  const std::vector<Request>& requests = s.requests;
  const auto session = Session::current();
  s.executable = std::make_unique<Executable>(
      session, std::string(kOperation), requests,
      Executable::Options{options, Pointers::kFixed,
                          may_pool_own_gpus(*session, requests, *s.resources)});
  Buffer::collect();
  s.executable->or_fail([&] {
    const Queues queues(kOperation, {}, s.executable->memories());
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
  const std::vector<Memory>& memories = s.executable->memories();
  Queues queues(kOperation, streams, memories);
  const std::lock_guard lock(s.mutex);
  const bool capturing = queues.capturing();
  if (capturing && (!s.queues || queues.gpus().size() != memories.size())) {
    fail(
        "Transfer: only a transfer among GPUs that has already run once can be captured in a CUDA "
        "graph");
  }
  if (!std::ranges::all_of(s.tethers, &Tether::holds)) check_borrowed(*s.executable, s.requests);
  const auto bind = [&]() -> Binding& {
    // A repeated run need not visit thousands of buffers to learn that nothing has changed.
    if (capturing) {
      s.binding->use(queues);
    } else if (s.queues != queues || s.buffer_changes != Buffer::changes()) {
      s.buffer_changes = Buffer::changes();
      s.binding->use(queues);
      s.queues = queues;
    }
    return *s.binding;
  };
  shardmesh::run(*s.executable, std::ref(bind), *s.resources, queues);
}

std::int64_t Transfer::scratch_bytes() const {
  const std::lock_guard lock(state_->mutex);
  return state_->binding->scratch_bytes();
}

}  // namespace shardmesh
