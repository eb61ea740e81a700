#include "shardmesh/collectives/session.h"

#include <cstdio>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/program_order.h"
#include "shardmesh/collectives/start/roll_call.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {
namespace {

struct Current {
  LongMutex changing;  // Held throughout a start, an end or a change of settings.
  ShortMutex mutex;
  std::shared_ptr<const Session> session = std::make_shared<const Session>(
      GpuSettings{environment_count("SHARDMESH_LOGICAL_GPUS").value_or(0),
                  environment_count("SHARDMESH_NCCL_SELF_SEND").value_or(0) != 0,
                  environment_count("SHARDMESH_PEER_ACCESS").value_or(0) != 0},
      nullptr);

  static Current& get() {
    static auto* const instance = new Current;  // Used at exit.
    return *instance;
  }

  void replace(std::shared_ptr<const Session> next) {
    const std::lock_guard lock(mutex);
    session.swap(next);
  }
};

/// Processes that share only an id have NCCL to meet through, unless two are on one GPU.
std::unique_ptr<Links> link_by_id(JobOptions options, bool peer_access, Membership membership) {
  const RollCall roll_call(options.unique_id, membership.topology);
  try {
    return std::make_unique<Links>(options, std::move(membership));
  } catch (const Timeout&) {
    throw;
  } catch (const CommunicationError& refusal) {
    options.unique_id.clear();
    options.all_gather = [&](const std::string& bytes) {
      try {
        return roll_call.all_gather(bytes);
      } catch (const CommunicationError& error) {
        const std::string_view cause = refusal.what();
        fail<CommunicationError>(
            "initialize: {}; and {}. Processes that share a GPU can meet by an id only if all are "
            "on one host, so give a directory",
            cause.substr(0, cause.rfind(". Calls among these ranks")), error.what());
      }
    };
    return std::make_unique<Links>(options, join(options, peer_access));
  }
}

/// Lets the work of healthy communicators end. Returns a failure that no call has thrown.
std::optional<std::string> finish_all_channels(const Session& session) {
  Links& links = *session.links();
  std::optional<std::string> failure = links.monitor().take_unreported_failure();
  if (links.monitor().is_closed()) return failure;  // A borrowed communicator's work may never end.
  try {
    session.finish_work();
    if (links.gpu_memory().was_captured())
      links.wait(*backend(Memory::gpu(links.gpu())).all_work());
  } catch (const std::exception& error) {
    if (!failure) failure = error.what();
  }
  return failure ? failure : links.monitor().take_unreported_failure();
}

}  // namespace

Session::Session(const GpuSettings& settings, const JobOptions* options)
    : started_(options != nullptr), settings_(settings) {
  if (options == nullptr) return;
  Membership membership = join(*options, settings.peer_access);
  topology_ = membership.topology;
  if (topology_.clients.size() == 1) return;
  links_ = options->unique_id.empty()
               ? std::make_unique<Links>(*options, std::move(membership))
               : link_by_id(*options, settings.peer_access, std::move(membership));
  topology_ = links_->monitor().topology();
}

Session::~Session() = default;

std::shared_ptr<const Session> Session::current() {
  Current& current = Current::get();
  const std::lock_guard lock(current.mutex);
  return current.session;
}

void Session::start(const JobOptions& options) {
  await_background_calls();
  const std::lock_guard changing(Current::get().changing);
  const auto before = current();
  if (before->started_) {
    fail("initialize: the job has already started; {}",
         before->fork_count_ != fork_count()
             ? "a forked process cannot leave it, so spawn one instead"
             : "call shutdown first");
  }
  Current::get().replace(std::make_shared<const Session>(before->settings(), &options));
  // Registered anew each time, so that it runs before the handlers of CUDA and MPI.
  std::atexit([] {
    try {
      if (const auto failure = end()) fmt::print(stderr, "shardmesh: {}\n", *failure);
    } catch (const Error& error) {
      fmt::print(stderr, "shardmesh: {}\n", error.what());
    }
  });
}

std::optional<std::string> Session::end() {
  await_background_calls();
  const std::lock_guard changing(Current::get().changing);
  const auto session = current();
  if (!session->started_ || session->fork_count_ != fork_count()) return std::nullopt;
  std::optional<std::string> failure;
  if (Links* links = session->links()) {
    links->check_not_in_call();
    failure = finish_all_channels(*session);
    links->leave();
  }
  Current::get().replace(std::make_shared<const Session>(session->settings(), nullptr));
  return failure;
}

void Session::change_settings(const std::function<void(GpuSettings&)>& change) {
  const std::lock_guard changing(Current::get().changing);
  const auto session = current();
  GpuSettings settings = session->settings();
  change(settings);
  ++settings.version;
  const std::lock_guard lock(session->mutex_);
  session->settings_ = settings;
  session->meshes_.clear();
}

GpuSettings Session::settings() const {
  const std::lock_guard lock(mutex_);
  return settings_;
}

std::string Session::name(std::int32_t process) const { return rank_name(topology_, process); }

Communicator& Session::communicator(const std::vector<std::int32_t>& members) const {
  return links_->communicator(members);
}

void Session::wait(Marker& marker) const {
  if (links_) return links_->wait(marker);
  wait_until([&] { return marker.reached(); });
}

void Session::await_agreement() const {
  if (links_ && !links_->inherited()) links_->monitor().await_agreement();
}

void Session::finish_work() const {
  const ProfilerRange range("synchronize");
  await_program_order();
  for (Backend* started : started_backends()) {
    for (const auto& marker : started->own_work()) wait(*marker);
  }
  await_agreement();
}

void Session::synchronize() const {
  finish_work();
  if (links_ && !links_->inherited()) links_->monitor().report();
}

}  // namespace shardmesh
