#include "shardmesh/device/device.h"

#include <algorithm>
#include <array>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/borrowed.h"
#include "shardmesh/device/exec/bound_conversion.h"
#include "shardmesh/device/exec/own_gpus.h"
#include "shardmesh/device/exec/plan_cache.h"
#include "shardmesh/device/exec/run.h"
#include "shardmesh/device/tensor/whole.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {
namespace {

Tensor allocate_dense(const Dims& shape, DType dtype, Memory memory, const Resources& resources,
                      const QueuePtr& queue) {
  const std::int64_t bytes = std::max<std::int64_t>(num_elements(shape) * size_of(dtype), 1);
  const auto buffer = std::make_shared<Buffer>(memory, bytes, resources.allocator, queue);
  return {buffer, buffer->data(), dtype, {shape, dense_strides(shape), memory}, memory.ordinal};
}

void refuse_capture(std::string_view operation, const Queues& queues) {
  if (queues.capturing()) {
    fail(
        "{}: the stream is capturing a CUDA graph, which could outlive this call's memory; bind a "
        "Transfer, run it once, and capture its run",
        operation);
  }
}

}  // namespace

Device::Device(const DeviceOptions& options)
    : resources_(std::make_shared<Resources>()),
      plans_(std::make_unique<PlanCache>(std::max<std::int64_t>(options.max_cached_plans, 0),
                                         options.max_cached_plan_bytes)) {
  if (options.allocator) resources_->allocator = options.allocator;
}

Device::~Device() = default;

Device& default_device() {
  static auto* const instance = new Device;  // CUDA may be gone when statics are destroyed.
  return *instance;
}

std::vector<DTensor> Device::run(std::string_view operation, std::span<const Request> requests,
                                 const RelayoutOptions& options) {
  if (has_quantized(requests)) return convert(operation, requests, options);
  const std::shared_ptr<const Session> session = Session::current();
  const PlanCache::Query query{*session, operation, requests, options.plan,
                               may_pool_own_gpus(*session, requests, *resources_)};
  std::shared_ptr<const Executable> executable = plans_->find<Executable>(query);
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
      plans_->insert(query, fresh);
    }
    binding->use(queues);
    return *binding;
  };
  shardmesh::run(*executable, std::ref(bind), *resources_, queues);
  return results;
}

std::vector<DTensor> Device::convert(std::string_view operation, std::span<const Request> given,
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
  std::shared_ptr<const Conversion> conversion = plans_->find<Conversion>(query);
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
  if (fresh) plans_->insert(query, fresh);
  bound.use(queues);
  bound.run(queues);
  return results;
}

DTensor Device::empty(const Dims& shape, DType dtype, const Layout& layout,
                      const Streams& streams) {
  const Recipe recipe("empty", *Session::current(), shape, dtype, layout);
  const Queues queues("empty", streams, recipe.memories());
  refuse_capture("empty", queues);
  Buffer::collect();
  DTensor tensor = recipe.allocate(resources_->allocator, queues);
  queues.mark();  // Another stream must wait for the block's earlier uses on this one.
  return tensor;
}

DTensor Device::distribute(const Tensor& whole, const Layout& layout,
                           const RelayoutOptions& options) {
  constexpr std::string_view kOperation = "distribute";
  layout.check_shape(kOperation, whole.shape());
  const DTensor source = on_own_device(kOperation, *Session::current(), whole);
  const Request request{source, {}, layout, options.dtype.value_or(whole.dtype()), /*alone=*/true};
  return run(kOperation, {&request, 1}, options)[0];
}

std::vector<Tensor> Device::unpack(const DTensor& tensor) {
  std::vector<Tensor> components;
  for (std::size_t c = 0; c < tensor.num_components(); ++c)
    components.push_back(tensor.component(c));
  return components;
}

DTensor Device::relayout(const DTensor& tensor, const Layout& layout,
                         const RelayoutOptions& options) {
  return relayout({&tensor, 1}, {&layout, 1}, options)[0];
}

std::vector<DTensor> Device::relayout(std::span<const DTensor> tensors,
                                      std::span<const Layout> layouts,
                                      const RelayoutOptions& options) {
  return run("relayout", requests_for_layouts("relayout", ends_of(tensors), layouts, options.dtype),
             options);
}

void Device::relayout_into(const DTensor& tensor, const DTensor& out,
                           const RelayoutOptions& options) {
  relayout_into({&tensor, 1}, {&out, 1}, options);
}

