#pragma once

#include <map>
#include <mutex>

#include "shardmesh/core/wait.h"
#include "shardmesh/sync/desk.h"
#include "shardmesh/sync/net/server.h"

namespace shardmesh::sync {

/// A Desk that takes calls, in the background.
class DeskServer {
 public:
  /// `tcp` is as for a Server.
  DeskServer(int size, const wire::Place& place, const std::string& tcp);

  const wire::Address& address() const { return server_.address(); }

 private:
  void serve(const Line& line);
  void answer(Desk::Caller caller, const wire::FromDesk& message);
  double now() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  Desk desk_;
  std::map<Desk::Caller, const Line*> lines_;
  Desk::Caller last_caller_ = 0;
  double advanced_at_ = 0;
  Server server_;
};

}  // namespace shardmesh::sync
