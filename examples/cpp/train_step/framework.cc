#include "framework.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <set>
#include <stdexcept>
#include <string>

namespace {

using Pipe = std::array<int, 2>;

/// Rank 0 makes the id, and writes a copy for each of the others.
ncclUniqueId share_id(int index, int count, Pipe pipe) {
  ncclUniqueId id;
  if (index == 0) check(ncclGetUniqueId(&id));
  for (int copy = 0; copy < (index == 0 ? count - 1 : 1); ++copy) {
    const ssize_t bytes =
        index == 0 ? write(pipe[1], &id, sizeof(id)) : read(pipe[0], &id, sizeof(id));
    if (bytes != sizeof(id)) throw std::runtime_error("could not share NCCL's id");
  }
  return id;
}

int run_rank(int index, int count, Pipe pipe, const std::function<void(const Rank&)>& work) try {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(index % gpus));
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);
  if (count > gpus) {
    // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    setenv("NCCL_HOSTID", std::to_string(getpid()).c_str(), /*overwrite=*/1);
    setenv("NCCL_IB_DISABLE", "1", /*overwrite=*/1);
  }
  Rank rank{index, count, nullptr, nullptr};
  check(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
  check(ncclCommInitRank(&rank.communicator, count, share_id(index, count, pipe), index));
  work(rank);
  check(ncclCommDestroy(rank.communicator));
  check(cudaStreamDestroy(rank.stream));
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "rank " << index << ": " << error.what() << '\n';
  _exit(EXIT_FAILURE);  // Exit handlers might wait for work that will never end.
}

}  // namespace

bool run_ranks(int count, const std::function<void(const Rank&)>& work) {
  Pipe ends;
  if (pipe(ends.data()) != 0) return false;
  bool succeeded = true;
  std::set<pid_t> children;
  for (int index = 0; index < count && succeeded; ++index) {
    const pid_t child = fork();
    if (child == 0) std::exit(run_rank(index, count, ends, work));
    succeeded = child > 0;
    if (succeeded) children.insert(child);
  }
  while (!children.empty()) {
    if (!succeeded) {
      for (const pid_t child : children) kill(child, SIGKILL);
    }
    int status = 0;
    children.erase(wait(&status));
    succeeded = succeeded && status == 0;
  }
  for (const int end : ends) close(end);
  return succeeded;
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void check(ncclResult_t status) {
  if (status != ncclSuccess) throw std::runtime_error(ncclGetErrorString(status));
}

GpuArray upload(const std::vector<float>& values, cudaStream_t stream) {
  const std::size_t bytes = values.size() * sizeof(float);
  float* data = nullptr;
  check(cudaMalloc(&data, bytes));
  GpuArray array(data, [](float* block) { cudaFree(block); });
  check(cudaMemcpyAsync(data, values.data(), bytes, cudaMemcpyHostToDevice, stream));
  check(cudaStreamSynchronize(stream));
  return array;
}

std::vector<float> download(const GpuArray& array, std::size_t size, cudaStream_t stream) {
  std::vector<float> values(size);
  check(cudaMemcpyAsync(values.data(), array.get(), size * sizeof(float), cudaMemcpyDeviceToHost,
                        stream));
  check(cudaStreamSynchronize(stream));
  return values;
}
