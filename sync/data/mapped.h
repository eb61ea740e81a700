#pragma once

// The two ends of the route CUDA_IPC, on which a reader maps its source's memory and copies from it
// with its own kernel.

#include <memory>
#include <vector>

#include "shardmesh/collectives/direct/mappings.h"
#include "shardmesh/sync/data/stock.h"

namespace shardmesh::sync {

class Lender {
 public:
  explicit Lender(int gpu);
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;

  /// Says in `answer` what the reader must map and unmap, and where the order's boxes are, unless
  /// it knows. Returns the pieces whose descriptors must follow.
  std::vector<Allocation> lend(const Stock& stock, const wire::Order& order, bool is_new,
                               wire::FromSource& answer);
  direct::Descriptor export_piece(const Allocation& piece) const;
  /// Says in `news` which allocations have been freed.
  void sweep(wire::FromSource& news);

 private:
  Memory memory_;
  std::unique_ptr<GpuSharing> sharing_;
  direct::Exports exports_;
  std::vector<direct::ExportPtr> in_use_;
  std::vector<Allocation> dropped_;  // That the reader has mapped, and is yet to hear of.
  bool stale_ = true;
};

class Borrower {
 public:
  explicit Borrower(int gpu) : sharing_(make_gpu_sharing(gpu)) {}

  /// Maps and unmaps as its Lender says. No work may be using the memory.
  void follow(const wire::FromSource& news,
              const std::function<direct::Descriptor()>& next_descriptor);

  /// The next box that `operands` describe, which has these sizes; drops it from them.
  Span next_span(std::span<const std::int64_t>& operands, const Dims& sizes) const;

 private:
  std::unique_ptr<GpuSharing> sharing_;
  direct::Imports imports_;
};

}  // namespace shardmesh::sync
