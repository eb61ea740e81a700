#include "shardmesh/collectives/link.h"

#include <array>
#include <atomic>

namespace shardmesh {
namespace {

std::array<std::atomic<std::int64_t>, kNumLinkKinds> carried;

}  // namespace

std::string_view name(LinkKind kind) {
  constexpr std::array kNames = {"in_place", "shared_memory", "cuda_ipc", "gpu_window", "nccl",
                                 "mpi",      "gloo",          "store",    "none"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::int64_t bytes_carried(LinkKind kind) { return carried.at(static_cast<std::size_t>(kind)); }

void count_carried(LinkKind kind, std::int64_t bytes) {
  carried.at(static_cast<std::size_t>(kind)).fetch_add(bytes, std::memory_order_relaxed);
}

}  // namespace shardmesh
