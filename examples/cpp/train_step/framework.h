#pragma once

// What a training framework has before it meets shardmesh: processes, a stream, a communicator and
// buffers.

#include <cuda_runtime.h>
#include <nccl.h>

#include <functional>
#include <memory>
#include <vector>

/// One process's share of the job.
struct Rank {
  int index;
  int count;
  cudaStream_t stream;
  ncclComm_t communicator;
};

/// Runs `work` in `count` new processes, which share GPUs if there are too few. Call it before any
/// use of CUDA. Returns whether all succeeded; the first failure ends the others.
bool run_ranks(int count, const std::function<void(const Rank&)>& work);

/// Throw std::runtime_error on failure.
void check(cudaError_t status);
void check(ncclResult_t status);

using GpuArray = std::shared_ptr<float>;

/// Both wait for the stream.
GpuArray upload(const std::vector<float>& values, cudaStream_t stream);
std::vector<float> download(const GpuArray& array, std::size_t size, cudaStream_t stream);
