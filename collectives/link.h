#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "shardmesh/plan/schedule.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {

/// A way for bytes to get from one process to another.
enum class LinkKind : std::uint8_t {
  kInPlace,       ///< The peer reads this process's host memory where it lies.
  kSharedMemory,  ///< Through a ring that both have mapped.
  kCudaIpc,       ///< One kernel addresses the GPU memory of both.
  kGpuWindow,     ///< Likewise, through a small buffer, for memory that cannot be exported.
  kNccl,
  kMpi,
  kGloo,
  kStore,
  kNone,
};
inline constexpr int kNumLinkKinds = static_cast<int>(LinkKind::kNone);

/// "shared_memory", "nccl".
std::string_view name(LinkKind kind);

/// The bytes of tensors that this process has sent over a kind of link.
std::int64_t bytes_carried(LinkKind kind);
void count_carried(LinkKind kind, std::int64_t bytes);

/// One end of a message, with its pointer. Between two ends, sends match receives in order.
struct Wire {
  std::int32_t peer;  ///< A process; or a GPU, for the link within one process.
  void* data;
  std::int64_t bytes;
  Queue* queue = nullptr;  ///< Null for host memory.
  std::int32_t gpu = 0;    ///< This end's, for the link within one process.
};

/// Moves messages. On the host it returns when the data has arrived, and on a GPU when the work is
/// queued. It serves one call at a time.
class Link {
 public:
  virtual ~Link() = default;
  virtual void exchange(std::span<const Wire> sends, std::span<const Wire> receives) = 0;
};

/// A link between processes' host memory. Each communicator has its own, so one that fails in
/// mid-call spoils nothing for the others.
class HostLink : public Link {
 public:
  /// Returns when `peers`, the members that this link serves, are known to have made the same
  /// calls, whose fingerprint this is.
  virtual void greet(std::uint64_t fingerprint, std::span<const std::int32_t> peers) = 0;
};

/// A library's own collectives.
class Collectives {
 public:
  virtual ~Collectives() = default;
  virtual void collective(const CollectiveCall& call, const void* input, void* output,
                          Queue* queue) = 0;
};

}  // namespace shardmesh
