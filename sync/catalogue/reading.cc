#include "shardmesh/sync/catalogue/reading.h"

#include <map>
#include <tuple>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::sync {
namespace {

/// A published box that a want could be read from.
struct Candidate {
  int distance;
  Bounds bounds;
  std::size_t catalogue;
  int shelf;

  bool is_replica_of(const Candidate& other) const {
    return distance == other.distance && std::ranges::equal(bounds, other.bounds);
  }
  bool operator<(const Candidate& other) const {
    return distance != other.distance ? distance < other.distance
                                      : std::ranges::lexicographical_compare(bounds, other.bounds);
  }
};

class Planner {
 public:
  Planner(std::span<const Want> wants, std::span<const Catalogue* const> catalogues,
          const Reader& reader)
      : wants_(wants), catalogues_(catalogues), reader_(reader) {
    for (const wire::Shelf& shelf : catalogues[0]->shelves())
      is_here_.push_back(shelf.address().place().host() == reader.host);
  }

  Reading plan() && {
    std::map<Dims, std::size_t> kinds;
    for (std::size_t w = 0; w < wants_.size(); ++w) {
      const Holding& wanted = wants_[w].holding;
      Dims key = forms_of(wanted);
      if (key.empty()) continue;
      const Dims forms = key;
      key.insert(key.end(), {wants_[w].round, static_cast<int>(wanted.dtype)});
      for (const Piece& piece : wanted.pieces) {
        key.push_back(piece.memory.is_gpu() ? piece.memory.ordinal : -1);
        for (const Range range : piece.extent) key.insert(key.end(), {range.start, range.stop});
      }
      const auto [entry, is_new] = kinds.try_emplace(std::move(key), reading_.kinds.size());
      if (is_new) add_kind(wants_[w], forms);
      reading_.kinds[entry->second].wants.push_back(w);
      reading_.kinds[entry->second].ids.push_back(id_of(wanted.name));
      if (const std::string& gap = gap_of_kind_[entry->second]; !gap.empty())
        gaps_.push_back(quote(wanted.name) + gap);
    }
    refuse_faults();

    std::vector<Errand>& errands = reading_.errands;
    for (auto& entry : errands_) errands.push_back(std::move(entry.second));
    if (const auto own = std::ranges::count(errands, 0, &Errand::catalogue); own > 0) {
      const auto first = static_cast<std::ptrdiff_t>(reader_.turn % own);
      std::rotate(errands.begin(), errands.begin() + first, errands.begin() + own);
    }
    return std::move(reading_);
  }

 private:
  /// The tensor's form in each catalogue, or -1 where it is of no use. Empty if there is a fault.
  Dims forms_of(const Holding& wanted) {
    Dims forms = {find_form(*catalogues_[0], wanted.name)};
    if (forms[0] < 0) {
      missing_.push_back(quote(wanted.name));
      return {};
    }
    const wire::Form& form = catalogues_[0]->forms(static_cast<int>(forms[0]));
    const DType published = dtype_of(form.dtype());
    if (!std::ranges::equal(form.shape(), wanted.shape)) {
      differing_.push_back(fmt::format("{} (published as {}, wanted as {})", quote(wanted.name),
                                       shardmesh::to_string(shape_of(form)),
                                       shardmesh::to_string(wanted.shape)));
      return {};
    }
    if (published != wanted.dtype && !(is_float(published) && is_float(wanted.dtype))) {
      differing_.push_back(fmt::format("{} (published as {}, which cannot be cast to {})",
                                       quote(wanted.name), name(published), name(wanted.dtype)));
      return {};
    }
    for (const Catalogue* neighbour : catalogues_.subspan(1)) {
      const int found = find_form(*neighbour, wanted.name);
      const auto holds = [&](DType dtype) {
        return neighbour->forms(found).dtype() == static_cast<int>(dtype) &&
               std::ranges::equal(neighbour->forms(found).shape(), wanted.shape);
      };
      forms.push_back(found >= 0 && (holds(published) || holds(wanted.dtype)) ? found : -1);
    }
    return forms;
  }

