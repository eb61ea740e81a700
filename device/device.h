#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardmesh/device/options.h"
#include "shardmesh/device/view.h"

namespace shardmesh {

class Engine;

#pragma GCC visibility push(default)

struct DeviceOptions {
  /// For results and staging memory. The default is a CachingAllocator of the device's own.
  std::shared_ptr<Allocator> allocator;
  std::int64_t max_cached_plans = 1024;
  std::int64_t max_cached_plan_bytes = std::int64_t{256} << 20;
};

/// Makes DTensors and moves them. It owns a plan cache, an allocator and counters; tensors do not
/// depend on it once made. Threads may share it.
///
/// Work among GPUs is queued on the given streams and not waited for; work that touches host memory
/// is done on return. Across processes, all that hold a device of either mesh make the same call.
/// Bad arguments throw InvalidArgument before anything is written or sent.
class Device {
 public:
  explicit Device(const DeviceOptions& options = {});
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  /// Dense and not initialised.
  DTensor empty(const Dims& shape, DType dtype, const Layout& layout, const Streams& streams = {});

  /// Copies each local device's shard out of `whole`, which every process has. Sends nothing.
  DTensor distribute(const Tensor& whole, const Layout& layout,
                     const RelayoutOptions& options = {});

  /// Joins one component for each local device, with no copy. `shape` may be left out where the
  /// components fix it, and `dtype` where there is a component.
  DTensor pack(const std::vector<Tensor>& components, const Layout& layout,
               const std::optional<Dims>& shape = {}, std::optional<DType> dtype = {});
  /// Views of the local components.
  static std::vector<Tensor> unpack(const DTensor& tensor);

  /// The tensor in another layout, on any mesh, in new memory.
  DTensor relayout(const DTensor& tensor, const Layout& layout,
                   const RelayoutOptions& options = {});
  /// A batch, whose tensors share launches and messages.
  std::vector<DTensor> relayout(std::span<const DTensor> tensors, std::span<const Layout> layouts,
                                const RelayoutOptions& options = {});
  /// Writes into `out`, in its layout and dtype.
  void relayout_into(const DTensor& tensor, const DTensor& out,
                     const RelayoutOptions& options = {});
  void relayout_into(std::span<const DTensor> tensors, std::span<const DTensor> outs,
                     const RelayoutOptions& options = {});

  /// The whole tensor, dense, in the host memory of every process that holds a device of its mesh.
  Tensor gather(const DTensor& tensor);

  // The same for views, to which DTensors convert. A destination's other elements stay as they are.
  DTensor relayout(const View& view, const Layout& layout, const RelayoutOptions& options = {});
  std::vector<DTensor> relayout(std::span<const View> views, std::span<const Layout> layouts,
                                const RelayoutOptions& options = {});
  void relayout_into(const View& view, const View& out, const RelayoutOptions& options = {});
  void relayout_into(std::span<const View> views, std::span<const View> outs,
                     const RelayoutOptions& options = {});
  Tensor gather(const View& view);

  /// A dense copy, in the host's memory or in the tensor's own.
  Tensor copy(const Tensor& tensor, Memory memory, const Streams& streams = {});
  /// Likewise into `out`, which must have the same shape and not overlap it; casts to its dtype.
  void copy_into(const Tensor& tensor, const Tensor& out, const Streams& streams = {});

  /// Waits for all the GPU work that the library has queued, and for the peers' agreement on it.
  static void synchronize();

  DeviceStats stats() const;
  void reset_peak_memory();
  /// Drops the cached plans, and gives cached memory back to the system.
  void empty_cache();

 private:
  friend class Engine;
  std::unique_ptr<Engine> engine_;
};

/// The Device behind the free functions. It lives until the process ends.
Device& default_device();

/// What a relayout of a view would do; it moves nothing. `hosts` is as for the plan of one tensor.
Plan plan(const View& view, const Layout& layout, const PlanOptions& options = {},
          const std::vector<std::int32_t>& hosts = {});
Plan plan(const View& view, const View& out, const PlanOptions& options = {},
          const std::vector<std::int32_t>& hosts = {});
/// For a source of the shape and dtype of `out` that has not been made.
Plan plan(const Layout& layout, const View& out, const PlanOptions& options = {},
          const std::vector<std::int32_t>& hosts = {});

#pragma GCC visibility pop

}  // namespace shardmesh
