#include "shardmesh/sync/catalogue/catalogue.h"

#include <map>
#include <unordered_map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::sync {
namespace {

/// Ranks that list the same names with the same form numbers, as those of an FSDP group do. With
/// them, merging looks each name up once for a cohort, and not for every rank.
using Cohort = std::vector<std::size_t>;

std::vector<Cohort> find_cohorts(std::span<const Catalogue> ranks) {
  std::vector<Cohort> cohorts;
  for (std::size_t r = 0; r < ranks.size(); ++r) {
    const auto same = std::ranges::find_if(cohorts, [&](const Cohort& cohort) {
      const Catalogue& first = ranks[cohort[0]];
      return first.names_size() == ranks[r].names_size() &&
             std::ranges::equal(first.form_of(), ranks[r].form_of()) &&
             std::equal(first.names().begin(), first.names().end(), ranks[r].names().begin());
    });
    (same == cohorts.end() ? cohorts.emplace_back() : *same).push_back(r);
  }
  return cohorts;
}

std::string describe(const wire::Form& form) {
  return fmt::format("{} {}", name(dtype_of(form.dtype())), shardmesh::to_string(shape_of(form)));
}

}  // namespace

DType dtype_of(std::int64_t number) {
  if (number < 0 || number >= kNumDTypes) fail<CommunicationError>("{} is no dtype", number);
  return static_cast<DType>(number);
}

int find_form(const Catalogue& catalogue, const std::string& name) {
  const auto& names = catalogue.names();
  const auto found = std::lower_bound(names.begin(), names.end(), name);
  if (found == names.end() || *found != name) return -1;
  return static_cast<int>(catalogue.form_of(static_cast<int>(found - names.begin())));
}

void check_catalogue(const Catalogue& catalogue) {
  const auto all_below = [](const auto& indices, std::uint32_t limit) {
    return std::ranges::all_of(indices, [&](std::uint32_t index) { return index < limit; });
  };
  const auto is_sound = [&](const wire::Form& form) {
    return all_below(form.shelves(), catalogue.shelves_size()) &&
           form.bounds_size() == std::int64_t{2} * form.shape_size() * form.shelves_size();
  };
  if (catalogue.names_size() != catalogue.form_of_size() ||
      !all_below(catalogue.form_of(), catalogue.forms_size()) ||
      !std::all_of(catalogue.forms().begin(), catalogue.forms().end(), is_sound)) {
    throw CommunicationError("a catalogue is malformed");
  }
}

Catalogue merge(std::span<const Catalogue> ranks) {
  Catalogue all;
  std::vector<std::uint32_t> first_shelf;
  for (const Catalogue& rank : ranks) {
    first_shelf.push_back(all.shelves_size());
    all.mutable_shelves()->MergeFrom(rank.shelves());
    all.set_rounds(all.rounds() || rank.rounds());
  }

  // The cohorts that hold a name, each with its number for the form.
  using Holders = std::vector<std::pair<std::size_t, int>>;
  const std::vector<Cohort> cohorts = find_cohorts(ranks);
  std::map<std::string_view, Holders> by_name;
  for (std::size_t c = 0; c < cohorts.size(); ++c) {
    const Catalogue& first = ranks[cohorts[c][0]];
    for (int t = 0; t < first.names_size(); ++t)
      by_name[first.names(t)].emplace_back(c, first.form_of(t));
  }

  std::map<Holders, int> forms;
  std::unordered_map<std::uint64_t, std::string_view> by_id;
  for (const auto& [name, holders] : by_name) {
    if (const auto [other, added] = by_id.emplace(id_of(name), name); !added)
      fail("{} and {} have the same hash; rename one", quote(name), quote(other->second));
    const auto [entry, is_new] = forms.try_emplace(holders, all.forms_size());
    all.add_names(name.data(), name.size());
    all.add_form_of(entry->second);
    if (!is_new) continue;
    const std::size_t first = cohorts[holders[0].first][0];
    wire::Form& merged = *all.add_forms();
    *merged.mutable_shape() = ranks[first].forms(holders[0].second).shape();
    merged.set_dtype(ranks[first].forms(holders[0].second).dtype());
    for (const auto& [cohort, number] : holders) {
      for (const std::size_t r : cohorts[cohort]) {
        const wire::Form& own = ranks[r].forms(number);
        if (own.dtype() != merged.dtype() || !std::ranges::equal(own.shape(), merged.shape())) {
          fail(
              "{} is {} on rank {}, but {} on rank {}; give each rank's box as a Part of the whole "
              "shape, or give the tensors different names",
              quote(name), describe(merged), first, describe(own), r);
        }
        merged.mutable_bounds()->MergeFrom(own.bounds());
        for (const std::uint32_t shelf : own.shelves()) merged.add_shelves(first_shelf[r] + shelf);
      }
    }
  }
  return all;
}

}  // namespace shardmesh::sync
