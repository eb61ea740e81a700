#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardmesh/mesh/mesh.h"

#pragma GCC visibility push(default)
namespace shardmesh {

enum class DeviceKind : std::uint8_t { kCpu, kGpu };

/// One memory: a process's host memory, or one physical GPU. Boxes within a rank are copied
/// directly; boxes between ranks travel as messages.
struct Rank {
  std::int32_t process = 0;
  DeviceKind kind = DeviceKind::kCpu;
  std::int32_t unit = 0;  ///< Tells a process's GPUs apart.

  auto operator<=>(const Rank&) const = default;
};

/// Where one logical device is. Sorting slots puts near ones side by side.
struct Slot {
  std::int32_t host = 0;  ///< Negative for a position that takes no part.
  Rank rank;
  std::int32_t index = 0;  ///< The number in the device's name.
  std::int32_t copy = 0;   ///< Tells apart the listings of a name that a mesh has twice.

  bool present() const { return host >= 0; }
  auto operator<=>(const Slot&) const = default;
};

/// One process of a job.
struct Client {
  std::string job = "localhost";
  std::int32_t task = 0;
  std::int32_t host = 0;
  bool has_gpu = false;
};

/// What a mesh's device names refer to. The default is a lone process.
struct Topology {
  std::vector<Client> clients = {Client{}};  ///< By process number; a job's tasks are in order.
  std::int32_t self = 0;
  /// Logical GPU i is in rank `i % gpu_ranks` of its process. With 0, each is a rank of its own.
  std::int32_t gpu_ranks = 0;

  /// Whether a process number is one of `clients`. Binding makes up others for unknown names.
  bool knows(std::int32_t process) const { return process < std::ssize(clients); }
  /// The number of a job's processes; 0 if it has not joined.
  int size_of(std::string_view job) const;
};

/// A mesh bound to a topology: the slot at each position. It is the same in every process, which
/// the mesh is not. Immutable, cheap to copy, and safe to share between threads.
class Placement {
 public:
  explicit Placement(std::vector<Slot> slots);

  /// Local devices are this process's whatever their names say. Remote ones are found by name,
  /// or else by id, taking each process to hold an equal, consecutive share.
  static Placement bind(const Mesh& mesh, const Topology& topology = {});

  std::int64_t size() const { return std::ssize(slots()); }
  const std::vector<Slot>& slots() const { return data_->slots; }
  const Slot& operator[](std::int64_t position) const { return slots()[position]; }
  std::optional<std::int64_t> find(const Slot& slot) const;
  /// Ascending. Takes logarithmic time.
  std::vector<std::int64_t> positions_in(const Rank& rank) const;

  /// The ranks of the present positions, by host.
  const std::vector<Rank>& ranks() const { return data_->ranks; }
  std::int64_t num_present() const { return std::ssize(data_->by_slot); }
  std::int64_t num_hosts() const { return data_->num_hosts; }
  std::int64_t most_positions_per_rank() const { return data_->most_positions_per_rank; }
  std::int64_t most_ranks_per_host() const { return data_->most_ranks_per_host; }

  /// With only the positions of one process present.
  Placement only_process(std::int32_t process) const;

  std::uint64_t hash() const { return data_->hash; }
  bool operator==(const Placement& other) const {
    return data_ == other.data_ || (hash() == other.hash() && slots() == other.slots());
  }

 private:
  struct Data {
    std::vector<Slot> slots;
    std::vector<std::int32_t> by_slot;  // The present positions, sorted by their slots.
    std::vector<std::int32_t> by_rank;  // The same, sorted by rank and then by position.
    std::vector<Rank> ranks;
    std::int64_t num_hosts = 0;
    std::int64_t most_positions_per_rank = 0;
    std::int64_t most_ranks_per_host = 0;
    std::uint64_t hash = 0;
  };
  std::shared_ptr<const Data> data_;
};

/// For planning a job that is not running: makes every device of the two placements a process of
/// its own. `hosts` numbers each device's host, in the order of the devices' names; if it is
/// shorter, each entry stands for an equal, consecutive share.
std::pair<Placement, Placement> spread_over_hosts(const Placement& from, const Placement& to,
                                                  const std::vector<std::int32_t>& hosts);

/// Likewise for any number of placements, in place.
void spread_over_hosts(const std::vector<Placement*>& placements,
                       const std::vector<std::int32_t>& hosts);

}  // namespace shardmesh
#pragma GCC visibility pop
