#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "shardmesh/collectives/direct/board.h"
#include "shardmesh/collectives/direct/ring.h"
#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/link_map.h"

namespace shardmesh::direct {

/// The largest record between two processes that each have this many neighbours. A process's rings
/// take about 16 MiB in all, once they have been used.
std::int64_t largest_record(std::size_t neighbours);
/// The size of the segment that such a pair shares.
std::int64_t segment_bytes(std::size_t neighbours);

/// What this process shares with one other.
struct Neighbour {
  std::string name;     ///< "rank 2".
  std::string awaited;  ///< For a timeout's message.
  pid_t pid = 0;
  std::shared_ptr<char> rings;
  Ring out;
  Ring in;

  // Only where their GPUs may share a pool.
  Socket socket;
  std::shared_ptr<Board> lent;      ///< With this process as the owner of the memory.
  std::shared_ptr<Board> borrowed;  ///< With this process as the launcher.
};

/// The link to the processes that share host memory with this one. Calls that have no neighbour in
/// common may run at once.
class Neighbours final : public HostLink {
 public:
  /// Returns when this process has a segment with each. They prove themselves with `secret`.
  Neighbours(std::shared_ptr<Monitor> monitor, const LinkMap& map, const Socket& listener,
             std::uint64_t secret);

  Monitor& monitor() const { return *monitor_; }
  Neighbour& operator[](std::int32_t process) { return all_.at(process); }
  std::map<std::int32_t, Neighbour>& all() { return all_; }

  void greet(const Operation& operation, std::span<const std::int32_t> peers) override;
  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override;

  /// The two halves of a greeting. `meanwhile` is called while the second waits.
  void say_call(Neighbour& to, const Operation& operation);
  void expect_call(Neighbour& from, const Operation& operation,
                   const std::function<void()>& meanwhile = nullptr);
  /// `exchange`, for one message.
  void write(Neighbour& to, const void* data, std::int64_t bytes);
  void read(Neighbour& from, void* data, std::int64_t bytes);

 private:
  void adopt(std::int32_t process, Socket socket, const Descriptor& segment, const LinkMap& map);
  /// These move one record of a message, and return its size; or 0 if the ring is not ready.
  std::int64_t push(Neighbour& to, const char* data, std::int64_t bytes) const;
  std::int64_t pull(Neighbour& from, char* data, std::int64_t bytes) const;

  std::shared_ptr<Monitor> monitor_;
  std::int64_t largest_record_;
  std::map<std::int32_t, Neighbour> all_;
};

}  // namespace shardmesh::direct
