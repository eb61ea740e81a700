#include "shardmesh/collectives/direct/doorway.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "shardmesh/collectives/direct/in_place.h"
#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::direct {
namespace {

struct Knock {
  std::uint64_t secret;
  std::uint64_t purpose;
  std::int32_t process;
  std::int32_t with_socket;
};

/// False where the kernel cannot say.
bool has_ended(pid_t pid) {
  if (pid <= 0) return false;
  const Descriptor process(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (!process) return errno == ESRCH;
  pollfd exit{process.get(), POLLIN, 0};
  return poll(&exit, 1, 0) == 1;
}

}  // namespace

Doorway::Doorway(const LinkMap& map, std::int32_t self, Socket listener, std::uint64_t secret)
    : map_(map), self_(self), secret_(secret), listener_(std::move(listener)) {
  for (const std::int32_t neighbour : map.neighbours_of(self)) {
    readable_[neighbour] = can_read(pid(neighbour), map.member(neighbour).locality.probe);
  }
}

pid_t Doorway::pid(std::int32_t neighbour) const {
  const Locality& there = map_.member(neighbour).locality;
  return there.gpu_container == map_.member(self_).locality.gpu_container ? there.pid : 0;
}

void Doorway::wait_for(std::int32_t neighbour, Standing& standing,
                       const std::function<bool()>& done) const {
  if (done()) return standing.check();
  constexpr std::chrono::milliseconds kPeriod(250);
  const std::string name = standing.name(neighbour);
  Clock::time_point looked = Clock::now();
  standing.wait(name + " on this host", [&] {
    if (done()) return true;
    if (Clock::now() - looked < kPeriod) return false;
    looked = Clock::now();
    if (!has_ended(pid(neighbour))) return false;
    if (done()) return true;
    standing.blame(fmt::format("the process of {} was seen to have ended", name));
  });
}

void Doorway::close() {
  const std::lock_guard lock(mutex_);
  listener_ = {};
  silent_.clear();
  unclaimed_.clear();
}

bool Doorway::hear_knock(Socket& socket) {
  std::string message;
  Descriptor segment;
  if (socket.receive(message, segment) == Socket::Result::kLater) return false;
  Knock knock{};
  message.copy(reinterpret_cast<char*>(&knock), sizeof(knock));
  if (segment && knock.secret == secret_) {
    unclaimed_[{knock.purpose, knock.process}] = {
        std::move(segment), knock.with_socket != 0 ? std::move(socket) : Socket()};
  }
  return true;
}

void Doorway::answer_knocks() {
  silent_.remove_if([&](Socket& socket) { return hear_knock(socket); });
  while (Socket socket = listener_.accept()) {
    if (!hear_knock(socket)) silent_.push_back(std::move(socket));
  }
}

// A passage is adopted inside its wait, which may throw even when it is done.
void Doorway::open(const Request& request, std::span<const std::int32_t> peers, Standing& standing,
                   const std::function<void(std::int32_t, Passage)>& adopt) {
  const Knock knock{secret_, request.purpose, self_, request.with_socket ? 1 : 0};
  for (const std::int32_t lower : peers) {
    if (lower > self_) continue;
    Passage passage{make_segment(request.bytes)};
    Socket::Result result = Socket::Result::kDone;
    standing.wait(standing.name(lower) + " to share memory", [&] {
      if (!passage.socket) {
        result = Socket::connect(map_.member(lower).locality.socket, passage.socket);
      }
      if (passage.socket) result = passage.socket.send(bytes_of(knock), passage.segment.get());
      if (result == Socket::Result::kDone) {
        if (!request.with_socket) passage.socket = {};
        adopt(lower, std::move(passage));
      }
      if (result != Socket::Result::kLater) return true;
      const std::lock_guard lock(mutex_);
      answer_knocks();  // The kernel limits the descriptors that are on their way.
      return false;
    });
    if (result == Socket::Result::kClosed) {
      standing.blame(fmt::format(
          "{} does not answer on this host, so it has probably ended; if it is in a sandbox, pass "
          "direct=False to initialize",
          standing.name(lower)));
    }
  }
  for (const std::int32_t higher : peers) {
    if (higher < self_) continue;
    wait_for(higher, standing, [&] {
      const std::lock_guard lock(mutex_);
      if (!unclaimed_.contains({request.purpose, higher})) answer_knocks();
      const auto found = unclaimed_.extract({request.purpose, higher});
      if (found) adopt(higher, std::move(found.mapped()));
      return !found.empty();
    });
  }
}

}  // namespace shardmesh::direct
