#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "shardmesh/plan/placement.h"

namespace shardmesh {

/// The small pieces that pass one way between this rank and a peer in one exchange.
struct Bundle {
  Rank peer;
  std::int32_t channel;  ///< The exchange and the direction.
  std::int32_t pieces = 0;
  std::int32_t alignment = 1;
  std::int64_t bytes = 0;
  std::int64_t filled_to = -1;  ///< In staging memory, once it has a place there.
};

/// One round's bundles. A first pass `add`s each piece, and a second meets them again with `next`.
/// There may be one for every rank of the job, so the table is flat.
class Bundles {
 public:
  Bundle& add(std::int32_t channel, const Rank& peer) {
    if (2 * bundles_.size() >= table_.size()) grow();
    std::int32_t& index = find(channel, peer);
    if (index < 0) {
      index = static_cast<std::int32_t>(bundles_.size());
      bundles_.push_back({peer, channel});
    }
    order_.push_back(index);
    return bundles_[index];
  }

  Bundle& next() { return bundles_[order_[met_++]]; }

  void clear() {
    table_.clear();
    bundles_.clear();
    order_.clear();
    met_ = 0;
  }

 private:
  // Neighbouring processes get neighbouring places, which the cache likes.
  std::int32_t& find(std::int32_t channel, const Rank& peer) {
    constexpr std::uint32_t kScatter = 0x9e3779b1U;
    std::uint32_t place = 2 * static_cast<std::uint32_t>(peer.process) +
                          static_cast<std::uint32_t>(channel + 8 * peer.unit) * kScatter;
    for (;; place += kScatter) {
      std::int32_t& index = table_[place & (table_.size() - 1)];
      if (index < 0 || (bundles_[index].peer == peer && bundles_[index].channel == channel))
        return index;
    }
  }

  void grow() {
    table_.assign(std::max<std::size_t>(64, 8 * table_.size()), -1);
    std::int32_t index = 0;
    for (const Bundle& bundle : bundles_) find(bundle.channel, bundle.peer) = index++;
  }

  std::vector<std::int32_t> table_;  // Its size is a power of two.
  std::vector<Bundle> bundles_;
  std::vector<std::int32_t> order_;
  std::size_t met_ = 0;
};

}  // namespace shardmesh
