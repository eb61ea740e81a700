// The calls that save, and are done on return.

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/save/saving.h"
#include "shardmesh/checkpoint/state/tree.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {

void save_state(const std::string& directory, const State& state, const CheckpointOptions& options,
                Device& device) {
  using namespace checkpoint;  // NOLINT(google-build-using-namespace)
  const ProfilerRange range("save");
  Saving saving("save", directory, state, options, device);
  if (!saving.is_member()) return;
  const auto fetch = [&](std::span<Window> batch, std::int64_t buffer_bytes) {
    for (Window& window : batch)
      window.data = saving.source().fetch(saving.want(window), window.place, buffer_bytes);
    return saving.source().end_batch();
  };
  saving.write(fetch, options);
}

void save(const std::string& directory, const NamedTensors& tensors,
          const CheckpointOptions& options, Device& device) {
  save_state(directory, checkpoint::to_state(tensors), options, device);
}

template <>
void save<void>(const std::string& directory, const NamedViews& views,
                const CheckpointOptions& options, Device& device) {
  save_state(directory, checkpoint::to_state(views), options, device);
}

}  // namespace shardmesh
