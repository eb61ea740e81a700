#include "shardmesh/runtime/cuda/cuda_program.h"

#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/cuda/box_kernel.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh::cuda {
namespace {

class CudaProgram final : public Program {
 public:
  CudaProgram(const Uploader& uploader, box::Table table, std::span<void* const> bases,
              Pointers pointers)
      : uploader_(uploader), shared_bytes_(table.shared_bytes) {
    // The kernel gets only the bases that the table uses, or none if they are embedded.
    std::map<std::int32_t, std::int32_t> renumbered;
    for (box::View& view : table.views) {
      if (pointers == Pointers::kFixed) {
        view.offset += reinterpret_cast<std::intptr_t>(bases[view.base]);
        view.base = 0;
        continue;
      }
      const auto [entry, added] = renumbered.try_emplace(view.base, std::ssize(used_bases_));
      if (added) used_bases_.push_back(view.base);
      view.base = entry->second;
    }
    const auto strips = std::as_bytes(std::span(table.strips));
    const auto jobs = std::as_bytes(std::span(table.jobs));
    const auto views = std::as_bytes(std::span(table.views));
    table_ = uploader.upload({strips, jobs, views, std::as_bytes(std::span(table.columns))});
    const char* start = static_cast<const char*>(table_->data());
    launch_.grid = table.grid;
    launch_.blocks_ahead = uploader.blocks_ahead();
    launch_.strips = reinterpret_cast<const box::Strip*>(start);
    launch_.jobs = reinterpret_cast<const box::Job*>(start + strips.size());
    launch_.views = reinterpret_cast<const box::View*>(start + strips.size() + jobs.size());
    launch_.columns = reinterpret_cast<const box::Column*>(launch_.views + table.views.size());
  }

  void run(std::span<void* const> bases, const QueuePtr& queue,
           const std::uint32_t* guard) const override {
    box::Launch launch = launch_;
    launch.guard = guard;
    const auto gather = [&](char** out) {
      for (const std::int64_t base : used_bases_) *out++ = static_cast<char*>(bases[base]);
    };
    std::unique_ptr<Buffer> far;
    if (used_bases_.size() <= box::kNearBases) {
      gather(launch.near_bases);
    } else {
      std::vector<char*> pointers(used_bases_.size());
      gather(pointers.data());
      far = uploader_.upload({std::as_bytes(std::span(pointers))});
      far->use(queue, Access::kRead);
      launch.far_bases = static_cast<char* const*>(far->data());
    }
    table_->use(queue, Access::kRead);
    const DeviceScope scope(uploader_.ordinal());
    check(box::launch_kernel(launch, shared_bytes_, uploader_.kernel_starts_early(),
                             stream_of(queue)),
          "the launch of the box kernel");
    if (far) queue->mark();
  }

 private:
  const Uploader& uploader_;
  std::uint32_t shared_bytes_;
  std::vector<std::int64_t> used_bases_;
  std::unique_ptr<Buffer> table_;
  box::Launch launch_{};
};

/// In thread blocks: far enough to hide the memory's latency, and near enough that the cache still
/// has the lines. The best distance grows with the bandwidth: about 220 at an H100's 3.4 TB/s, and
/// 350 to 450 at an H200's 4.8.
std::uint32_t prefetch_distance(int ordinal) {
  constexpr double kBlocksForEachTerabyte = 75;
  int kilohertz = 0;
  int bits = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal),
        "the memory clock");
  check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, ordinal), "the bus width");
  const double terabytes_each_second = 2 * 1e3 * kilohertz * bits / 8 / 1e12;
  return static_cast<std::uint32_t>(kBlocksForEachTerabyte * terabytes_each_second);
}

}  // namespace

Uploader::Uploader(int ordinal)
    : ordinal_(ordinal),
      blocks_ahead_(prefetch_distance(ordinal)),
      queue_(CudaQueue::create(ordinal)) {
  const DeviceScope scope(ordinal);
  if (const cudaError_t status = box::load_kernels(starts_early_); status != cudaSuccess) {
    fail<Unavailable>(
        "GPU {} cannot load this build's kernels ({}); rebuild with CUDAARCHS set "
        "to its compute capability, 80 or more",
        ordinal, cudaGetErrorString(status));
  }
}

std::unique_ptr<Buffer> Uploader::upload(
    std::initializer_list<std::span<const std::byte>> parts) const {
  std::vector<std::byte> bytes;
  for (const auto part : parts) bytes.insert(bytes.end(), part.begin(), part.end());
  auto buffer = std::make_unique<Buffer>(Memory::gpu(ordinal_), bytes.size(), tables_, queue_);
  const DeviceScope scope(ordinal_);
  const OutsideCapture outside;
  check(cudaMemcpyAsync(buffer->data(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                        queue_->handle()),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(queue_->handle()), "cudaStreamSynchronize");
  return buffer;
}

std::unique_ptr<Program> compile_program(const Uploader& uploader, std::vector<BoxOp> ops,
                                         std::span<void* const> bases, Pointers pointers) {
  return std::make_unique<CudaProgram>(uploader, box::make_table(std::move(ops), bases), bases,
                                       pointers);
}

}  // namespace shardmesh::cuda
