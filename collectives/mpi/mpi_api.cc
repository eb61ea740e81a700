#include "shardmesh/collectives/mpi/mpi_api.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <map>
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

/// Waits for all ranks of MPI's world if it must initialise MPI, and cannot be cancelled.
void prepare() {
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
  static std::atomic<bool> is_watching = false;
  if (is_watching.exchange(true)) return;
  // Finalising deletes the attributes of MPI_COMM_SELF first, whoever asks for it.
  int key = 0;
  const auto no_copy = [](MPI_Comm, int, void*, void*, void*, int* copied) { return *copied = 0; };
  api.check(api.Comm_create_keyval(no_copy, mark_finalized, &key, nullptr));
  api.check(api.Comm_set_attr(api.predefined<MPI_Comm>("comm_self"), key, nullptr));
}

/// Waits for all of the communicator's ranks, and cannot be cancelled.
const Control* duplicate(MPI_Comm original) {
  prepare();
  const Api& api = Api::get();
  auto* const control = new Control;
  MPI_Request request = nullptr;
  api.check(api.Comm_idup(original, &control->comm, &request));
  for (int done = 0; done == 0; std::this_thread::yield()) {
    api.check(api.Test(&request, &done, MPI_STATUS_IGNORE));
  }
  api.check(
      api.Comm_set_errhandler(control->comm, api.predefined<MPI_Errhandler>("errors_return")));
  api.check(api.Comm_rank(control->comm, &control->rank));
  api.check(api.Comm_size(control->comm, &control->size));
  control->store = make_store(*control);
  return control;
}

void check_not_finalized() {
  int finalized = 0;
  Api::get().Finalized(&finalized);
  if (finalized != 0) {
    fail<Unavailable>("initialize: MPI has been finalised, and cannot start again; finalise last");
  }
}

std::atomic<const Control*> current_control = nullptr;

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

void* Api::object(const std::string& symbol) const {
  void* const first = dlsym(RTLD_DEFAULT, symbol.c_str());
  return first != nullptr ? first : library.require(symbol.c_str());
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

const Control& Control::current() { return *current_control; }

std::shared_ptr<Store> store() { return Control::current().store; }

CommunicatorInfo describe_communicator(void* communicator) {
  const Api& api = Api::get();
  check_not_finalized();
  int initialized = 0;
  api.Initialized(&initialized);
  if (initialized == 0) {
    fail(
        "initialize: mpi_communicator is given, but the Open MPI at {} has not been initialised; "
        "call MPI_Init_thread first. With another MPI, give all_gather or a directory",
        api.library.path_of("MPI_Init"));
  }
  auto* const comm = static_cast<MPI_Comm>(communicator);
  if (comm == nullptr || comm == api.predefined<MPI_Comm>("comm_null"))
    fail("initialize: mpi_communicator is null; only a communicator's own ranks may pass it");
  int is_inter = 0;
  api.check(api.Comm_test_inter(comm, &is_inter));
  if (is_inter != 0) fail("initialize: mpi_communicator is an intercommunicator; merge it first");
  CommunicatorInfo info;
  api.check(api.Comm_rank(comm, &info.rank));
  api.check(api.Comm_size(comm, &info.size));
  return info;
}

void start(int rank, int size, double timeout, std::optional<void*> borrowed) {
  const Api& api = Api::get();
  check_not_finalized();
  // After a timeout the start goes on, and a later call waits for it again.
  static auto& starts = *new std::map<MPI_Comm, std::shared_future<const Control*>>;
  auto* const world = api.predefined<MPI_Comm>("comm_world");
  auto* const original = static_cast<MPI_Comm>(borrowed.value_or(world));
  if (!starts.contains(original)) {
    // Without this, MPI_Finalize waits for every rank, even a dead one.
    if (!borrowed) setenv("OMPI_MCA_async_mpi_finalize", "1", /*overwrite=*/0);
    starts[original] = in_background([original] { return duplicate(original); });
  }
  const std::shared_future<const Control*> started = starts[original];
  Stopwatch stopwatch;
  wait_until([&] {
    if (is_ready(started)) return true;
    if (stopwatch.read() < timeout) return false;
    fail<Timeout>(
        "initialize: rank {} waited {:g} s for MPI to start, so some rank never arrived; "
        "MPI does not say which. Every rank must call initialize",
        rank, timeout);
  });
  if (original != world) starts.erase(original);  // MPI may use its handle again.
  const Control& control = *started.get();
  if (control.rank != rank || control.size != size) {
    fail(
        "initialize: the launcher says rank {} of {}, but MPI says {} of {}; start the job with "
        "the mpirun of the Open MPI at {}",
        rank, size, control.rank, control.size, api.library.path_of("MPI_Init"));
  }
  current_control = &control;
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
