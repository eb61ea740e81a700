#include "shardmesh/sync/net/server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::sync {
namespace {

constexpr std::chrono::milliseconds kIdlePeriod(100);
constexpr std::chrono::seconds kTimeToShowSecret(10);

}  // namespace

std::uint64_t random_id() {
  std::random_device random;
  return std::uint64_t{random()} << 32U | random() | 1U;
}

Server::Server(const wire::Place& place, const std::optional<std::string>& tcp, Serve serve)
    : serve_(std::move(serve)) {
  *address_.mutable_place() = place;
  address_.set_secret(fmt::format("{:016x}{:016x}", random_id(), random_id()));
  if (!place.neighbourhood().empty()) {
    address_.set_socket(fmt::format("shardmesh.{:016x}", random_id()));
    const direct::Descriptor& listener = listeners_.emplace_back(open_stream(AF_UNIX));
    if (with_abstract_name(bind, listener, address_.socket()) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0) {
      direct::fail_system("listening on a Unix socket");
    }
  }
  if (tcp) listen_on_tcp(*tcp);
  acceptor_ = std::thread([this] { accept_calls(); });
}

Server::~Server() {
  stopping_ = true;
  for (const direct::Descriptor& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
  acceptor_.join();
  for (const Call& call : calls_) call.line.hang_up();
  for (Call& call : calls_) call.thread.join();
}

void Server::listen_on_tcp(const std::string& host) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.empty() ? nullptr : host.c_str(), "0", &hints, &found);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> all(found, freeaddrinfo);
  std::vector<const addrinfo*> choices;
  for (; found != nullptr; found = found->ai_next) {
    // The wildcard of IPv6 takes callers of both kinds.
    const bool is_best = host.empty() && found->ai_family == AF_INET6;
    choices.insert(is_best ? choices.begin() : choices.end(), found);
  }
  for (const addrinfo* choice : choices) {
    direct::Descriptor listener = open_stream(choice->ai_family);
    const int off = 0;
    if (choice->ai_family == AF_INET6)
      setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    sockaddr_in6 bound{};  // Both families keep the port in the same place.
    socklen_t length = sizeof(bound);
    if (bind(listener.get(), choice->ai_addr, choice->ai_addrlen) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0 ||
        getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &length) != 0) {
      continue;
    }
    std::array<char, 256> machine{};
    gethostname(machine.data(), machine.size() - 1);
    address_.set_tcp_host(host.empty() ? machine.data() : host);
    address_.set_tcp_port(ntohs(bound.sin6_port));
    listeners_.push_back(std::move(listener));
    return;
  }
  fail("Publisher: cannot listen at {}: {}; give a name or an address of this host", quote(host),
       status != 0 ? gai_strerror(status) : std::strerror(errno));
}

void Server::accept_calls() {
  std::vector<pollfd> entries;
  entries.reserve(listeners_.size());
  for (const direct::Descriptor& listener : listeners_) entries.push_back({listener.get(), POLLIN});
  while (!stopping_) {
    poll(entries.data(), entries.size(), kIdlePeriod.count());
    calls_.remove_if([](Call& call) {
      const bool ended = call.ended;
      if (ended) call.thread.join();
      return ended;
    });
    for (const pollfd& entry : entries) {
      if (entry.revents == 0 || stopping_) continue;
      direct::Descriptor socket(accept4(entry.fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!socket) {
        std::this_thread::sleep_for(kIdlePeriod);  // Descriptors may have run out.
        continue;
      }
      tune_tcp(socket);
      Call& call = calls_.emplace_back();
      call.line = Line(std::move(socket));
      call.line.set_period(kIdlePeriod);
      try {
        call.thread = std::thread([this, &call] { answer(call); });
      } catch (const std::system_error&) {
        calls_.pop_back();
      }
    }
  }
}

void Server::answer(Call& call) const {
  try {
    const Clock::time_point deadline = Clock::now() + kTimeToShowSecret;
    const std::string& secret = address_.secret();
    std::string shown(secret.size(), '\0');
    call.line.read(shown.data(), shown.size(), [&] {
      if (Clock::now() > deadline) throw Hangup("it is silent");
    });
    int difference = 0;  // In a time that says nothing about the secret.
    for (std::size_t i = 0; i < secret.size(); ++i) difference |= shown[i] ^ secret[i];
    if (difference == 0) serve_(call.line);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller sees the hang-up.
  }
  call.line.hang_up();
  call.ended = true;
}

}  // namespace shardmesh::sync
