#pragma once

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "shardmesh/collectives/store.h"
#include "shardmesh/runtime/shared_library.h"

namespace shardmesh::mpi {

// clang-format off
#define SHARDMESH_MPI_FUNCTIONS(X) \
  X(Cancel) X(Comm_create_group) X(Comm_create_keyval) X(Comm_free) X(Comm_group) X(Comm_idup) \
  X(Comm_rank) X(Comm_set_attr) X(Comm_set_errhandler) X(Comm_size) X(Comm_test_inter) \
  X(Error_string) X(Finalize) X(Finalized) X(Get_count) X(Get_library_version) X(Group_free) \
  X(Group_incl) X(Iallgather) X(Iallreduce) X(Ibcast) X(Init_thread) X(Initialized) X(Iprobe) \
  X(Irecv) X(Ireduce_scatter_block) X(Isend) X(Issend) X(Query_thread) X(Request_free) X(Test) \
  X(Testall)
// clang-format on

/// Open MPI, loaded on first use.
struct Api {
  /// Throws Unavailable.
  static const Api& get();

#define SHARDMESH_DECLARE(name) decltype(&MPI_##name) name = nullptr;  // NOLINT(*-parentheses)
  SHARDMESH_MPI_FUNCTIONS(SHARDMESH_DECLARE)
#undef SHARDMESH_DECLARE

  /// One of Open MPI's predefined objects, which its header would link to: "comm_world", "byte".
  template <class Handle>
  Handle predefined(const std::string& name) const {
    return static_cast<Handle>(object("ompi_mpi_" + name));
  }
  /// A program that names one of the library's objects holds the live copy of it itself.
  void* object(const std::string& symbol) const;
  std::string describe(int status) const;
  /// Throws CommunicationError unless `status` is success.
  void check(int status) const;

  // Global, because Open MPI's plug-ins look its symbols up.
  SharedLibrary library{{"libmpi.so.40", "libmpi.so"}, /*global=*/true};
  MPI_Datatype byte = nullptr;

 private:
  Api();
};

/// What lasts from `start` to the end of the process.
struct Lifetime {
  static Lifetime& get();
  /// Throws CommunicationError once MPI is finalised, when a call of it would abort the process.
  void check_running() const;

  std::mutex mutex;  ///< Held around the store's calls, so that finalising can wait for them.
  std::atomic<bool> finalized{false};
};

/// The library's duplicate of a job's communicator. It is never freed, since MPI may still be
/// reading the store's messages.
struct Control {
  /// That of the latest `start`.
  static const Control& current();

  MPI_Comm comm = nullptr;
  int rank = 0;
  int size = 0;
  std::shared_ptr<Store> store;
};

/// Values are sent to their readers, by their ranks in the communicator.
std::shared_ptr<Store> make_store(const Control& control);

}  // namespace shardmesh::mpi
