#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "shardmesh/sync/net/line.h"

namespace shardmesh::sync {

/// Answers Lines, each on a thread of its own, once the caller has shown the secret.
class Server {
 public:
  /// It may throw, which ends the connection.
  using Serve = std::function<void(const Line&)>;

  /// With `tcp` it serves other hosts too: at that name or address, or on all interfaces if it is
  /// empty. Throws InvalidArgument if it cannot listen there.
  Server(const wire::Place& place, const std::optional<std::string>& tcp, Serve serve);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  /// Hangs up on all callers, and waits for their threads.
  ~Server();

  const wire::Address& address() const { return address_; }

 private:
  struct Call {
    Line line;
    std::thread thread;
    std::atomic<bool> ended{false};
  };

  void listen_on_tcp(const std::string& host);
  void accept_calls();
  void answer(Call& call) const;

  wire::Address address_;
  Serve serve_;
  std::vector<direct::Descriptor> listeners_;
  std::list<Call> calls_;  // The acceptor's alone.
  std::atomic<bool> stopping_{false};
  std::thread acceptor_;
};

/// Unpredictable, and never 0.
std::uint64_t random_id();

}  // namespace shardmesh::sync
