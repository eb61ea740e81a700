#pragma once

#include <functional>
#include <future>
#include <memory>
#include <type_traits>
#include <utility>

#include "shardmesh/collectives/store.h"

namespace shardmesh {

/// Makes a store's calls on a thread of its own, in order. A store may block for ever, as a frozen
/// server or a hung file system does, and its callers must keep their deadlines. Threads may share
/// it.
class Courier {
 public:
  explicit Courier(std::shared_ptr<Store> store);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  /// Waits a moment for the thread to let go of the store, which may call into an interpreter.
  ~Courier();

  /// `errand(store)` must own all that it uses, since it may outlive its caller.
  template <class Errand>
  auto send(Errand errand) {
    using Result = std::invoke_result_t<Errand, Store&>;
    const auto task = std::make_shared<std::packaged_task<Result(Store&)>>(std::move(errand));
    std::future<Result> result = task->get_future();
    push([task](Store& store) { (*task)(store); });
    return result;
  }

 private:
  struct State;

  void push(std::function<void(Store&)> errand);

  std::shared_ptr<State> state_;
};

}  // namespace shardmesh
