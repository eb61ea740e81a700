#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/state.h"

/// How a State becomes a list of named leaves.
namespace shardmesh::checkpoint {

/// Whether a View or a Layout is anywhere in it.
bool has_tensors(const State& state);
/// Whether it is one dict, with text keys, of tensors alone.
bool is_flat(const State& state);

/// A map by name as a flat State.
template <class Named>
State to_state(const Named& named) {
  State::Dict dict;
  dict.reserve(named.size());
  for (const auto& [name, item] : named) dict.push_back({name, item});
  return dict;
}

/// Whether its items have names of their own. Those of a dict do if it has any, and its keys are
/// text or integers. Those of a list or tuple do if there is a tensor, a dict or a PerRank among
/// them.
bool is_branch(const State& state);

/// For a dict with such keys, a list or a tuple. Throws InvalidArgument for anything else.
void for_each_item(std::string_view operation, State& state,
                   const std::function<void(const Step&, State&)>& visit);

/// Visits the leaves in order. The root always counts as a branch. Throws InvalidArgument if two
/// have one name.
void for_each_leaf(
    std::string_view operation, const State& root,
    const std::function<void(const std::string& name, const Path&, const State&)>& visit);

}  // namespace shardmesh::checkpoint
