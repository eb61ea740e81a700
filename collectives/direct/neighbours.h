#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "shardmesh/collectives/direct/board.h"
#include "shardmesh/collectives/direct/doorway.h"
#include "shardmesh/collectives/direct/ring.h"

namespace shardmesh::direct {

/// The largest record between two members of a communicator that each have this many neighbours in
/// it. A process's rings for it take about 16 MiB in all, once they have been used.
std::int64_t largest_record(std::size_t neighbours);
/// The size of the segment that such a pair shares.
std::int64_t segment_bytes(std::size_t neighbours);

/// What this process shares with one other, for one communicator.
struct Neighbour {
  std::int32_t process = 0;
  std::string name;     ///< "rank 2".
  std::string awaited;  ///< For a timeout's message.
  pid_t pid = 0;
  std::shared_ptr<char> rings;
  Ring out;
  Ring in;

  // Only where their GPUs may share a pool.
  std::shared_ptr<Board> lent;      ///< With this process as the owner of the memory.
  std::shared_ptr<Board> borrowed;  ///< With this process as the launcher.
};

/// A communicator's link to the members that share host memory with this process.
class Neighbours final : public HostLink {
 public:
  /// `count` is how many there are.
  Neighbours(Standing& standing, Doorway& doorway, std::size_t count)
      : standing_(standing), doorway_(doorway), count_(count) {}

  Standing& standing() const { return standing_; }
  /// Gets a segment with those of `peers` that have none. Each of them must ask for this process.
  void open(std::span<const std::int32_t> peers);
  /// One that is open.
  Neighbour& operator[](std::int32_t process) { return all_.at(process); }
  /// Gives back the memory of the outgoing rings that are empty. They stay usable.
  void shrink();
  void close() { all_.clear(); }

  void greet(std::uint64_t fingerprint, std::span<const std::int32_t> peers) override;
  void exchange(std::span<const Wire> sends, std::span<const Wire> receives) override;

  /// The two halves of a greeting. `meanwhile` is called while the second waits.
  void say_call(Neighbour& to, std::uint64_t fingerprint);
  void expect_call(Neighbour& from, std::uint64_t fingerprint,
                   const std::function<void()>& meanwhile = nullptr);
  /// `exchange`, for one message.
  void write(Neighbour& to, const void* data, std::int64_t bytes);
  void read(Neighbour& from, void* data, std::int64_t bytes);

 private:
  void adopt(std::int32_t process, const Descriptor& segment);
  /// These move one record of a message, and return its size; or 0 if the ring is not ready.
  std::int64_t push(Neighbour& to, const char* data, std::int64_t bytes) const;
  std::int64_t pull(Neighbour& from, char* data, std::int64_t bytes) const;

  Standing& standing_;
  Doorway& doorway_;
  std::size_t count_;
  std::int64_t largest_record_ = largest_record(count_);
  std::map<std::int32_t, Neighbour> all_;
};

}  // namespace shardmesh::direct
