#include <algorithm>

#include "shardmesh/generate/work.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/cuda/cuda_queue.h"

namespace shardmesh {
namespace {

constexpr unsigned kThreads = 128;
constexpr unsigned kWarp = 32;

/// It travels as the kernel's argument, so nothing is uploaded first.
struct Launch {
  static constexpr std::size_t kMostBoxes = 32;

  Generator generator;
  unsigned slots_per_warp;
  GeneratedBox boxes[kMostBoxes];
};
static_assert(sizeof(Launch) <= 4096);

/// A warp takes consecutive slots, so it seldom has to find a row.
template <class Distribution>
__global__ void __launch_bounds__(kThreads) generate_kernel(const __grid_constant__ Launch launch) {
  const generation::Slots<Distribution> slots(launch.boxes[blockIdx.y]);
  const std::uint64_t warp = std::uint64_t{blockIdx.x} * (kThreads / kWarp) + threadIdx.x / kWarp;
  const std::uint64_t stop = std::min((warp + 1) * launch.slots_per_warp, slots.size());
  for (std::uint64_t at = warp * launch.slots_per_warp + threadIdx.x % kWarp; at < stop;) {
    const std::uint64_t row = at < slots.per_row() ? 0 : at / slots.per_row();
    at += kWarp * slots.template write_some<kWarp>(launch.generator, slots.row(row),
                                                   at - row * slots.per_row(),
                                                   static_cast<unsigned>(stop - at));
  }
}

template <class Distribution>
cudaError_t launch_boxes(const Generator& generator, std::span<const GeneratedBox> boxes,
                         cudaStream_t stream) {
  Launch launch{generator, 0, {}};
  std::copy(boxes.begin(), boxes.end(), launch.boxes);
  std::uint64_t most = 0;
  for (const GeneratedBox& box : boxes) {
    most = std::max(most, generation::Slots<Distribution>(box).size());
  }
  // Long enough to forget the cost of finding a row, once there are warps enough for the GPU.
  constexpr std::uint64_t kEnoughThreads = 1 << 19;
  constexpr std::uint64_t kMostTurns = 32;
  const std::uint64_t turns =
      std::clamp<std::uint64_t>(most * boxes.size() / kEnoughThreads, 1, kMostTurns);
  launch.slots_per_warp = static_cast<unsigned>(turns * kWarp);
  const std::uint64_t blocks = (most + turns * kThreads - 1) / (turns * kThreads);
  const dim3 grid(static_cast<unsigned>(blocks), static_cast<unsigned>(boxes.size()));
  void* arguments[] = {&launch};
  return cudaLaunchKernel(generate_kernel<Distribution>, grid, kThreads, arguments, 0, stream);
}

}  // namespace

std::int64_t generate_on_gpu(const Generator& generator, std::span<const GeneratedBox> boxes,
                             int ordinal, const QueuePtr& queue) {
  const cuda::DeviceScope scope(ordinal);
  std::int64_t launches = 0;
  for (; !boxes.empty(); ++launches) {
    const auto some = boxes.first(std::min(boxes.size(), Launch::kMostBoxes));
    generation::visit_distribution(generator, [&](auto distribution) {
      cuda::check(launch_boxes<decltype(distribution)>(generator, some, cuda::stream_of(queue)),
                  "the launch of the generating kernel");
    });
    boxes = boxes.subspan(some.size());
  }
  return launches;
}

}  // namespace shardmesh