  void add_kind(const Want& want, const Dims& forms) {
    const DType published = dtype_of(catalogues_[0]->forms(static_cast<int>(forms[0])).dtype());
    const DType wanted = want.holding.dtype;
    const bool rounds = catalogues_[0]->rounds();
    reading_.kinds.push_back(
        {.round = want.round,
         .published = published,
         .wire = !rounds && size_of(wanted) < size_of(published) ? wanted : published,
         .checked = rounds ? published : wanted});

    std::vector<Candidate> candidates;
    for (std::size_t c = 0; c < catalogues_.size(); ++c) {
      if (forms[c] < 0) continue;
      const wire::Form& form = catalogues_[c]->forms(static_cast<int>(forms[c]));
      // A neighbour's values must survive the wire.
      const bool survives =
          reading_.kinds.back().wire == wanted || size_of(wanted) > size_of(published);
      if (form.dtype() != static_cast<int>(published) && !survives) continue;
      for (int b = 0; b < form.shelves_size(); ++b) {
        const auto shelf = static_cast<int>(form.shelves(b));
        const int distance = c > 0 ? 1 : is_here_[shelf] ? 0 : 2;
        candidates.push_back({distance, bounds_at(form.bounds(), b, form.shape_size()), c, shelf});
      }
    }
    std::stable_sort(candidates.begin(), candidates.end());
    std::string& gap = gap_of_kind_.emplace_back();
    for (std::size_t p = 0; p < want.holding.pieces.size() && gap.empty(); ++p) {
      const std::vector<Extent> left = cover(p, want.holding.pieces[p], candidates);
      if (!left.empty()) gap = to_string(left[0]);
    }
  }

  /// Shares a piece of the newest kind out among the errands. Returns what nobody has.
  std::vector<Extent> cover(std::size_t number, const Piece& piece,
                            const std::vector<Candidate>& candidates) {
    const std::size_t kind = reading_.kinds.size() - 1;
    std::vector<Extent> left = {piece.extent};
    std::vector<Extent> next;
    for (auto first = candidates.begin(); first != candidates.end() && !left.empty();) {
      const auto end = std::find_if_not(first, candidates.end(), [&](const Candidate& other) {
        return other.is_replica_of(*first);
      });
      const Candidate& chosen =
          first[static_cast<std::ptrdiff_t>((reader_.turn + kind) % (end - first))];
      first = end;
      if (!meets(piece.extent, chosen.bounds)) continue;
      for (Extent& extent : left) {
        if (!meets(extent, chosen.bounds)) {
          next.push_back(std::move(extent));
          continue;
        }
        const Errand blank{chosen.catalogue, chosen.shelf, piece.memory};
        auto& groups = errands_.try_emplace({blank.catalogue, blank.shelf, blank.memory}, blank)
                           .first->second.groups;
        if (groups.empty() || groups.back().kind != kind) groups.push_back({kind});
        groups.back().boxes.emplace_back(number, take_from(std::move(extent), chosen.bounds, next));
      }
      left.swap(next);
      next.clear();
    }
    return left;
  }

  void refuse_faults() const {
    std::vector<std::string> faults;
    if (!missing_.empty()) {
      const auto& names = catalogues_[0]->names();
      faults.push_back(fmt::format("the publisher has no {} (it has {} tensors{})",
                                   list_some(missing_), names.size(),
                                   names.empty() ? "" : ", such as " + quote(names[0])));
    }
    if (!differing_.empty()) faults.push_back("these differ: " + list_some(differing_));
    if (!gaps_.empty()) faults.push_back("no publishing rank holds " + list_some(gaps_));
    if (!faults.empty()) fail("{}; nothing was written", fmt::join(faults, "; "));
  }

  std::span<const Want> wants_;
  std::span<const Catalogue* const> catalogues_;
  const Reader& reader_;
  std::vector<bool> is_here_;

  Reading reading_;
  std::vector<std::string> gap_of_kind_;
  std::map<std::tuple<std::size_t, int, Memory>, Errand> errands_;
  std::vector<std::string> missing_, differing_, gaps_;
};

}  // namespace

wire::Order Reading::order_for(const Errand& errand) const {
  wire::Order order;
  for (const Errand::Group& group : errand.groups) {
    const Kind& kind = kinds[group.kind];
    wire::Order::Group& ordered = *order.add_groups();
    ordered.set_round(kind.round);
    ordered.set_wire(static_cast<int>(kind.wire));
    ordered.set_checked(static_cast<int>(kind.checked));
    ordered.mutable_tensors()->Add(kind.ids.begin(), kind.ids.end());
    ordered.set_num_boxes(group.boxes.size());
    for (const auto& box : group.boxes) append_bounds(box.second, *ordered.mutable_bounds());
  }
  return order;
}

std::int64_t Reading::bytes_of(const Errand& errand) const {
  std::int64_t bytes = 0;
  for (const Errand::Group& group : errand.groups) {
    const Kind& kind = kinds[group.kind];
    for (const auto& box : group.boxes)
      bytes += num_elements(sizes_of(box.second)) * size_of(kind.wire) * std::ssize(kind.wants);
  }
  return bytes;
}

Reading plan_reading(std::span<const Want> wants, std::span<const Catalogue* const> catalogues,
                     const Reader& reader) {
  return Planner(wants, catalogues, reader).plan();
}

}  // namespace shardmesh::sync
