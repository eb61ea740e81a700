#include "shardmesh/collectives/store/courier.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "shardmesh/collectives/background.h"

namespace shardmesh {

struct Courier::State {
  std::shared_ptr<Store> store;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void(Store&)>> errands;
  bool stopping = false;
  std::future<void> ended;  // Once the thread has started.

  void serve() {
    for (std::unique_lock lock(mutex);; lock.lock()) {
      changed.wait(lock, [&] { return stopping || !errands.empty(); });
      if (stopping) break;
      const std::function<void(Store&)> errand = std::move(errands.front());
      errands.pop_front();
      lock.unlock();
      errand(*store);
    }
    store.reset();
  }
};

Courier::Courier(std::shared_ptr<Store> store) : state_(new State{std::move(store)}) {}

Courier::~Courier() {
  std::unique_lock lock(state_->mutex);
  state_->stopping = true;
  state_->changed.notify_one();
  const std::future<void> ended = std::move(state_->ended);
  lock.unlock();
  if (ended.valid()) ended.wait_for(std::chrono::milliseconds(500));
}

void Courier::push(std::function<void(Store&)> errand) {
  {
    const std::lock_guard lock(state_->mutex);
    if (!state_->ended.valid()) state_->ended = in_background([state = state_] { state->serve(); });
    state_->errands.push_back(std::move(errand));
  }
  state_->changed.notify_one();
}

}  // namespace shardmesh
