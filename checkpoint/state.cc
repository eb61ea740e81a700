#include "shardmesh/checkpoint/state.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {

State::PerRank::PerRank(State value) : value_(std::make_shared<const State>(std::move(value))) {}

const State& State::at(std::string_view key) const {
  const auto* dict = get_if<Dict>();
  if (dict == nullptr) fail("State: it is no dict, so it has no key {}", quote(key));
  for (const Entry& entry : *dict) {
    const auto* text = entry.key.get_if<std::string>();
    if (text != nullptr && *text == key) return entry.value;
  }
  fail("State: the dict has no key {}", quote(key));
}

}  // namespace shardmesh
