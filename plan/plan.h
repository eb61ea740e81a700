#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/core/error.h"
#include "shardmesh/plan/move.h"
#include "shardmesh/plan/native.h"
#include "shardmesh/plan/rounds.h"
#include "shardmesh/plan/traffic.h"

#pragma GCC visibility push(default)
namespace shardmesh {

inline constexpr std::int64_t kDefaultMaxScratch = std::int64_t{256} << 20;

/// Every process that takes part in an operation must pass the same.
struct PlanOptions {
  /// A hard cap on each rank's staging memory, in bytes. Unset, it is kDefaultMaxScratch.
  std::optional<std::int64_t> max_scratch;
  /// Whether NCCL's or MPI's own collective runs where the plan is exactly one.
  bool native_collectives = true;
  /// Lets native reductions round in 16-bit floats and leave replicas unequal in the last bits.
  bool fast_reductions = false;
  /// Goes into the fingerprint only: anything else that ranks must agree on, such as a hash of the
  /// tensors' names.
  std::uint64_t label = 0;
  /// The tensors' names, which `label` must cover. Only the error for ranks that differ reads them.
  std::shared_ptr<const std::vector<std::string>> names;

  bool operator==(const PlanOptions& other) const {
    return max_scratch == other.max_scratch && native_collectives == other.native_collectives &&
           fast_reductions == other.fast_reductions && label == other.label;
  }
};

/// Sets `label` and `names`, so that ranks disagree if their names do. With none it does nothing.
void name_tensors(PlanOptions& options, std::vector<std::string> names);

/// How a batch of tensors moves: the part that all ranks share. A rank's own part is a Schedule.
/// Needs no device, and owns only its description. Immutable, and safe to share between threads.
class Plan {
 public:
  /// Throws InvalidArgument, naming `operation`, for a Move that cannot be made.
  explicit Plan(const std::vector<Move>& moves, const PlanOptions& options = {},
                std::string_view operation = "plan");

  std::size_t num_tensors() const { return move_index_.size(); }
  const Move& move(std::size_t tensor) const { return moves_[move_index_.at(tensor)]; }
  /// Equal moves share their planning: this numbers the distinct ones.
  std::size_t move_index(std::size_t tensor) const { return move_index_[tensor]; }
  const PlanOptions& options() const { return options_; }
  const Rounds& rounds() const { return rounds_; }
  const std::optional<NativeCollective>& native() const { return native_; }
  /// The smallest `max_scratch` that it could have had.
  std::int64_t least_scratch() const { return least_scratch_; }
  /// All ranks that hold or need something, sorted.
  const std::vector<Rank>& ranks() const { return ranks_; }
  /// Equal in two processes exactly when their plans are, but for a chance of 2^-64.
  std::uint64_t fingerprint() const { return fingerprint_; }
  /// One line.
  std::string summary() const;

  // These cover every rank, so they take time in proportion to all devices' transfers.

  Traffic traffic(std::size_t tensor = 0) const { return count_traffic(move(tensor)); }
  /// Of all the moves. Its lists have the positions of each distinct placement in turn.
  Traffic total_traffic() const;
  struct Survey {
    std::int64_t scratch_bytes = 0;  ///< The most that any rank stages, with dense components.
    std::vector<std::string> steps;  ///< The stages in words, summed over ranks and rounds.
  };
  Survey survey() const;
  std::int64_t scratch_bytes() const { return survey().scratch_bytes; }
  std::vector<std::string> steps() const { return survey().steps; }
  std::string to_string() const;

 private:
  std::vector<StagingBound> share_moves(const std::vector<Move>& moves, std::string_view operation);

  PlanOptions options_;
  std::vector<Move> moves_;
  std::vector<std::size_t> move_index_;
  std::vector<Rank> ranks_;
  std::uint64_t fingerprint_ = 0;
  std::int64_t least_scratch_ = 0;
  std::optional<NativeCollective> native_;
  Rounds rounds_;
};

class TooLittleScratch : public InvalidArgument {
 public:
  TooLittleScratch(const std::string& message, std::int64_t least)
      : InvalidArgument(message), least_(least) {}

  /// The cap that the message suggests.
  std::int64_t least() const { return least_; }

 private:
  std::int64_t least_;
};

/// Throws TooLittleScratch, naming `operation`, if `cap` is below `least`.
void check_scratch(std::string_view operation, std::int64_t cap, std::int64_t least);

/// Plans one tensor. With `hosts`, as spread_over_hosts takes them, each device is a process.
Plan plan(const Dims& shape, DType dtype, const Layout& from, const Layout& to,
          const PlanOptions& options = {}, const std::vector<std::int32_t>& hosts = {},
          const Topology& topology = {});

}  // namespace shardmesh
#pragma GCC visibility pop
