#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shardmesh/sync/data/vats.h"

namespace shardmesh::sync {

/// A subscriber's tensors, checked. Names whose parts are the same memory are *tied*, and one of
/// them is enough.
class Destinations {
 public:
  /// Throws InvalidArgument.
  explicit Destinations(Parts parts);

  const Buffers& buffers() const { return buffers_; }

 private:
  friend class Wants;
  struct Tie {
    std::vector<const std::string*> names;
    std::vector<const Part*> parts;
    std::vector<std::vector<Piece>> pieces;  // By part. None if it is quantised.
  };

  Parts parts_;
  Buffers buffers_;
  std::vector<Tie> ties_;
};

/// What to read for some Destinations, which must outlive it, from one catalogue.
class Wants {
 public:
  Wants(const Destinations& destinations, const Catalogue& published, std::int64_t max_scratch);

  const std::vector<Want>& all() const { return wants_; }
  /// Those whose values will stay, with ascending, distinct names.
  std::vector<Holding> lasting() const;

  std::uint32_t num_rounds() const { return 1 + vats_->num_rounds(); }
  Vats& vats() { return *vats_; }
  /// Does what remains when all that a round wants has arrived.
  void finish(std::uint32_t round, const std::function<Porter&(Memory)>& porter_of);

 private:
  void add_plain(const std::string& name, const Part& part, const std::vector<Piece>& pieces);

  std::vector<Want> wants_;
  std::map<Memory, Copies> echoes_;  // To replicas in one memory, which are read once.
  std::optional<Vats> vats_;
};

}  // namespace shardmesh::sync
