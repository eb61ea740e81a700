#include "shardmesh/collectives/direct/socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "shardmesh/core/fail.h"

namespace shardmesh::direct {
namespace {

Descriptor open_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) fail_system("socket");
  return made;
}

/// Calls `bind` or `connect`.
template <class Call>
int with_name(Call call, const Descriptor& descriptor, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(descriptor.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

Socket::Result result_of_error(std::string_view call) {
  // The kernel also limits the descriptors that a user has in flight.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return Socket::Result::kLater;
  if (errno == EPIPE || errno == ECONNRESET || errno == ECONNREFUSED)
    return Socket::Result::kClosed;
  fail_system(call);
}

struct Envelope {
  Envelope(const char* data, std::size_t bytes) : part{const_cast<char*>(data), bytes} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void fail_system(std::string_view call) {
  fail<CommunicationError>("{} failed: {}", call, std::strerror(errno));
}

Socket Socket::listen(const std::string& name) {
  Socket listener;
  listener.descriptor_ = open_socket();
  if (with_name(bind, listener.descriptor_, name) != 0) fail_system("bind");
  if (::listen(listener.descriptor_.get(), SOMAXCONN) != 0) fail_system("listen");
  return listener;
}

Socket Socket::admit(Descriptor connection) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  Socket admitted;
  if (getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
      peer.uid == geteuid()) {
    admitted.descriptor_ = std::move(connection);
  }
  return admitted;
}

Socket::Result Socket::connect(const std::string& name, Socket& connection) {
  Descriptor made = open_socket();
  if (with_name(::connect, made, name) != 0) return result_of_error("connect");
  connection = admit(std::move(made));
  return connection ? Result::kDone : Result::kClosed;
}

Socket Socket::accept() const {
  Descriptor made(accept4(descriptor_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (made) return admit(std::move(made));
  result_of_error("accept");
  return {};
}

Socket::Result Socket::send(std::string_view message, int descriptor) const {
  Envelope envelope(message.data(), message.size());
  cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  *control = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), &descriptor, sizeof(int));
  if (descriptor < 0) envelope.header.msg_controllen = 0;
  if (sendmsg(descriptor_.get(), &envelope.header, MSG_NOSIGNAL) >= 0) return Result::kDone;
  return result_of_error("sendmsg");
}

Socket::Result Socket::receive(std::string& message, Descriptor& descriptor) const {
  const ssize_t length = recv(descriptor_.get(), nullptr, 0, MSG_PEEK | MSG_TRUNC);
  if (length <= 0) return length == 0 ? Result::kClosed : result_of_error("recv");
  message.resize(length);
  Envelope envelope(message.data(), message.size());
  if (recvmsg(descriptor_.get(), &envelope.header, MSG_CMSG_CLOEXEC) < 0) {
    return result_of_error("recvmsg");
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
    fail<CommunicationError>("this process has too many open files; raise 'ulimit -n'");
  }
  int number = -1;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header)) {
    std::memcpy(&number, CMSG_DATA(control), sizeof(int));
  }
  descriptor = Descriptor(number);
  return Result::kDone;
}

void Socket::hang_up() {
  if (descriptor_) shutdown(descriptor_.get(), SHUT_RDWR);
  descriptor_ = Descriptor();
}

}  // namespace shardmesh::direct
