#include "shardmesh/device/tensor/collision.h"

#include <algorithm>
#include <map>
#include <span>

namespace shardmesh {
namespace {

using Visit = std::function<bool(const Footprint&, const Footprint&)>;

/// `step * k` bytes, for k from 0 to `most`.
struct Term {
  std::int64_t step;
  std::int64_t most;
};

template <class Take>
void for_each_term(const Footprint& footprint, Take take) {
  const TensorForm& form = *footprint.form;
  for (std::size_t d = 0; d < form.shape.size(); ++d) {
    if (form.shape[d] > 1)
      take(Term{std::abs(form.strides[d]) * footprint.element, form.shape[d] - 1});
  }
}

/// Whether some sum of the terms lies in `target`. It tries the largest steps first, which leaves
/// one or two choices for each in ordinary views; past a budget it says yes.
class SumSearch {
 public:
  explicit SumSearch(std::vector<Term> terms) {
    std::sort(terms.begin(), terms.end(), [](Term a, Term b) { return a.step > b.step; });
    for (const Term& term : terms) {
      if (term.step == 0) break;
      if (terms_.empty() || terms_.back().step != term.step) terms_.push_back({term.step, 0});
      terms_.back().most += term.most;
      total_ += term.step * term.most;
    }
  }

  bool reaches(Range target) { return search(0, total_, target); }

 private:
  bool search(std::size_t i, std::int64_t total, Range target) {
    if (target.stop <= 0 || target.start > total) return false;
    if (i == terms_.size() || --budget_ < 0) return true;
    const Term term = terms_[i];
    const std::int64_t rest = total - term.step * term.most;
    const std::int64_t last = std::min(term.most, (target.stop - 1) / term.step);
    for (auto k = ceil_div(std::max<std::int64_t>(target.start - rest, 0), term.step); k <= last;
         ++k) {
      if (search(i + 1, rest, {target.start - k * term.step, target.stop - k * term.step}))
        return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  std::int64_t total_ = 0;
  std::int64_t budget_ = 1 << 22;
};

// Counting up from a's lowest byte and down from b's highest, a shared byte is where the two meet.
bool share_bytes(const Footprint& a, const Footprint& b) {
  std::vector<Term> terms;
  for (const Footprint* one : {&a, &b})
    for_each_term(*one, [&](Term term) { terms.push_back(term); });
  const std::int64_t distance = b.bytes.stop - 1 - a.bytes.start;
  return SumSearch(terms).reaches({distance - (a.element - 1) - (b.element - 1), distance + 1});
}

constexpr std::int64_t kNoPitch = INT64_MAX;

/// What a footprint covers of a row, if memory from `origin` on is seen as rows of `pitch` bytes.
/// It may run on into the next rows.
Range shadow(const Footprint& footprint, std::int64_t origin, std::int64_t pitch) {
  const std::int64_t start = (footprint.bytes.start - origin) % pitch;
  Range range{start, start + footprint.element};
  for_each_term(footprint, [&](Term term) { range.stop += term.step % pitch * term.most; });
  return range;
}

/// Reorders the footprints into groups whose shadows are apart, and returns those.
std::vector<std::span<Footprint>> separate(std::span<Footprint> all, std::int64_t pitch) {
  const std::int64_t origin =
      std::ranges::min(all, {}, [](const auto& f) { return f.bytes.start; }).bytes.start;
  std::ranges::sort(all, {}, [&](const Footprint& f) { return (f.bytes.start - origin) % pitch; });
  std::int64_t reach = 0;
  for (const Footprint& f : all) reach = std::max(reach, shadow(f, origin, pitch).stop - pitch);
  const bool wraps = reach > 0;
  std::vector<std::size_t> starts = {0};
  for (std::size_t i = 0; i < all.size(); ++i) {
    const Range range = shadow(all[i], origin, pitch);
    if (i > 0 && range.start >= reach) starts.push_back(i);
    reach = std::max(reach, range.stop);
  }
  if (wraps && starts.size() > 1) {  // The last group runs into the first, and joins it.
    const std::size_t moved = all.size() - starts.back();
    std::rotate(all.begin(), all.last(moved).begin(), all.end());
    starts.pop_back();
    for (std::size_t& start : std::span(starts).subspan(1)) start += moved;
  }
  starts.push_back(all.size());
  std::vector<std::span<Footprint>> groups;
  for (std::size_t g = 1; g < starts.size(); ++g) {
    groups.push_back(all.subspan(starts[g - 1], starts[g] - starts[g - 1]));
  }
  return groups;
}

/// No pitch, and then the steps that most of the footprints have.
Dims likely_pitches(std::span<const Footprint> all) {
  constexpr std::size_t kMostTried = 8;
  std::map<std::int64_t, std::int64_t, std::greater<>> counts;
  for (const Footprint& f : all) for_each_term(f, [&](Term term) { ++counts[term.step]; });
  counts.erase(0);
  Dims pitches;
  for (const auto& entry : counts) pitches.push_back(entry.first);
  std::ranges::stable_sort(pitches, std::greater(),
                           [&](std::int64_t pitch) { return counts[pitch]; });
  pitches.resize(std::min(pitches.size(), kMostTried));
  pitches.insert(pitches.begin(), kNoPitch);
  return pitches;
}

bool search(std::span<Footprint> all, const Visit& visit) {
  constexpr std::size_t kFew = 32;
  if (std::ranges::none_of(all, &Footprint::written)) return false;
  for (const std::int64_t pitch : all.size() > kFew ? likely_pitches(all) : Dims()) {
    const auto groups = separate(all, pitch);
    if (groups.size() == 1) continue;
    return std::ranges::any_of(groups, [&](auto group) { return search(group, visit); });
  }
  std::ranges::sort(all, {}, [](const Footprint& f) { return f.bytes.start; });
  for (auto a = all.begin(); a != all.end(); ++a) {
    for (auto b = a + 1; b != all.end() && b->bytes.start < a->bytes.stop; ++b) {
      if ((a->written || b->written) && share_bytes(*a, *b) &&
          (a->written ? visit(*a, *b) : visit(*b, *a))) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

Footprint::Footprint(std::int64_t address, const TensorForm& form, std::int64_t element,
                     bool written, std::size_t tag)
    : bytes(form.reach()), form(&form), element(element), written(written), tag(tag) {
  bytes = {address + bytes.start * element, address + bytes.stop * element};
}

bool overlaps_itself(const TensorForm& form) {
  for (std::size_t d = 0; d < form.shape.size(); ++d) {
    if (form.shape[d] == 1) continue;
    std::int64_t inner = 0;
    for (std::size_t e = 0; e < form.shape.size(); ++e) {
      const std::int64_t stride = std::abs(form.strides[e]);
      if (e != d && stride <= std::abs(form.strides[d])) inner += stride * (form.shape[e] - 1);
    }
    if (inner >= std::abs(form.strides[d])) return true;
  }
  return false;
}

bool find_collision(std::vector<Footprint> footprints, const Visit& visit) {
  return search(footprints, visit);
}

}  // namespace shardmesh
