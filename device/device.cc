#include "shardmesh/device/device.h"

#include <algorithm>
#include <array>

#include "shardmesh/collectives/links.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/tensor/whole.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/runtime/buffer.h"
#include "shardmesh/runtime/host_blocks.h"

namespace shardmesh {
namespace {

Tensor allocate_dense(const Dims& shape, DType dtype, Memory memory, const Resources& resources,
                      const QueuePtr& queue) {
  const std::int64_t bytes = std::max<std::int64_t>(num_elements(shape) * size_of(dtype), 1);
  const auto buffer = std::make_shared<Buffer>(memory, bytes, resources.allocator, queue);
  return {buffer, buffer->data(), dtype, {shape, dense_strides(shape), memory}, memory.ordinal};
}

}  // namespace

Device::Device(const DeviceOptions& options) : engine_(std::make_unique<Engine>(options)) {}

Device::~Device() = default;

Device& default_device() {
  static auto* const instance = new Device;  // CUDA may be gone when statics are destroyed.
  return *instance;
}

DTensor Device::empty(const Dims& shape, DType dtype, const Layout& layout,
                      const Streams& streams) {
  return engine_->empty(shape, dtype, layout, streams);
}

DTensor Device::distribute(const Tensor& whole, const Layout& layout,
                           const RelayoutOptions& options) {
  constexpr std::string_view kOperation = "distribute";
  layout.check_shape(kOperation, whole.shape());
  const DTensor source = on_own_device(kOperation, *Session::current(), whole);
  const Request request{source, {}, layout, options.dtype.value_or(whole.dtype()), /*alone=*/true};
  return engine_->run(kOperation, {&request, 1}, options)[0];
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
  return engine_->run("relayout",
                      requests_for_layouts("relayout", ends_of(tensors), layouts, options.dtype),
                      options);
}

void Device::relayout_into(const DTensor& tensor, const DTensor& out,
                           const RelayoutOptions& options) {
  relayout_into({&tensor, 1}, {&out, 1}, options);
}

void Device::relayout_into(std::span<const DTensor> tensors, std::span<const DTensor> outs,
                           const RelayoutOptions& options) {
  engine_->run(
      "relayout",
      requests_for_destinations("relayout", ends_of(tensors), ends_of(outs), options.dtype),
      options);
}

DTensor Device::relayout(const View& view, const Layout& layout, const RelayoutOptions& options) {
  return relayout({&view, 1}, {&layout, 1}, options)[0];
}

std::vector<DTensor> Device::relayout(std::span<const View> views, std::span<const Layout> layouts,
                                      const RelayoutOptions& options) {
  return engine_->run("relayout",
                      requests_for_layouts("relayout", ends_of(views), layouts, options.dtype),
                      options);
}

void Device::relayout_into(const View& view, const View& out, const RelayoutOptions& options) {
  relayout_into({&view, 1}, {&out, 1}, options);
}

void Device::relayout_into(std::span<const View> views, std::span<const View> outs,
                           const RelayoutOptions& options) {
  engine_->run("relayout",
               requests_for_destinations("relayout", ends_of(views), ends_of(outs), options.dtype),
               options);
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
  Tensor whole =
      allocate_dense(view.shape(), view.dtype(), Memory::host(), *engine_->resources(), nullptr);
  const DTensor out =
      assemble(view.shape(), view.dtype(), Layout::replicated(hosts, std::ssize(view.shape())),
               {whole}, {{hosts.local_positions()[0], 0}});
  const Request request{view, out, out.layout(), view.dtype()};
  engine_->run(kOperation, {&request, 1}, {});
  session->await_agreement();
  return whole;
}

Tensor Device::copy(const Tensor& tensor, Memory memory, const Streams& streams) {
  const Queues queues("copy", streams, {memory});
  refuse_capture("copy", queues);
  Tensor result =
      allocate_dense(tensor.shape(), tensor.dtype(), memory, *engine_->resources(), queues[memory]);
  copy_into(tensor, result, streams);
  return result;
}

void Device::copy_into(const Tensor& tensor, const Tensor& out, const Streams& streams) {
  constexpr std::string_view kOperation = "copy";
  const auto session = Session::current();
  const DTensor source = on_own_device(kOperation, *session, tensor);
  const DTensor destination = on_own_device(kOperation, *session, out);
  const std::array<End, 2> ends = {source, destination};
  engine_->run(kOperation,
               requests_for_destinations(kOperation, {ends.data(), 1}, {&ends[1], 1}, {}),
               {.streams = streams});
  if (!out.memory().is_gpu()) session->await_agreement();
}

void Device::synchronize() {
  Worker::synchronize_all();
  Session::current()->synchronize();
  Buffer::collect();
}

DeviceStats Device::stats() const {
  DeviceStats stats = engine_->resources()->stats();
  for (int kind = 0; kind < kNumLinkKinds; ++kind) {
    stats.bytes_by_link[std::string(name(static_cast<LinkKind>(kind)))] =
        bytes_carried(static_cast<LinkKind>(kind));
  }
  const auto session = Session::current();
  if (const Links* links = session->links()) {
    stats.gpu_mappings = links->gpu_memory().num_mappings();
    stats.store_requests = links->store_requests();
  }
  engine_->plans().add_stats(stats);
  return stats;
}

void Device::reset_peak_memory() { engine_->resources()->built_in->reset_peak(); }

void Device::empty_cache() {
  engine_->plans().clear();
  Buffer::collect(/*wait=*/true);
  engine_->resources()->built_in->empty_cache();
  free_idle_pinned();
}

}  // namespace shardmesh
