#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "shardmesh/device/dtensor.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// Runs tasks in order on a thread of its own. Destroying it does not wait: queued tasks still run,
/// so they must own what they use. Threads may share it. In a forked child, using it throws.
class Worker {
  struct State;

 public:
  using Tensors = std::vector<DTensor>;

  /// The outcome of one task.
  class Future {
   public:
    bool done() const;
    /// Waits for the task, and leaves any failure for later.
    void wait() const;
    /// Waits, and throws the first failure up to this task that no call has thrown, or else its
    /// own.
    const Tensors& get() const;
    /// Waits, and throws only its own failure, which stays to be reported. For later tasks.
    const Tensors& peek() const;

   private:
    friend class Worker;
    std::shared_ptr<State> state_;
    std::shared_future<Tensors> result_;
    std::int64_t number_ = 0;
  };

  enum class Order : std::uint8_t {
    kFree,     ///< For tasks that send nothing.
    kProgram,  ///< Calls that communicate come after the tasks submitted before in their channel.
  };

  /// `submit` waits while `limit` tasks are unfinished; 0 means no limit.
  explicit Worker(Order order, std::int64_t limit = 0);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  Future submit(std::function<Tensors()> task);
  /// Waits for the tasks submitted so far, and throws the first failure that no call has thrown.
  void synchronize();

  std::int64_t in_flight() const;
  std::int64_t peak_in_flight() const;

  /// Waits for the tasks of every worker. It also runs at exit.
  static void finish_all();
  /// Waits for the tasks in program order that were submitted before this call, or before the task
  /// that makes it. So every process communicates in the same order.
  static void await_turn();
  /// `synchronize`, for every worker in program order.
  static void synchronize_all();

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
