#include "shardmesh/collectives/start/roll_call.h"

#include <list>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

using direct::Socket;

/// All have arrived by now, and only need to hear of NCCL's refusal.
constexpr std::chrono::seconds kPatience{15};

void complete(Clock::time_point deadline, const std::function<Socket::Result()>& step) {
  wait_until([&] {
    const Socket::Result result = step();
    if (result == Socket::Result::kClosed ||
        (result == Socket::Result::kLater && Clock::now() > deadline)) {
      throw CommunicationError("not all processes are on this host");
    }
    return result == Socket::Result::kDone;
  });
}

}  // namespace

// Anyone can list the socket's name, so the password is another hash of the id.
RollCall::RollCall(const std::string& id, const Topology& topology)
    : name_(fmt::format("shardmesh.{:016x}", Hasher().add_text("name" + id).value())),
      password_(fmt::format("{:016x} ", Hasher().add_text(id + "password").value())),
      self_(topology.self),
      size_(topology.clients.size()) {
  try {
    if (self_ == 0) listener_ = Socket::listen(name_);
  } catch (const CommunicationError&) {
    size_ = 0;  // NCCL may still succeed.
  }
}

std::vector<std::string> RollCall::all_gather(const std::string& bytes) const {
  if (size_ == 0) throw CommunicationError("no Unix socket could be opened");
  const auto deadline = Clock::now() + kPatience;
  std::vector<std::string> all(size_);
  direct::Descriptor unused;
  if (self_ != 0) {
    Socket first;
    complete(deadline, [&] { return Socket::connect(name_, first); });
    complete(deadline, [&] { return first.send(password_ + std::to_string(self_)); });
    complete(deadline, [&] { return first.send(bytes); });
    for (std::string& each : all) complete(deadline, [&] { return first.receive(each, unused); });
    return all;
  }
  all[0] = bytes;
  std::list<Socket> others;
  while (others.size() + 1 < size_) {
    Socket other;
    std::string greeting;
    complete(deadline, [&] {
      other = listener_.accept();
      return other ? Socket::Result::kDone : Socket::Result::kLater;
    });
    complete(deadline, [&] { return other.receive(greeting, unused); });
    if (!greeting.starts_with(password_)) continue;
    const std::int64_t process = parse_integer(greeting.substr(password_.size())).value_or(0);
    if (process < 1 || process >= std::ssize(all)) continue;
    complete(deadline, [&] { return other.receive(all[process], unused); });
    others.push_back(std::move(other));
  }
  for (const Socket& other : others) {
    for (const std::string& each : all) complete(deadline, [&] { return other.send(each); });
  }
  return all;
}

}  // namespace shardmesh
