#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// What the driver knows of an address on a GPU.
struct Allocation {
  enum class Kind : std::uint8_t {
    kPrivate,  ///< No other process can map it: a stream-ordered pool's, managed, or freed.
    kWhole,    ///< From cudaMalloc.
    kPiece,    ///< Mapped into a reserved range, as PyTorch's expandable segments are.
  };

  Kind kind = Kind::kPrivate;
  std::uint64_t id = 0;  ///< Never reused in this process; 0 where nothing is mapped.
  std::uintptr_t start = 0;
  std::int64_t bytes = 0;
  std::uintptr_t range_start = 0;  ///< Of a piece's reserved range.
  std::int64_t range_bytes = 0;
};

/// A stream's access to a 64-bit flag in host memory. It writes only the low half, so a host that
/// sets the high half ends every wait on the flag, for good.
struct FlagOp {
  enum class Kind : std::uint8_t { kWrite, kAwait };

  Kind kind;
  void* flag;           ///< As the GPU addresses it.
  std::uint32_t value;  ///< A wait is for this or more.
};

/// The flags of one peer, as the GPU addresses them, for `GpuSharing::gate`.
struct GateFlags {
  std::uint32_t* broken;
  std::uint32_t* to_clear;  ///< These two may be null.
  std::uint32_t* to_set;
};
inline constexpr std::size_t kMostGateFlags = 64;

/// The driver's means of sharing one GPU's memory and ordering its work with other processes.
/// Dropping a result undoes it, and may wait for the GPU. Failures throw DeviceError.
class GpuSharing {
 public:
  using Handle = std::array<char, 64>;

  virtual ~GpuSharing() = default;

  /// Takes a fraction of a microsecond.
  virtual Allocation find(std::uintptr_t address) const = 0;
  /// Nothing if the driver refuses.
  virtual std::optional<Handle> export_whole(const Allocation& whole) const = 0;
  /// A file descriptor, which the caller closes.
  virtual int export_piece(const Allocation& piece) const = 0;

  virtual std::shared_ptr<char> open_whole(const Handle& handle) const = 0;
  virtual std::shared_ptr<char> reserve(std::int64_t bytes) const = 0;
  /// Maps a piece at an address inside a range from `reserve`. No queued work may be using it when
  /// it is dropped.
  virtual std::shared_ptr<char> open_piece(int descriptor, char* at, std::int64_t bytes) const = 0;
  /// Lets this GPU's kernels use another GPU's `kWhole` memory of this process.
  virtual void reach(int other_gpu) const = 0;

  /// The GPU's address for whole pages of host memory.
  virtual std::shared_ptr<char> expose(void* host, std::int64_t bytes) const = 0;
  virtual void queue_flags(std::span<const FlagOp> ops, const QueuePtr& queue) const = 0;
  /// Queues a kernel that zeroes each `to_clear`, sets each `to_set` to 1, and then looks at each
  /// `broken`. If one is not 0, it sets them all to 1, and `guard` too.
  virtual void gate(std::span<const GateFlags> peers, std::uint32_t* guard,
                    const QueuePtr& queue) const = 0;
  /// A zero in the GPU's memory, for `Program::run`, that lasts as long as this object. Threads
  /// must take turns.
  virtual std::uint32_t* new_guard() = 0;
};

/// Throws Unavailable for a GPU that cannot be used.
std::unique_ptr<GpuSharing> make_gpu_sharing(int ordinal);

}  // namespace shardmesh
