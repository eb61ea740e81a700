#pragma once

// What a publisher and a subscriber both need: their own place, the way to the desk, and deadlines.

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "shardmesh/core/fork.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/sync/net/line.h"
#include "shardmesh/sync/sync.h"

namespace shardmesh::sync {

class Deadline {
 public:
  /// Throws InvalidArgument, naming `operation`, unless `seconds` is 0 or more.
  Deadline(std::string_view operation, double seconds);

  double seconds() const { return seconds_; }
  double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }
  /// Throws Timeout once it has passed, and lets Ctrl-C in. `what` completes "waiting for".
  void check(std::string_view what) const;

 private:
  Clock::time_point start_ = Clock::now();
  double seconds_;
  mutable double checked_ = 0;
};

class Meeting {
 public:
  /// Throws InvalidArgument, naming `operation`.
  Meeting(std::string_view operation, const SyncOptions& options);

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The same on all ranks if they are those of a job; and otherwise empty.
  const std::string& job() const { return job_; }
  const wire::Place& place() const { return place_; }

  /// Tells all comers where the desk is.
  void post(const wire::Address& desk) const;

  /// Sends `request` to the desk that the store names, and returns the answer. If there is no desk,
  /// or it ends or is replaced, it tries again with the next, until the deadline. `line` is kept
  /// from call to call.
  wire::FromDesk call_desk(const wire::ToDesk& request, Line& line, const Deadline& deadline,
                           std::string_view what);
  /// One try of that, which throws Hangup.
  wire::FromDesk try_desk(const wire::ToDesk& request, Line& line, const Patience& patience);
  /// Of the last call.
  const wire::Address& desk() const { return desk_; }

 private:
  wire::Address read_notice() const;

  std::shared_ptr<Store> store_;
  std::string where_;
  int rank_;
  int size_;
  std::string job_;
  wire::Place place_ = find_place();
  wire::Address desk_;
};

/// Owns what has threads and connections. A forked child has neither, so there it cannot be used,
/// and is left as it is.
template <class Live>
class Closable {
 public:
  explicit Closable(std::unique_ptr<Live> live) : live_(std::move(live)) {}
  Closable(const Closable&) = delete;
  Closable& operator=(const Closable&) = delete;
  ~Closable() { drop(); }

  /// Runs `work(live)` in its turn. Throws InvalidArgument, naming `operation`, once it is closed.
  template <class Work>
  auto with(std::string_view operation, Work work) {
    const std::lock_guard lock(mutex_);
    if (!live_ || forks_ != fork_count()) {
      throw InvalidArgument(std::string(operation) +
                            (live_ ? ": this is a forked child; make a new one here"
                                   : ": it has been closed; make a new one"));
    }
    return work(*live_);
  }

  void close() {
    const std::lock_guard lock(mutex_);
    drop();
  }

 private:
  void drop() {
    if (forks_ != fork_count()) std::ignore = live_.release();
    live_.reset();
  }

  LongMutex mutex_;
  std::uint32_t forks_ = fork_count();
  std::unique_ptr<Live> live_;
};

}  // namespace shardmesh::sync
