#include "shardmesh/sync/data/stock.h"

#include <atomic>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::sync {

Stock::Stock(std::vector<Holding> holdings) : holdings_(std::move(holdings)) {
  static std::atomic<std::uint64_t> stamps{0};
  stamp_ = ++stamps;
  for (std::size_t h = 0; h < holdings_.size(); ++h) by_id_.emplace(id_of(holdings_[h].name), h);
}

void Stock::fill(const wire::Order& order, Memory memory,
                 const std::function<void(const wire::Order::Group&, Span)>& visit) const {
  const auto refuse = [] { throw CommunicationError("it does not hold what was ordered"); };
  for (const wire::Order::Group& group : order.groups()) {
    for (const std::uint64_t id : group.tensors()) {
      const auto found = by_id_.find(id);
      if (found == by_id_.end()) refuse();
      const auto& [name, shape, dtype, pieces] = holdings_[found->second];
      if (static_cast<std::size_t>(group.bounds_size()) != 2 * shape.size() * group.num_boxes())
        refuse();
      check_castable("the order", dtype, dtype_of(group.wire()));
      check_castable("the order", dtype, dtype_of(group.checked()));
      // Boxes tend to come in the order of the pieces, so each search starts where the last ended.
      std::size_t at = 0;
      for (std::size_t b = 0; b < group.num_boxes(); ++b) {
        const Extent box = extent_of(bounds_at(group.bounds(), b, shape.size()));
        for (std::size_t tried = 0;; at = (at + 1) % pieces.size()) {
          if (tried++ == pieces.size()) refuse();
          if (pieces[at].memory == memory && contains(pieces[at].extent, box)) break;
        }
        visit(group, pieces[at].span_of(box));
      }
    }
  }
}

void Snapshot::take(const Stock& live) {
  if (live.stamp() != live_stamp_) {
    live_stamp_ = 0;
    lay_out(live);
    live_stamp_ = live.stamp();
  }
  for (auto& entry : blocks_) entry.second.porter->run(entry.second.copies);
}

void Snapshot::lay_out(const Stock& live) {
  constexpr std::int64_t kAlignment = 256;
  // Tied weights are copied once.
  using Identity = std::tuple<const char*, Dims, Dims, DType>;
  const auto identity_of = [](const Piece& piece) {
    return Identity(piece.data, sizes_of(piece.extent), piece.strides, piece.dtype);
  };
  std::map<Identity, std::pair<std::int64_t, bool>> places;  // The offset; whether it is copied.
  std::map<Memory, std::int64_t> needed;
  for (const Holding& holding : live.holdings()) {
    for (const Piece& piece : holding.pieces) {
      std::int64_t& bytes = needed[piece.memory];
      if (places.try_emplace(identity_of(piece), bytes, false).second)
        bytes +=
            round_up(num_elements(sizes_of(piece.extent)) * size_of(holding.dtype), kAlignment);
    }
  }

  std::erase_if(blocks_, [&](const auto& entry) {
    return !needed.contains(entry.first) || needed[entry.first] != entry.second.bytes;
  });
  for (const auto& [memory, bytes] : needed) {
    if (!blocks_.contains(memory)) {
      Backend* const owner = &backend(memory);
      auto* const data = static_cast<char*>(owner->allocate(bytes));
      if (data == nullptr) {
        fail<OutOfMemory>(
            "a snapshot needs {} on {}; publish without one, or give the Publisher a narrower "
            "dtype",
            format_bytes(bytes), memory.to_string());
      }
      std::shared_ptr<char> block(data, [owner](char* same) { owner->free(same); });
      blocks_[memory] = {bytes, std::move(block), {}, Porter(memory, nullptr)};
    }
    blocks_[memory].copies = {};
  }

  std::vector<Holding> copied = live.holdings();
  for (Holding& holding : copied) {
    for (Piece& piece : holding.pieces) {
      Block& block = blocks_[piece.memory];
      auto& [offset, is_copied] = places[identity_of(piece)];
      const Span from = piece.span_of(piece.extent);
      piece.data = block.data.get() + offset;
      piece.dtype = holding.dtype;
      piece.strides = dense_operand({}, from.sizes, piece.dtype).strides;
      if (!std::exchange(is_copied, true)) block.copies.add(from, piece.span_of(piece.extent));
    }
  }
  stock_ = std::make_shared<const Stock>(std::move(copied));
}

}  // namespace shardmesh::sync
