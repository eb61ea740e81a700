#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/plan/schedule.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh::direct {

class Neighbours;

/// One stage's offers and intakes, between the host memory of neighbours. Threads may share it.
///
/// A large offer with long rows is read where it lies: its owner sends only the addresses, and
/// waits until the reader is done. Any other is copied, and cast, straight from the component into
/// the pair's ring, a *chunk* at a time; the reader's op takes each chunk there as its operand.
class Flow {
 public:
  Flow() = default;
  Flow(std::vector<Offer> offers, std::vector<Intake> intakes, std::int64_t largest_record);

  bool empty() const { return lanes_.empty(); }
  std::size_t size() const { return offers_.size() + intakes_.size(); }
  std::int64_t bytes_sent() const { return bytes_sent_; }
  /// The peers that it sends to.
  std::int64_t num_customers() const;

  /// Returns when this process has all its results, and nobody reads its memory any more. It calls
  /// `own_work` once, when no peer is left waiting for it.
  void run(Neighbours& neighbours, std::span<void* const> bases,
           const std::function<void()>& own_work) const;

 private:
  /// Ops over a whole box, of which `part` is run. Operand i of them all has base i.
  struct Piece {
    std::vector<BoxOp> ops;
    std::vector<std::int32_t> bases;  ///< By operand: the real one; negative in a ring.
    Range part;
    std::int64_t element_bytes;      ///< In a ring.
    std::int64_t chunk;              ///< Elements.
    bool is_large;                   ///< Then a header says whether it is read in place.
    std::unique_ptr<Program> whole;  ///< If it is one chunk.
  };
  struct Outgoing : Piece {
    bool suits_reading;
  };
  struct Incoming : Piece {
    struct Feed {
      std::size_t lane;
      std::vector<std::size_t> sources;
    };
    std::vector<Feed> feeds;
  };
  /// What passes to and from one peer, in order.
  struct Lane {
    std::int32_t peer;
    std::vector<std::size_t> offers;
    std::vector<std::size_t> intakes;
  };
  class Run;

  void prepare(Piece& piece, std::int64_t operands, std::int64_t largest_record) const;

  std::vector<Outgoing> offers_;
  std::vector<Incoming> intakes_;
  std::vector<Lane> lanes_;
  std::int64_t bytes_sent_ = 0;
  std::int64_t bytes_written_ = 0;
};

}  // namespace shardmesh::direct
