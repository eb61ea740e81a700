#pragma once

#include <string>

#pragma GCC visibility push(default)
namespace shardmesh {

/// While it lives, this thread's calls between processes have an order of their own. They match the
/// peers' calls in the channel of the same name, whatever other threads do, and fail apart from
/// other channels. Scopes nest.
class Channel {
 public:
  /// The empty name is the channel that every thread starts in.
  explicit Channel(const std::string& name);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

 private:
  const std::string** slot_;  // Of the thread that made it.
  const std::string* outer_;
};

/// The name of this thread's channel. It lives as long as the process.
const std::string& current_channel();

}  // namespace shardmesh
#pragma GCC visibility pop
