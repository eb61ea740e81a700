#include "shardmesh/collectives/channel.h"

#include <set>
#include <utility>

#include "shardmesh/core/fork.h"

namespace shardmesh {
namespace {

// Names are kept for good, since calls at exit read this after the thread's objects are gone.
thread_local const std::string* innermost = nullptr;

const std::string* kept(const std::string& name) {
  static auto* const mutex = new ShortMutex;
  static auto* const names = new std::set<std::string>;
  const std::lock_guard lock(*mutex);
  return &*names->insert(name).first;
}

}  // namespace

Channel::Channel(const std::string& name)
    : slot_(&innermost), outer_(std::exchange(innermost, kept(name))) {}

Channel::~Channel() {
  if (slot_ == &innermost) innermost = outer_;
}

const std::string& current_channel() {
  static const auto* const unnamed = new std::string;
  return innermost != nullptr ? *innermost : *unnamed;
}

}  // namespace shardmesh
