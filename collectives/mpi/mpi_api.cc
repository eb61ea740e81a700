#include "shardmesh/collectives/mpi/mpi_api.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <thread>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/mpi/mpi_job.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace mpi {
namespace {

int mark_finalized(MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*state*/) {
  const std::lock_guard lock(Lifetime::get().mutex);
  Lifetime::get().finalized = true;
  return MPI_SUCCESS;
}

/// The thread that initialises MPI must also finalise it, so one stays until the process exits.
void initialize_until_exit() {
  struct Steps {
    pid_t owner = getpid();
    std::promise<int> initialized;
    std::promise<void> exiting;
    std::future<int> ended;
  };
  static auto* const steps = new Steps;
  steps->ended = in_background([] {
    const Api& api = Api::get();
    int provided = 0;
    steps->initialized.set_value(api.Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
    steps->exiting.get_future().wait();
    int finalized = 0;
    api.Finalized(&finalized);
    return finalized != 0 ? MPI_SUCCESS : api.Finalize();
  });
  Api::get().check(steps->initialized.get_future().get());
  std::atexit([] {
    if (getpid() != steps->owner) return;
    steps->exiting.set_value();
    steps->ended.wait_for(std::chrono::seconds(5));
  });
}

/// Everything here waits for all ranks, and cannot be cancelled.
int start_blocking() {
  const Api& api = Api::get();
  int provided = 0;
  int initialized = 0;
  api.Initialized(&initialized);
  if (initialized == 0) initialize_until_exit();
  api.check(api.Query_thread(&provided));
  if (provided != MPI_THREAD_MULTIPLE) {
    fail<Unavailable>(
        "initialize: MPI was started without MPI_THREAD_MULTIPLE, which the watchdog "
        "needs; ask MPI_Init_thread for it");
  }
  // Finalising deletes the attributes of MPI_COMM_SELF first, whoever asks for it.
  int key = 0;
  const auto no_copy = [](MPI_Comm, int, void*, void*, void*, int* copied) { return *copied = 0; };
  api.check(api.Comm_create_keyval(no_copy, mark_finalized, &key, nullptr));
  api.check(api.Comm_set_attr(api.predefined<MPI_Comm>("comm_self"), key, nullptr));

  Lifetime& mpi = Lifetime::get();
  MPI_Request request = nullptr;
  api.check(api.Comm_idup(api.predefined<MPI_Comm>("comm_world"), &mpi.control, &request));
  for (int done = 0; done == 0; std::this_thread::yield()) {
    api.check(api.Test(&request, &done, MPI_STATUS_IGNORE));
  }
  api.check(api.Comm_set_errhandler(mpi.control, api.predefined<MPI_Errhandler>("errors_return")));
  api.check(api.Comm_rank(mpi.control, &mpi.rank));
  return api.Comm_size(mpi.control, &mpi.size);
}

}  // namespace

Api::Api() {
  if (!library || library.find("ompi_mpi_comm_world") == nullptr) {
    fail<Unavailable>(
        "Open MPI could not be loaded ({}); install it (openmpi-bin on Debian), or "
        "give initialize a shared directory",
        library ? "libmpi is another MPI" : library.error());
  }
#define SHARDMESH_LOAD(name) library.load(name, "MPI_" #name);
  SHARDMESH_MPI_FUNCTIONS(SHARDMESH_LOAD)
#undef SHARDMESH_LOAD
  byte = predefined<MPI_Datatype>("byte");
}

const Api& Api::get() {
  static const auto* const instance = new Api;
  return *instance;
}

std::string Api::describe(int status) const {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  Error_string(status, text.data(), &length);
  return fmt::format("MPI failed: {}", text.data());
}

void Api::check(int status) const {
  if (status != MPI_SUCCESS) throw CommunicationError(describe(status));
}

Lifetime& Lifetime::get() {
  static auto* const instance = new Lifetime;
  return *instance;
}

void Lifetime::check_running() const {
  if (finalized) throw CommunicationError("MPI has been finalised; call shutdown before that");
}

void start(int rank, int size, double timeout) {
  const Api& api = Api::get();
  int finalized = 0;
  api.Finalized(&finalized);
  if (finalized != 0) {
    fail<Unavailable>("initialize: MPI has been finalised, and cannot start again; finalise last");
  }
  // After a timeout the start goes on, and a later call waits for it again.
  static const auto* const started = [] {
    // Without this, MPI_Finalize waits for every rank, even a dead one.
    setenv("OMPI_MCA_async_mpi_finalize", "1", /*overwrite=*/0);
    return new std::shared_future<int>(in_background(start_blocking));
  }();
  Stopwatch stopwatch;
  wait_until([&] {
    if (is_ready(*started)) return true;
    if (stopwatch.read() < timeout) return false;
    fail<Timeout>(
        "initialize: rank {} waited {:g} s for MPI to start, so some rank never arrived; "
        "MPI does not say which. Every rank must call initialize",
        rank, timeout);
  });
  api.check(started->get());
  if (Lifetime::get().rank != rank || Lifetime::get().size != size) {
    fail(
        "initialize: the launcher says rank {} of {}, but MPI says {} of {}; start the job with "
        "the mpirun of the Open MPI at {}",
        rank, size, Lifetime::get().rank, Lifetime::get().size, api.library.path_of("MPI_Init"));
  }
}

}  // namespace mpi

LibraryInfo mpi_info() {
  try {
    const mpi::Api& api = mpi::Api::get();
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    api.Get_library_version(text.data(), &length);
    const std::string_view version = text.data();
    return {std::string(version.substr(0, version.find(','))), api.library.path_of("MPI_Init"), ""};
  } catch (const Unavailable& error) {
    return {.problem = error.what()};
  }
}

}  // namespace shardmesh
