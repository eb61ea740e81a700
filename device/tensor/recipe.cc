#include "shardmesh/device/tensor/recipe.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

Recipe::Recipe(std::string_view operation, const Session& session, const Dims& shape, DType dtype,
               const Layout& layout) {
  constexpr std::int64_t kAlignment = 256;
  check_shape(operation, shape, dtype);
  layout.check_shape(operation, shape);
  if (!layout.partial().axes.empty()) check_reducible(operation, dtype, layout.partial().reduction);
  const auto bound = session.bind(operation, layout.mesh());
  std::vector<DTensorForm::Component> components;
  for (const std::int64_t position : bound->positions) {
    const Slot& slot = bound->placement[position];
    const Memory memory = session.memory_of(slot.rank);
    const std::size_t block =
        std::find(memories_.begin(), memories_.end(), memory) - memories_.begin();
    if (block == memories_.size()) {
      memories_.push_back(memory);
      block_bytes_.push_back(0);
    }
    const Dims shard = layout.shard_shape(shape, position);
    places_.push_back({block, block_bytes_[block]});
    // Never empty, since other libraries refuse a null pointer.
    block_bytes_[block] +=
        round_up(std::max<std::int64_t>(num_elements(shard) * size_of(dtype), 1), kAlignment);
    if (block_bytes_[block] > 2 * limits::kTensorBytes) {
      fail<OutOfMemory>("{}: the shards of shape {} overflow the memory of {}; check the shape",
                        operation, to_string(shape), memory.to_string());
    }
    components.push_back({{shard, dense_strides(shard), memory}, position, slot.index});
  }
  form_ = std::make_shared<const DTensorForm>(shape, dtype, layout, std::move(components));
}

DTensor Recipe::allocate(const std::shared_ptr<Allocator>& allocator, const Queues& queues) const {
  std::vector<DTensor::Storage> storage(places_.size());
  for (std::size_t block = 0; block < memories_.size(); ++block) {
    const auto buffer = std::make_shared<Buffer>(memories_[block], block_bytes_[block], allocator,
                                                 queues[memories_[block]]);
    for (std::size_t c = 0; c < places_.size(); ++c) {
      if (places_[c].block != block) continue;
      storage[c] = {buffer, static_cast<char*>(buffer->data()) + places_[c].offset};
    }
  }
  return {form_, std::move(storage)};
}

}  // namespace shardmesh
