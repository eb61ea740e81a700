#pragma once

#include <future>
#include <thread>
#include <utility>

namespace shardmesh {

/// Runs a call that may block for ever on a thread of its own. Unlike std::async's, the result can
/// be dropped without waiting. The call's captures live until it has ended and that result is gone.
template <class Call>
auto in_background(Call call) {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

template <class Future>
bool is_ready(const Future& result) {
  return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace shardmesh
