#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/shape.h"

#pragma GCC visibility push(default)
namespace shardmesh {

struct MeshAxis {
  std::string name;
  std::int64_t size = 1;

  bool operator==(const MeshAxis&) const = default;
};

/// The content of a Mesh, field for field as TensorFlow stores it. Unchecked until it is given to
/// Mesh's constructor.
struct MeshFields {
  std::string name;
  std::vector<MeshAxis> axes;
  std::vector<std::int64_t> global_device_ids;
  std::vector<std::string> global_devices;  ///< Empty, or one for each global id.
  std::vector<std::int64_t> local_device_ids;
  std::vector<std::string> local_devices;  ///< One for each local id.
  bool use_xla_spmd = false;               ///< Carried; has no effect.
  std::string single_device;               ///< If set, all else is empty.

  bool operator==(const MeshFields&) const = default;
};

/// Devices arranged along named axes, as seen from one process. Immutable, cheap to copy, and safe
/// to share between threads.
///
/// A *position* is a row-major index into the mesh. The device with the k-th lowest id has
/// position k.
class Mesh {
 public:
  /// The empty mesh, which has no devices.
  Mesh();
  /// The one validator behind every other way to make a mesh. Throws InvalidArgument.
  explicit Mesh(MeshFields fields);

  /// Devices 0 to n-1 of one type, all in this process. Does not check that they exist.
  static Mesh local(std::vector<MeshAxis> axes, std::string_view device_type = "CPU");
  /// The named devices, all in this process, in position order.
  static Mesh local(std::vector<MeshAxis> axes, const std::vector<std::string>& devices,
                    std::string name = "");
  static Mesh on_single_device(std::string device);
  /// Reads TensorFlow's text form or the short form ("x=2,y=4"). Throws ParseError.
  static Mesh parse(std::string_view text);

  /// The product of the sizes. Throws InvalidArgument if the axes cannot make a mesh.
  static std::int64_t checked_size(const std::vector<MeshAxis>& axes);

  const MeshFields& fields() const;
  const std::string& name() const { return fields().name; }
  const std::vector<MeshAxis>& axes() const { return fields().axes; }
  std::vector<std::string> dim_names() const;
  Dims shape() const;
  /// The number of global ids: 0 for the empty mesh and for a single device, as in TensorFlow.
  std::int64_t size() const { return std::ssize(fields().global_device_ids); }

  std::optional<int> find_axis(std::string_view axis) const;
  bool contains_dim(std::string_view axis) const { return find_axis(axis).has_value(); }
  /// Throws InvalidArgument for an unknown axis, as `dim_size` does.
  int axis_index(std::string_view axis) const;
  std::int64_t dim_size(std::string_view axis) const { return axes()[axis_index(axis)].size; }
  /// The coordinate of `position` on each axis.
  Dims device_location(std::int64_t position) const;

  const std::vector<std::int64_t>& global_device_ids() const { return fields().global_device_ids; }
  const std::vector<std::string>& global_devices() const { return fields().global_devices; }
  const std::vector<std::int64_t>& local_device_ids() const { return fields().local_device_ids; }
  const std::vector<std::string>& local_devices() const { return fields().local_devices; }
  const std::string& single_device() const { return fields().single_device; }
  std::int64_t num_local_devices() const { return std::ssize(local_devices()); }
  std::int64_t min_global_device_id() const;
  /// "CPU", "GPU" and so on, as spelt; empty if no device is named.
  const std::string& device_type() const;
  bool use_xla_spmd() const { return fields().use_xla_spmd; }
  bool is_single_device() const { return !single_device().empty(); }
  bool is_empty() const { return num_positions() == 0; }
  /// Whether it has devices, none of them in this process.
  bool is_remote() const { return size() > 0 && local_devices().empty(); }
  /// The same arrangement on the CPUs of the same processes.
  Mesh host_mesh() const;

  /// `size()`, but 1 for a single device.
  std::int64_t num_positions() const { return is_single_device() ? 1 : size(); }
  /// The position of each local device, which is the order of a tensor's components.
  const std::vector<std::int64_t>& local_positions() const;
  /// The id at a position; 0 for a single device.
  std::int64_t id_at(std::int64_t position) const;
  /// The name of the device at a position; empty for a remote device that is not named.
  std::string_view device_at(std::int64_t position) const;

  /// TensorFlow's text form.
  std::string to_string() const;
  /// "x=2,y=4" or "x=2,y=4@GPU". A mesh that this cannot spell gives its full text in quotes.
  std::string to_short_string() const;
  /// Always short, for messages: leaves out the name, the ids and any irregular devices.
  std::string summary() const;

  std::uint64_t hash() const;
  bool operator==(const Mesh& other) const;

 private:
  struct Data;
  void check_position(std::int64_t position) const;

  std::shared_ptr<const Data> data_;
};

}  // namespace shardmesh
#pragma GCC visibility pop

template <>
struct std::hash<shardmesh::Mesh> {
  std::size_t operator()(const shardmesh::Mesh& mesh) const { return mesh.hash(); }
};
