// Each view is a few regions from the elements of its operand to its own.

#include "shardmesh/device/views.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/device/quantized.h"
#include "shardmesh/device/tensor/aliases.h"
#include "shardmesh/plan/mosaic.h"

namespace shardmesh {
namespace {

using Patches = std::vector<Mosaic::Patch>;

/// No region if the run is empty.
Regions run(std::int64_t from, std::int64_t to, std::int64_t size) {
  return size > 0 ? Regions{Region::run(from, to, size)} : Regions();
}

std::vector<Regions> unchanged(const Dims& shape) {
  std::vector<Regions> dims;
  for (const std::int64_t size : shape) dims.push_back(run(0, 0, size));
  return dims;
}

Mosaic mosaic_of(const View& view) {
  return view.mosaic() ? *view.mosaic() : Mosaic::whole(view.shape());
}

/// `dims` has the regions of each of the view's dimensions, and `strides` their steps in the
/// result.
Patches take(const View& view, const std::vector<Regions>& dims, const Dims& strides) {
  const Regions regions = combine(dims, dense_strides(view.shape()), strides);
  if (view.mosaic()) return view.mosaic()->select(regions);
  Patches patches;
  for (const Region& region : regions) patches.push_back({region});
  return patches;
}

View with(const View& view, Dims shape, Patches patches) {
  if (const auto all = view.quantized(); !all.empty())
    return {std::vector(all.begin(), all.end()), {std::move(shape), std::move(patches)}};
  return {std::vector(view.tensors().begin(), view.tensors().end()),
          {std::move(shape), std::move(patches)}};
}

Regions resolve(const Slice& slice, std::int64_t size) {
  if (slice.step == 0) fail("View: the step of a slice is 0; give any other");
  const std::int64_t step = std::clamp(slice.step, -limits::kTensorBytes, limits::kTensorBytes);
  const std::int64_t low = step > 0 ? 0 : -1;
  const std::int64_t high = size + low;
  const auto place = [&](std::int64_t end) {
    return std::clamp(end < 0 ? end + size : end, low, high);
  };
  const std::int64_t start = slice.start ? place(*slice.start) : step > 0 ? low : high;
  const std::int64_t stop = slice.stop ? place(*slice.stop) : step > 0 ? high : low;
  const std::int64_t distance = step > 0 ? stop - start : start - stop;
  if (distance <= 0) return {};
  return {{start, 0, {{ceil_div(distance, std::abs(step)), step, 1}}}};
}

template <class Kind>
std::int64_t count(const std::vector<Index>& indices) {
  return std::ranges::count_if(indices,
                               [](const Index& i) { return std::holds_alternative<Kind>(i); });
}

/// With an integer or a slice for every dimension, and no ellipsis.
std::vector<Index> spell_out(const Dims& shape, std::vector<Index> indices) {
  const std::int64_t given = count<std::int64_t>(indices) + count<Slice>(indices);
  if (given > std::ssize(shape)) {
    fail<OutOfRange>("View: there are {} indices for shape {}; give at most {}", given,
                     to_string(shape), shape.size());
  }
  if (count<Ellipsis>(indices) > 1) {
    fail<OutOfRange>("View: there are {} ellipses; give at most one", count<Ellipsis>(indices));
  }
  auto rest = std::ranges::find_if(
      indices, [](const Index& i) { return std::holds_alternative<Ellipsis>(i); });
  if (rest != indices.end()) rest = indices.erase(rest);
  indices.insert(rest, shape.size() - given, Slice());
  return indices;
}

View join(std::string_view operation, const std::vector<View>& parts, std::int64_t dim) {
  Dims shape = parts[0].shape();
  shape[dim] = 0;
  for (std::size_t p = 0; p < parts.size(); ++p) {
    if (parts[p].quantized().empty() != parts[0].quantized().empty()) {
      fail(
          "{}: one of parts 0 and {} is quantised and the other is not; copy them as a batch of "
          "two",
          operation, p);
    }
    if (parts[p].dtype() != parts[0].dtype()) {
      fail("{}: part {} has dtype {}, but part 0 has {}; relayout one with dtype first", operation,
           p, name(parts[p].dtype()), name(parts[0].dtype()));
    }
    shape[dim] += parts[p].shape()[dim];
    check_shape(operation, shape, parts[0].dtype());
  }
  std::vector<DTensor> tensors;
  std::vector<Quantized> quantized;
  Patches patches;
  std::int64_t at = 0;
  for (const View& part : parts) {
    std::vector<Regions> dims = unchanged(part.shape());
    dims[dim] = run(0, at, part.shape()[dim]);
    at += part.shape()[dim];
    for (Mosaic::Patch& patch : take(part, dims, dense_strides(shape))) {
      patches.emplace_back(std::move(patch)).tensor += tensors.size();
    }
    tensors.insert(tensors.end(), part.tensors().begin(), part.tensors().end());
    quantized.insert(quantized.end(), part.quantized().begin(), part.quantized().end());
  }
  if (!quantized.empty()) return {std::move(quantized), {std::move(shape), std::move(patches)}};
  return {std::move(tensors), {std::move(shape), std::move(patches)}};
}

std::vector<DTensor> codes_of(const std::vector<Quantized>& tensors) {
  std::vector<DTensor> codes;
  codes.reserve(tensors.size());
  for (const Quantized& tensor : tensors) codes.push_back(tensor.codes());
  return codes;
}

/// `free` is a dimension in which they may differ, or -1.
void check_alike(std::string_view operation, const std::vector<View>& parts, std::int64_t free) {
  for (std::size_t p = 1; p < parts.size(); ++p) {
    Dims shape = parts[p].shape();
    if (free >= 0 && free < std::ssize(shape)) shape[free] = parts[0].shape()[free];
    if (shape == parts[0].shape()) continue;
    fail("{}: part {} has shape {}, but part 0 has shape {}; make them equal{}", operation, p,
         to_string(parts[p].shape()), to_string(parts[0].shape()),
         free < 0 ? "" : fmt::format(" in all but dimension {}", free));
  }
}

}  // namespace

View::View(std::vector<DTensor> tensors, Mosaic mosaic)
    : first_(tensors.at(0)),
      all_(std::make_shared<const std::vector<DTensor>>(std::move(tensors))),
      mosaic_(std::make_shared<const Mosaic>(std::move(mosaic))) {}

View::View(const Quantized& tensor) : View(std::vector{tensor}, Mosaic::whole(tensor.shape())) {
  is_one_quantized_ = true;
}

View::View(std::vector<Quantized> tensors, Mosaic mosaic)
    : View(codes_of(tensors), std::move(mosaic)) {
  quantized_ = std::make_shared<const std::vector<Quantized>>(std::move(tensors));
}

std::span<const Quantized> View::quantized() const {
  return quantized_ ? std::span(*quantized_) : std::span<const Quantized>();
}

const Quantized* View::as_quantized() const {
  return is_one_quantized_ ? quantized_->data() : nullptr;
}

const Dims& View::shape() const { return mosaic_ ? mosaic_->shape() : first_.shape(); }

View slice(const View& view, const std::vector<Index>& indices) {
  const Dims& old = view.shape();
  std::vector<Regions> dims;
  Dims shape;
  Dims becomes;  // By old dimension: the new one, or -1.
  for (const Index& index : spell_out(old, indices)) {
    if (std::holds_alternative<NewAxis>(index)) {
      shape.push_back(1);
      continue;
    }
    const std::int64_t size = old[dims.size()];
    if (const auto* at = std::get_if<std::int64_t>(&index)) {
      if (*at < -size || *at >= size) {
        fail<OutOfRange>("View: index {} is out of range for dimension {} of shape {}", *at,
                         dims.size(), to_string(old));
      }
      dims.push_back(run(*at < 0 ? *at + size : *at, 0, 1));
      becomes.push_back(-1);
      continue;
    }
    const Regions& taken = dims.emplace_back(resolve(std::get<Slice>(index), size));
    becomes.push_back(std::ssize(shape));
    shape.push_back(taken.empty() ? 0 : taken[0].num_elements());
  }
  check_shape("View", shape, view.dtype());
  const Dims strides = dense_strides(shape);
  for (std::int64_t& d : becomes) d = d < 0 ? 0 : strides[d];
  return with(view, shape, take(view, dims, becomes));
}

View transpose(const View& view, const Dims& order) {
  const Dims dims = resolve_order(view.shape(), order);
  Dims shape;
  for (const std::int64_t d : dims) shape.push_back(view.shape()[d]);
  const Dims dense = dense_strides(shape);
  Dims strides(shape.size());
  for (std::size_t d = 0; d < dims.size(); ++d) strides[dims[d]] = dense[d];
  return with(view, shape, take(view, unchanged(view.shape()), strides));
}

View reshape(const View& view, Dims shape) {
  const std::int64_t total = num_elements(view.shape());
  const std::string asked = to_string(shape);
  const auto open = std::ranges::find(shape, -1);
  if (std::ranges::count(shape, -1) > 1)
    fail("reshape: shape {} has -1 twice; give it once", asked);
  if (open != shape.end()) *open = 1;
  check_shape("reshape", shape, view.dtype());
  const std::int64_t known = num_elements(shape);
  if (open != shape.end() && known > 0) *open = total / known;
  if (num_elements(shape) != total || (open != shape.end() && known == 0)) {
    fail("reshape: the {} elements of shape {} do not fit shape {}", total, to_string(view.shape()),
         asked);
  }
  return with(view, std::move(shape), mosaic_of(view).patches());
}

View concat(const std::vector<View>& parts, std::int64_t dim) {
  if (parts.empty()) fail("concat: there are no parts; give one or more");
  dim = resolve_dim("concat", parts[0].shape(), dim);
  check_alike("concat", parts, dim);
  return join("concat", parts, dim);
}

View stack(const std::vector<View>& parts, std::int64_t dim) {
  if (parts.empty()) fail("stack: there are no parts; give one or more");
  check_alike("stack", parts, -1);
  Dims shape = parts[0].shape();
  const std::int64_t rank = std::ssize(shape) + 1;
  if (dim < -rank || dim >= rank) {
    fail("stack: dimension {} is out of range for parts of shape {}; give one from {} to {}", dim,
         to_string(shape), -rank, rank - 1);
  }
  dim = dim < 0 ? dim + rank : dim;
  shape.insert(shape.begin() + dim, 1);
  std::vector<View> layers;
  layers.reserve(parts.size());
  for (const View& part : parts) layers.push_back(with(part, shape, mosaic_of(part).patches()));
  return join("stack", layers, dim);
}

View pad(const View& view, const std::vector<std::pair<std::int64_t, std::int64_t>>& widths,
         const Number& value) {
  const Dims& old = view.shape();
  if (widths.size() != old.size()) {
    fail("pad: there are {} pairs of widths for shape {}; give one for each dimension",
         widths.size(), to_string(old));
  }
  const Fill fill = value.pattern("pad: the value", view.dtype());
  Dims shape;
  std::vector<Regions> inside;
  for (const auto& [before, after] : widths) {
    if (std::min(before, after) < 0 || std::max(before, after) > limits::kTensorBytes) {
      fail("pad: dimension {} has the widths ({}, {}); each is from 0 to 2^60, and a slice crops",
           shape.size(), before, after);
    }
    inside.push_back(run(0, before, old[shape.size()]));
    shape.push_back(before + old[shape.size()] + after);
  }
  check_shape("pad", shape, view.dtype());
  const Dims strides = dense_strides(shape);
  Patches patches = take(view, inside, strides);
  // The padding of each dimension spans the inside of those before it, and all of those after it.
  std::vector<Regions> dims = unchanged(shape);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const auto [before, after] = widths[d];
    for (const Regions& edge : {run(0, 0, before), run(0, before + old[d], after)}) {
      dims[d] = edge;
      for (Region& region : combine(dims, Dims(shape.size()), strides)) {
        patches.push_back({std::move(region), 0, fill});
      }
    }
    dims[d] = inside[d];
  }
  return with(view, std::move(shape), std::move(patches));
}

View roll(const View& view, std::int64_t shift, std::optional<std::int64_t> dim) {
  const Dims& shape = view.shape();
  if (!dim) return reshape(roll(reshape(view, {num_elements(shape)}), shift, 0), shape);
  const std::int64_t d = resolve_dim("roll", shape, *dim);
  const std::int64_t size = shape[d];
  const std::int64_t ahead = size == 0 ? 0 : (shift % size + size) % size;
  std::vector<Regions> dims = unchanged(shape);
  dims[d] = run(0, ahead, size - ahead);
  if (ahead > 0) dims[d].push_back(Region::run(size - ahead, 0, ahead));
  return with(view, shape, take(view, dims, dense_strides(shape)));
}

View flip(const View& view, std::optional<std::int64_t> dim) {
  std::vector<Index> indices(view.shape().size(), Slice{.step = dim ? 1 : -1});
  if (dim) indices[resolve_dim("flip", view.shape(), *dim)] = Slice{.step = -1};
  return slice(view, indices);
}

}  // namespace shardmesh
