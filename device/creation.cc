#include "shardmesh/device/creation.h"

#include <map>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/exec/resources.h"
#include "shardmesh/device/generators.h"
#include "shardmesh/layout/axis_roles.h"
#include "shardmesh/mesh/axis_set.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {
namespace {

/// A new tensor whose components are being written.
class Blank {
 public:
  Blank(std::string_view operation, const Dims& shape, DType dtype,
        const std::optional<Layout>& layout, const Streams& streams, Device& device)
      : operation_(operation),
        streams_(streams),
        resources_(*Engine::of(device).resources()),
        tensor_(allocate(shape, dtype, layout, device)) {
    std::vector<std::size_t> neutral;
    for (std::size_t c = 0; c < tensor_.num_components(); ++c) {
      if (num_elements(tensor_.form()->components[c].form.shape) == 0) continue;
      (starts_as_identity(tensor_.layout(), tensor_.position(c)) ? neutral : open_).push_back(c);
    }
    if (neutral.empty()) return;
    const bool product = tensor_.layout().partial().reduction == Reduction::kProd;
    write(constant(operation, product ? 1 : 0, dtype), neutral);
  }

  const DTensor& tensor() const { return tensor_; }
  /// The components that are to hold the tensor's values.
  const std::vector<std::size_t>& open() const { return open_; }

  DTensor generated(const Generator& generator) const {
    write(generator, open_);
    return tensor_;
  }

 private:
  DTensor allocate(const Dims& shape, DType dtype, const std::optional<Layout>& layout,
                   Device& device) const {
    check_shape(operation_, shape, dtype);
    const Layout chosen = layout ? *layout : default_layout(operation_, std::ssize(shape));
    chosen.check_shape(operation_, shape);
    Session::current()->bind(operation_, chosen.mesh());  // So that its errors name the operation.
    return device.empty(shape, dtype, chosen, streams_);
  }

  void write(const Generator& generator, const std::vector<std::size_t>& components) const {
    const ProfilerRange range(operation_);
    std::map<Memory, std::vector<GeneratedBox>> boxes;
    for (const std::size_t c : components) {
      const Tensor component = tensor_.component(c);
      std::vector<GeneratedBox>& list = boxes[component.memory()];
      if (generator.kind == Generator::Kind::kConstant) {
        list.push_back({.data = component.data(), .row_length = component.num_bytes()});
      } else {
        append_boxes(tensor_, c, list);
      }
      resources_.count(&DeviceStats::bytes_written, component.num_bytes());
    }
    std::vector<Memory> memories;
    memories.reserve(boxes.size());
    for (const auto& entry : boxes) memories.push_back(entry.first);
    // The buffers were allocated on these queues, so they need no ordering.
    const Queues queues(operation_, streams_, memories);
    for (const auto& [memory, list] : boxes) {
      resources_.count(&DeviceStats::launches, generate(generator, list, memory, queues[memory]));
    }
    queues.mark();
  }

  std::string_view operation_;
  const Streams& streams_;
  Resources& resources_;
  DTensor tensor_;
  std::vector<std::size_t> open_;
};

DTensor create(std::string_view operation, const Generator& generator, const Dims& shape,
               DType dtype, const std::optional<Layout>& layout, const Streams& streams,
               Device& device) {
  return Blank(operation, shape, dtype, layout, streams, device).generated(generator);
}

/// Equal exactly when the ranges are.
Dims key_of(const ShardRanges& ranges) {
  Dims key;
  for (const std::vector<Range>& dim : ranges) {
    key.push_back(std::ssize(dim));
    for (const Range& range : dim) key.insert(key.end(), {range.start, range.stop});
  }
  return key;
}

}  // namespace

DTensor zeros(const Dims& shape, DType dtype, const std::optional<Layout>& layout,
              const Streams& streams, Device& device) {
  return create("zeros", constant("zeros", 0, dtype), shape, dtype, layout, streams, device);
}

DTensor ones(const Dims& shape, DType dtype, const std::optional<Layout>& layout,
             const Streams& streams, Device& device) {
  return create("ones", constant("ones", 1, dtype), shape, dtype, layout, streams, device);
}

DTensor full(const Dims& shape, const Number& value, DType dtype,
             const std::optional<Layout>& layout, const Streams& streams, Device& device) {
  return create("full", constant("full", value, dtype), shape, dtype, layout, streams, device);
}

DTensor random_uniform(const Dims& shape, DType dtype, const Uniform& distribution,
                       const std::optional<Layout>& layout, const Streams& streams,
                       Device& device) {
  return create("random_uniform", uniform(distribution, dtype), shape, dtype, layout, streams,
                device);
}

DTensor random_normal(const Dims& shape, DType dtype, const Normal& distribution,
                      const std::optional<Layout>& layout, const Streams& streams, Device& device) {
  return create("random_normal", normal(distribution, dtype), shape, dtype, layout, streams,
                device);
}

DTensor from_callback(const ShardReader& read, const Dims& shape, DType dtype,
                      const std::optional<Layout>& layout, const Streams& streams, Device& device) {
  constexpr std::string_view kOperation = "from_callback";
  const Blank blank(kOperation, shape, dtype, layout, streams, device);
  const DTensor& tensor = blank.tensor();
  std::map<Dims, std::size_t> first_holders;
  for (const std::size_t c : blank.open()) {
    const ShardRanges ranges = tensor.layout().shard_ranges(shape, tensor.position(c));
    const Tensor component = tensor.component(c);
    if (const auto [first, fresh] = first_holders.try_emplace(key_of(ranges), c); !fresh) {
      device.copy_into(tensor.component(first->second), component, streams);
      continue;
    }
    const Tensor shard = read(ranges);
    if (shard.shape() != component.shape()) {
      fail(
          "{}: the callback returned shape {} for position {}, whose shard has shape {}; return "
          "the values at the given ranges",
          kOperation, to_string(shard.shape()), tensor.position(c), to_string(component.shape()));
    }
    check_castable(kOperation, shard.dtype(), dtype);
    device.copy_into(shard, component, streams);
  }
  return tensor;
}

DTensor empty(const Dims& shape, DType dtype) {
  return default_device().empty(shape, dtype, default_layout("empty", std::ssize(shape)));
}

DTensor distribute(const Tensor& whole) {
  return default_device().distribute(whole,
                                     default_layout("distribute", std::ssize(whole.shape())));
}

}  // namespace shardmesh
