#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/device/exec/queues.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/exec/resources.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

class Executable;
class Steps;

/// Staging memory for bindings that never run at once.
class SharedScratch {
 public:
  /// No binding needs more than `most` bytes in one block.
  explicit SharedScratch(std::int64_t most) : most_(most) {}

  /// The block that a binding has as its `number`th in `memory`.
  std::shared_ptr<Buffer> block(Memory memory, std::size_t number, std::int64_t bytes,
                                const std::shared_ptr<Allocator>& allocator, const Queues& queues);
  /// Of all blocks that it has given out.
  std::int64_t bytes() const { return bytes_; }

 private:
  std::int64_t most_;
  std::map<std::pair<Memory, std::size_t>, std::pair<std::shared_ptr<Buffer>, std::int64_t>>
      blocks_;
  std::int64_t bytes_ = 0;
};

/// The memory of a run: the base pointers, and the buffers behind them.
class Binding {
 public:
  /// Allocates the results that are not given, and appends those to `results`.
  Binding(const Executable& executable, std::span<const Request> requests, Resources& resources,
          const Queues& queues, std::vector<DTensor>& results, SharedScratch* shared = nullptr);

  /// Allocates the staging memory that `steps` need, unless it has enough already.
  void stage(const Steps& steps, Resources& resources, const Queues& queues);
  /// Allocates memory that lasts as long as the binding, and counts as staging memory.
  void* hold(Memory memory, std::int64_t bytes, const std::shared_ptr<Allocator>& allocator,
             const Queues& queues);
  std::int64_t scratch_bytes() const { return scratch_bytes_; }

  /// The scratch's, each request's sources and destinations, and then those of a launcher's peers.
  std::vector<void*>& bases() { return bases_; }
  /// With the scratch of one of the steps' ranks.
  std::span<void* const> bases_for(std::size_t rank);
  void* pointer(std::size_t rank, Address address) {
    return static_cast<char*>(bases_for(rank)[address.base]) + address.offset;
  }

  /// Orders the coming work after the earlier uses of each buffer.
  void use(const Queues& queues) const;
  /// `Buffer::abandon`, for each.
  void abandon() const;

 private:
  std::vector<void*> bases_;
  std::vector<Buffer*> read_;
  std::vector<Buffer*> written_;
  SharedScratch* shared_;
  std::vector<std::shared_ptr<Buffer>> held_;
  std::vector<std::span<char>> scratch_;  // By rank.
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace shardmesh
