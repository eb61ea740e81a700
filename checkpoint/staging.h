#pragma once

#include <array>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/device/dtensor.h"
#include "shardmesh/device/exec/berth.h"
#include "shardmesh/device/exec/queues.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh::checkpoint {

/// The queues of the GPUs that hold the tensors, ordered after the tensors' earlier uses.
Queues queues_for(std::string_view operation, std::span<const DTensor> tensors,
                  const Streams& streams, Access access);

/// A host buffer that data passes through on its way to or from components. It is pinned if there
/// are GPUs among the queues, which must outlive it, as must the session.
class Staging {
 public:
  Staging(const Session& session, const Queues& queues)
      : queues_(queues), berth_(session, queues.any_gpu()) {}

  /// Waits for the copies so far, and returns room for at least `bytes`, with any content.
  char* reserve(std::int64_t bytes);
  /// Runs or queues copies between the buffer and components in `memory`.
  void copy(std::vector<BoxOp> copies, std::span<void* const> bases, Memory memory);
  void copy(std::vector<BoxOp> copies, const char* from, char* to, Memory memory) {
    copy(std::move(copies), std::array<void*, 2>{const_cast<char*>(from), to}, memory);
  }
  /// Notes that no more copies follow, so that `wait` need not wait for later work on the queues.
  void seal() { berth_.seal(); }
  void wait();

 private:
  const Queues& queues_;
  std::vector<std::unique_ptr<Program>> programs_;
  Berth berth_;
};

}  // namespace shardmesh::checkpoint
