#include "shardmesh/device/tensor/overlap.h"

#include <algorithm>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"

namespace shardmesh {
namespace {

/// `step * k` bytes, for k from 0 to `most`.
struct Term {
  std::int64_t step;
  std::int64_t most;
};

struct View {
  Range bytes;  // From the lowest address to past the highest.
  const TensorForm* form;
  std::int64_t element;
  bool written;
  std::size_t tensor;
  std::size_t component;

  void add_terms(std::vector<Term>& terms) const {
    for (std::size_t d = 0; d < form->shape.size(); ++d) {
      if (form->shape[d] > 1)
        terms.push_back({std::abs(form->strides[d]) * element, form->shape[d] - 1});
    }
  }
};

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
bool share_bytes(const View& a, const View& b) {
  std::vector<Term> terms;
  a.add_terms(terms);
  b.add_terms(terms);
  const std::int64_t distance = b.bytes.stop - 1 - a.bytes.start;
  return SumSearch(terms).reaches({distance - (a.element - 1) - (b.element - 1), distance + 1});
}

/// Also says yes to the rare view whose dimensions interleave without touching.
bool overlaps_itself(const View& view) {
  const TensorForm& form = *view.form;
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

std::string describe(const View& view, std::size_t num_tensors) {
  const char* role = view.written ? "destination" : "source";
  return num_tensors == 1 ? fmt::format("component {} of the {}", view.component, role)
                          : fmt::format("component {} of {} {}", view.component, role, view.tensor);
}

void add_views(std::span<const DTensor> tensors, bool written, std::vector<View>& views) {
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const std::int64_t element = size_of(tensors[t].dtype());
    for (std::size_t c = 0; c < tensors[t].num_components(); ++c) {
      const TensorForm& form = tensors[t].form()->components[c].form;
      const Range reach = form.reach();
      if (reach.empty()) continue;
      const auto at = reinterpret_cast<std::intptr_t>(tensors[t].storage()[c].data);
      views.push_back(
          {{at + reach.start * element, at + reach.stop * element}, &form, element, written, t, c});
    }
  }
}

}  // namespace

void check_destinations(std::string_view operation, std::span<const DTensor> sources,
                        std::span<const DTensor> destinations) {
  constexpr std::size_t kUsualViews = 16;
  const std::size_t count = destinations.size();
  std::vector<View> views;
  views.reserve(kUsualViews);
  add_views(destinations, true, views);
  for (const View& view : views) {
    if (view.form->mutability != Mutability::kWritable) {
      throw BatchError(fmt::format("{}: {} is read-only; pack writable memory, or use empty()",
                                   operation, describe(view, count)),
                       {view.tensor});
    }
    if (overlaps_itself(view)) {
      throw BatchError(
          fmt::format(
              "{}: {} overlaps itself (shape {}, strides {}); use a view with distinct elements",
              operation, describe(view, count), to_string(view.form->shape),
              to_string(view.form->strides)),
          {view.tensor});
    }
  }
  add_views(sources, false, views);

  // The host and all GPUs share one address space.
  std::sort(views.begin(), views.end(),
            [](const View& a, const View& b) { return a.bytes.start < b.bytes.start; });
  for (auto a = views.begin(); a != views.end(); ++a) {
    for (auto b = a + 1; b != views.end() && b->bytes.start < a->bytes.stop; ++b) {
      if ((a->written || b->written) && share_bytes(*a, *b)) {
        const View& written = a->written ? *a : *b;
        const View& other = a->written ? *b : *a;
        throw BatchError(
            fmt::format("{}: {} overlaps {}; write to separate memory, such as that of empty()",
                        operation, describe(written, count), describe(other, count)),
            {written.tensor, other.tensor});
      }
    }
  }
}

}  // namespace shardmesh
