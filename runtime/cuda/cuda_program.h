#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <vector>
#include "shardmesh/runtime/buffer.h"
#include "shardmesh/runtime/caching_allocator.h"
#include "shardmesh/runtime/cuda/cuda_queue.h"

namespace shardmesh::cuda {

/// Puts the kernel's tables on a GPU without waiting for the caller's streams.
class Uploader {
 public:
  /// Loads the kernel too. Throws Unavailable if the build has none for this GPU.
  explicit Uploader(int ordinal);

  int ordinal() const { return ordinal_; }
  bool kernel_starts_early() const { return starts_early_; }
  std::uint32_t blocks_ahead() const { return blocks_ahead_; }
  /// The parts lie end to end in the result.
  std::unique_ptr<Buffer> upload(std::initializer_list<std::span<const std::byte>> parts) const;

 private:
  int ordinal_;
  bool starts_early_ = false;
  std::uint32_t blocks_ahead_;
  std::shared_ptr<CudaQueue> queue_;
  std::shared_ptr<CachingAllocator> tables_ = std::make_shared<CachingAllocator>();
};

/// That of a GPU's backend.
const Uploader& uploader_of(int ordinal);

/// `Backend::compile`, for the GPU of `uploader`, which must outlive the program.
std::unique_ptr<Program> compile_program(const Uploader& uploader, std::vector<BoxOp> ops,
                                         std::span<void* const> bases, Pointers pointers);

}  // namespace shardmesh::cuda
