#include "shardmesh/device/worker.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <thread>

#include "shardmesh/collectives/channel.h"
#include "shardmesh/collectives/program_order.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/fork.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

/// That of the task that this thread runs, or 0. Tickets number all tasks in program order, from 1.
thread_local std::int64_t running_ticket = 0;

}  // namespace

struct Worker::State {
  struct Task {
    std::function<Tensors()> run;
    std::promise<Tensors> result;
    std::int64_t ticket;  // 0 in free order.
    const std::string* channel = &current_channel();
  };

  /// What all the workers of this process share.
  struct Registry {
    std::atomic<std::int64_t> unfinished{0};
    std::mutex mutex;
    std::int64_t last_ticket = 0;
    std::map<std::int64_t, const std::string*> open_tickets;  // With their channels.
    std::vector<std::weak_ptr<State>> in_program_order;

    std::int64_t open(Order order) {
      ++unfinished;
      if (order == Order::kFree) return 0;
      const std::lock_guard lock(mutex);
      open_tickets[++last_ticket] = &current_channel();
      return last_ticket;
    }

    void close(std::int64_t ticket) {
      const std::lock_guard lock(mutex);
      open_tickets.erase(ticket);
      --unfinished;
    }
  };

  const Order order;
  const std::int64_t limit;
  const std::uint32_t forks = fork_count();
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> queue;
  std::map<std::int64_t, std::exception_ptr> unreported;  // By task number, from 1.
  std::int64_t submitted = 0;
  std::int64_t finished = 0;
  std::int64_t peak = 0;
  bool stopping = false;
  std::shared_ptr<State> forever;  // Itself, in a forked child.

  std::unique_lock<std::mutex> lock() {
    if (forks != fork_count()) {
      fail(
          "this work was set up before a fork, and its thread is gone; make it again in the child");
    }
    return std::unique_lock(mutex);
  }

  /// Returns with the lock held and `ready()` true. It sleeps, but can be interrupted.
  template <class Ready>
  std::unique_lock<std::mutex> lock_when(Ready ready) {
    std::unique_lock<std::mutex> held;
    wait_until([&] {
      auto attempt = lock();
      if (changed.wait_for(attempt, std::chrono::milliseconds(50), ready)) held.swap(attempt);
      return held.owns_lock();
    });
    return held;
  }

  void report_through(std::int64_t number) {
    const auto held = lock_when([&] { return finished >= number; });
    const auto later = unreported.upper_bound(number);
    if (later == unreported.begin()) return;
    const std::exception_ptr first = unreported.begin()->second;
    unreported.erase(unreported.begin(), later);
    std::rethrow_exception(first);
  }

  void report_all() {
    auto held = lock();
    const std::int64_t last = submitted;
    held.unlock();
    report_through(last);
  }

  /// Holds no lock, since dropping a task may run the deleters of its tensors' owners.
  static std::exception_ptr perform(Task task) {
    try {
      const Channel channel(*task.channel);
      task.result.set_value(task.run());
      return nullptr;
    } catch (...) {
      task.result.set_exception(std::current_exception());
      return std::current_exception();
    }
  }

  void serve() {
    std::unique_lock held(mutex);
    while (true) {
      changed.wait(held, [&] { return stopping || !queue.empty(); });
      if (queue.empty()) return;
      Task task = std::move(queue.front());
      queue.pop_front();
      held.unlock();
      running_ticket = task.ticket;
      const std::exception_ptr failure = perform(std::move(task));
      held.lock();
      ++finished;
      if (failure) unreported[finished] = failure;
      per_process<Registry>().close(running_ticket);
      changed.notify_all();
    }
  }
};

Worker::Worker(Order order, std::int64_t limit) : state_(new State{order, limit}) {
  if (order == Order::kFree) return;
  State::Registry& registry = per_process<State::Registry>();
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.in_program_order, [](const auto& state) { return state.expired(); });
  registry.in_program_order.push_back(state_);
}

Worker::~Worker() {
  if (state_->forks != fork_count()) {
    // Destroying a condition variable would wait for a thread that the child does not have.
    state_->forever = state_;
    return;
  }
  const std::lock_guard lock(state_->mutex);
  state_->stopping = true;
  state_->changed.notify_all();
}

Worker::Future Worker::submit(std::function<Tensors()> task) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    std::atexit(finish_all);
    program_order_waiter = await_turn;
  });
  State& state = *state_;
  const auto held = state.lock_when(
      [&] { return state.limit == 0 || state.submitted - state.finished < state.limit; });
  if (state.submitted == 0) std::thread([shared = state_] { shared->serve(); }).detach();
  state.queue.push_back({std::move(task), {}, per_process<State::Registry>().open(state.order)});
  Future future;
  future.state_ = state_;
  future.result_ = state.queue.back().result.get_future();
  future.number_ = ++state.submitted;
  state.peak = std::max(state.peak, state.submitted - state.finished);
  state.changed.notify_all();
  return future;
}

void Worker::synchronize() { state_->report_all(); }

std::int64_t Worker::in_flight() const {
  const auto held = state_->lock();
  return state_->submitted - state_->finished;
}

std::int64_t Worker::peak_in_flight() const {
  const auto held = state_->lock();
  return state_->peak;
}

void Worker::finish_all() {
  wait_until([] { return per_process<State::Registry>().unfinished == 0; });
}

void Worker::await_turn() {
  State::Registry& registry = per_process<State::Registry>();
  if (registry.unfinished == 0) return;
  std::int64_t own = running_ticket;
  wait_until([&] {
    const std::lock_guard lock(registry.mutex);
    if (own == 0) own = registry.last_ticket + 1;
    return std::none_of(registry.open_tickets.begin(), registry.open_tickets.lower_bound(own),
                        [](const auto& open) { return *open.second == current_channel(); });
  });
}

void Worker::synchronize_all() {
  State::Registry& registry = per_process<State::Registry>();
  std::unique_lock lock(registry.mutex);
  const std::vector<std::weak_ptr<State>> states = registry.in_program_order;
  lock.unlock();
  for (const std::weak_ptr<State>& weak : states) {
    if (const auto state = weak.lock()) state->report_all();
  }
}

bool Worker::Future::done() const {
  const auto held = state_->lock();
  return state_->finished >= number_;
}

void Worker::Future::wait() const {
  state_->lock_when([&] { return state_->finished >= number_; });
}

const Worker::Tensors& Worker::Future::get() const {
  state_->report_through(number_);
  return result_.get();
}

const Worker::Tensors& Worker::Future::peek() const {
  wait();
  return result_.get();
}

}  // namespace shardmesh
