#include "shardmesh/core/fork.h"

#include <pthread.h>

#include <set>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

constexpr unsigned kThreadBits = 32;

struct Forks {
  std::atomic<std::uint32_t> count{0};
  std::mutex mutex;
  std::set<ShortMutex*> short_mutexes;

  static Forks& get() {
    static auto* const instance = [] {  // Never freed: locks may outlive static destructors.
      auto* forks = new Forks;
      pthread_atfork([] { get().lock_all(); }, [] { get().unlock_all(); },
                     [] {
                       ++get().count;
                       get().unlock_all();
                     });
      return forks;
    }();
    return *instance;
  }

  void lock_all() {
    mutex.lock();
    for (ShortMutex* each : short_mutexes) each->lock();
  }

  void unlock_all() {
    for (ShortMutex* each : short_mutexes) each->unlock();
    mutex.unlock();
  }
};

std::uint64_t this_holder() {
  static std::atomic<std::uint32_t> threads{0};
  thread_local const std::uint32_t number = ++threads;
  return std::uint64_t{fork_count()} << kThreadBits | number;
}

}  // namespace

std::uint32_t fork_count() { return Forks::get().count; }

ShortMutex::ShortMutex() {
  const std::lock_guard lock(Forks::get().mutex);
  Forks::get().short_mutexes.insert(this);
}

ShortMutex::~ShortMutex() {
  const std::lock_guard lock(Forks::get().mutex);
  Forks::get().short_mutexes.erase(this);
}

bool LongMutex::try_lock() {
  const std::uint64_t self = this_holder();
  std::uint64_t seen = holder_;
  const bool free = seen == 0 || seen >> kThreadBits != self >> kThreadBits;
  return free && holder_.compare_exchange_strong(seen, self);
}

void LongMutex::check_not_held() const {
  if (holder_ == this_holder()) {
    fail(
        "a signal handler or callback made this call in the middle of another, which it would "
        "wait for; let the handler only set a flag or raise, and make the call afterwards");
  }
}

void LongMutex::lock() {
  if (try_lock()) return;
  check_not_held();
  wait_until([&] { return try_lock(); });
}

}  // namespace shardmesh
