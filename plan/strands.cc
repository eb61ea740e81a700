#include "shardmesh/plan/strands.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

namespace shardmesh {
namespace {

/// Calls `visit(part, place)` for the parts of a lattice whose coordinate `c` stays in one range of
/// one segment. Coordinates `spare` and `spare + 1` are free to use.
template <class Visit>
void cut_by(const Lattice& lattice, std::size_t c, std::size_t spare, const Partition& partition,
            Visit visit) {
  for (Range rest = lattice.reach(c); !rest.empty();) {
    const Partition::Cycle& cycle = partition.cycle_of(partition.segment_at(rest.start));
    rest.start = cycle.extent().stop;
    Lattices turns(lattice);
    turns.clip(c, cycle.extent());
    for (Lattice& part : turns.all()) part.assign(spare, c, -cycle.start);
    if (cycle.turns > 1) turns.divide(spare, cycle.period, spare + 1);
    for (const Lattice& turn : turns.checked()) {
      for (Range within = turn.reach(spare); !within.empty();) {
        const auto [range, segment, piece] = partition.find(cycle.start + within.start);
        within.start = range.stop - cycle.start;
        Lattices held(turn);
        held.clip(spare, {range.start - cycle.start, within.start});
        for (Lattice& part : held.checked()) {
          visit(std::move(part),
                Place{static_cast<std::int32_t>(segment), static_cast<std::int32_t>(piece)});
        }
      }
    }
  }
}

/// Calls `visit` with every choice of one entry from each list, in row-major order.
template <class Visit>
void for_each_choice(const std::vector<Dims>& lists, Visit visit) {
  if (std::ranges::any_of(lists, &Dims::empty)) return;
  std::vector<std::size_t> at(lists.size());
  Dims choice(lists.size());
  for (bool more = true; more;) {
    for (std::size_t i = 0; i < lists.size(); ++i) choice[i] = lists[i][at[i]];
    visit(choice);
    more = false;
    for (std::size_t i = lists.size(); i-- > 0 && !more;) {
      more = ++at[i] < lists[i].size();
      if (!more) at[i] = 0;
    }
  }
}

Dims first_numbers(std::int64_t count) {
  Dims numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

/// Makes cells of choices.
class Braid::Assembler {
 public:
  explicit Assembler(const Braid& braid)
      : braid_(braid), origin_(braid.count_), places_(braid.count_) {}

  Cell operator()(const Choice& choice) {
    axes_.clear();
    for (std::size_t s = 0; s < braid_.strands_.size(); ++s) {
      const Strand& strand = braid_.strands_[s];
      const auto& [lattice, places] = strand.spans[choice[s]];
      for (std::size_t i = 0; i < places.size(); ++i) {
        origin_[strand.coordinates[i]] = lattice.origin(strand.coordinates[i]);
        places_[strand.coordinates[i]] = places[i];
      }
      for (std::size_t k = 0; k < lattice.num_axes(); ++k) {
        axes_.emplace_back(lattice.size(k), lattice.steps(k).first(braid_.count_));
      }
    }
    // Messages hold the elements in the destination's order, so most can arrive in place.
    const std::size_t sources = braid_.tilings_[kFrom].dims.size();
    std::ranges::sort(axes_, [&](const auto& a, const auto& b) {
      return std::ranges::lexicographical_compare(b.second.subspan(sources),
                                                  a.second.subspan(sources));
    });
    extent_.clear();
    steps_.clear();
    for (const auto& [size, steps] : axes_) {
      extent_.push_back(size);
      steps_.insert(steps_.end(), steps.begin(), steps.end());
    }
    if (axes_.empty() && braid_.count_ > 0) {
      extent_ = {1};
      steps_.resize(braid_.count_);
    }
    const std::span<const std::int64_t> origin(origin_);
    const std::span<const Place> places(places_);
    Cell cell{{extent_, {origin.first(sources), origin.subspan(sources)}, steps_},
              {places.first(sources), places.subspan(sources)},
              {},
              choice.back()};
    for (std::size_t c = 0; c < braid_.count_; ++c) {
      const Partition& dim = braid_.partition(c);
      std::int64_t& tile = cell.tile[braid_.side_of(c)];
      tile = tile * dim.num_groups() + dim.group(places_[c].segment, places_[c].piece);
    }
    return cell;
  }

 private:
  const Braid& braid_;
  Dims origin_;
  std::vector<Place> places_;
  std::vector<std::pair<std::int64_t, std::span<const std::int64_t>>> axes_;
  Dims extent_;
  Dims steps_;
};

Braid::Braid(const Lattice& lattice, const Tilings& tilings)
    : tilings_(tilings), count_(lattice.num_coordinates()) {
  // Each coordinate starts as a strand of its own, and each axis joins those that it changes.
  Dims label = first_numbers(static_cast<std::int64_t>(count_));
  std::vector<std::size_t> anchors;  // By axis: a coordinate that it changes.
  for (std::size_t k = 0; k < lattice.num_axes(); ++k) {
    const auto steps = lattice.steps(k);
    anchors.push_back(std::ranges::find_if(steps, [](auto s) { return s != 0; }) - steps.begin());
    for (std::size_t c = anchors[k] + 1; c < count_; ++c) {
      if (steps[c] != 0) std::ranges::replace(label, +label[c], +label[anchors[k]]);
    }
  }
  Dims values(count_ + 2);
  for (std::size_t first = 0; first < count_; ++first) {
    if (std::ranges::find(label, label[first]) - label.begin() !=
        static_cast<std::ptrdiff_t>(first))
      continue;
    Strand& strand = strands_.emplace_back();
    for (std::size_t c = 0; c < count_; ++c) {
      values[c] = lattice.origin(c);
      if (label[c] == label[first]) strand.coordinates.push_back(c);
    }
    Lattice own(values);
    for (std::size_t k = 0; k < lattice.num_axes(); ++k) {
      std::ranges::copy(lattice.steps(k), values.begin());
      if (label[anchors[k]] == label[first]) own.add_axis(lattice.size(k), values);
    }
    strand.spans.push_back({std::move(own), std::vector<Place>(strand.coordinates.size())});
    for (std::size_t i = 0; i < strand.coordinates.size(); ++i) cut(strand, i);
  }
}

const Partition& Braid::partition(std::size_t c) const {
  const std::size_t sources = tilings_[kFrom].dims.size();
  return c < sources ? tilings_[kFrom].dims[c] : tilings_[kTo].dims[c - sources];
}

void Braid::cut(Strand& strand, std::size_t number) const {
  const std::size_t c = strand.coordinates[number];
  if (partition(c).num_pieces() == 1) return;
  for (const Span& span : std::exchange(strand.spans, {})) {
    cut_by(span.lattice, c, count_, partition(c), [&](Lattice part, Place place) {
      strand.spans.push_back({std::move(part), span.places});
      strand.spans.back().places[number] = place;
    });
  }
}

bool Braid::holds(const Strand& strand, const Span& span, SideIndex side,
                  std::int64_t position) const {
  for (std::size_t i = 0; i < strand.coordinates.size(); ++i) {
    if (side_of(strand.coordinates[i]) != side) continue;
    const Partition& dim = partition(strand.coordinates[i]);
    const Place place = span.places[i];
    if (dim.twins(place.segment, dim.piece_of(position)).start != place.piece) return false;
  }
  return true;
}

void Braid::for_each_cell(const Positions& positions, const VisitCell& visit) const {
  std::set<std::vector<Dims>> shards;  // Replicas have the same.
  for (const SideIndex side : {kFrom, kTo}) {
    for (const std::int64_t position : positions[side]) {
      std::vector<Dims> lists;
      for (const Strand& strand : strands_) {
        Dims& held = lists.emplace_back();
        for (std::int64_t s = 0; s < std::ssize(strand.spans); ++s) {
          if (holds(strand, strand.spans[s], side, position)) held.push_back(s);
        }
      }
      lists.push_back({tilings_[side].carried.index_of(position)});
      shards.insert(std::move(lists));
    }
  }
  std::vector<Choice> choices;
  for (const std::vector<Dims>& lists : shards) {
    for_each_choice(lists, [&](const Choice& choice) { choices.push_back(choice); });
  }
  std::ranges::sort(choices);
  choices.erase(std::unique(choices.begin(), choices.end()), choices.end());
  Assembler assemble(*this);
  for (const Choice& choice : choices) visit(assemble(choice));
}

void Braid::for_all_cells(const VisitCell& visit) const {
  std::vector<Dims> lists;
  lists.reserve(strands_.size() + 1);
  for (const Strand& strand : strands_) lists.push_back(first_numbers(std::ssize(strand.spans)));
  lists.push_back(first_numbers(tilings_[kFrom].carried.size()));
  Assembler assemble(*this);
  for_each_choice(lists, [&](const Choice& choice) { visit(assemble(choice)); });
}

void Braid::add_loads(SideIndex side, std::vector<Load>& loads) const {
  std::vector<std::pair<std::int64_t, Load>> products = {{0, {1, 1}}};
  Dims offsets;
  for (const Strand& strand : strands_) {
    std::map<std::int64_t, Load> own;  // By what the strand's pieces add to a position.
    for (const Span& span : strand.spans) {
      offsets = {0};
      for (std::size_t i = 0; i < strand.coordinates.size(); ++i) {
        if (side_of(strand.coordinates[i]) != side) continue;
        const Partition& dim = partition(strand.coordinates[i]);
        const Range twins = dim.twins(span.places[i].segment, span.places[i].piece);
        for (const std::int64_t offset : std::exchange(offsets, {})) {
          for (auto p = twins.start; p < twins.stop; ++p)
            offsets.push_back(offset + dim.position_of(p));
        }
      }
      for (const std::int64_t offset : offsets) {
        own[offset].elements += static_cast<double>(span.lattice.num_points());
        ++own[offset].cells;
      }
    }
    for (const auto& [position, outer] : std::exchange(products, {})) {
      for (const auto& [offset, load] : own) {
        products.push_back(
            {position + offset, {outer.elements * load.elements, outer.cells * load.cells}});
      }
    }
  }
  for (const auto& [position, load] : products) {
    loads[position].elements += load.elements;
    loads[position].cells += load.cells;
  }
}

void for_each_braid(const Move& move, const Tilings& tilings,
                    const std::function<void(const Braid&)>& visit) {
  const auto add = [&](Region region) {
    region.simplify();
    for (const Lattice& lattice : unravel(region, move.shape, move.to_shape())) {
      visit(Braid(lattice, tilings));
    }
  };
  if (move.mapping) {
    std::ranges::for_each(move.mapping->regions, add);
  } else if (num_elements(move.shape) > 0) {
    add(Region::run(0, 0, num_elements(move.shape)));
  }
}

std::array<std::vector<Load>, 2> count_loads(const Move& move, const Tilings& tilings) {
  std::array loads{std::vector<Load>(move.from.placement.size()),
                   std::vector<Load>(move.to.placement.size())};
  for_each_braid(move, tilings, [&](const Braid& braid) {
    for (const SideIndex side : {kFrom, kTo}) braid.add_loads(side, loads[side]);
  });
  return loads;
}

}  // namespace shardmesh
