#pragma once

#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/core/error.h"
#include "shardmesh/sync/protocol.pb.h"

namespace shardmesh::sync {

/// Called every so often during a wait. It throws to end the wait.
using Patience = std::function<void()>;

/// The other end has gone, was never there, or makes no sense.
class Hangup : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

/// Where this process is.
wire::Place find_place();
/// Whether a Unix socket and shared memory join two processes.
bool are_neighbours(const wire::Place& a, const wire::Place& b);

/// A connection that carries messages and bytes: a Unix socket between neighbours, and otherwise
/// TCP. No call blocks for long without asking its Patience. All throw Hangup.
class Line {
 public:
  Line() = default;
  explicit Line(direct::Descriptor socket) : socket_(std::move(socket)) {}
  /// To a Server, from a process at `here`.
  static Line dial(const wire::Address& address, const wire::Place& here, const Patience& patience);

  explicit operator bool() const { return static_cast<bool>(socket_); }
  /// How often it asks its Patience.
  void set_period(std::chrono::milliseconds period) { period_ = period; }

  void write(std::string_view bytes, const Patience& patience) const;
  void read(char* to, std::size_t bytes, const Patience& patience) const;

  void send(const google::protobuf::MessageLite& message, const Patience& patience) const;
  template <class Message>
  Message receive(const Patience& patience) const {
    Message message;
    receive_into(message, patience);
    return message;
  }

  /// Only between neighbours.
  void send_descriptor(int descriptor, const Patience& patience) const;
  direct::Descriptor receive_descriptor(const Patience& patience) const;

  /// Whether a read would not wait.
  bool has_news() const;
  bool is_hung_up() const;
  /// Ends the connection, even if a forked child has a copy. Any thread may call it.
  void hang_up() const;

 private:
  void receive_into(google::protobuf::MessageLite& message, const Patience& patience) const;
  /// Repeats a system call until it passes some bytes, and returns how many.
  std::size_t persist(short event, const Patience& patience,
                      const std::function<ssize_t()>& call) const;

  direct::Descriptor socket_;
  std::chrono::milliseconds period_{20};
};

/// What dialling and listening share.
direct::Descriptor open_stream(int family);
void tune_tcp(const direct::Descriptor& socket);
/// Calls `bind` or `connect` with an abstract name.
int with_abstract_name(int (*call)(int, const sockaddr*, socklen_t),
                       const direct::Descriptor& socket, const std::string& name);

}  // namespace shardmesh::sync
