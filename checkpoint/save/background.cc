#include "shardmesh/checkpoint/save/background.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <thread>

#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/save/saving.h"
#include "shardmesh/collectives/channel.h"
#include "shardmesh/collectives/program_order.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/runtime/host_blocks.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {

class PendingSave::Task {
 public:
  explicit Task(std::string directory) : directory_(std::move(directory)) {}

  const std::string& directory() const { return directory_; }
  bool done() const { return done_; }
  void finish(std::exception_ptr error) {
    error_ = std::move(error);
    done_ = true;
  }
  void await() const {
    if (!done_ && fork_count_ != fork_count())
      fail("wait: the save runs in the process that this one was forked from; wait there");
    wait_until([&] { return done(); });
  }
  /// Once it is done.
  void throw_error() {
    reported_ = true;
    if (error_) std::rethrow_exception(error_);
  }
  /// Likewise, as text. Nothing if it has been thrown or taken before.
  std::optional<std::string> take_error() {
    try {
      if (!reported_) throw_error();
      return std::nullopt;
    } catch (const std::exception& error) {
      return fmt::format("the save to {} failed in the background: {}",
                         checkpoint::quote_path(directory_), error.what());
    }
  }

 private:
  std::string directory_;
  std::uint32_t fork_count_ = fork_count();
  std::exception_ptr error_;
  std::atomic<bool> done_{false};
  std::atomic<bool> reported_{false};
};

namespace checkpoint {
namespace {

constexpr std::string_view kOperation = "save_async";

std::string absolute(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::absolute(path, ignored);
}

class Background {
 public:
  static Background& get() { return per_process<Background>(); }

  std::shared_ptr<PendingSave::Task> latest() {
    const std::lock_guard lock(mutex_);
    return latest_;
  }
  void set_latest(std::shared_ptr<PendingSave::Task> task) {
    const std::lock_guard lock(mutex_);
    latest_.swap(task);
  }

  /// Held while a save starts or the memory changes.
  LongMutex& starting() { return starting_; }
  char* reserve(std::int64_t bytes, std::optional<int> gpu) {
    if (bytes > capacity_ || (gpu && !pinned_)) {
      free();
      const std::int64_t size = round_up(std::max<std::int64_t>(bytes, 1), kTaskBytes);
      memory_ = gpu ? allocate_pinned(*gpu, size) : allocate_pageable(size);
      capacity_ = size;
      pinned_ = gpu.has_value();
    }
    return memory_.get();
  }
  void free() {
    memory_.reset();
    capacity_ = 0;
    pinned_ = false;
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<PendingSave::Task> latest_;
  LongMutex starting_;
  std::shared_ptr<char> memory_;
  std::int64_t capacity_ = 0;
  bool pinned_ = false;
};

/// A job whose last checkpoint failed must not look as if it had succeeded.
void finish_at_exit() {
  const auto task = Background::get().latest();
  if (!task) return;
  task->await();
  const std::optional<std::string> error = task->take_error();
  if (!error) return;
  fmt::print(stderr, "shardmesh: {}\n", *error);
  try {
    Session::end();
  } catch (const Error& other) {
    fmt::print(stderr, "shardmesh: {}\n", other.what());
  }
  std::fflush(nullptr);
  std::_Exit(1);
}

/// A process's shards in host memory, and the save that they are for.
class Snapshot {
 public:
  Snapshot(const std::string& directory, const State& state, const CheckpointOptions& options,
           Device& device)
      : saving_(kOperation, directory, state, options, device) {
    if (!saving_.is_member()) return;
    try {
      take();
    } catch (const Error&) {
      error_ = std::current_exception();  // The other members learn of it in the background.
    }
  }

  bool is_member() const { return saving_.is_member(); }

  void write() {
    const auto await_copies = [&] {
      if (error_) std::rethrow_exception(error_);
      if (!std::exchange(copying_, false)) return;
      saving_.source().wait();
      saving_.drop_source();
    };
    const auto key = [](const Window& window) { return std::pair(window.tensor, window.shard); };
    const auto fetch = [&](std::span<Window> batch, std::int64_t /*buffer_bytes*/) {
      await_copies();
      for (Window& window : batch) {
        const Window& shard = *std::ranges::lower_bound(shards_, key(window), {}, key);
        window.data = memory_ + shard.place + window.bytes.start;
      }
      return Arrival();
    };
    saving_.write(fetch, {.progress_bar = false});
  }

 private:
  void take() {
    shards_ = saving_.own_shards();
    if (shards_.empty()) return saving_.drop_source();
    Source& source = saving_.source();
    memory_ =
        Background::get().reserve(shards_.back().place + shards_.back().bytes.stop, source.gpu());
    for (const Window& shard : shards_) source.copy(saving_.want(shard), memory_ + shard.place);
    source.seal();
    copying_ = source.gpu().has_value();
    if (!copying_) saving_.drop_source();
  }

  Saving saving_;
  std::vector<Window> shards_;
  char* memory_ = nullptr;
  bool copying_ = false;
  std::exception_ptr error_;
};

void run(std::unique_ptr<Snapshot> snapshot, const std::shared_ptr<PendingSave::Task>& task) {
  std::exception_ptr error;
  try {
    work_in_background();
    const Channel channel{"shardmesh." + std::string(kOperation)};
    const ProfilerRange range("save in the background");
    snapshot->write();
  } catch (...) {
    error = std::current_exception();
  }
  snapshot.reset();
  task->finish(std::move(error));
}

}  // namespace

void await_background_save() {
  if (const auto task = Background::get().latest()) task->await();
}

void await_background_save_to(const std::string& path) {
  const auto task = Background::get().latest();
  const auto normal = [](const std::string& folder) {
    return std::filesystem::path(folder + '/').lexically_normal();
  };
  if (task && !task->done() && normal(task->directory()) == normal(absolute(path))) task->await();
}

void throw_background_error(std::string_view operation) {
  const auto task = Background::get().latest();
  if (!task || !task->done()) return;
  if (const auto error = task->take_error())
    fail<CheckpointError>("{}: nothing was saved, because {}", operation, *error);
}

}  // namespace checkpoint

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

bool PendingSave::done() const { return task_->done(); }

void PendingSave::wait() const {
  task_->await();
  task_->throw_error();
}

PendingSave save_async(const std::string& directory, const State& state,
                       const CheckpointOptions& options, Device& device) {
  const ProfilerRange range("save_async");
  Background& background = Background::get();
  const std::lock_guard starting(background.starting());
  // The program may change its working directory meanwhile. A bad path stays as it is, to be
  // refused.
  const bool is_plain = !directory.empty() && directory.find("://") == std::string::npos;
  const auto task = std::make_shared<PendingSave::Task>(is_plain ? absolute(directory) : directory);
  auto snapshot = std::make_unique<Snapshot>(task->directory(), state, options, device);
  if (!snapshot->is_member()) {
    task->finish(nullptr);
    return PendingSave(task);
  }
  // Registered after the first snapshot, so that it runs before the handlers of CUDA.
  static const int registered = std::atexit(finish_at_exit);
  std::ignore = registered;
  background_waiter = await_background_save;
  std::thread(run, std::move(snapshot), task).detach();
  background.set_latest(task);
  return PendingSave(task);
}

void free_snapshot_memory() {
  Background& background = Background::get();
  const std::lock_guard starting(background.starting());
  const auto task = background.latest();
  if (!task || task->done()) background.free();
}

}  // namespace shardmesh
