#include "shardmesh/sync/desk_server.h"

namespace shardmesh::sync {

DeskServer::DeskServer(int size, const wire::Place& place, const std::string& tcp)
    : desk_(
          size, random_id() >> 1U,
          [this](Desk::Caller caller, const wire::FromDesk& message) { answer(caller, message); }),
      server_(place, tcp, [this](const Line& line) { serve(line); }) {}

// A caller has at most two short answers unread, so one that has no room for them is broken.
void DeskServer::answer(Desk::Caller caller, const wire::FromDesk& message) {
  const auto found = lines_.find(caller);
  if (found == lines_.end()) return;
  try {
    found->second->send(message, [] { throw Hangup("it does not listen"); });
  } catch (const Hangup&) {
    found->second->hang_up();
  }
}

void DeskServer::serve(const Line& line) {
  std::unique_lock lock(mutex_);
  const Desk::Caller caller = ++last_caller_;
  lines_[caller] = &line;
  lock.unlock();
  // Whoever waits keeps the time, and there is nothing to time unless somebody does.
  const Patience keep_time = [&] {
    constexpr double kPeriod = 0.02;
    const std::lock_guard turn(mutex_);
    if (now() - advanced_at_ > kPeriod) desk_.advance(advanced_at_ = now());
  };
  try {
    for (;;) {
      auto request = line.receive<wire::ToDesk>(keep_time);
      std::unique_lock turn(mutex_);
      if (request.has_catalogue()) {
        const std::shared_ptr<const wire::Copy> copy = desk_.catalogue();
        turn.unlock();
        line.send(*copy, keep_time);
      } else {
        desk_.hear(caller, std::move(request), now());
      }
    }
  } catch (const std::exception&) {
    lock.lock();
    lines_.erase(caller);
    desk_.hang_up(caller, now());
  }
}

}  // namespace shardmesh::sync
