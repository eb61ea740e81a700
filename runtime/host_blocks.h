#pragma once

#include <cstdint>
#include <memory>

/// Host memory for the library's own buffers.
namespace shardmesh {

/// Not initialised, so the system gives it only the pages that get used.
inline std::shared_ptr<char> allocate_pageable(std::int64_t bytes) {
  return {static_cast<char*>(::operator new(bytes)), [](char* block) { ::operator delete(block); }};
}

/// Page-locked host memory, which every GPU's copies and kernels can use at the same address.
/// `ordinal` is a GPU that the process uses anyway. Keep the memory until queued work is done with
/// it. Throws OutOfMemory.
std::shared_ptr<char> allocate_pinned(int ordinal, std::int64_t bytes);

/// Likewise, but up to 256 MiB of such blocks are kept for the next borrower of as many bytes.
/// Pinning takes far longer than a copy.
std::shared_ptr<char> borrow_pinned(int ordinal, std::int64_t bytes);
void free_idle_pinned();

/// Whether a GPU's copies reach these bytes without the processor's help.
bool is_pinned(int ordinal, const char* start, std::int64_t bytes);

}  // namespace shardmesh
