#pragma once

#include <atomic>
#include <cstdint>

#include "shardmesh/core/shape.h"

namespace shardmesh::direct {

/// One end of a queue of records in shared memory, from one process to one other. Both know each
/// record's size, so none is stored. A record is contiguous, and at most a quarter of the ring.
class Ring {
 public:
  /// Shared. Zeroed memory is an empty ring.
  struct State {
    alignas(128) std::atomic<std::int64_t> written;
    alignas(128) std::atomic<std::int64_t> read;
    /// From the reader: that it can read the writer's memory in place, and how often it could not.
    alignas(128) std::atomic<bool> reads_in_place;
    std::atomic<std::int64_t> refusals;
    /// From the writer: that it has left a call early, so memory that it pointed to is not valid.
    std::atomic<bool> withdrawn;
  };

  Ring() = default;
  Ring(State* state, char* data, std::int64_t capacity)
      : state_(state), data_(data), capacity_(capacity) {}

  State& state() const { return *state_; }

  /// For the writer: room for the next record, or null if there is none yet.
  char* reserve(std::int64_t bytes) {
    char* record = place(bytes);
    if (end_ - seen_ > capacity_) seen_ = state_->read.load(std::memory_order_acquire);
    return end_ - seen_ > capacity_ ? nullptr : record;
  }
  void commit() { state_->written.store(at_ = end_, std::memory_order_release); }
  char* data() const { return data_; }
  std::int64_t capacity() const { return capacity_; }
  bool drained() const { return state_->read.load(std::memory_order_acquire) == at_; }

  /// For the reader: the next record, or null if it has not come.
  char* peek(std::int64_t bytes) {
    char* record = place(bytes);
    if (seen_ < end_) seen_ = state_->written.load(std::memory_order_acquire);
    return seen_ < end_ ? nullptr : record;
  }
  void consume() { state_->read.store(at_ = end_, std::memory_order_release); }

 private:
  /// A record that would wrap starts at the beginning instead. The capacity is a power of two.
  char* place(std::int64_t bytes) {
    constexpr std::int64_t kLine = 64;
    const std::int64_t offset = at_ & (capacity_ - 1);
    const std::int64_t size = round_up(bytes, kLine);
    const bool wraps = offset + size > capacity_;
    end_ = at_ + (wraps ? capacity_ - offset : 0) + size;
    return data_ + (wraps ? 0 : offset);
  }

  State* state_ = nullptr;
  char* data_ = nullptr;
  std::int64_t capacity_ = 0;
  std::int64_t at_ = 0;    // This end's place, in bytes since the start.
  std::int64_t end_ = 0;   // Of the record in hand.
  std::int64_t seen_ = 0;  // The other end's place, when it was last read.
};

}  // namespace shardmesh::direct
