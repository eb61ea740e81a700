#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <variant>
#include <vector>

#include "shardmesh/compat/tpu_cores.h"
#include "shardmesh/core/error.h"
#include "shardmesh/device/counters.h"
#include "shardmesh/device/defaults.h"
#include "shardmesh/device/device.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/sparse/sparse.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// Two kinds of caller's mistake in DTensorDevice::pack, under the names that TensorFlow gives
/// them.
class Unimplemented : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};
class Internal : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

class DTensorDevice;

/// A tensor that belongs to a DTensorDevice, and keeps it alive.
template <class Base>
struct Resident : Base {
  std::shared_ptr<DTensorDevice> device;
};

/// The result of a relayout that an asynchronous device has queued.
struct PendingDTensor {
  Dims shape;
  DType dtype;
  Layout layout;
  std::shared_ptr<DTensorDevice> device;
  Worker::Future future;

  /// Waits. Throws the device's first unreported failure up to this operation, or else its own.
  Resident<DTensor> result() const { return {future.get()[0], device}; }
};

/// TensorFlow's DTensor device: a Device of its own, with registered meshes, default placements,
/// an optional queue, and TPU core ids. Devices share none of these. Threads may share one.
class DTensorDevice : public std::enable_shared_from_this<DTensorDevice> {
 public:
  /// An asynchronous device runs relayouts on a thread of its own, in order. A caller that queues
  /// one more than `in_flight_limit` waits; 0 means no limit.
  static std::shared_ptr<DTensorDevice> allocate(std::string name, bool is_async = false,
                                                 std::int64_t in_flight_limit = 0);

  const std::string& name() const { return name_; }
  bool is_async() const { return worker_ != nullptr; }
  /// For every other operation. It is synchronous.
  Device& engine() const { return *engine_; }
  TpuCores& tpu_cores() { return tpu_cores_; }

  /// Its devices need not exist. With `is_host_mesh`, its CPU twin is added too.
  void add_mesh(const Mesh& mesh, bool is_host_mesh = false);
  /// Nothing goes back to the first mesh that was added.
  void set_default_mesh(std::optional<Mesh> mesh);
  void set_default_layout(std::optional<Layout> layout);
  /// From this thread's DefaultScope, or else the default layout, or else the default mesh.
  Layout default_layout(std::string_view operation, std::int64_t rank) const;

  /// Stricter than Device::pack: the mesh was added, and the components have one shape. Those in
  /// host memory are copied to a GPU mesh.
  Resident<DTensor> pack(std::vector<Tensor> components, const Layout& layout);
  Resident<SparseDTensor> pack_sparse(std::vector<SparseTensor> components, const Layout& layout);

  using Operand = std::variant<DTensor, PendingDTensor>;
  /// Pending if the device is asynchronous. Then every failure is left for a later wait, and the
  /// caller must not write to the tensor's memory until the result is ready.
  std::variant<Resident<DTensor>, PendingDTensor> relayout(const Operand& tensor,
                                                           const Layout& layout,
                                                           const RelayoutOptions& options = {});
  /// Waits for the queue and the GPUs, and throws the first failure that no wait has thrown.
  void synchronize();

  /// TensorFlow's counters that mean something here, then the engine's and the queue's.
  Counters stats() const;

 private:
  DTensorDevice() = default;
  /// Checks the components' descriptions, and returns the global shape.
  Dims check_pack(const std::vector<std::pair<Dims, DType>>& components,
                  const Layout& layout) const;
  void move_to_device(Tensor& tensor, const Mesh& mesh, std::size_t component) const;

  std::string name_;
  std::shared_ptr<Device> engine_ = std::make_shared<Device>();
  std::unique_ptr<Worker> worker_;
  TpuCores tpu_cores_;

  mutable std::mutex mutex_;
  std::unordered_set<Mesh> meshes_;
  std::optional<Mesh> first_mesh_;
  std::optional<Mesh> default_mesh_;
  std::optional<Layout> default_layout_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
