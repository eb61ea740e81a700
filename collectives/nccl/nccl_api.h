#pragma once

#include <nccl.h>

#include <chrono>
#include <future>
#include <memory>
#include <span>

#include "shardmesh/collectives/link.h"
#include "shardmesh/runtime/shared_library.h"

namespace shardmesh::nccl {

// clang-format off
#define SHARDMESH_NCCL_FUNCTIONS(X) \
  X(AllGather) X(AllReduce) X(Broadcast) X(CommAbort) X(CommCount) X(CommCuDevice) \
  X(CommFinalize) X(CommGetAsyncError) X(CommInitAll) X(CommInitRankConfig) X(CommUserRank) \
  X(GetErrorString) X(GetLastError) X(GetUniqueId) X(GetVersion) X(GroupEnd) X(GroupStart) \
  X(Recv) X(ReduceScatter) X(Send)
// clang-format on

/// NCCL, loaded on first use.
struct Api {
  /// Throws Unavailable.
  static const Api& get();

#define SHARDMESH_DECLARE(name) decltype(&nccl##name) name = nullptr;  // NOLINT(*-parentheses)
  SHARDMESH_NCCL_FUNCTIONS(SHARDMESH_DECLARE)
#undef SHARDMESH_DECLARE

  std::string describe(ncclResult_t status) const;
  /// Throws CommunicationError unless `status` is success.
  void check(ncclResult_t status) const;

  struct Route {
    ncclComm_t comm;
    int peer;
    Queue* queue;
  };
  /// Queues all the wires as one group. `route(wire)` gives each one's Route.
  template <class FindRoute>
  ncclResult_t exchange(std::span<const Wire> sends, std::span<const Wire> receives,
                        FindRoute route) const {
    ncclResult_t status = GroupStart();
    const auto post = [&](auto function, const Wire& wire) {
      if (status != ncclSuccess && status != ncclInProgress) return;
      const Route to = route(wire);
      status = function(wire.data, wire.bytes, ncclUint8, to.peer, to.comm,
                        static_cast<cudaStream_t>(to.queue->stream().stream.handle));
    };
    for (const Wire& wire : sends) post(Send, wire);
    for (const Wire& wire : receives) post(Recv, wire);
    const ncclResult_t end = GroupEnd();
    return status == ncclSuccess || status == ncclInProgress ? end : status;
  }

  SharedLibrary library;

 private:
  Api();
};

/// How long to wait for NCCL to wind a communicator up.
inline constexpr std::chrono::seconds kGrace{5};

/// Hold the result while a communicator is being ended in the background. NCCL crashes if that runs
/// into its own end or CUDA's, so the process waits at exit, up to `kGrace` for each.
std::shared_ptr<void> delay_exit();

/// On a thread of its own: an abort waits for the GPU, where another communicator's kernel may be
/// stuck until that one is aborted too. That thread calls `first` before it aborts.
std::future<void> abort_in_background(ncclComm_t comm, int gpu,
                                      void (*first)(ncclComm_t) = nullptr);

}  // namespace shardmesh::nccl
