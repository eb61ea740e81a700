#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "shardmesh/device/device.h"
#include "shardmesh/device/exec/plan_cache.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/device/exec/resources.h"

namespace shardmesh {

/// The inside of a Device, for the operations that are built on one. Threads may share it.
class Engine {
 public:
  explicit Engine(const DeviceOptions& options);
  static Engine& of(const Device& device) { return *device.engine_; }

  /// Plans, or finds the plan, and runs it; returns the results that it allocates.
  std::vector<DTensor> run(std::string_view operation, std::span<const Request> requests,
                           const RelayoutOptions& options);
  DTensor empty(const Dims& shape, DType dtype, const Layout& layout, const Streams& streams);

  const std::shared_ptr<Resources>& resources() const { return resources_; }
  PlanCache& plans() { return plans_; }

 private:
  /// `run`, where a request has a quantised end.
  std::vector<DTensor> convert(std::string_view operation, std::span<const Request> given,
                               const RelayoutOptions& options);

  std::shared_ptr<Resources> resources_ = std::make_shared<Resources>();
  PlanCache plans_;
};

/// Throws InvalidArgument if a stream is capturing a graph, for calls that allocate.
void refuse_capture(std::string_view operation, const Queues& queues);

}  // namespace shardmesh
