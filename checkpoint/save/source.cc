#include "shardmesh/checkpoint/save/source.h"

#include <algorithm>
#include <utility>

#include "shardmesh/core/fail.h"

namespace shardmesh::checkpoint {

Source::Source(std::string_view operation, std::vector<DTensor> tensors, const Streams& streams)
    : operation_(operation),
      tensors_(std::move(tensors)),
      queues_(queues_for(operation, tensors_, streams, Access::kRead)),
      staging_{Staging(*session_, queues_), Staging(*session_, queues_)} {}

std::pair<Tensor, std::vector<BoxOp>> Source::plan(const Want& want) const {
  const DTensor& tensor = tensors_[want.tensor];
  const auto& components = tensor.form()->components;
  const auto found =
      std::ranges::find(components, want.position, &DTensorForm::Component::position);
  if (found == components.end()) {
    fail("{}: a tensor lacks its component at position {}; make tensors after initialize",
         operation_, want.position);
  }
  const Portion held{tensor.layout().shard_ranges(tensor.shape(), want.position), tensor.dtype(),
                     found->form.strides};
  std::vector<BoxOp> parts;
  for (const BoxOp& copy : copies_between(held, want.portion))
    append_window(copy, CopyEnd::kDestination, want.bytes, parts);
  return {tensor.component(found - components.begin()), std::move(parts)};
}

const char* Source::fetch(const Want& want, std::int64_t place, std::int64_t buffer_bytes) {
  auto [component, parts] = plan(want);
  const char* from = static_cast<const char*>(component.data());
  if (!component.memory().is_gpu() && is_one_run(parts))
    return from + parts[0].sources[0].address.offset;
  if (buffer_ == nullptr) buffer_ = staging_[turn_].reserve(buffer_bytes);
  staging_[turn_].copy(std::move(parts), from, buffer_ + place, component.memory());
  return buffer_ + place;
}

Arrival Source::end_batch() {
  buffer_ = nullptr;
  if (!gpu()) return {};
  Staging& staging = staging_[std::exchange(turn_, 1 - turn_)];
  staging.seal();
  return [&staging] { staging.wait(); };
}

void Source::copy(const Want& want, char* to) {
  auto [component, parts] = plan(want);
  staging_[turn_].copy(std::move(parts), static_cast<const char*>(component.data()), to,
                       component.memory());
}

void Source::wait() {
  buffer_ = nullptr;
  staging_[turn_].wait();
}

std::optional<int> Source::gpu() const { return queues_.any_gpu(); }

}  // namespace shardmesh::checkpoint
