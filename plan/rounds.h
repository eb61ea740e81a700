#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/plan/move.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// A piece of a task of at least this many bytes is a message of its own, sent in place where it
/// is contiguous and otherwise staged once for all peers. Smaller ones share a message per peer.
inline constexpr std::int64_t kOwnMessageBytes = std::int64_t{256} << 10;
/// Messages start on this boundary in staging memory, where the cap leaves room.
inline constexpr std::int64_t kStagingAlignment = 256;

/// The most that any one rank can have to stage for a Move, in closed form.
struct StagingBound {
  double bytes = 0;
  double pieces = 0;  ///< Each may be rounded up and padded.
  double element_size = 1;
};

StagingBound staging_bound(const Move& move);

/// What a round does of one tensor: of every task, part `part` of `parts`.
struct Share {
  std::size_t tensor;
  std::int64_t part = 0;
  std::int64_t parts = 1;
  /// Whether there is room to cut on kCutGrain and to align messages.
  bool roomy = true;
};

/// How a batch is divided to keep staging under a cap, alike on every rank. An immutable value.
class Rounds {
 public:
  Rounds() = default;
  /// What holds one element for each peer, in every tensor. `cap` must be no less.
  static double least_cap(std::span<const StagingBound> tensors);
  Rounds(std::span<const StagingBound> tensors, std::int64_t cap, bool may_overlap);

  std::int64_t size() const { return size_; }
  /// 2 if even and odd rounds each have half of the cap, so that they can overlap; else 1.
  int lanes() const { return lanes_; }
  /// Whether the rounds are so many and so small that a list of them would outweigh the data. They
  /// are then made as they are needed, and have one lane.
  bool are_slight() const { return slight_; }
  /// What no round stages more than.
  std::int64_t cap() const { return cap_; }
  std::vector<Share> operator[](std::int64_t round) const;

 private:
  /// Whole tensors that share one round, or one tensor over several.
  struct Run {
    std::int64_t first_round;
    std::size_t first_tensor;
    std::size_t num_tensors;
    std::int64_t parts;
    bool roomy;
  };
  void divide(std::span<const StagingBound> tensors, double cap);

  std::vector<Run> runs_;
  std::int64_t size_ = 0;
  std::int64_t cap_ = 0;
  int lanes_ = 1;
  bool slight_ = false;
};

}  // namespace shardmesh
#pragma GCC visibility pop
