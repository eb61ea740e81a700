#include "shardmesh/checkpoint/save/judge.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

using calls::Claims;

/// One member's word on one tensor.
struct Claim {
  std::int32_t process;
  const Claims* all;
  const Claims::Tensor* tensor;

  const Claims::Mesh& mesh() const { return all->meshes(static_cast<int>(tensor->mesh())); }
  bool is_held() const { return std::ranges::binary_search(mesh().holders(), process); }
  Dims shape() const { return {tensor->shape().begin(), tensor->shape().end()}; }
  DType dtype() const { return static_cast<DType>(tensor->dtype()); }
  std::string form() const { return fmt::format("{} {}", name(dtype()), to_string(shape())); }
};

class Judge {
 public:
  Judge(const Team& team, std::vector<std::string> claims, Agreement& agreement)
      : team_(team), agreement_(agreement), claims_(claims.size()) {
    for (std::size_t m = 0; m < claims.size(); ++m) {
      claims_[m].ParseFromString(std::exchange(claims[m], {}));
      for (const Claims::Tensor& tensor : claims_[m].tensors())
        by_name_[tensor.name()].push_back({team.members()[m], &claims_[m], &tensor});
    }
  }

  calls::Verdict decide() {
    std::vector<std::string> differing;
    for (const auto& [name, claims] : by_name_) {
      check_whole(name, claims);
      if (have_other_checksums(claims)) differing.push_back(quote(name));
    }
    verdict_.set_replicas_differ(!differing.empty());
    if (!differing.empty()) {
      verdict_.add_warnings(fmt::format(
          "{}: the replicas of {} differ, so every tensor is saved from its first replica",
          team_.operation(), list_some(differing)));
    }
    for (const auto& [name, claims] : by_name_) choose(name, claims);
    merge_values();
    return std::move(verdict_);
  }

 private:
  std::string who(std::int32_t process) const { return team_.session().name(process); }

  void check_whole(std::string_view name, const std::vector<Claim>& claims) const {
    std::unordered_map<std::uint64_t, std::pair<const Claim*, int>> copies;  // With their holders.
    for (const Claim& claim : claims) {
      if (claim.dtype() != claims[0].dtype() || claim.shape() != claims[0].shape()) {
        fail<Disagreement>("{}: tensor {} is {} on {}, but {} on {}; give each a name of its own",
                           team_.operation(), quote(name), claims[0].form(), who(claims[0].process),
                           claim.form(), who(claim.process));
      }
      auto& [first, held] = copies.try_emplace(claim.mesh().placement(), &claim, 0).first->second;
      held += claim.is_held() ? 1 : 0;
      if (claim.tensor->layout() != first->tensor->layout()) {
        fail<Disagreement>("{}: tensor {} has one layout on {}, and another on {}; make them equal",
                           team_.operation(), quote(name), who(first->process), who(claim.process));
      }
    }
    for (const Claim& claim : claims) {
      if (copies.at(claim.mesh().placement()).second == claim.mesh().holders_size()) continue;
      for (const std::int32_t holder : claim.mesh().holders()) {
        const auto other = std::ranges::find(claims, holder, &Claim::process);
        if (other != claims.end() && other->mesh().placement() == claim.mesh().placement())
          continue;
        fail<Disagreement>(
            "{}: {} has tensor {} on a mesh with {}, which {}; give each rank all the tensors that "
            "it holds a part of",
            team_.operation(), who(claim.process), quote(name), who(holder),
            other == claims.end() ? "was not given it" : "has it on another mesh");
      }
    }
  }

  static bool have_other_checksums(const std::vector<Claim>& claims) {
    std::unordered_map<std::uint64_t, std::uint32_t> by_shard;
    for (const Claim& claim : claims) {
      for (int s = 0; s < claim.tensor->shards_size(); ++s) {
        const std::uint32_t checksum = claim.tensor->checksums(s);
        if (by_shard.emplace(claim.tensor->shards(s), checksum).first->second != checksum)
          return true;
      }
    }
    return false;
  }

  /// The earlier name that has the same memory wherever this one has any.
  static std::optional<std::string_view> tie_of(std::string_view name,
                                                const std::vector<Claim>& claims) {
    std::optional<std::string_view> tie;
    for (const Claim& claim : claims) {
      if (claim.tensor->same_as() < 0) continue;
      const std::string_view first = claim.all->tensors(claim.tensor->same_as()).name();
      if (first == name || tie.value_or(first) != first) return std::nullopt;
      tie = first;
    }
    return tie;
  }

  void choose(std::string_view name, const std::vector<Claim>& claims) {
    calls::Verdict::Choice choice;
    choice.set_name(std::string(name));
    if (std::optional<std::string_view> tie = tie_of(name, claims)) {
      if (const auto further = ties_.find(*tie); further != ties_.end()) tie = further->second;
      ties_.emplace(name, *tie);
      agreement_.ties.emplace_back(name, *tie);
      choice.set_tied(true);
      *verdict_.add_choices() = std::move(choice);
      return;
    }
    // Meshes that each have the tensor take turns, as replicas do.
    const auto load_of = [&](const Claim& claim) {
      return std::pair(verdict_.replicas_differ() ? 0 : loads_[claim.mesh().placement()],
                       claim.mesh().holders(0));
    };
    const Claim& chosen = *std::ranges::min_element(claims, {}, load_of);
    const std::uint64_t placement = chosen.mesh().placement();
    loads_[placement] +=
        num_elements(chosen.shape()) * size_of(chosen.dtype()) / chosen.mesh().holders_size();
    if (std::ranges::all_of(claims, [&](auto& c) { return c.mesh().placement() == placement; }))
      return;
    choice.set_placement(placement);
    *verdict_.add_choices() = std::move(choice);
  }

  void merge_values() {
    std::vector<StoredValue>& merged = agreement_.values;
    std::unordered_map<std::string, std::size_t> places;
    std::set<std::string> differing;
    for (const Claims& claims : claims_) {
      for (StoredValue& value : decode_values(claims.values())) {
        const auto [place, is_new] = places.emplace(value.name, merged.size());
        const bool is_tensor = by_name_.contains(value.name);
        if (is_tensor || (!is_new && merged[place->second].num_ranks != value.num_ranks)) {
          fail<Disagreement>("{}: {} is {} on some ranks, and not on others; make them alike",
                             team_.operation(), quote(value.name),
                             is_tensor ? "a tensor" : "a PerRank");
        }
        if (is_new) {
          merged.push_back(std::move(value));
          continue;
        }
        merged[place->second].by_rank.merge(value.by_rank);
        if (value.encoded != merged[place->second].encoded) differing.insert(quote(value.name));
      }
    }
    if (differing.empty()) return;
    verdict_.add_warnings(fmt::format(
        "{}: the ranks differ in {}, so the first rank's is saved; use PerRank to keep each one's",
        team_.operation(), list_some({differing.begin(), differing.end()})));
  }

  const Team& team_;
  Agreement& agreement_;
  std::vector<Claims> claims_;
  std::map<std::string_view, std::vector<Claim>> by_name_;
  std::unordered_map<std::string_view, std::string_view> ties_;
  std::unordered_map<std::uint64_t, std::int64_t> loads_;  // Bytes for each process, by placement.
  calls::Verdict verdict_;
};

}  // namespace

calls::Verdict judge(const Team& team, std::vector<std::string> claims, Agreement& agreement) {
  return Judge(team, std::move(claims), agreement).decide();
}

}  // namespace shardmesh::checkpoint
