#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "shardmesh/device/creation.h"
#include "shardmesh/device/worker.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// Turns batches of whole arrays, which every process can read, into DTensors. It reads only the
/// local shards and sends nothing. While the caller works on one batch, a thread and a GPU stream
/// of its own copy the next ones to their devices.
///
/// The source is called on the caller's thread, and only after the previous batch has been copied,
/// so it may reuse its memory. One thread at a time may use the iterator.
class DistributedIterator {
 public:
  /// An array that is read shard by shard, such as one in a file.
  struct LazyArray {
    Dims shape;
    DType dtype;
    ShardReader read;
  };
  using Element = std::variant<Tensor, LazyArray>;
  /// Returns nothing at the end.
  using Source = std::function<std::optional<std::vector<Element>>()>;

  /// It keeps `prefetch` batches ahead of the caller. `device` must outlive its copies.
  explicit DistributedIterator(Source source, std::int64_t prefetch = 2,
                               Device& device = default_device());

  /// One for each element of a batch. Until it is called, this thread's default applies. Batches
  /// that are already prefetched get a relayout, so every process calls it at the same point.
  void set_element_layouts(std::vector<Layout> layouts);

  /// The next batch, or nothing at the end. A std::exception, from the source or a copy, is thrown
  /// in the turn of its batch, and later calls go on with the batch after it.
  std::optional<std::vector<DTensor>> next();

  /// The batches that have been read and not yet returned.
  std::int64_t num_prefetched() const { return std::ssize(ahead_); }

 private:
  using Prefetched = std::variant<Worker::Future, std::exception_ptr>;

  Worker::Future start_copy(const std::vector<Element>& elements);
  void fill();

  Source source_;  // Null after the end.
  std::int64_t prefetch_;
  Device& device_;
  std::optional<std::vector<Layout>> layouts_;
  std::deque<Prefetched> ahead_;
  Worker worker_{Worker::Order::kFree};
};

}  // namespace shardmesh
#pragma GCC visibility pop
