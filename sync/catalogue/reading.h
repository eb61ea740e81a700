#pragma once

// Which shelf a subscribing process takes each of its boxes from. It plans alone, and does no I/O.

#include <cstdint>
#include <span>
#include <vector>

#include "shardmesh/sync/catalogue/holdings.h"

namespace shardmesh::sync {

/// What is read in one *round*: round 0 fills plain tensors, and the later ones fill staging.
struct Want {
  Holding holding;
  std::uint32_t round = 0;
};

/// All that passes from one shelf to one of the subscriber's memories.
struct Errand {
  /// The same boxes of tensors that lie alike on both sides.
  struct Group {
    std::size_t kind;                                   ///< In `Reading::kinds`.
    std::vector<std::pair<std::size_t, Extent>> boxes;  ///< With the piece that each lies in.
  };

  std::size_t catalogue;
  int shelf;
  Memory memory;
  std::vector<Group> groups;
};

struct Reading {
  /// Wants that are planned as one.
  struct Kind {
    std::vector<std::size_t> wants;
    std::vector<std::uint64_t> ids;
    std::uint32_t round;
    DType published;
    DType wire;     ///< The narrower end's, unless that would skip a rounding.
    DType checked;  ///< One in which both ends can compute the same bytes.
  };

  std::vector<Kind> kinds;
  std::vector<Errand> errands;  ///< The publisher's come first.

  wire::Order order_for(const Errand& errand) const;
  std::int64_t bytes_of(const Errand& errand) const;
};

struct Reader {
  std::string host;
  /// Readers with consecutive turns take different replicas, and start at different shelves.
  std::uint64_t turn = 0;
};

/// The first catalogue is the publisher's, and any others are those of the reader's neighbours. It
/// prefers the publisher's shelves on its own host, then the neighbours', and then the rest.
///
/// Throws InvalidArgument, listing the tensors that are missing, differ or have gaps.
Reading plan_reading(std::span<const Want> wants, std::span<const Catalogue* const> catalogues,
                     const Reader& reader);

}  // namespace shardmesh::sync
