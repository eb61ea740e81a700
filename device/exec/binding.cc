#include "shardmesh/device/exec/binding.h"

#include "shardmesh/device/exec/executable.h"

namespace shardmesh {

std::shared_ptr<Buffer> SharedScratch::block(Memory memory, std::size_t number, std::int64_t bytes,
                                             const std::shared_ptr<Allocator>& allocator,
                                             const Queues& queues) {
  auto& [buffer, size] = blocks_[{memory, number}];
  if (size < bytes) {
    // Earlier bindings keep the old block, so it grows only once.
    const std::int64_t grown =
        buffer ? std::max(bytes, std::min(most_, kDefaultMaxScratch)) : bytes;
    buffer = std::make_shared<Buffer>(memory, grown, allocator, queues[memory]);
    bytes_ += size = grown;
  }
  return buffer;
}

Binding::Binding(const Executable& executable, std::span<const Request> requests,
                 Resources& resources, const Queues& queues, std::vector<DTensor>& results,
                 SharedScratch* shared)
    : shared_(shared) {
  bases_.reserve(executable.components().num_bases());
  bases_.push_back(nullptr);
  const auto add = [&](const DTensor& tensor, std::vector<Buffer*>& buffers) {
    for (const DTensor::Storage& storage : tensor.storage()) {
      bases_.push_back(storage.data);
      if (buffers.empty() || buffers.back() != storage.buffer.get()) {
        buffers.push_back(storage.buffer.get());
      }
    }
  };
  for (std::size_t t = 0; t < requests.size(); ++t) {
    for (const DTensor& tensor : requests[t].source.tensors) add(tensor, read_);
    for (const DTensor& tensor : requests[t].out.tensors) add(tensor, written_);
    if (const Recipe* recipe = executable.recipe(t)) {
      add(results.emplace_back(recipe->allocate(resources.allocator, queues)), written_);
    }
  }
  if (const Steps* steps = executable.steps()) stage(*steps, resources, queues);
}

void Binding::stage(const Steps& steps, Resources& resources, const Queues& queues) {
  for (std::size_t r = 0; r < steps.ranks().size(); ++r) {
    const Steps::LocalRank& rank = steps.ranks()[r];
    if (rank.scratch_bytes == 0) continue;
    scratch_.resize(steps.ranks().size());
    if (std::ssize(scratch_[r]) >= rank.scratch_bytes) continue;
    void* block = hold(rank.memory, rank.scratch_bytes, resources.allocator, queues);
    scratch_[r] = {static_cast<char*>(block), static_cast<std::size_t>(rank.scratch_bytes)};
  }
}

void* Binding::hold(Memory memory, std::int64_t bytes, const std::shared_ptr<Allocator>& allocator,
                    const Queues& queues) {
  const auto number = std::ranges::count(held_, memory, &Buffer::memory);
  held_.push_back(shared_ != nullptr
                      ? shared_->block(memory, number, bytes, allocator, queues)
                      : std::make_shared<Buffer>(memory, bytes, allocator, queues[memory]));
  written_.push_back(held_.back().get());
  scratch_bytes_ += bytes;
  return held_.back()->data();
}

std::span<void* const> Binding::bases_for(std::size_t rank) {
  bases_[kScratchBase] = rank < scratch_.size() ? scratch_[rank].data() : nullptr;
  return bases_;
}

void Binding::use(const Queues& queues) const {
  if (queues.gpus().empty()) return;
  for (Buffer* buffer : read_) buffer->use(queues[buffer->memory()], Access::kRead);
  for (Buffer* buffer : written_) buffer->use(queues[buffer->memory()], Access::kWrite);
}

void Binding::abandon() const {
  for (Buffer* buffer : read_) buffer->abandon();
  for (Buffer* buffer : written_) buffer->abandon();
}

}  // namespace shardmesh
