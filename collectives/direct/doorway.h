#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <span>

#include "shardmesh/collectives/direct/socket.h"
#include "shardmesh/collectives/health/standing.h"
#include "shardmesh/collectives/link_map.h"

namespace shardmesh::direct {

/// Where a process and its neighbours get new shared memory, whenever they first need it. The
/// higher of a pair makes the segment and *knocks* with it, which never waits for the lower to
/// come. Threads may share it.
class Doorway {
 public:
  struct Passage {
    Descriptor segment;
    Socket socket;  ///< Empty unless it was asked for.
  };
  /// Both ends of a pair ask for the same.
  struct Request {
    std::uint64_t purpose;  ///< Used once for each pair.
    std::int64_t bytes;
    bool with_socket = false;
  };

  /// Neighbours prove themselves with `secret`. All must be alive.
  Doorway(const LinkMap& map, std::int32_t self, Socket listener, std::uint64_t secret);

  const LinkMap& map() const { return map_; }
  /// 0 if the neighbour is in another container.
  pid_t pid(std::int32_t neighbour) const;
  bool reads_in_place(std::int32_t neighbour) const { return readable_.at(neighbour); }

  /// Returns when `adopt` has had a passage to each of `peers`.
  void open(const Request& request, std::span<const std::int32_t> peers, Standing& standing,
            const std::function<void(std::int32_t, Passage)>& adopt);
  /// `Standing::wait`, for something that a neighbour does before it can end.
  void wait_for(std::int32_t neighbour, Standing& standing,
                const std::function<bool()>& done) const;
  /// Turns later knocks away.
  void close();

 private:
  /// Returns false if none has come yet.
  bool hear_knock(Socket& socket);
  void answer_knocks();

  const LinkMap& map_;
  std::int32_t self_;
  std::uint64_t secret_;
  std::map<std::int32_t, bool> readable_;

  std::mutex mutex_;
  Socket listener_;
  std::list<Socket> silent_;  // Connected, and yet to knock.
  std::map<std::pair<std::uint64_t, std::int32_t>, Passage> unclaimed_;
};

}  // namespace shardmesh::direct
