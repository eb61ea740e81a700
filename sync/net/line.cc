#include "shardmesh/sync/net/line.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "shardmesh/collectives/background.h"
#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::sync {
namespace {

using direct::Descriptor;

constexpr std::chrono::milliseconds kDialPeriod(20);

bool is_ready_for(const Descriptor& socket, short event, std::chrono::milliseconds longest) {
  pollfd entry{socket.get(), event, 0};
  return poll(&entry, 1, static_cast<int>(longest.count())) > 0;
}

Descriptor dial_neighbour(const std::string& name, const Patience& patience) {
  Descriptor socket = open_stream(AF_UNIX);
  while (with_abstract_name(connect, socket, name) != 0) {
    if (errno != EAGAIN && errno != EINTR) throw Hangup("it has ended");
    patience();
    std::this_thread::sleep_for(kDialPeriod);
  }
  return socket;
}

Descriptor dial_host(const std::string& host, int port, const Patience& patience) {
  auto lookup = in_background([host, port] {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
    if (status != 0) {
      fail<Hangup>("its host {} is unknown here ({}); give the Publisher an address=", quote(host),
                   gai_strerror(status));
    }
    return std::shared_ptr<addrinfo>(found, freeaddrinfo);
  });
  while (lookup.wait_for(kDialPeriod) != std::future_status::ready) patience();
  const std::shared_ptr<addrinfo> all = lookup.get();
  int error = 0;
  for (const addrinfo* next = all.get(); next != nullptr; next = next->ai_next) {
    Descriptor socket = open_stream(next->ai_family);
    error = connect(socket.get(), next->ai_addr, next->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      while (!is_ready_for(socket, POLLOUT, kDialPeriod)) patience();
      socklen_t length = sizeof(error);
      getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
    }
    if (error != 0) continue;
    tune_tcp(socket);
    return socket;
  }
  fail<Hangup>("it cannot be reached at {}:{} ({})", host, port, std::strerror(error));
}

/// One byte, with room for a descriptor.
struct Envelope {
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

wire::Place find_place() {
  std::array<char, 256> machine{};
  gethostname(machine.data(), machine.size() - 1);
  direct::Socket unused;
  const Locality found = direct::find_locality(std::nullopt, unused);
  wire::Place place;
  place.set_host(environment("SHARDMESH_HOST").value_or(machine.data()));
  if (found.obstacle.empty()) place.set_neighbourhood(found.kernel + found.user + found.container);
  place.set_gpu_container(found.gpu_container);
  place.set_nccl_host(environment("NCCL_HOSTID").value_or(machine.data()));
  place.set_pid(getpid());
  return place;
}

bool are_neighbours(const wire::Place& a, const wire::Place& b) {
  return a.host() == b.host() && !a.neighbourhood().empty() &&
         a.neighbourhood() == b.neighbourhood();
}

Descriptor open_stream(int family) {
  return Descriptor(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// The probes end, within two minutes, a connection to a host that has vanished.
void tune_tcp(const Descriptor& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
}

int with_abstract_name(int (*call)(int, const sockaddr*, socklen_t), const Descriptor& socket,
                       const std::string& name) {
  if (!socket) direct::fail_system("socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

Line Line::dial(const wire::Address& address, const wire::Place& here, const Patience& patience) {
  Line line(are_neighbours(address.place(), here)
                ? dial_neighbour(address.socket(), patience)
                : dial_host(address.tcp_host(), address.tcp_port(), patience));
  line.write(address.secret(), patience);
  return line;
}

std::size_t Line::persist(short event, const Patience& patience,
                          const std::function<ssize_t()>& call) const {
  for (;;) {
    const ssize_t passed = call();
    if (passed > 0) return passed;
    // The kernel limits the descriptors that a user has in flight, and gives no sign of room.
    const bool crowded = passed < 0 && errno == ETOOMANYREFS;
    if (passed == 0 || (errno != EAGAIN && errno != EINTR && !crowded))
      throw Hangup("it has ended, or closed the connection");
    if (crowded) std::this_thread::sleep_for(period_);
    if (crowded || !is_ready_for(socket_, event, period_)) patience();
  }
}

void Line::write(std::string_view bytes, const Patience& patience) const {
  while (!bytes.empty()) {
    bytes.remove_prefix(persist(POLLOUT, patience, [&] {
      return ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    }));
  }
}

void Line::read(char* to, std::size_t bytes, const Patience& patience) const {
  for (std::size_t at = 0; at < bytes;)
    at += persist(POLLIN, patience, [&] { return recv(socket_.get(), to + at, bytes - at, 0); });
}

void Line::send(const google::protobuf::MessageLite& message, const Patience& patience) const {
  std::string frame(direct::bytes_of(std::uint64_t{message.ByteSizeLong()}));
  message.AppendToString(&frame);
  write(frame, patience);
}

void Line::receive_into(google::protobuf::MessageLite& message, const Patience& patience) const {
  std::uint64_t length = 0;
  read(reinterpret_cast<char*>(&length), sizeof(length), patience);
  if (length <= INT_MAX) {
    std::string bytes(length, '\0');
    read(bytes.data(), length, patience);
    if (message.ParseFromString(bytes)) return;
  }
  throw Hangup("it sent a malformed message");
}

void Line::send_descriptor(int descriptor, const Patience& patience) const {
  Envelope envelope;
  cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  *control = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), &descriptor, sizeof(int));
  persist(POLLOUT, patience,
          [&] { return sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL); });
}

Descriptor Line::receive_descriptor(const Patience& patience) const {
  Envelope envelope;
  persist(POLLIN, patience,
          [&] { return recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC); });
  const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  if (control == nullptr) throw Hangup("no descriptor arrived; raise 'ulimit -n'");
  int number = -1;
  std::memcpy(&number, CMSG_DATA(control), sizeof(int));
  return Descriptor(number);
}

bool Line::has_news() const { return is_ready_for(socket_, POLLIN, {}); }

bool Line::is_hung_up() const { return is_ready_for(socket_, POLLRDHUP, {}); }

void Line::hang_up() const {
  if (socket_) shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace shardmesh::sync
