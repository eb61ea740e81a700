#pragma once

#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "shardmesh/core/fork.h"

namespace shardmesh {

/// Keeps the values used last, up to a number and a total cost. Threads may share it. Values are
/// made and destroyed with no lock held, so two threads may both make one.
template <class Key, class Value, class Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity, std::int64_t most_cost = 0)
      : capacity_(capacity), most_cost_(most_cost) {}

  std::optional<Value> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return std::nullopt;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  /// Returns the value that the cache now holds, which is the earlier one if there is one. Without
  /// `evict`, it may grow past its capacity until a later insertion.
  Value insert(Key key, Value value, bool evict = true) {
    Entries evicted;
    const std::lock_guard lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) return found->second->value;
    add({std::move(key), value, 0});
    if (evict) shrink(evicted);
    return value;
  }

  /// Takes the place of any earlier value. The newest stays whatever its cost.
  void replace(Key key, Value value, std::int64_t cost) {
    Entries evicted;
    const std::lock_guard lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) remove(found->second, evicted);
    add({std::move(key), std::move(value), cost});
    shrink(evicted);
  }

  /// The cached value, or else that of `make()`. A failure is not cached.
  template <class Make>
  Value get(const Key& key, Make make) {
    if (std::optional<Value> found = find(key)) return *std::move(found);
    return insert(key, make());
  }

  void clear() {
    Entries evicted;
    const std::lock_guard lock(mutex_);
    while (!entries_.empty()) remove(entries_.begin(), evicted);
  }

  std::size_t size() const {
    const std::lock_guard lock(mutex_);
    return entries_.size();
  }

 private:
  struct Entry {
    Key key;
    Value value;
    std::int64_t cost;
  };
  using Entries = std::list<Entry>;
  using KeyRef = std::reference_wrapper<const Key>;

  void add(Entry entry) {
    entries_.push_front(std::move(entry));
    index_.emplace(entries_.front().key, entries_.begin());
    cost_ += entries_.front().cost;
  }

  /// The caller destroys `evicted` after it has released the lock.
  void remove(typename Entries::iterator entry, Entries& evicted) {
    cost_ -= entry->cost;
    index_.erase(entry->key);
    evicted.splice(evicted.end(), entries_, entry);
  }

  void shrink(Entries& evicted) {
    while (entries_.size() > capacity_ || (cost_ > most_cost_ && entries_.size() > 1))
      remove(std::prev(entries_.end()), evicted);
  }

  std::size_t capacity_;
  std::int64_t most_cost_;
  mutable ShortMutex mutex_;
  Entries entries_;  // The latest first.
  std::unordered_map<KeyRef, typename Entries::iterator, Hash, std::equal_to<Key>> index_;
  std::int64_t cost_ = 0;
};

}  // namespace shardmesh
