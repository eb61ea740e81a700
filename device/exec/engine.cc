#include "shardmesh/device/exec/engine.h"

#include <algorithm>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/borrowed.h"
#include "shardmesh/device/exec/bound_conversion.h"
#include "shardmesh/device/exec/own_pools.h"
#include "shardmesh/device/exec/run.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

void refuse_capture(std::string_view operation, const Queues& queues) {
  if (queues.capturing()) {
    fail(
        "{}: the stream is capturing a CUDA graph, which could outlive this call's memory; bind a "
        "Transfer, run it once, and capture its run",
        operation);
  }
}

Engine::Engine(const DeviceOptions& options)
    : plans_(std::max<std::int64_t>(options.max_cached_plans, 0), options.max_cached_plan_bytes) {
  if (options.allocator) resources_->allocator = options.allocator;
}

std::vector<DTensor> Engine::run(std::string_view operation, std::span<const Request> requests,
                                 const RelayoutOptions& options) {
  if (has_quantized(requests)) return convert(operation, requests, options);
  const std::shared_ptr<const Session> session = Session::current();
  const PlanCache::Query query{*session, operation, requests, options.plan,
                               may_pool_own_gpus(*session, requests, *resources_)};
  std::shared_ptr<const Executable> executable = plans_.find<Executable>(query);
  std::shared_ptr<Executable> fresh;
  if (!executable) {
    executable = fresh = std::make_shared<Executable>(
        session, std::string(operation), requests,
        Executable::Options{options.plan, Pointers::kSameAlignment, query.pools_own_gpus});
  }
  const Queues queues(operation, options.streams, executable->memories());
  refuse_capture(operation, queues);
  check_borrowed(*executable, requests);
  Buffer::collect();

  std::vector<DTensor> results;
  std::optional<Binding> binding;
  const auto bind = [&]() -> Binding& {
    binding.emplace(*executable, requests, *resources_, queues, results);
    if (fresh) {
      fresh->compile(*binding);
      plans_.insert(query, fresh);
    }
    binding->use(queues);
    return *binding;
  };
  shardmesh::run(*executable, std::ref(bind), *resources_, queues);
  return results;
}

std::vector<DTensor> Engine::convert(std::string_view operation, std::span<const Request> given,
                                     const RelayoutOptions& options) {
  const std::shared_ptr<const Session> session = Session::current();
  std::vector<Request> requests(given.begin(), given.end());
  std::vector<DTensor> results;
  results.reserve(requests.size());  // The requests point at them.
  for (std::size_t r = 0; r < requests.size(); ++r) {
    Request& request = requests[r];
    if (!request.allocates()) continue;
    for_tensor(r, requests.size(), [&] {
      request.layout.check_shape(operation, request.source.shape());
      request.out = results.emplace_back(
          empty(request.source.shape(), request.dtype, request.layout, options.streams));
    });
  }
  const QuantizedBatch batch(requests);
  PlanOptions key = options.plan;
  key.label ^= batch.local_label();
  const PlanCache::Query query{*session, operation, requests, key,
                               may_pool_own_gpus(*session, requests, *resources_)};
  std::shared_ptr<const Conversion> conversion = plans_.find<Conversion>(query);
  std::shared_ptr<Conversion> fresh;
  if (!conversion) {
    conversion = fresh = std::make_shared<Conversion>(
        session, std::string(operation), batch,
        Executable::Options{options.plan, Pointers::kSameAlignment, query.pools_own_gpus});
  }
  const Queues queues(operation, options.streams, conversion->memories());
  refuse_capture(operation, queues);
  conversion->check_borrowed(requests);
  Buffer::collect();
  BoundConversion bound(*conversion, fresh.get(), batch, *resources_, queues);
  if (fresh) plans_.insert(query, fresh);
  bound.use(queues);
  bound.run(queues);
  return results;
}

DTensor Engine::empty(const Dims& shape, DType dtype, const Layout& layout,
                      const Streams& streams) {
  const Recipe recipe("empty", *Session::current(), shape, dtype, layout);
  const Queues queues("empty", streams, recipe.memories());
  refuse_capture("empty", queues);
  Buffer::collect();
  DTensor tensor = recipe.allocate(resources_->allocator, queues);
  queues.mark();  // Another stream must wait for the block's earlier uses on this one.
  return tensor;
}

}  // namespace shardmesh
