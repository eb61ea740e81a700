#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fork.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/options.h"

namespace shardmesh {

class Executable;

/// Compiled plans, bounded in number and in memory; the least recently used go first. It keeps no
/// tensor's memory alive. Threads may share it.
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

  PlanCache(std::int64_t most_plans, std::int64_t most_bytes)
      : most_plans_(most_plans), most_bytes_(most_bytes) {}

  /// Null on a miss.
  std::shared_ptr<const Executable> find(const Query& query);
  void insert(const Query& query, std::shared_ptr<const Executable> executable);
  void clear();
  void add_stats(DeviceStats& stats) const;

 private:
  /// An End, without its memory.
  struct Form {
    explicit Form(const End& end);
    bool matches(const End& end) const;

    std::vector<std::shared_ptr<const DTensorForm>> tensors;
    std::shared_ptr<const Mosaic> mosaic;
  };
  struct Item {
    Form source;
    Form out;
    Layout layout;
    DType dtype;

    bool matches(const Request& other) const;
  };
  struct Entry {
    std::uint64_t hash;
    std::string operation;
    PlanOptions options;
    bool pools_own_gpus;
    std::uint32_t settings;
    std::vector<Item> items;
    std::shared_ptr<const Executable> executable;
  };
  void evict(std::list<Entry>::iterator entry, std::list<Entry>& evicted);

  std::int64_t most_plans_;
  std::int64_t most_bytes_;
  mutable ShortMutex mutex_;
  std::list<Entry> by_age_;
  std::unordered_map<std::uint64_t, std::list<Entry>::iterator> by_hash_;
  std::int64_t bytes_ = 0;
  std::int64_t hits_ = 0;
  std::int64_t misses_ = 0;
};

}  // namespace shardmesh
