#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "shardmesh/sync/data/porter.h"

namespace shardmesh::sync {

/// Holdings that orders can be filled from. It owns none of their memory. Immutable.
class Stock {
 public:
  /// The names ascend, and are distinct.
  explicit Stock(std::vector<Holding> holdings);

  const std::vector<Holding>& holdings() const { return holdings_; }
  /// No other stock of this process has had it.
  std::uint64_t stamp() const { return stamp_; }

  /// Calls `visit` with each of the order's boxes in turn. Throws CommunicationError for one that
  /// is not in `memory`.
  void fill(const wire::Order& order, Memory memory,
            const std::function<void(const wire::Order::Group&, Span)>& visit) const;

 private:
  std::vector<Holding> holdings_;
  std::unordered_map<std::uint64_t, std::size_t> by_id_;
  std::uint64_t stamp_;
};

/// A dense copy of a stock, in its published dtypes and in the same memories.
class Snapshot {
 public:
  /// Returns when the copy is made. It reuses its memory if it can. Throws OutOfMemory.
  void take(const Stock& live);
  const std::shared_ptr<const Stock>& stock() const { return stock_; }

 private:
  struct Block {
    std::int64_t bytes = 0;
    std::shared_ptr<char> data;
    Copies copies;
    std::optional<Porter> porter;
  };

  void lay_out(const Stock& live);

  std::map<Memory, Block> blocks_;
  std::uint64_t live_stamp_ = 0;
  std::shared_ptr<const Stock> stock_;
};

}  // namespace shardmesh::sync
