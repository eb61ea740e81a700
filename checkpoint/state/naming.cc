#include "shardmesh/checkpoint/state/naming.h"

#include <algorithm>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

using Texts = std::vector<std::string>;

Texts around_stars(std::string_view pattern) {
  Texts texts(1);
  for (const char c : pattern) c == '*' ? void(texts.emplace_back()) : texts.back().push_back(c);
  return texts;
}

/// Each star takes the shortest text that it can.
std::optional<std::string> rewrite(std::string_view name, const Texts& from, const Texts& to) {
  if (!name.starts_with(from[0])) return std::nullopt;
  name.remove_prefix(from[0].size());
  std::string result = to[0];
  for (std::size_t i = 1; i < from.size(); ++i) {
    const bool last = i + 1 == from.size();
    if (last && !name.ends_with(from[i])) return std::nullopt;
    const std::size_t at = last ? name.size() - from[i].size() : name.find(from[i]);
    if (at == std::string_view::npos) return std::nullopt;
    result.append(name.substr(0, at)).append(to[i]);
    name.remove_prefix(at + from[i].size());
  }
  return name.empty() ? std::optional(result) : std::nullopt;
}

}  // namespace

Naming::Naming(std::string_view operation, const CheckpointOptions& options)
    : operation_(operation) {
  for (const std::string& pattern : options.select) select_.emplace_back(pattern);
  for (const auto& [from, to] : options.rename) {
    const Rule& rule = rules_.emplace_back(Rule{around_stars(from), around_stars(to)});
    if (rule.from.size() != rule.to.size()) {
      fail("{}: cannot rename {} to {}; give both the same number of '*'", operation, quote(from),
           quote(to));
    }
    if (rule.from.size() == 1) {
      literal_rules_.emplace(from, rules_.size() - 1);
    } else {
      starred_rules_.push_back(rules_.size() - 1);
    }
  }
}

bool Naming::is_selected(const std::string& stored) const {
  return select_.empty() ||
         std::ranges::any_of(select_, [&](const Pattern& p) { return p.matches(stored); });
}

std::optional<std::string> Naming::renamed(const std::string& stored) const {
  const auto literal = literal_rules_.find(stored);
  const std::size_t first = literal != literal_rules_.end() ? literal->second : rules_.size();
  for (const std::size_t r : starred_rules_) {
    if (r > first) break;
    if (auto name = rewrite(stored, rules_[r].from, rules_[r].to)) return name;
  }
  return first < rules_.size() ? std::optional(rules_[first].to[0]) : std::nullopt;
}

bool Naming::leaves_out(const std::string& name) const {
  if (select_.empty() || (!renamed(name) && is_selected(name))) return false;
  return std::ranges::none_of(rules_, [&](const Rule& rule) {
    const std::optional<std::string> stored = rewrite(name, rule.to, rule.from);
    return stored && is_selected(*stored);
  });
}

void Naming::apply(Catalog& catalog) const {
  if (changes_nothing()) return;
  for (const Pattern& pattern : select_) {
    const auto matches = [&](const auto& item) { return pattern.matches(item.name); };
    if (std::ranges::any_of(catalog.tensors, matches) ||
        std::ranges::any_of(catalog.values, matches)) {
      continue;
    }
    fail("{}: select has {}, which matches no stored name; 'shardmesh inspect' lists them",
         operation_, quote(pattern.text()));
  }

  std::unordered_map<std::string, std::string> taken;
  const auto name_for = [&](const std::string& stored,
                            const StoredTensor* codes) -> std::optional<std::string> {
    if (!is_selected(stored) && (codes == nullptr || !is_selected(codes->name)))
      return std::nullopt;
    std::optional<std::string> name = renamed(stored);
    if (codes != nullptr && stored.starts_with(codes->name)) {
      if (const auto stem = renamed(codes->name)) name = *stem + stored.substr(codes->name.size());
    }
    const auto [first, is_new] = taken.emplace(name.value_or(stored), stored);
    if (!is_new) {
      fail("{}: {} and {} would both be named {}; leave one out with select", operation_,
           quote(first->second), quote(stored), quote(first->first));
    }
    check_tensor_name(operation_, first->first);
    return first->first;
  };
  const auto keep = [](auto& items, std::vector<std::optional<std::string>> names) {
    std::remove_reference_t<decltype(items)> kept;
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (names[i]) kept.emplace_back(std::move(items[i])).name = std::move(*names[i]);
    }
    items = std::move(kept);
  };
  std::vector<std::optional<std::string>> names;
  for (const StoredTensor& tensor : catalog.tensors)
    names.push_back(name_for(tensor.name, codes_of(catalog, tensor)));
  keep(catalog.tensors, std::exchange(names, {}));
  catalog.sort_tensors();
  for (const StoredValue& value : catalog.values) names.push_back(name_for(value.name, nullptr));
  keep(catalog.values, std::move(names));
}

Catalog open_as_named(const std::string& path, const Naming& naming, bool with_values) {
  Catalog catalog = Catalog::open(path);
  if (with_values || !naming.changes_nothing()) read_values(catalog);
  naming.apply(catalog);
  return catalog;
}

}  // namespace shardmesh::checkpoint
