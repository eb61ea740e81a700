#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardmesh {

/// What decides whether two processes can share memory. They can if both have no obstacle and the
/// next three fields are equal.
struct Locality {
  std::string obstacle;  ///< Why this process shares with nobody; empty if it can.
  std::string kernel;
  std::string user;
  std::string container;      ///< The namespaces that a Unix socket does not cross.
  std::string gpu_container;  ///< Those that CUDA's handles do not cross.

  std::string socket;       ///< Where it listens for its neighbours.
  std::uint64_t probe = 0;  ///< The address of a byte that peers try to read.
  std::int32_t pid = 0;     ///< It holds for those with the same `gpu_container`.
};

/// What a process tells the others at start-up.
struct Introduction {
  struct Gpu {
    std::string uuid;
    std::uint64_t reach = 0;  ///< `gpus_in_reach`, if peer access was asked for; or else 0.
  };

  std::string host;
  Locality locality;
  bool has_mpi = false;
  bool has_gloo = false;

  std::vector<Gpu> gpus;  ///< Those that it sees, by ordinal.
  std::optional<int> wanted_gpu;
  std::optional<int> local_rank;  ///< As its launcher numbers it.
  std::string nccl_host;          ///< NCCL refuses two ranks with the same one on one GPU.
  std::string nccl_id;            ///< From process 0, where there is no store to pass it later.
};

}  // namespace shardmesh
