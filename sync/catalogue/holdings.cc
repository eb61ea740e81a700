#include "shardmesh/sync/catalogue/holdings.h"

#include <map>

#include "shardmesh/collectives/library_info.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/plan/lattice.h"
#include "shardmesh/plan/mosaic.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh {

Part::Part(View whole) : view(std::move(whole)), shape(view.shape()), start(shape.size()) {}

Part::Part(Part box, Dims shape, Dims start)
    : view(std::move(box.view)), shape(std::move(shape)), start(std::move(start)) {
  const Dims& sizes = view.shape();
  check_shape("Part", this->shape, view.dtype());
  if (box.shape != sizes) fail("Part: the box is itself a Part; give its array");
  bool fits = this->shape.size() == sizes.size() && this->start.size() == sizes.size();
  for (std::size_t d = 0; fits && d < sizes.size(); ++d)
    fits = this->start[d] >= 0 && this->start[d] <= this->shape[d] - sizes[d];
  if (!fits) {
    fail("Part: a box of shape {} that starts at {} does not lie within a tensor of shape {}",
         to_string(sizes), to_string(this->start), to_string(this->shape));
  }
}

namespace sync {
namespace {

/// Cuts a region from offsets in `array` to the elements of a part into boxes. An axis that steps
/// through one dimension, an index at a time, becomes a side; the others are counted off.
void append_boxes(const Region& region, const Part& part, const Piece& array,
                  std::vector<Piece>& out) {
  const std::size_t rank = part.shape.size();
  const std::int64_t element = size_of(array.dtype);
  // Offsets may be negative, so they ride along as a last coordinate that is never divided.
  Dims numbers(rank + 2);
  const auto coordinates = [&](std::int64_t offset, std::int64_t number) -> const Dims& {
    numbers[rank] = number;
    numbers[rank + 1] = offset;
    return numbers;
  };
  Lattice whole(coordinates(region.from, region.to));
  for (const Region::Axis& axis : region.axes)
    whole.add_axis(axis.size, coordinates(axis.from, axis.to));
  Lattices lattices(std::move(whole));
  lattices.unravel(1, part.view.shape());

  for (const Lattice& lattice : lattices.checked()) {
    Piece first = array;
    first.data += lattice.origin(rank + 1) * element;
    for (std::size_t d = 0; d < rank; ++d) {
      const std::int64_t index = part.start[d] + lattice.origin(d + 1);
      first.extent.push_back({index, index + 1});
    }
    first.strides.assign(rank, 0);
    std::vector<std::size_t> counted;
    for (std::size_t a = 0; a < lattice.num_axes(); ++a) {
      const auto steps = lattice.steps(a).subspan(1, rank);
      const auto moving = std::ranges::find_if(steps, [](std::int64_t step) { return step != 0; });
      const auto d = static_cast<std::size_t>(moving - steps.begin());
      if (std::ranges::count(steps, 0) + 1 != std::ssize(steps) || std::abs(*moving) != 1 ||
          first.extent[d].size() > 1) {
        counted.push_back(a);
        continue;
      }
      const std::int64_t back = *moving < 0 ? lattice.size(a) - 1 : 0;
      first.extent[d].start -= back;
      first.extent[d].stop = first.extent[d].start + lattice.size(a);
      first.strides[d] = *moving * lattice.step(a, rank + 1) * element;
      first.data -= back * first.strides[d];
    }
    const std::int64_t count = lattice.num_points() / num_elements(sizes_of(first.extent));
    if (std::ssize(out) + count > limits::kViewBoxes) refuse_boxes();
    for (std::int64_t i = 0; i < count; ++i) {
      Piece& piece = out.emplace_back(first);
      std::int64_t rest = i;
      for (const std::size_t a : counted) {
        const std::int64_t index = rest % lattice.size(a);
        rest /= lattice.size(a);
        piece.data += index * lattice.step(a, rank + 1) * element;
        for (std::size_t d = 0; d < rank; ++d) {
          piece.extent[d].start += index * lattice.step(a, d + 1);
          piece.extent[d].stop += index * lattice.step(a, d + 1);
        }
      }
    }
  }
}

}  // namespace

Span Piece::span_of(const Extent& inner) const {
  Span span{sizes_of(inner), strides, data, dtype};
  for (std::size_t d = 0; d < inner.size(); ++d)
    span.data += (inner[d].start - extent[d].start) * strides[d];
  return span;
}

void append_pieces(const Part& part, std::size_t tensor, const Regions& placed, char* data,
                   DType dtype, Memory memory, std::vector<Piece>& out) {
  const auto& mosaic = part.view.mosaic();
  Regions met;
  for (const Region& held : placed) {
    if (!mosaic) {
      met.push_back(held.reversed());
      continue;
    }
    for (const Mosaic::Patch& patch : mosaic->patches()) {
      if (!patch.fill && patch.tensor == tensor) compose(held.reversed(), patch.region, met);
    }
  }
  for (const Region& region : met)
    append_boxes(region, part, {.data = data, .dtype = dtype, .memory = memory}, out);
}

std::vector<Piece> pieces_of(const Part& part) {
  std::vector<Piece> pieces;
  for (std::size_t t = 0; t < part.view.tensors().size(); ++t) {
    const DTensor& tensor = part.view.tensors()[t];
    if (!tensor.layout().partial().axes.empty()) {
      fail("its layout {} has a pending reduction; relayout it to one that has none",
           tensor.layout().summary());
    }
    for (std::size_t c = 0; c < tensor.num_components(); ++c) {
      const TensorForm& form = tensor.form()->components[c].form;
      if (num_elements(form.shape) == 0) continue;
      append_pieces(
          part, t,
          component_regions(tensor.layout(), tensor.shape(), tensor.position(c), form.strides),
          static_cast<char*>(tensor.storage()[c].data), tensor.dtype(), form.memory, pieces);
    }
  }
  return pieces;
}

std::vector<Piece> constants_of(const Part& part) {
  std::vector<Piece> pieces;
  if (!part.view.mosaic()) return pieces;
  for (const Mosaic::Patch& patch : part.view.mosaic()->patches()) {
    if (!patch.fill) continue;
    Region region = patch.region;
    region.from = 0;
    for (Region::Axis& axis : region.axes) axis.from = 0;
    auto* const value = const_cast<char*>(reinterpret_cast<const char*>(patch.fill->data()));
    append_boxes(region, part, {.data = value, .dtype = part.view.dtype()}, pieces);
  }
  return pieces;
}

wire::Shelf shelf_in(Memory memory, wire::Shelf shelf) {
  if (memory.is_gpu()) {
    shelf.set_gpu_uuid(list_gpus().at(memory.ordinal).uuid);
    shelf.set_ordinal(memory.ordinal);
    shelf.set_has_nccl(nccl_info().problem.empty());
  }
  return shelf;
}

Memory memory_of(const wire::Shelf& shelf) {
  return shelf.gpu_uuid().empty() ? Memory::host() : Memory::gpu(shelf.ordinal());
}

Catalogue catalogue_of(std::span<const Holding> holdings, const wire::Shelf& shelf) {
  Catalogue catalogue;
  std::map<Memory, int> shelves;
  std::map<std::string, int> forms;
  for (const Holding& holding : holdings) {
    wire::Form form;
    form.mutable_shape()->Add(holding.shape.begin(), holding.shape.end());
    form.set_dtype(static_cast<int>(holding.dtype));
    for (const Piece& piece : holding.pieces) {
      const auto [entry, is_new] = shelves.try_emplace(piece.memory, catalogue.shelves_size());
      if (is_new) *catalogue.add_shelves() = shelf_in(piece.memory, shelf);
      form.add_shelves(entry->second);
      append_bounds(piece.extent, *form.mutable_bounds());
      catalogue.set_rounds(catalogue.rounds() || piece.dtype != holding.dtype);
    }
    const auto [entry, is_new] =
        forms.try_emplace(form.SerializeAsString(), catalogue.forms_size());
    if (is_new) *catalogue.add_forms() = std::move(form);
    catalogue.add_names(holding.name);
    catalogue.add_form_of(entry->second);
  }
  return catalogue;
}

void for_name(std::string_view operation, std::string_view name,
              const std::function<void()>& work) {
  try {
    work();
  } catch (const InvalidArgument& error) {
    fail("{}: {}: {}", operation, quote(name), error.what());
  }
}

}  // namespace sync
}  // namespace shardmesh
