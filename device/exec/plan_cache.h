#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/lru_cache.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/options.h"

namespace shardmesh {

/// Compiled plans, bounded in number and in memory. The newest stays whatever its size, so that a
/// loop over one huge batch is planned once. It keeps no tensor's memory alive. Threads may share
/// it.
class PlanCache {
 public:
  struct Query {
    const Session& session;
    std::string_view operation;
    std::span<const Request> requests;
    const PlanOptions& options;
    bool pools_own_gpus;
    std::uint32_t settings = session.settings().version;

    std::uint64_t hash() const;
  };

  PlanCache(std::int64_t most_plans, std::int64_t most_bytes) : entries_(most_plans, most_bytes) {}

  /// Null on a miss. `Compiled` is Conversion if a request has a quantised end, or else Executable.
  template <class Compiled>
  std::shared_ptr<const Compiled> find(const Query& query) {
    return std::static_pointer_cast<const Compiled>(find_any(query));
  }
  template <class Compiled>
  void insert(const Query& query, const std::shared_ptr<Compiled>& compiled) {
    insert_any(query, compiled, compiled->cost());
  }
  void clear() { entries_.clear(); }
  void add_stats(DeviceStats& stats) const;

 private:
  /// An End, without its memory.
  struct Form {
    explicit Form(const End& end);
    bool matches(const End& end) const;

    std::vector<std::shared_ptr<const DTensorForm>> tensors;
    std::shared_ptr<const Mosaic> mosaic;
    std::vector<QuantizedFormat> formats;
  };
  struct Item {
    Form source;
    Form out;
    Layout layout;
    DType dtype;

    bool matches(const Request& other) const;
  };
  struct Entry {
    std::string operation;
    PlanOptions options;
    bool pools_own_gpus;
    std::uint32_t settings;
    std::vector<Item> items;
    const Session* session;  ///< What is compiled keeps it alive.
    std::shared_ptr<const void> compiled;
  };

  std::shared_ptr<const void> find_any(const Query& query);
  void insert_any(const Query& query, std::shared_ptr<const void> compiled, std::int64_t cost);

  LruCache<std::uint64_t, std::shared_ptr<const Entry>> entries_;  // By hash.
  std::atomic<std::int64_t> hits_ = 0;
  std::atomic<std::int64_t> misses_ = 0;
};

}  // namespace shardmesh
