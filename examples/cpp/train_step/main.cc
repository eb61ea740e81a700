// Fully sharded data-parallel training, with the program's own buffers, stream, allocator and NCCL
// communicator. Each rank keeps some rows of the weights; a step gathers them, computes a gradient
// on the rank's batch, and averages the gradients back into rows. Nothing in a step waits for the
// GPU, except to print the loss.
//
// usage: train_step [RANKS]

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "framework.h"
#include "model.h"
#include "shardmesh/device/shardmesh.h"

namespace sm = shardmesh;

namespace {

constexpr int kSteps = 8;

/// Serves the library from CUDA's stream-ordered pool. The streams outlive all blocks here.
class PoolAllocator final : public sm::Allocator {
 public:
  void* allocate(sm::Memory memory, std::int64_t bytes, sm::AllocationStream on) override {
    void* block = nullptr;
    if (!memory.is_gpu()) {
      block = std::malloc(bytes);
    } else if (cudaMallocAsync(&block, bytes, handle_of(on)) != cudaSuccess) {
      block = nullptr;
    }
    if (block == nullptr) throw sm::OutOfMemory("the pool is exhausted");
    ++served;
    return block;
  }

  void deallocate(void* block, sm::Memory memory, std::int64_t /*bytes*/,
                  sm::AllocationStream on) noexcept override {
    if (memory.is_gpu()) {
      cudaFreeAsync(block, handle_of(on));
    } else {
      std::free(block);
    }
    ++returned;
  }

  std::atomic<int> served = 0;
  std::atomic<int> returned = 0;

 private:
  static cudaStream_t handle_of(sm::AllocationStream on) {
    return static_cast<cudaStream_t>(on.stream.handle);
  }
};

/// Returns the trained weights, whole.
std::vector<float> train(const Rank& rank, sm::Device& device) {
  const sm::Mesh mesh = sm::create_mesh({{"data", rank.count}}, {.device_type = "GPU"});
  const sm::Layout rows = sm::Layout::from_specs({"data", "unsharded"}, mesh);
  const sm::Layout replicated = sm::Layout::replicated(mesh, 2);
  const sm::Layout to_average(replicated.splits(), mesh, {{"data"}, sm::Reduction::kAvg});
  const sm::Dims shape{kOutputs, kInputs};

  std::vector<float> own_rows;
  const std::vector<float> initial = initial_weights();
  const sm::ShardRanges ranges = rows.shard_ranges(shape, rank.index);
  for (const sm::Range range : ranges[0]) {
    own_rows.insert(own_rows.end(), initial.begin() + range.start * kInputs,
                    initial.begin() + range.stop * kInputs);
  }
  const GpuArray shard = upload(own_rows, rank.stream);
  const GpuArray weights = upload(std::vector<float>(kWeights), rank.stream);
  const GpuArray gradient = upload(std::vector<float>(kWeights), rank.stream);
  const GpuArray batch = upload(batch_of(rank.index), rank.stream);
  const GpuArray loss = upload({0}, rank.stream);

  int gpu = 0;
  check(cudaGetDevice(&gpu));
  const sm::Stream stream{rank.stream};
  const auto borrow = [&](const GpuArray& array, const sm::Layout& layout) {
    const sm::TensorForm form{.shape = layout.shard_shape(shape, rank.index),
                              .memory = sm::Memory::gpu(gpu)};
    const sm::Tensor component(array.get(), sm::DType::kFloat32, form, /*owner=*/array, stream);
    return device.pack({component}, layout, shape);
  };
  const sm::DTensor gradients = borrow(gradient, to_average);
  sm::Transfer gather({borrow(shard, rows)}, {borrow(weights, replicated)}, {}, device);

  for (int step = 0; step < kSteps; ++step) {
    gather.run({stream});
    backward(weights.get(), batch.get(), gradient.get(), loss.get(), rank.stream);
    const sm::Tensor mean = device.relayout(gradients, rows, {.streams = {stream}}).component(0);
    mean.lend_to(stream);
    descend(shard.get(), static_cast<const float*>(mean.data()), std::ssize(own_rows), rank.stream);

    // The communicator is still the program's to use.
    check(ncclAllReduce(loss.get(), loss.get(), 1, ncclFloat, ncclAvg, rank.communicator,
                        rank.stream));
    if (rank.index == 0) std::cout << "loss " << download(loss, 1, rank.stream)[0] << '\n';
  }
  gather.run({stream});
  sm::synchronize();
  return download(weights, kWeights, rank.stream);
}

void train_and_check(const Rank& rank) {
  sm::initialize({.timeout = 60, .nccl_communicator = rank.communicator});
  const auto pool = std::make_shared<PoolAllocator>();
  sm::Device device({.allocator = pool});
  const std::vector<float> weights = train(rank, device);
  device.empty_cache();
  if (const auto failure = sm::shutdown()) throw std::runtime_error(*failure);

  const std::vector<float> expected = train_unsharded(rank.count, kSteps);
  for (int w = 0; w < kWeights; ++w) {
    if (!(std::abs(weights[w] - expected[w]) < 1e-4F)) {
      throw std::runtime_error("weight " + std::to_string(w) + " is " + std::to_string(weights[w]) +
                               ", not " + std::to_string(expected[w]));
    }
  }
  std::cout << "rank " + std::to_string(rank.index) +
                   " matches unsharded training; the pool lent " + std::to_string(pool->served) +
                   " blocks and got back " + std::to_string(pool->returned) + '\n'
            << std::flush;
}

}  // namespace

int main(int argc, char** argv) {
  char* end = nullptr;
  const long ranks = argc > 1 ? std::strtol(argv[1], &end, 10) : 2;
  if (argc > 2 || (argc > 1 && *end != '\0') || ranks < 1 || ranks > 8) {
    std::cerr << "usage: train_step [RANKS]   from 1 to 8\n";
    return 2;
  }
  return run_ranks(static_cast<int>(ranks), train_and_check) ? 0 : 1;
}
