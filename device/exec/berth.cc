#include "shardmesh/device/exec/berth.h"

#include <bit>
#include <mutex>

#include "shardmesh/core/contains.h"
#include "shardmesh/runtime/host_blocks.h"

namespace shardmesh {
namespace {

/// For a buffer that a GPU may still use, when waiting for it has failed.
void never_free(std::shared_ptr<char> buffer) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<char>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(buffer));
}

}  // namespace

Berth::~Berth() {
  try {
    wait();
  } catch (...) {
    never_free(std::move(buffer_));
  }
}

char* Berth::reserve(std::int64_t bytes) {
  wait();
  if (bytes <= capacity_) return buffer_.get();
  buffer_.reset();
  capacity_ = 0;
  const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
  buffer_ = gpu_ ? borrow_pinned(*gpu_, size) : allocate_pageable(size);
  capacity_ = size;
  return buffer_.get();
}

void Berth::use(const QueuePtr& queue) {
  if (!contains(unsealed_, queue)) unsealed_.push_back(queue);
}

void Berth::seal() {
  for (; !unsealed_.empty(); unsealed_.pop_back()) {
    unsealed_.back()->mark();
    markers_.push_back(unsealed_.back()->marker());
  }
}

void Berth::wait() {
  seal();
  for (; !markers_.empty(); markers_.pop_back()) session_.wait(*markers_.back());
}

}  // namespace shardmesh
