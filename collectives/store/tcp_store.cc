#include "shardmesh/collectives/store/tcp_store.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <mutex>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

using direct::bytes_of;

// A request is one of these bytes and its arguments. Numbers are in the machine's order, and a
// string follows its 64-bit length.
constexpr char kValidate = 0;
constexpr char kSet = 1;
constexpr char kCompareSet = 2;
constexpr char kCheck = 5;
constexpr char kDelete = 8;
constexpr std::uint32_t kMagic = 0x3C85F7CE;
constexpr std::uint64_t kLongestValue = std::uint64_t{1} << 30;

std::string sized(std::string_view text) {
  return std::string(bytes_of(std::uint64_t{text.size()})).append(text);
}

class TcpStore final : public Store {
 public:
  TcpStore(const std::string& host, int port, std::string prefix)
      : address_(fmt::format("{}:{}", host, port)), prefix_(std::move(prefix)) {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
    if (status != 0) give_up(gai_strerror(status));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> all(found, freeaddrinfo);
    for (; found != nullptr && !socket_; found = found->ai_next) {
      direct::Descriptor made(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
      if (connect(made.get(), found->ai_addr, found->ai_addrlen) == 0) socket_ = std::move(made);
    }
    if (!socket_) give_up(std::strerror(errno));
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    send_all(kValidate + std::string(bytes_of(kMagic)));
  }

  // The server does not answer a set, so a check shows that it has got that far.
  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    send_all(kSet + full(key) + sized(value) + check(key));
    receive<char>();
  }

  // A plain get of a missing key ends the connection. A compare-and-set that cannot match gives the
  // value, or what it expected if there is none.
  std::optional<std::string> get(const std::string& key) override {
    constexpr std::string_view kAbsent = "shardmesh: no such key, 6f1d2c8e9b7a4035";
    const std::lock_guard lock(mutex_);
    send_all(kCompareSet + full(key) + sized(kAbsent) + sized(kAbsent));
    const auto bytes = receive<std::uint64_t>();
    if (bytes > kLongestValue) give_up("it is not a TCPStore");
    std::string value(bytes, '\0');
    receive_all(value.data(), bytes);
    return value == kAbsent ? std::nullopt : std::optional(std::move(value));
  }

  bool contains(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    send_all(check(key));
    return receive<char>() == 0;
  }

  void erase(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    send_all(kDelete + full(key));
    receive<std::int64_t>();
  }

 private:
  std::string full(const std::string& key) const { return sized('/' + prefix_ + key); }
  std::string check(const std::string& key) const {
    return kCheck + std::string(bytes_of(std::uint64_t{1})) + full(key);
  }

  [[noreturn]] void give_up(std::string_view why) {
    socket_ = {};
    fail<StoreClosed>("at {}: {}; without torchrun, the store lives in rank 0", address_, why);
  }

  /// Returns how many bytes passed.
  std::size_t passed(ssize_t result) {
    if (result > 0) return result;
    if (result < 0 && errno == EINTR) return 0;
    give_up("the connection has ended");
  }

  void send_all(std::string_view bytes) {
    while (!bytes.empty()) {
      bytes.remove_prefix(passed(send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
    }
  }

  void receive_all(char* data, std::size_t bytes) {
    for (std::size_t at = 0; at < bytes;)
      at += passed(recv(socket_.get(), data + at, bytes - at, 0));
  }

  template <class Number>
  Number receive() {
    Number value{};
    receive_all(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

  std::string address_;
  std::string prefix_;
  std::mutex mutex_;
  direct::Descriptor socket_;
};

}  // namespace

std::shared_ptr<Store> connect_to_tcp_store(const std::string& host, int port,
                                            const std::string& prefix) {
  return std::make_shared<TcpStore>(host, port, prefix);
}

}  // namespace shardmesh
