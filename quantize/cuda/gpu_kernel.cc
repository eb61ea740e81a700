#include <map>

#include "shardmesh/quantize/cuda/tiling.h"
#include "shardmesh/quantize/kernel.h"
#include "shardmesh/runtime/cuda/context.h"
#include "shardmesh/runtime/cuda/cuda_program.h"

namespace shardmesh::quantize {
namespace {

/// One launch for each method and element that the tasks use, all from one table.
class GpuKernel final : public Kernel {
 public:
  GpuKernel(int ordinal, const Tasks& all) : ordinal_(ordinal) {
    std::map<const void*, std::vector<TiledTask>> by_kernel;
    for (const Task& task : all.tasks) {
      const TiledTask tiled = tile(task, all.ports.data() + task.first_port);
      by_kernel[kernel_for(tiled.method, tiled.element)].push_back(tiled);
    }
    std::vector<TiledTask> tasks;
    std::vector<std::uint32_t> ends;
    for (const auto& [kernel, own] : by_kernel) {
      parts_.push_back({kernel, tasks.size()});
      for (const TiledTask& task : own) {
        if (parts_.back().groups + task.num_groups() > INT32_MAX)
          parts_.push_back({kernel, tasks.size()});
        Part& part = parts_.back();
        part.groups += task.num_groups();
        ++part.launch.num_tasks;
        tasks.push_back(task);
        ends.push_back(static_cast<std::uint32_t>(part.groups));
      }
    }
    table_ = cuda::uploader_of(ordinal).upload({std::as_bytes(std::span(tasks)),
                                                std::as_bytes(std::span(all.ports)),
                                                std::as_bytes(std::span(ends))});
    const auto* const gpu_tasks = static_cast<const TiledTask*>(table_->data());
    const auto* const gpu_ports = reinterpret_cast<const Port*>(gpu_tasks + tasks.size());
    const auto* const gpu_ends =
        reinterpret_cast<const std::uint32_t*>(gpu_ports + all.ports.size());
    for (Part& part : parts_)
      part.launch = {gpu_tasks + part.first, gpu_ends + part.first, part.launch.num_tasks,
                     gpu_ports};
  }

  int run(const QueuePtr& queue) const override {
    const cuda::DeviceScope scope(ordinal_);
    table_->use(queue, Access::kRead);
    for (const Part& part : parts_) {
      Launch launch = part.launch;
      void* argument = &launch;
      cuda::check(cudaLaunchKernel(part.kernel, dim3(static_cast<unsigned>(part.groups)),
                                   dim3(kThreads), &argument, 0, cuda::stream_of(queue)),
                  "cudaLaunchKernel");
    }
    return static_cast<int>(parts_.size());
  }

 private:
  struct Part {
    const void* kernel;
    std::size_t first;
    std::int64_t groups = 0;
    Launch launch{};
  };

  int ordinal_;
  std::vector<Part> parts_;
  std::unique_ptr<Buffer> table_;
};

}  // namespace

std::unique_ptr<Kernel> gpu_kernel(int ordinal, const Tasks& tasks) {
  return std::make_unique<GpuKernel>(ordinal, tasks);
}

}  // namespace shardmesh::quantize
