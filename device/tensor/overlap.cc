#include "shardmesh/device/tensor/overlap.h"

#include <algorithm>
#include <forward_list>
#include <set>
#include <unordered_map>
#include <utility>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/tensor/collision.h"

namespace shardmesh {
namespace {

/// A tensor's part in a copy.
struct Use {
  const DTensor* tensor;
  const Region* region;  // Null for all of it.
  bool written;
  std::size_t end;  // In the batch.
};

Dims index_of(std::int64_t element, const Dims& shape) {
  Dims index(shape.size());
  for (std::size_t d = shape.size(); d-- > 0; element /= shape[d]) index[d] = element % shape[d];
  return index;
}

/// Pairs the used elements with themselves.
Region elements_of(const Use& use) {
  return use.region != nullptr ? use.region->with_itself()
                               : Region::run(0, 0, num_elements(use.tensor->shape()));
}

/// Whether the tensors are fit for their uses, and each lies in a stretch of memory that no other
/// one writes. That settles most copies without comparing their components in pairs.
bool lie_apart(std::span<const Use> uses) {
  std::vector<std::pair<Range, bool>> stretches;
  stretches.reserve(uses.size());
  for (const Use& use : uses) {
    const std::int64_t element = size_of(use.tensor->dtype());
    const auto& components = use.tensor->form()->components;
    Range stretch{INT64_MAX, 0};
    for (std::size_t c = 0; c < components.size(); ++c) {
      const TensorForm& form = components[c].form;
      if (contains(form.shape, 0)) continue;
      const auto address = reinterpret_cast<std::intptr_t>(use.tensor->storage()[c].data);
      const Range bytes = Footprint(address, form, element, use.written, c).bytes;
      if (use.written && (bytes.start < stretch.stop || form.mutability != Mutability::kWritable ||
                          overlaps_itself(form)))
        return false;
      stretch = {std::min(stretch.start, bytes.start), std::max(stretch.stop, bytes.stop)};
    }
    if (!stretch.empty()) stretches.emplace_back(stretch, use.written);
  }
  std::ranges::sort(stretches, {}, [](const auto& each) { return each.first.start; });
  std::int64_t used_to = 0;
  std::int64_t written_to = 0;
  for (const auto& [stretch, written] : stretches) {
    if (stretch.start < (written ? used_to : written_to)) return false;
    used_to = std::max(used_to, stretch.stop);
    if (written) written_to = stretch.stop;
  }
  return true;
}

class Checker {
 public:
  Checker(std::string_view operation, std::span<const End> sources,
          std::span<const End> destinations)
      : operation_(operation), count_(destinations.size()) {
    uses_.reserve(sources.size() + count_);
    add(destinations, true);
    add(sources, false);
  }

  void check() {
    const auto is_whole = [](const Use& use) { return use.region == nullptr; };
    if (std::ranges::all_of(uses_, is_whole)) {
      if (lie_apart(uses_)) return;
      for (std::size_t u = 0; u < uses_.size(); ++u) add_components(u);
      return refuse_collisions();
    }
    // The views of one tensor are compared by their indices, which gives every rank the same
    // answer. Their bytes matter only if it shares memory with another.
    std::vector<std::vector<std::size_t>> groups;
    std::unordered_map<const void*, std::size_t> by_tensor;
    for (std::size_t u = 0; u < uses_.size(); ++u) {
      const auto [found, added] = by_tensor.try_emplace(&uses_[u].tensor->storage(), groups.size());
      (added ? groups.emplace_back() : groups[found->second]).push_back(u);
    }
    for (const auto& group : groups) {
      if (group.size() > 1 && uses_[group[0]].written) check_indices(group);
      add_components(group[0]);
    }
    if (!find_collision(std::exchange(footprints_, {}),
                        [](const auto&, const auto&) { return true; }))
      return;
    for (std::size_t u = 0; u < uses_.size(); ++u)
      is_whole(uses_[u]) ? add_components(u) : add_parts(u);
    refuse_collisions();
  }

 private:
  struct Owner {
    std::size_t use;
    std::size_t component;
  };

  void add(std::span<const End> ends, bool written) {
    std::set<const DTensor*> planes;
    for (std::size_t e = 0; e < ends.size(); ++e) {
      const auto& [tensors, quantized, mosaic] = ends[e];
      if (!quantized.empty()) {
        // Blocks tie its values together, so it counts whole, and once for all of its views.
        ends[e].for_each_stored([&](const DTensor& plane) {
          if (num_elements(plane.shape()) > 0 && planes.insert(&plane).second)
            uses_.push_back({&plane, nullptr, written, e});
        });
        continue;
      }
      if (!mosaic) {
        if (num_elements(tensors[0].shape()) > 0)
          uses_.push_back({tensors.data(), nullptr, written, e});
        continue;
      }
      for (const Mosaic::Patch& patch : mosaic->patches()) {
        if (!patch.fill) uses_.push_back({&tensors[patch.tensor], &patch.region, written, e});
      }
    }
  }

