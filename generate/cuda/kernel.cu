#include <algorithm>

#include "shardmesh/generate/work.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/cuda/cuda_queue.h"

namespace shardmesh {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kSlotsPerThread = 4;
constexpr unsigned kSlotsPerBlock = kThreads * kSlotsPerThread;
constexpr std::uint64_t kMostBlocks = std::uint64_t{1} << 20;

/// It travels as the kernel's argument, so nothing is uploaded first.
struct Launch {
  static constexpr std::size_t kMostBoxes = 32;

  Generator generator;
  GeneratedBox boxes[kMostBoxes];
};
static_assert(sizeof(Launch) <= 4096);

template <class Distribution>
__global__ void __launch_bounds__(kThreads) generate_kernel(const __grid_constant__ Launch launch) {
  const generation::Slots<Distribution> slots(launch.boxes[blockIdx.y]);
  const std::uint64_t size = slots.size();
  const std::uint64_t stride = std::uint64_t{gridDim.x} * kThreads;
  for (std::uint64_t at = std::uint64_t{blockIdx.x} * kThreads + threadIdx.x; at < size;
       at += stride) {
    const std::uint64_t row = at < slots.per_row() ? 0 : at / slots.per_row();
    slots.write(launch.generator, slots.row(row), at - row * slots.per_row());
  }
}

template <class Distribution>
cudaError_t launch_boxes(const Generator& generator, std::span<const GeneratedBox> boxes,
                         cudaStream_t stream) {
  Launch launch{generator, {}};
  std::copy(boxes.begin(), boxes.end(), launch.boxes);
  std::uint64_t most = 0;
  for (const GeneratedBox& box : boxes) {
    most = std::max(most, generation::Slots<Distribution>(box).size());
  }
  const std::uint64_t blocks = std::min((most + kSlotsPerBlock - 1) / kSlotsPerBlock, kMostBlocks);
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
