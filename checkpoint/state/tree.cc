#include "shardmesh/checkpoint/state/tree.h"

#include <algorithm>
#include <unordered_set>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

/// Null unless it is a list or a tuple.
const State::List* sequence_of(const State& state) {
  const auto* tuple = state.get_if<State::Tuple>();
  return tuple != nullptr ? &tuple->items : state.get_if<State::List>();
}

bool is_tensor(const State& state) {
  return state.get_if<View>() != nullptr || state.get_if<Layout>() != nullptr;
}

bool has_plain_keys(const State::Dict& dict) {
  return std::ranges::all_of(dict, [](const State::Entry& entry) {
    return entry.key.get_if<std::string>() != nullptr ||
           entry.key.get_if<std::int64_t>() != nullptr;
  });
}

}  // namespace

bool has_tensors(const State& state) {
  if (const auto* dict = state.get_if<State::Dict>())
    return std::ranges::any_of(*dict, has_tensors, &State::Entry::value);
  const State::List* items = sequence_of(state);
  return items != nullptr ? std::ranges::any_of(*items, has_tensors) : is_tensor(state);
}

bool is_flat(const State& state) {
  const auto* dict = state.get_if<State::Dict>();
  return dict != nullptr && std::ranges::all_of(*dict, [](const State::Entry& entry) {
           return entry.key.get_if<std::string>() != nullptr && is_tensor(entry.value);
         });
}

bool is_branch(const State& state) {
  if (const auto* dict = state.get_if<State::Dict>())
    return !dict->empty() && has_plain_keys(*dict);
  const State::List* items = sequence_of(state);
  return items != nullptr && std::ranges::any_of(*items, [](const State& item) {
           return is_tensor(item) || item.get_if<State::PerRank>() != nullptr || is_branch(item);
         });
}

void for_each_item(std::string_view operation, State& state,
                   const std::function<void(const Step&, State&)>& visit) {
  if (auto* dict = state.get_if<State::Dict>(); dict != nullptr && has_plain_keys(*dict)) {
    for (auto& [key, value] : *dict) {
      const auto* text = key.get_if<std::string>();
      visit(text != nullptr ? Step{Step::Kind::kText, *text}
                            : Step{Step::Kind::kInteger, std::to_string(key.get<std::int64_t>())},
            value);
    }
    return;
  }
  auto* tuple = state.get_if<State::Tuple>();
  State::List* items = tuple != nullptr ? &tuple->items : state.get_if<State::List>();
  if (items == nullptr)
    fail("{}: the state must be a list, a tuple, or a dict with text or integer keys", operation);
  for (std::size_t i = 0; i < items->size(); ++i)
    visit({tuple != nullptr ? Step::Kind::kTuple : Step::Kind::kList, std::to_string(i)},
          (*items)[i]);
}

void for_each_leaf(
    std::string_view operation, const State& root,
    const std::function<void(const std::string& name, const Path&, const State&)>& visit) {
  std::unordered_set<std::string> names;
  Path path;
  const std::function<void(const State&, const std::string&)> walk = [&](const State& branch,
                                                                         const auto& prefix) {
    if (std::ssize(path) == limits::kStateDepth)
      fail("{}: {} is nested over {} deep; flatten it", operation, quote(prefix), path.size());
    // Nothing here changes it.
    for_each_item(operation, const_cast<State&>(branch), [&](const Step& step, const State& item) {
      const std::string name = prefix + step.key;
      path.push_back(step);
      if (is_branch(item)) {
        walk(item, name + '.');
      } else if (!is_tensor(item) && has_tensors(item)) {
        fail("{}: {} has tensors under keys that cannot name them; use text or integers", operation,
             quote(name));
      } else if (names.insert(name).second) {
        visit(name, path, item);
      } else {
        fail("{}: two parts of the state have the name {}; rename one", operation, quote(name));
      }
      path.pop_back();
    });
  };
  walk(root, "");
}

}  // namespace shardmesh::checkpoint