void Device::relayout_into(std::span<const DTensor> tensors, std::span<const DTensor> outs,
                           const RelayoutOptions& options) {
  run("relayout",
      requests_for_destinations("relayout", ends_of(tensors), ends_of(outs), options.dtype),
      options);
}

DTensor Device::relayout(const View& view, const Layout& layout, const RelayoutOptions& options) {
  return relayout({&view, 1}, {&layout, 1}, options)[0];
}

std::vector<DTensor> Device::relayout(std::span<const View> views, std::span<const Layout> layouts,
                                      const RelayoutOptions& options) {
  return run("relayout", requests_for_layouts("relayout", ends_of(views), layouts, options.dtype),
             options);
}

void Device::relayout_into(const View& view, const View& out, const RelayoutOptions& options) {
  relayout_into({&view, 1}, {&out, 1}, options);
}

void Device::relayout_into(std::span<const View> views, std::span<const View> outs,
                           const RelayoutOptions& options) {
  run("relayout",
      requests_for_destinations("relayout", ends_of(views), ends_of(outs), options.dtype), options);
}

Tensor Device::gather(const DTensor& tensor) { return gather(View(tensor)); }

Tensor Device::gather(const View& view) {
  constexpr std::string_view kOperation = "gather";
  const auto session = Session::current();
  if (std::ranges::all_of(view.tensors(), [](const DTensor& t) { return t.storage().empty(); })) {
    fail("{}: this process holds no device of mesh {}; relayout the tensor to a mesh that it is in",
         kOperation, view.tensors()[0].layout().mesh().summary());
  }
  const Mesh hosts = hosts_of(kOperation, *session, view.tensors());
  Tensor whole = allocate_dense(view.shape(), view.dtype(), Memory::host(), *resources_, nullptr);
  const DTensor out =
      assemble(view.shape(), view.dtype(), Layout::replicated(hosts, std::ssize(view.shape())),
               {whole}, {{hosts.local_positions()[0], 0}});
  const Request request{view, out, out.layout(), view.dtype()};
  run(kOperation, {&request, 1}, {});
  session->await_agreement();
  return whole;
}

Tensor Device::copy(const Tensor& tensor, Memory memory, const Streams& streams) {
  const Queues queues("copy", streams, {memory});
  refuse_capture("copy", queues);
  Tensor result =
      allocate_dense(tensor.shape(), tensor.dtype(), memory, *resources_, queues[memory]);
  copy_into(tensor, result, streams);
  return result;
}

void Device::copy_into(const Tensor& tensor, const Tensor& out, const Streams& streams) {
  constexpr std::string_view kOperation = "copy";
  const auto session = Session::current();
  const DTensor source = on_own_device(kOperation, *session, tensor);
  const DTensor destination = on_own_device(kOperation, *session, out);
  const std::array<End, 2> ends = {source, destination};
  run(kOperation, requests_for_destinations(kOperation, {ends.data(), 1}, {&ends[1], 1}, {}),
      {.streams = streams});
  if (!out.memory().is_gpu()) session->await_agreement();
}

void Device::synchronize() {
  Worker::synchronize_all();
  Session::current()->synchronize();
  Buffer::collect();
}

DeviceStats Device::stats() const {
  const Resources& r = *resources_;
  DeviceStats stats{.launches = r.launches,
                    .bytes_written = r.bytes_written,
                    .exchanges = r.exchanges,
                    .native_collectives = r.native_collectives,
                    .messages_sent = r.messages_sent,
                    .bytes_sent = r.bytes_sent,
                    .bytes_sent_between_hosts = r.bytes_sent_between_hosts,
                    .allocator = r.built_in->stats()};
  for (int kind = 0; kind < kNumLinkKinds; ++kind) {
    stats.bytes_by_link[std::string(name(static_cast<LinkKind>(kind)))] =
        bytes_carried(static_cast<LinkKind>(kind));
  }
  const auto session = Session::current();
  if (const Links* links = session->links()) {
    stats.gpu_mappings = links->gpu_memory().num_mappings();
    stats.store_requests = links->store_requests();
  }
  plans_->add_stats(stats);
  return stats;
}

void Device::reset_peak_memory() { resources_->built_in->reset_peak(); }

void Device::empty_cache() {
  plans_->clear();
  Buffer::collect(/*wait=*/true);
  resources_->built_in->empty_cache();
}

}  // namespace shardmesh
