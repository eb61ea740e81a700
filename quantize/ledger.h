#pragma once

#include <map>
#include <tuple>

#include "shardmesh/mesh/axis_set.h"
#include "shardmesh/quantize/conversion_plan.h"

namespace shardmesh::quantize {

/// Builds a ConversionPlan: it deals work to rounds, and finds room for it in scratch memory.
///
/// A *slab* is a staging that is cut like an operand, its *host*: each piece of the host has a run
/// of the slab, and the piece's replicas each hold that run. So the engine chooses among them as it
/// would among the host's.
class Ledger {
 public:
  /// Every reservation starts at a multiple of this many bytes.
  static constexpr std::int64_t kAlignment = 16;

  /// Room for a rectangle, row by row, on the replicas of one piece.
  struct Room {
    std::size_t slab;
    std::int64_t piece;
    std::int64_t first;  ///< Within the piece's run.
  };

  explicit Ledger(const ConversionInputs& inputs);

  /// Of the caller's operands.
  const Operand& operand(std::size_t tensor) const { return inputs_.operands[tensor]; }
  std::int64_t staging_budget() const { return inputs_.max_scratch / kStagingShare; }
  Round& round(std::size_t index);

  /// Later work goes to rounds after all that there are. Returns the first of those.
  std::size_t fence();
  /// The first round in which each rank has room for its `bytes`, which it takes.
  std::size_t book(const std::map<Rank, std::int64_t>& bytes);
  Room reserve(std::size_t round, std::size_t host, DType dtype, bool outbound,
               std::int64_t position, std::int64_t elements);
  /// Has the engine fill a room, or empty it. `regions` go from the other tensor's elements to the
  /// room's, counted from 0; for an outbound room, the other way.
  void ship(const Room& room, std::size_t other, const std::optional<Fill>& fill, Regions regions);

  /// The bytes that a table of `entries` on every device of `host` takes from the fullest rank.
  std::int64_t table_bytes(std::size_t host, std::int64_t entries) const;
  /// Adds such a table. A `pending` one is partial: its entries are the largest of all devices'.
  std::size_t add_table(std::size_t host, std::int64_t entries, bool pending);
  /// Later tables reuse the memory of those so far.
  void drop_tables() { table_bytes_.clear(); }

  ConversionPlan finish() &&;

 private:
  struct Consignment {
    Room room;
    std::size_t other;
    std::optional<Fill> fill;
    Regions regions;
  };
  struct Slab {
    std::size_t round;
    std::size_t host;
    DType dtype;
    bool outbound;
    std::vector<std::string> axes;
    AxisSet pieces;
    Dims sizes;
    std::vector<Consignment> consignments;
  };
  /// How far a rank has got.
  struct Cursor {
    std::size_t round = 0;
    std::int64_t bytes = 0;
  };

  std::size_t add_staging(std::size_t host, DType dtype);
  void close(std::size_t tensor, Slab& slab, std::map<Rank, std::int64_t>& used);

  const ConversionInputs& inputs_;
  ConversionPlan plan_;
  std::size_t first_round_ = 0;
  std::map<Rank, Cursor> cursors_;
  std::map<std::tuple<std::size_t, std::size_t, DType, bool>, std::size_t> slab_numbers_;
  std::map<std::size_t, Slab> slabs_;  // By operand number.
  std::map<Rank, std::int64_t> table_bytes_;
  std::map<Rank, std::int64_t> most_table_bytes_;  // The slabs lie after these.
};

}  // namespace shardmesh::quantize
