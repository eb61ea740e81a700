#include "shardmesh/checkpoint/state/filler.h"

#include <algorithm>
#include <unordered_map>

#include "shardmesh/checkpoint/dcp/dcp.h"
#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/state/tree.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

constexpr std::string_view kOperation = "load";

/// The last steps of a value's path, which spell `rest`. If it was renamed and none do, one key.
Path steps_spelling(const Path& path, std::string_view rest) {
  std::string spelt;
  for (auto first = path.end(); first != path.begin() && spelt.size() <= rest.size();) {
    --first;
    spelt.insert(0, first + 1 == path.end() ? first->key : first->key + '.');
    if (spelt == rest) return {first, path.end()};
  }
  return {{Step::Kind::kText, std::string(rest)}};
}

State key_of(const Step& step) {
  const std::optional<std::int64_t> number = parse_integer(step.key);
  return step.kind == Step::Kind::kInteger && number ? State(*number) : State(step.key);
}

/// PyTorch stores nothing for a list of empty dicts.
bool is_hollow(const State& node) {
  const auto* list = node.get_if<State::List>();
  return list != nullptr && !list->empty() && std::ranges::all_of(*list, [](const State& item) {
           return item.get_if<State::Dict>() != nullptr && item.get<State::Dict>().empty();
         });
}

bool has_tensors_under(const Catalog& catalog, const std::string& name) {
  const std::string prefix = name + '.';
  const auto first = std::ranges::lower_bound(catalog.tensors, prefix, {}, &StoredTensor::name);
  return catalog.find(name) != nullptr ||
         (first != catalog.tensors.end() && first->name.starts_with(prefix));
}

}  // namespace

Filler::Filler(const Catalog& catalog, std::int32_t rank, std::int32_t num_ranks)
    : catalog_(catalog), rank_(rank), num_ranks_(num_ranks) {
  for (const StoredValue& value : catalog.values) unused_.emplace(value.name, &value);
}

void Filler::fill(State& root) { fill_items(root, ""); }

std::vector<std::string> Filler::unexpected() const {
  std::vector<std::string> names;
  for (const auto& entry : unused_) {
    if (!missing_.contains(entry.second->name)) names.push_back(entry.second->name);
  }
  return names;
}

void Filler::fill_items(State& branch, const std::string& prefix) {
  for_each_item(kOperation, branch,
                [&](const Step& step, State& item) { fill(item, prefix + step.key); });
}

void Filler::fill(State& node, const std::string& name) {
  if (has_tensors(node)) {
    is_branch(node) ? fill_items(node, name + '.') : void(tensors_.emplace(name, &node));
    return;
  }
  const auto replace = [&](State value) {
    const bool wraps = node.get_if<State::PerRank>() && !value.get_if<State::PerRank>();
    node = wraps ? State(State::PerRank(std::move(value))) : std::move(value);
  };
  std::string reason;
  if (const auto stored = unused_.find(name); stored != unused_.end()) {
    is_readable(*stored->second, &reason) ? replace(take(*stored->second))
                                          : void(missing_.emplace(name, reason));
    return;
  }
  auto* dict = node.get_if<State::Dict>();
  if (has_tensors_under(catalog_, name) && !is_branch(node)) {
    missing_.emplace(name, "has tensors in the checkpoint; give a DTensor or a Layout for each");
  } else if (dict != nullptr && (dict->empty() || is_branch(node))) {
    fill_items(node, name + '.');
    add_other_keys(*dict, name);
  } else if (std::vector<Descendant> below = unused_under(name);
             !below.empty() && !has_tensors_under(catalog_, name) &&
             std::ranges::all_of(below, [&](auto& d) { return is_readable(*d.value, &reason); })) {
    replace(assemble(std::move(below)));
  } else if (is_branch(node)) {
    fill_items(node, name + '.');
  } else if (!is_hollow(node)) {
    missing_.emplace(name, reason);
  }
}

void Filler::add_other_keys(State::Dict& dict, const std::string& name) {
  std::set<std::string> own;
  for (const State::Entry& entry : dict) {
    const auto* text = entry.key.get_if<std::string>();
    own.insert(text != nullptr ? *text : std::to_string(entry.key.get<std::int64_t>()));
  }
  for (Child& child : children_of(unused_under(name))) {
    const auto readable = [&](const Descendant& d) { return is_readable(*d.value, nullptr); };
    if (own.contains(child.step.key) || has_tensors_under(catalog_, name + '.' + child.step.key) ||
        !std::ranges::all_of(child.descendants, readable)) {
      continue;
    }
    dict.push_back({key_of(child.step), assemble(std::move(child.descendants))});
  }
}

bool Filler::is_readable(const StoredValue& value, std::string* reason) const {
  if (value.num_ranks == 0 || (value.num_ranks == num_ranks_ && value.by_rank.contains(rank_)))
    return true;
  if (reason != nullptr) {
    *reason = value.num_ranks == num_ranks_
                  ? fmt::format("is a PerRank that rank {} did not save", rank_)
                  : fmt::format("is a PerRank from a job of size {}, and this one has size {}",
                                value.num_ranks, num_ranks_);
    *reason += "; leave it out, or give strict=False to keep the value that it has";
  }
  return false;
}

State Filler::take(const StoredValue& value) {
  unused_.erase(value.name);
  if (value.archive) return dcp::read_value(catalog_, value);
  try {
    if (value.num_ranks == 0) return decode_value(value.encoded);
    return State::PerRank(decode_value(value.by_rank.at(rank_)));
  } catch (const InvalidArgument& error) {
    fail<CheckpointError>("value {}: {}", quote(value.name), error.what());
  }
}

std::vector<Filler::Descendant> Filler::unused_under(const std::string& name) const {
  const std::string prefix = name + '.';
  std::vector<Descendant> found;
  for (auto at = unused_.lower_bound(prefix); at != unused_.end() && at->first.starts_with(prefix);
       ++at) {
    found.push_back(
        {at->second, steps_spelling(at->second->path, at->first.substr(prefix.size()))});
  }
  std::ranges::sort(found, {}, &Descendant::value);  // As they were saved.
  return found;
}

std::vector<Filler::Child> Filler::children_of(std::vector<Descendant> descendants) {
  std::vector<Child> children;
  std::unordered_map<std::string, std::size_t> places;
  for (Descendant& descendant : descendants) {
    if (descendant.path.empty()) continue;
    const auto [place, is_new] = places.emplace(descendant.path[0].key, children.size());
    if (is_new) children.push_back({descendant.path[0]});
    descendant.path.erase(descendant.path.begin());
    children[place->second].descendants.push_back(std::move(descendant));
  }
  return children;
}

State Filler::assemble(std::vector<Descendant> descendants) {
  if (descendants.size() == 1 && descendants[0].path.empty()) return take(*descendants[0].value);
  std::vector<Child> children = children_of(std::move(descendants));
  // A list from which items were dropped becomes a dict by index.
  bool is_sequence = !children.empty();
  for (std::size_t i = 0; i < children.size(); ++i)
    is_sequence &=
        children[i].step.kind >= Step::Kind::kList && children[i].step.key == std::to_string(i);
  State::List items;
  State::Dict dict;
  for (Child& child : children) {
    State item = assemble(std::move(child.descendants));
    is_sequence ? items.push_back(std::move(item))
                : dict.push_back({key_of(child.step), std::move(item)});
  }
  if (!is_sequence) return dict;
  if (children[0].step.kind == Step::Kind::kTuple) return State::Tuple{std::move(items)};
  return items;
}

}  // namespace shardmesh::checkpoint