  std::string describe(const Use& use) const {
    const char* role = use.written ? "destination" : "source";
    return count_ == 1 ? fmt::format("the {}", role) : fmt::format("{} {}", role, use.end);
  }
  std::string describe(Owner owner) const {
    return fmt::format("component {} of {}", owner.component, describe(uses_[owner.use]));
  }

  void add_footprint(Owner owner, std::int64_t offset, const TensorForm& form) {
    const Use& use = uses_[owner.use];
    const std::int64_t element = size_of(use.tensor->dtype());
    const auto address =
        reinterpret_cast<std::intptr_t>(use.tensor->storage()[owner.component].data);
    // The host and all GPUs share one address space.
    footprints_.emplace_back(address + offset * element, form, element, use.written,
                             owners_.size());
    owners_.push_back(owner);
  }

  void add_components(std::size_t u) {
    const Use& use = uses_[u];
    const auto& components = use.tensor->form()->components;
    if (footprints_.empty()) {
      footprints_.reserve(uses_.size() * std::min<std::size_t>(components.size(), 8));
      owners_.reserve(footprints_.capacity());
    }
    for (std::size_t c = 0; c < components.size(); ++c) {
      const TensorForm& form = components[c].form;
      if (num_elements(form.shape) == 0) continue;
      add_footprint({u, c}, 0, form);
      if (use.written && form.mutability != Mutability::kWritable) {
        throw BatchError(fmt::format("{}: {} is read-only; pack writable memory, or use empty()",
                                     operation_, describe(Owner{u, c})),
                         {use.end});
      }
      if (use.written && overlaps_itself(form)) {
        throw BatchError(
            fmt::format(
                "{}: {} overlaps itself (shape {}, strides {}); use a view with distinct elements",
                operation_, describe(Owner{u, c}), to_string(form.shape), to_string(form.strides)),
            {use.end});
      }
    }
  }

  /// The array that the `to` side of a region makes.
  const TensorForm& form_of(const Region& region) {
    TensorForm& form = forms_.emplace_front();
    for (const Region::Axis& axis : region.axes) {
      form.shape.push_back(axis.size);
      form.strides.push_back(axis.to);
    }
    return form;
  }

  void add_parts(std::size_t u) {
    const DTensor& tensor = *uses_[u].tensor;
    const Region used = uses_[u].region->reversed();
    for (std::size_t c = 0; c < tensor.num_components(); ++c) {
      Regions parts;
      for (const Region& held :
           component_regions(tensor.layout(), tensor.shape(), tensor.position(c),
                             tensor.form()->components[c].form.strides)) {
        compose(used, held, parts);
      }
      for (const Region& part : parts) add_footprint({u, c}, part.to, form_of(part));
    }
  }

  void check_indices(const std::vector<std::size_t>& group) {
    std::vector<Footprint> used;
    for (const std::size_t u : group) {
      const Region own = elements_of(uses_[u]);
      used.emplace_back(own.to, form_of(own), 1, uses_[u].written, u);
    }
    find_collision(std::move(used), [&](const Footprint& a, const Footprint& b) {
      const Use& written = uses_[a.tag];
      const Use& other = uses_[b.tag];
      Regions shared;
      compose(elements_of(written), elements_of(other), shared);
      if (shared.empty()) return false;
      const Dims& shape = written.tensor->shape();
      const std::string element =
          fmt::format("element {} of a tensor of shape {}",
                      to_string(index_of(shared[0].from, shape)), to_string(shape));
      if (other.written && other.end == written.end) {
        throw BatchError(fmt::format("{}: {} names {} twice; write each element once", operation_,
                                     describe(written), element),
                         {written.end});
      }
      throw BatchError(
          fmt::format("{}: {} overlaps {} in {}; write to separate memory, such as that of empty()",
                      operation_, describe(written), describe(other), element),
          {written.end, other.end});
    });
  }

  void refuse_collisions() {
    find_collision(std::move(footprints_), [&](const Footprint& a, const Footprint& b) -> bool {
      const Owner written = owners_[a.tag];
      const Owner other = owners_[b.tag];
      throw BatchError(
          fmt::format("{}: {} overlaps {}; write to separate memory, such as that of empty()",
                      operation_, describe(written), describe(other)),
          {uses_[written.use].end, uses_[other.use].end});
    });
  }

  std::string_view operation_;
  std::size_t count_;
  std::vector<Use> uses_;  // Those that write come first.
  std::vector<Footprint> footprints_;
  std::vector<Owner> owners_;  // By tag.
  std::forward_list<TensorForm> forms_;
};

}  // namespace

void check_destinations(std::string_view operation, std::span<const End> sources,
                        std::span<const End> destinations) {
  Checker(operation, sources, destinations).check();
}

}  // namespace shardmesh
