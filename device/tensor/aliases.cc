// The views that are DTensors themselves, because each device keeps its own elements.

#include "shardmesh/device/tensor/aliases.h"

#include <algorithm>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/device/views.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {
namespace {

Layout with_splits(const Layout& old, std::vector<Split> splits) {
  return {std::move(splits), old.mesh(), old.partial(), old.type()};
}

Dims sizes_of_parts(const DTensor& tensor, std::int64_t dim, const Dims& sizes) {
  const Split& split = tensor.layout().split(dim);
  if (!split.axes.empty()) {
    if (split.segments.empty() || (!sizes.empty() && sizes != split.segments)) {
      fail(
          "unfuse: layout {} cuts dimension {} across the parts; lay it out with a Split whose "
          "segments are their sizes",
          tensor.layout().summary(), dim);
    }
    return split.segments;
  }
  std::int64_t rest = tensor.shape()[dim];
  for (const std::int64_t size : sizes) rest = size < 0 || size > rest ? -1 : rest - size;
  if (sizes.empty() || rest != 0) {
    fail("unfuse: dimension {} is whole, and sizes is {}; give sizes that add up to {}", dim,
         to_string(sizes), tensor.shape()[dim]);
  }
  return sizes;
}

}  // namespace

DTensor alias(const DTensor& tensor, const Dims& shape, const Layout& layout,
              const Reform& reform) {
  std::vector<DTensorForm::Component> components = tensor.form()->components;
  std::vector<DTensor::Storage> storage = tensor.storage();
  for (std::size_t c = 0; reform && c < components.size(); ++c) {
    TensorForm& form = components[c].form;
    const std::int64_t start = reform(c, form) * size_of(tensor.dtype());
    if (num_elements(form.shape) == 0) continue;
    storage[c].data = static_cast<char*>(storage[c].data) + start;
    components[c].misalignment = reinterpret_cast<std::uintptr_t>(storage[c].data) % kVectorBytes;
  }
  return {std::make_shared<const DTensorForm>(shape, tensor.dtype(), layout, std::move(components)),
          std::move(storage)};
}

std::vector<DTensor> unfuse(const DTensor& tensor, std::int64_t dim, const Dims& sizes) {
  dim = resolve_dim("unfuse", tensor.shape(), dim);
  const Layout& layout = tensor.layout();
  std::vector<DTensor> parts;
  Dims shape = tensor.shape();
  Dims taken(tensor.num_components());
  for (const std::int64_t size : sizes_of_parts(tensor, dim, sizes)) {
    Split part = layout.split(dim);
    part.block = part.block_of(parts.size());
    part.segments = part.blocks = {};
    const Partition partition(layout.mesh(), part, shape[dim] = size);
    std::vector<Split> splits = layout.splits();
    if (!layout.is_single_device()) splits[dim] = part;
    parts.push_back(
        alias(tensor, shape, with_splits(layout, splits), [&](std::size_t c, TensorForm& form) {
          form.shape[dim] = partition.piece_size(partition.piece_of(tensor.position(c)));
          return std::exchange(taken[c], taken[c] + form.shape[dim]) * form.strides[dim];
        }));
  }
  return parts;
}

DTensor alias_as(const DTensor& tensor, DType dtype) {
  return {std::make_shared<const DTensorForm>(tensor.shape(), dtype, tensor.layout(),
                                              tensor.form()->components),
          {tensor.storage().begin(), tensor.storage().end()}};
}

Dims resolve_order(const Dims& shape, const Dims& order) {
  Dims reverse;
  for (std::int64_t d = std::ssize(shape); d-- > 0;) reverse.push_back(d);
  Dims dims = order.empty() ? reverse : order;
  for (std::int64_t& dim : dims) dim = resolve_dim("transpose", shape, dim);
  if (!std::is_permutation(dims.begin(), dims.end(), reverse.begin(), reverse.end())) {
    fail("transpose: the order is {}, and the shape {}; list each dimension once", to_string(order),
         to_string(shape));
  }
  return dims;
}

DTensor transpose(const DTensor& tensor, const Dims& order) {
  const Dims dims = resolve_order(tensor.shape(), order);
  const auto reorder = [&](auto values) {
    const auto old = values;
    for (std::size_t d = 0; d < old.size(); ++d) values[d] = old[dims[d]];
    return values;
  };
  return alias(tensor, reorder(tensor.shape()),
               with_splits(tensor.layout(), reorder(tensor.layout().splits())),
               [&](std::size_t /*c*/, TensorForm& form) {
                 form.shape = reorder(form.shape);
                 form.strides = reorder(form.strides);
                 return 0;
               });
}

}  // namespace shardmesh
