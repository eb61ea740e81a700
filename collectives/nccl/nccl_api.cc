#include "shardmesh/collectives/nccl/nccl_api.h"

#include <atomic>
#include <cstdlib>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/runtime/cuda/context.h"

namespace shardmesh {
namespace nccl {
namespace {

std::vector<std::string> library_names() {
  if (const auto chosen = environment("SHARDMESH_NCCL_LIBRARY")) return {*chosen};
  return {"libnccl.so.2", "/usr/local/cuda/lib64/libnccl.so.2"};
}

/// The communicators that are being ended.
struct Endings {
  std::atomic<int> count = 0;
  std::atomic<bool> will_be_awaited = false;

  static void await() {
    auto& own = per_process<Endings>();
    own.will_be_awaited = false;  // A later handler may end more.
    const Clock::time_point deadline = Clock::now() + own.count.load() * kGrace;
    while (own.count > 0 && Clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
};

}  // namespace

Api::Api() : library(library_names()) {
  if (!library) {
    fail<Unavailable>(
        "NCCL could not be loaded ({}); install it, import a framework that has it "
        "first, or set SHARDMESH_NCCL_LIBRARY to its file",
        library.error());
  }
#define SHARDMESH_LOAD(name) library.load(name, "nccl" #name);
  SHARDMESH_NCCL_FUNCTIONS(SHARDMESH_LOAD)
#undef SHARDMESH_LOAD
}

const Api& Api::get() {
  static const auto* const instance = new Api;
  return *instance;
}

std::string Api::describe(ncclResult_t status) const {
  const std::string_view detail = GetLastError(nullptr);
  return fmt::format("NCCL failed: {}{}{}", GetErrorString(status), detail.empty() ? "" : ": ",
                     detail);
}

void Api::check(ncclResult_t status) const {
  if (status != ncclSuccess) throw CommunicationError(describe(status));
}

std::shared_ptr<void> delay_exit() {
  auto& endings = per_process<Endings>();
  // Registered after the handlers of NCCL and CUDA, so that it runs before them.
  if (!endings.will_be_awaited.exchange(true)) std::atexit(Endings::await);
  ++endings.count;
  return {&endings, [](Endings* counted) { --counted->count; }};
}

std::future<void> abort_in_background(ncclComm_t comm, int gpu, void (*first)(ncclComm_t)) {
  return in_background([comm, gpu, first, delay = delay_exit()]() mutable {
    const auto held = std::move(delay);  // The future would keep a capture alive.
    const cuda::DeviceScope scope(gpu);
    if (first != nullptr) first(comm);
    Api::get().CommAbort(comm);
  });
}

std::string unique_id() {
  ncclUniqueId id;
  Api::get().check(Api::get().GetUniqueId(&id));
  return {id.internal, sizeof(id.internal)};
}

CommunicatorInfo describe_communicator(void* communicator) {
  const Api& api = Api::get();
  auto* comm = static_cast<ncclComm_t>(communicator);
  CommunicatorInfo info{};
  api.check(api.CommUserRank(comm, &info.rank));
  api.check(api.CommCount(comm, &info.size));
  api.check(api.CommCuDevice(comm, &info.gpu));
  return info;
}

}  // namespace nccl

LibraryInfo nccl_info() {
  try {
    const nccl::Api& api = nccl::Api::get();
    int code = 0;
    api.GetVersion(&code);
    return {fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100),
            api.library.path_of("ncclGetVersion"), ""};
  } catch (const Unavailable& error) {
    return {.problem = error.what()};
  }
}

}  // namespace shardmesh
