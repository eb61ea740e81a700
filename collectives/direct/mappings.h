#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/runtime/sharing.h"

/// Which of one process's GPU allocations another has mapped. The owner decides, and says so in
/// notices over the pair's socket; the launcher only follows them. Threads may not share these.
namespace shardmesh::direct {

struct Notice {
  enum class Kind : std::uint64_t { kOpen, kDrop };  // NOLINT(performance-enum-size)

  Kind kind;
  std::uint64_t after_posts;  ///< It holds once the launcher has served this many of the owner's.
  Allocation allocation;
  GpuSharing::Handle handle;  ///< For a whole allocation; a piece comes with a descriptor.
};

/// One of this process's allocations that launchers may have mapped.
struct Export {
  Allocation allocation;
  GpuSharing::Handle handle;
  std::vector<std::int32_t> mapped_by;
  std::uint64_t last_use = 0;
  bool dropped = false;
};
using ExportPtr = std::shared_ptr<Export>;

/// The owner's side. It keeps exports until their memory is freed, or until there are too many; one
/// that is held elsewhere too does not go for that.
class Exports {
 public:
  /// The most whole allocations. A piece, which is far smaller, counts as a sixteenth.
  static constexpr std::int64_t kMost = 512;

  /// `on_drop` must tell the launchers.
  Exports(const GpuSharing& sharing, std::function<void(const Export&)> on_drop)
      : sharing_(sharing), on_drop_(std::move(on_drop)) {}

  /// Appends the exports that cover some bytes. Returns false, and appends none, if they cannot be
  /// exported.
  bool cover(std::uintptr_t start, std::int64_t bytes, std::vector<ExportPtr>& out);
  bool is_mapped(std::uintptr_t address) const { return sharing_.find(address).id != 0; }
  /// Whether it has not been freed, even if other memory now has its address.
  bool is_alive(const Export& shared) const {
    return !shared.dropped && sharing_.find(shared.allocation.start).id == shared.allocation.id;
  }
  /// Drops the exports whose memory has been freed, which no allocator reports.
  void sweep();
  /// Drops those unused for longest, if there are too many.
  void trim();

 private:
  using ByStart = std::map<std::uintptr_t, ExportPtr>;

  ExportPtr find_or_add(const Allocation& allocation);
  ByStart::iterator drop(ByStart::iterator entry);

  const GpuSharing& sharing_;
  std::function<void(const Export&)> on_drop_;
  ByStart by_start_;
  std::int64_t weight_ = 0;
  std::uint64_t uses_ = 0;
};

/// The launcher's side, for one owner.
class Imports {
 public:
  /// `close_dropped` must come first if it has any, since the new memory may be at their addresses.
  void open(const GpuSharing& sharing, const Notice& notice, const Descriptor& descriptor);
  void drop(const Allocation& allocation);
  void drop_all();

  bool has_dropped() const { return !dropped_.empty(); }
  /// No queued work may use them any more.
  void close_dropped() { dropped_.clear(); }

  /// Where an address of the owner's is in this process; null if it is not mapped.
  char* translate(std::uintptr_t address) const;
  /// With those that are dropped, and not yet closed.
  std::size_t size() const { return by_start_.size() + dropped_.size(); }

 private:
  struct Mapping {
    std::int64_t bytes;
    std::shared_ptr<char> range;  // Outlives the piece that is mapped into it.
    std::shared_ptr<char> start;
  };

  std::map<std::uintptr_t, Mapping> by_start_;
  /// Each of the owner's reserved ranges has a twin here, so pieces that adjoin there do here too.
  std::map<std::pair<std::uintptr_t, std::int64_t>, std::weak_ptr<char>> ranges_;
  std::vector<Mapping> dropped_;
};

}  // namespace shardmesh::direct
